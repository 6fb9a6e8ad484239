//! A2A 0.3 and 1.0, over JSON-RPC and HTTP+JSON: agent cards, and the ids inside messages.

pub mod card;
mod classify;
mod references;

pub use classify::A2a;
use futures_util::future::BoxFuture;
use http::{Response, StatusCode};

use super::{
    adapter::{Adapter, Caller},
    canonical::Members,
    operation::{Operation, References},
};
use crate::{
    protocol::{Code, Delivered, Problem, headers},
    transport::{Body, offload},
};

/// Cards run to a few KiB; this one is held in memory while it is rewritten.
const LARGEST_CARD: usize = 1 << 20;

impl Adapter for A2a {
    /// Leads a card's URLs back through the caller's sidecar.
    fn translate_answer<'a>(
        &self,
        response: Response<Body>,
        Caller { agent, base, .. }: Caller<'a>,
    ) -> BoxFuture<'a, Result<Response<Body>, Problem>> {
        Box::pin(async move {
            if response.status() != StatusCode::OK {
                return Ok(response);
            }
            let (mut head, body) = response.into_parts();
            let card = match body.bytes(LARGEST_CARD).await {
                Ok(card) => offload(card.len(), move || card::reroute(&card, &base)).await,
                Err(error) => {
                    Err(format!("it cannot be read within {LARGEST_CARD} bytes: {error}"))
                }
            };
            let card = card.map_err(|why| {
                let detail = format!("the A2A card of {agent} needs mending: {why}");
                Problem::new(Code::AgentFailed, detail).with_delivered(Delivered::Yes)
            })?;
            headers::forget_bytes(&mut head.headers);
            Ok(Response::from_parts(head, card.into()))
        })
    }

    fn message_ids(&self) -> Members<'static> {
        &[
            &["params", "message", "messageId"],
            &["params", "message", "message_id"],
            &["message", "messageId"],
            &["message", "message_id"],
            &["request", "messageId"],
            &["request", "message_id"],
        ]
    }

    fn format_1_digest(&self, operation: &Operation, body: &[u8]) -> Option<String> {
        operation.message_id.as_ref().and_then(|_| classify::digest(body))
    }

    fn created(&self, message: &[u8]) -> References {
        references::created(message).unwrap_or_default()
    }
}
