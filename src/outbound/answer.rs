//! Turns what came back from a peer, or did not, into the caller's response.

use http::{HeaderMap, HeaderValue, Response, header};

use super::{OutboundCall, classify};
use crate::{
    protocol::{Problem, headers, stateful},
    transport::Body,
};

/// Far more than any problem document that a sidecar writes.
const PROBLEM_LIMIT: usize = 256 << 10;

pub fn for_caller(call: &OutboundCall, result: Result<Response<Body>, Problem>) -> Response<Body> {
    let mut response = result.unwrap_or_else(|problem| {
        let delivered = problem.delivered.max(call.delivered);
        classify::refusal(call, problem.with_delivered(delivered))
    });
    let fields = response.headers_mut();
    // Where to poll is a route of this sidecar, and not a path of the agent.
    let is_agents =
        |fields: &HeaderMap| fields.get(headers::CALL_STATE) != Some(&stateful::RUNNING);
    if fields.contains_key(header::LOCATION)
        && is_agents(fields)
        && let Some(location) = fields.get_mut(header::LOCATION)
    {
        through_route(location, &call.to.route);
    }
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

/// The peer has already cut a `Location` on the agent's own address down to a path.
fn through_route(location: &mut HeaderValue, route: &str) {
    let path = location.as_bytes();
    if path.starts_with(b"/")
        && !path.starts_with(b"//")
        && let Ok(routed) = HeaderValue::from_bytes(&[route.as_bytes(), path].concat())
    {
        *location = routed;
    }
}
