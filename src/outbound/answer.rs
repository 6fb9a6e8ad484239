//! Turns what came back from a peer, or did not, into the caller's response.

use http::{Method, Response};

use super::{OutboundCall, bind, chain};
use crate::{
    adapters::{
        self, Caller, Refused,
        address::{self, Own, Translation},
        session,
    },
    protocol::{Problem, headers},
    transport::Body,
};

/// Far more than any problem document that a sidecar writes.
const PROBLEM_LIMIT: usize = 256 << 10;

pub fn for_caller(call: &OutboundCall, result: Result<Response<Body>, Problem>) -> Response<Body> {
    let mut response = result.unwrap_or_else(|problem| {
        let delivered = problem.delivered.max(call.delivered);
        let problem = chain::explain_timeout(call, problem.with_delivered(delivered));
        bind::in_server_session(call, problem).into_response()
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

/// Makes a peer's answer what the caller's protocol expects.
pub async fn translate(
    call: &mut OutboundCall,
    mut response: Response<Body>,
) -> Result<Response<Body>, Problem> {
    let fields = response.headers_mut();
    if let Some(name) = adapters::session_header(fields)
        && let Some(instance) = headers::text(fields, &headers::INSTANCE)
        && let Some(wrapped) = session::wrap(instance, &fields[&name])
    {
        fields.insert(name, wrapped);
    }
    let (has_addresses, is_get) = (address::has_addresses(fields), call.method == Method::GET);
    if !(has_addresses || is_get || call.operation.translates_answer) {
        return Ok(response);
    }
    let own = Own::take(fields);
    let translation =
        || Translation { own, origin: call.origin.url(""), route: call.to.route.clone() };
    if has_addresses {
        translation().apply(response.status(), response.headers_mut());
    }
    let adapter = match call.operation.translates_answer {
        true => Some(call.adapter),
        false => adapters::answer_translator(&response, own).filter(|_| is_get),
    };
    let Some(adapter) = adapter else { return Ok(response) };
    let caller = Caller {
        agent: &call.to.agent,
        translation: translation(),
        method: &call.method,
        path: &call.path,
        spelled: call.to.target.path(),
        operation: &call.operation,
        profile: call.extensions.remove(),
        payload: &mut call.payload,
        extensions: &mut call.extensions,
    };
    adapter.translate_answer(response, caller).await
}

/// Puts a sidecar's own error in a form that this caller's library shows. That may change its
/// status, so it comes after the call has been counted.
pub fn word_refusal(call: &OutboundCall, mut response: Response<Body>) -> Response<Body> {
    let (fields, body, operation) = (&call.headers, call.payload.bytes(), &call.operation);
    adapters::word_refusal(call.adapter, &mut response, Refused { fields, body, operation });
    response
}
