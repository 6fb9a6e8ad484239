//! Turns what came back from a peer, or did not, into the caller's response.

use http::Response;

use super::{OutboundCall, chain, classify};
use crate::{
    protocol::{Problem, headers},
    transport::Body,
};

/// Far more than any problem document that a sidecar writes.
const PROBLEM_LIMIT: usize = 256 << 10;

pub fn for_caller(call: &OutboundCall, result: Result<Response<Body>, Problem>) -> Response<Body> {
    let mut response = result.unwrap_or_else(|problem| {
        let delivered = problem.delivered.max(call.delivered);
        let problem = chain::explain_timeout(call, problem.with_delivered(delivered));
        classify::in_session(call, problem).into_response()
    });
    let fields = response.headers_mut();
    fields.insert(headers::CONTEXT_ID, call.context.header.clone());
    fields.insert(headers::MESSAGE_ID, call.message.header());
    fields.insert(headers::TRACE_ID, call.trace.header());
    response
}

/// Reads a response that the peer sidecar marked as its own error. One with a code from a newer
/// sidecar stays a response, and so is passed on and never retried.
pub async fn peer_problem(response: Response<Body>) -> Result<Response<Body>, Problem> {
    let (head, body) = response.into_parts();
    let body = body.bytes(PROBLEM_LIMIT).await.unwrap_or_default();
    match serde_json::from_slice(&body)
        .ok()
        .or_else(|| Problem::from_head(head.status, &head.headers))
    {
        Some(problem) => Err(problem),
        None => Ok(Response::from_parts(head, body.into())),
    }
}
