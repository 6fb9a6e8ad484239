//! The called side of A2A: which replica owns a task, which subject of a gateway holds it, and
//! what makes two sends the same message.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderValue, Response, header};
use http_body::{Frame, SizeHint};
use serde_json::value::RawValue;

use super::{Inbound, InboundCall};
use crate::{
    adapters::a2a::{self, Owner, ThreadFinder},
    protocol::{Code, Delivered, Problem, Protocol, headers},
    store::Store,
    transport::{Body, BoxError, Share, json_response},
};

const OWNER: &str = "a2a-owner";
const HOLDER: &str = "a2a-holder";

/// Counted from a task's latest message. As long as a claim, since a task may wait for a person.
const OWNED_FOR: Duration = Duration::from_secs(24 * 60 * 60);

fn is_a2a(call: &InboundCall) -> bool {
    call.capability().is_some_and(|offered| offered.protocol == Some(Protocol::A2a))
}

/// Notes whether a call sends a message. Returns its JSON-RPC id, for [`readdress`].
pub fn read(call: &mut InboundCall) -> Option<Box<RawValue>> {
    let body = call.payload.bytes().filter(|_| is_a2a(call))?;
    let asked = a2a::Call::read(call.target.path(), body);
    call.a2a_digest = Some(asked.message_id.and_then(|_| a2a::Call::digest(body))?);
    // The answer is read here, and may be rewritten for a resend.
    call.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    asked.rpc_id
}

/// Gives a replayed answer the JSON-RPC id of the resend that gets it.
pub async fn readdress(
    response: Response<Body>,
    id: Box<RawValue>,
) -> Result<Response<Body>, Problem> {
    if !response.headers().contains_key(headers::REPLAYED) {
        return Ok(response);
    }
    let (mut head, body) = response.into_parts();
    // A kept answer is already in memory.
    let kept = body.bytes(usize::MAX).await.map_err(|error| {
        let detail = format!("the kept answer cannot be read: {error}; ask for the task instead");
        Problem::new(Code::AlreadyExecuted, detail).with_delivered(Delivered::Yes)
    })?;
    head.headers.remove(header::CONTENT_LENGTH);
    Ok(Response::from_parts(head, a2a::with_rpc_id(&kept, &id).unwrap_or(kept).into()))
}

/// Whether a peer asks which replica owns a task. That is no call to the agent, so it needs no
/// capability; it passes `policy.allow` alone, and tells only an instance's name.
pub fn asks_for_owner(call: &InboundCall) -> bool {
    call.path.as_str() == Owner::PATH
}

impl Inbound {
    pub(super) async fn a2a_owner(&self, call: &InboundCall) -> Response<Body> {
        let owner = self.store.affinity(&[OWNER, call.target.query().unwrap_or_default()]).await;
        let shared = owner.is_ok() && self.store.id().is_some();
        json_response(&Owner { instance: owner.ok().flatten(), shared })
    }

    /// Refuses a gateway's subject the tasks and conversations of another. To a stock server, all
    /// of them are one anonymous user.
    pub(super) async fn keep_to_own_tasks(&self, call: &InboundCall) -> Result<(), Problem> {
        if !is_a2a(call) || a2a::card::is_grpc_method(call.target.path()) {
            return Ok(());
        }
        let (scope, body) = (call.scope(), call.payload.bytes().map(|bytes| &bytes[..]));
        for key in a2a::references(&call.method, call.target.path(), body)? {
            if self.store.affinity(&[HOLDER, &key]).await?.is_some_and(|holder| holder != scope) {
                let detail = format!(
                    "{} has no such task or context of yours: use an id from one of your own answers",
                    self.name
                );
                return Err(Problem::refusal(Code::NotFound, detail));
            }
        }
        Ok(())
    }

    /// Records this replica as the owner of the task that `response` names, and a gateway's subject
    /// as its holder.
    pub(super) fn own_task(&self, call: &InboundCall, response: Response<Body>) -> Response<Body> {
        let finder = Some((ThreadFinder::new(response.headers()), self.buffers.share()));
        let holder = call.claims.is_some().then(|| (HOLDER, call.scope()));
        let notes = holder.into_iter().chain([(OWNER, self.settings.agent.instance.clone())]);
        response.map(|body| {
            Body::wrap(Watched {
                body,
                finder,
                largest: self.settings.limits.buffered_body.as_u64(),
                store: self.store.clone(),
                notes: notes.collect(),
                noting: None,
            })
        })
    }
}

/// An answer on its way out. The part that names the task waits until the note is stored, so no
/// follow-up can get ahead of it.
struct Watched {
    body: Body,
    /// It gives up when the budget has no room for what it has read.
    finder: Option<(ThreadFinder, Share)>,
    largest: u64,
    store: Store,
    /// The kind and the value of each note to store.
    notes: Vec<(&'static str, String)>,
    /// Gives the frame that is waiting, or `None` if it is the body's end that waits.
    noting: Option<BoxFuture<'static, Option<Frame<Bytes>>>>,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = &mut *self;
        if let Some(noting) = &mut this.noting {
            let frame = ready!(noting.poll_unpin(cx));
            this.noting = None;
            return Poll::Ready(frame.map(Ok));
        }
        let frame = ready!(Pin::new(&mut this.body).poll_frame(cx)).transpose()?;
        let data = frame.as_ref().and_then(Frame::data_ref);
        let has_ended = data.is_none() || this.body.size_hint().exact() == Some(0);
        let more = data.map_or(0, Bytes::len);
        this.finder.take_if(|(finder, share)| {
            let size = finder.bytes_read() + more;
            size as u64 > this.largest || !share.cover(size)
        });
        let found = this.finder.as_mut().and_then(|(finder, _)| {
            data.and_then(|data| finder.push(data))
                .or_else(|| has_ended.then(|| finder.finish())?)
        });
        let Some(thread) = found else { return Poll::Ready(frame.map(Ok)) };
        this.finder = None;
        let (store, notes) = (this.store.clone(), std::mem::take(&mut this.notes));
        this.noting = Some(Box::pin(async move {
            for key in thread.keys() {
                for (kind, value) in &notes {
                    if let Err(error) = store.set_affinity(&[kind, &key], value, OWNED_FOR).await {
                        tracing::debug!(%error, "a task's replica and holder were not noted");
                        return frame;
                    }
                }
            }
            frame
        }));
        self.poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.noting.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.noting.is_some() { SizeHint::default() } else { self.body.size_hint() }
    }
}
