//! Hands a call to the agent, and makes its answer fit to leave.

use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use tokio::time::Instant;

use super::{Inbound, InboundCall, call::Endpoint, mcp::ToolCall, websocket};
use crate::{
    protocol::{Code, Delivered, Intent, Problem, Profile, TraceId, copied, discovery, headers},
    transport::{Body, Payload, SendError, json_response},
};

impl Inbound {
    /// It has no time-out of its own. The call stays open until the answer's body is dropped.
    pub(super) async fn deliver(&self, mut call: InboundCall) -> Result<Response<Body>, Problem> {
        let mut request = request_for_agent(&mut call);
        if let Some(tool) = call.capability().filter(|_| call.tool == Some(ToolCall::Bare)) {
            return Box::pin(self.call_tool(tool, request)).await;
        }
        let frames = websocket::open(&mut request);
        let mut response =
            self.agent.client.send(request).await.map_err(|error| self.undelivered(error))?;
        let fields = response.headers_mut();
        headers::strip_hop_by_hop(fields);
        headers::remove_where(fields, |name| {
            headers::is_reserved(name) && name != headers::SUPPORTED_INTENTS
        });
        relative_location(fields, self.agent.client.port());
        self.seal_mcp_session(&call, fields);
        if call.a2a_digest.is_some() {
            response = self.own_task(&call, response);
        }
        if let Some(frames) = frames {
            websocket::complete(&mut response, frames);
        }
        if matches!(call.endpoint, Endpoint::Health | Endpoint::Discovery) {
            describe(&mut response, call.endpoint, &call.active.profile);
        }
        Ok(response.map(|body| body.holding(call.open)))
    }

    pub(super) fn undelivered(&self, error: SendError) -> Problem {
        let (name, port) = (&self.name, self.agent.client.port());
        match error {
            SendError::Lost(error) => Problem::new(
                Code::AgentFailed,
                format!(
                    "{name} closed the connection without an answer, and the call may have run: {error}; see its log"
                ),
            ),
            error => Problem::refusal(
                Code::Unavailable,
                format!(
                    "{name} is not answering on its port {port}: {error}; check that the agent is running"
                ),
            ),
        }
    }
}

fn request_for_agent(call: &mut InboundCall) -> Request<Body> {
    let mut fields = std::mem::take(&mut call.headers);
    let given = fields.remove(headers::TRACE_ID);
    let trace = TraceId::join(&mut fields, given.as_ref());
    fields.insert(headers::TRACE_ID, trace.header());
    let left = call.deadline.saturating_duration_since(Instant::now());
    fields.insert(headers::TIMEOUT_MS, (left.as_millis() as u64).max(1).into());
    if let Payload::Buffered { bytes, trailers: None } = &call.payload
        && !bytes.is_empty()
    {
        // Many small servers cannot read a chunked request.
        fields.insert(header::CONTENT_LENGTH, bytes.len().into());
    }
    copied::mark(&mut fields);
    if call.active.legacy_headers {
        headers::add_legacy_spellings(&mut fields);
    }
    let mut request = Request::new(call.payload.take());
    *request.method_mut() = call.method.clone();
    *request.uri_mut() = call.target.clone().into();
    *request.headers_mut() = fields;
    request
}

/// Cuts a `Location` on the agent's own address down to its path, for the caller's sidecar to route.
fn relative_location(fields: &mut HeaderMap, port: u16) {
    let Some(location) = headers::text(fields, &header::LOCATION) else { return };
    let rest = location
        .strip_prefix("http://")
        .or_else(|| location.strip_prefix("//"))
        .unwrap_or_default();
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let host = authority.strip_suffix(&format!(":{port}")).unwrap_or_default();
    if (headers::is_loopback_host(host) || matches!(host, "0.0.0.0" | "[::]"))
        && let Ok(path) = HeaderValue::try_from(format!("/{}", path.trim_start_matches('/')))
    {
        fields.insert(header::LOCATION, path);
    }
}

/// Speaks for an agent that does not describe itself.
fn describe(response: &mut Response<Body>, endpoint: Endpoint, profile: &Profile) {
    let lacks_page = matches!(
        response.status(),
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED
    );
    if endpoint == Endpoint::Discovery && lacks_page {
        *response = json_response(&discovery::Document::describing(profile));
    }
    if let Ok(intents) = Intent::list(&discovery::supported_intents(profile)).try_into() {
        response.headers_mut().entry(headers::SUPPORTED_INTENTS).or_insert(intents);
    }
}
