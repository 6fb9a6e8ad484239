//! The steps that only WebSocket, gRPC, A2A and MCP calls take. Any other call passes with a few
//! look-ups, and the slow paths are boxed so that its future stays small.

use http::{
    HeaderValue, Method, Response, Uri,
    uri::{Authority, Scheme},
};

use super::{Outbound, OutboundCall, Upstream, a2a, mcp, websocket};
use crate::{
    adapters,
    protocol::{Problem, Protocol, headers},
    registry::Members,
    transport::Body,
};

/// What a call turned out to be, where that changes its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    WebSocket,
    Card,
    Mcp,
}

/// The address at which the caller reached this sidecar, kept in case a card must lead back to it.
pub struct Origin {
    is_tls: bool,
    authority: Option<Authority>,
    host: Option<HeaderValue>,
}

impl Origin {
    pub fn of(uri: &Uri, host: Option<HeaderValue>) -> Self {
        Self {
            is_tls: uri.scheme() == Some(&Scheme::HTTPS),
            authority: uri.authority().cloned(),
            host,
        }
    }

    fn url(&self, route: &str) -> String {
        let host = || self.host.as_ref()?.to_str().ok();
        let host = self.authority.as_ref().map(Authority::as_str).or_else(host);
        let scheme = if self.is_tls { "https" } else { "http" };
        format!("{scheme}://{}{route}", host.unwrap_or("localhost"))
    }
}

impl Outbound {
    /// After the body has been read, and before an instance is picked.
    pub(super) async fn adapt(
        &self,
        call: &mut OutboundCall,
        members: &Members<Upstream>,
    ) -> Result<(), Problem> {
        // Replicas may differ during a roll-out, but hardly in the protocol at a path.
        let profile = members.instances.first().and_then(|first| first.record.profile.as_deref());
        let profile =
            profile.filter(|profile| profile.listed().iter().any(|each| each.protocol.is_some()));
        let protocol = profile.and_then(|profile| profile.capability_at(&call.path)?.protocol);
        let is_card = match protocol {
            _ if call.kind == Kind::WebSocket => false,
            _ if a2a::is_public_card(call) => true,
            Some(Protocol::A2a) => Box::pin(self.prepare_a2a(call, members)).await,
            Some(Protocol::Mcp) if call.method == Method::POST => {
                mcp::name_tool(call);
                call.kind = Kind::Mcp;
                false
            }
            _ => false,
        };
        if is_card {
            a2a::ask_for_plain_card(call);
            call.kind = Kind::Card;
        }
        mcp::enter_session(call, members)
    }
}

/// Makes a peer's answer what the caller's protocol expects.
pub async fn adapt_answer(
    call: &mut OutboundCall,
    mut response: Response<Body>,
) -> Result<Response<Body>, Problem> {
    mcp::mark_session(response.headers_mut());
    match call.kind {
        Kind::WebSocket => Ok(websocket::complete(call, response)),
        Kind::Card => {
            let base = call.origin.url(&call.to.route);
            Box::pin(a2a::reroute_card(response, &call.to.agent, &base)).await
        }
        Kind::Plain | Kind::Mcp => Ok(response),
    }
}

/// The sidecar's own error, in a form that this caller's library shows.
pub fn refusal(call: &OutboundCall, problem: Problem) -> Response<Body> {
    let problem = mcp::explain(call, problem);
    let is_mcp_client = || {
        call.headers.contains_key(adapters::mcp::VERSION_HEADER)
            || (call.kind == Kind::Mcp
                && headers::has_token(&call.headers, &http::header::ACCEPT, "text/event-stream"))
    };
    if is_mcp_client() {
        return adapters::mcp::refusal(problem, call.payload.bytes().map_or(&[], |bytes| bytes));
    }
    problem.into_response()
}
