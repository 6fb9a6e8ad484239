//! All that the sidecar knows of the protocols that agents speak, a folder for each. The pipelines
//! name none of them: they [`classify`] a request, and then ask its [`Adapter`].

mod a2a;
mod adapter;
pub mod address;
mod canonical;
mod coding;
mod discovery;
mod events;
pub mod grpc;
mod http;
mod json;
mod jsonrpc;
mod mcp;
mod meaning;
mod observed;
mod operation;
mod resend;
pub mod rewrite;
pub mod session;
#[cfg(test)]
mod trial;
mod websocket;

use std::sync::Arc;

use ::http::{HeaderMap, HeaderName, HeaderValue, Method, Response, header};
use bytes::Bytes;
use http_body::Body as _;

pub use self::{
    adapter::{Adapter, AgentStatus, Caller, Conclusion, Refused},
    coding::accept_only_known,
    discovery::Discovered,
    events::Messages,
    mcp::Lister,
    observed::Observed,
    operation::{Cancel, Endpoint, Framing, Operation, References, Request},
    resend::Form,
};
use crate::{
    protocol::{AgentName, KeySource, Problem, Profile},
    transport::{Body, SMALL, offload},
};

/// The first that recognises a request carries it. Plain HTTP carries the rest.
static ADAPTERS: &[&dyn Adapter] = &[&websocket::WebSocket, &grpc::Grpc, &mcp::Mcp, &a2a::A2a];

/// Of a document that is looked into only because it might hold addresses. Cards run to a few KiB.
const LARGEST_UNEXPECTED: usize = 64 << 10;

pub static PLAIN: &dyn Adapter = &http::Http;

/// Fills in `operation`, which has been routed, and gives the adapter that carries it. Where
/// several recognise the request, a server might read it as any of theirs, so each has its say.
pub async fn classify(
    request: Request<'_>,
    profile: &Arc<Profile>,
    operation: &mut Operation,
) -> (&'static dyn Adapter, Result<(), Problem>) {
    let recognising = ADAPTERS.iter().filter(|adapter| adapter.recognises(request, operation));
    let adapters: Vec<_> = recognising.copied().collect();
    let Some(&carrier) = adapters.first() else {
        return (PLAIN, PLAIN.classify(request, operation));
    };
    let read = move |request: Request<'_>, operation: &mut Operation| {
        adapters.iter().try_for_each(|adapter| adapter.classify(request, operation))
    };
    let result = Box::pin(read_apart(request, profile, operation, read)).await;
    (if carrier.disowns(operation) { PLAIN } else { carrier }, result)
}

/// Gives a keyed call's `operation` its key. `source` is the one that the profile declares.
pub async fn derive_key(
    adapter: &'static dyn Adapter,
    request: Request<'_>,
    profile: &Arc<Profile>,
    operation: &mut Operation,
    source: Option<KeySource>,
) -> Result<(), Problem> {
    let read = move |request: Request<'_>, operation: &mut Operation| {
        meaning::derive_key(adapter, request, operation, source.as_ref())
    };
    read_apart(request, profile, operation, read).await
}

/// Calls `read`, off the data thread if the body is large.
async fn read_apart(
    request: Request<'_>,
    profile: &Arc<Profile>,
    operation: &mut Operation,
    read: impl FnOnce(Request<'_>, &mut Operation) -> Result<(), Problem> + Send + 'static,
) -> Result<(), Problem> {
    let Some(body) =
        request.body.filter(|body| coding::weight(request.fields, body) > SMALL).cloned()
    else {
        return read(request, operation);
    };
    let Request { method, target, path, fields, .. } = request;
    let head = (method.clone(), target.clone(), path.clone(), fields.clone(), profile.clone());
    let mut taken = std::mem::take(operation);
    let (taken, result) = offload(usize::MAX, move || {
        let (method, target, path, fields, profile) = &head;
        let request = Request { method, target, path, fields, body: Some(&body), profile };
        let result = read(request, &mut taken);
        (taken, result)
    })
    .await;
    *operation = taken;
    result
}

/// `None` for a body that is one document.
pub fn framing(method: &Method, fields: &HeaderMap) -> Option<Framing> {
    ADAPTERS.iter().find_map(|adapter| adapter.framing(method, fields))
}

/// See [`Adapter::carry_over`].
pub fn carry_over(method: &Method, fields: &mut HeaderMap) {
    ADAPTERS.iter().for_each(|adapter| adapter.carry_over(method, fields));
}

/// The one of `fields` that holds a server's session id.
pub fn session_header(fields: &HeaderMap) -> Option<HeaderName> {
    let mut names = ADAPTERS.iter().filter_map(|adapter| adapter.session_header());
    names.find(|name| fields.contains_key(name))
}

/// Whether an answer is a small JSON document that is known to end soon.
pub fn is_small_document(response: &Response<Body>) -> bool {
    let length = response.body().size_hint().exact();
    length.is_some_and(|length| length <= LARGEST_UNEXPECTED as u64)
        && rewrite::is_plain_json(response)
}

/// At the called agent: marks a small document that holds its addresses, so that the caller's
/// sidecar need look into no other.
pub async fn mark_addresses(response: &mut Response<Body>, agent: &AgentName, port: u16) {
    let Some(document) = rewrite::peek(response.body_mut(), LARGEST_UNEXPECTED).await else {
        return;
    };
    let own = address::Own(Some(port));
    if ADAPTERS.iter().any(|adapter| adapter.holds_addresses(&document, agent, own)) {
        address::Own::mark(port, response.headers_mut());
    }
}

/// See [`Adapter::recognises_answer`].
pub fn answer_translator(
    response: &Response<Body>,
    own: address::Own,
) -> Option<&'static dyn Adapter> {
    ADAPTERS.iter().copied().find(|adapter| adapter.recognises_answer(response, own))
}

/// Rewords a sidecar's error for the client that sent `refused` to `adapter`'s endpoint. Any other
/// response stays as it is.
pub fn word_refusal(
    adapter: &'static dyn Adapter,
    response: &mut Response<Body>,
    refused: Refused<'_>,
) {
    let Some(problem) = response.extensions().get::<Problem>() else { return };
    let client = ADAPTERS.iter().find(|adapter| adapter.is_client(refused.fields));
    let Some((status, body)) = client.unwrap_or(&adapter).word_refusal(problem, refused) else {
        return;
    };
    *response.status_mut() = status;
    *response.body_mut() = Bytes::from(body.to_string()).into();
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
}
