//! The called side of MCP: each tool is a capability, and the body says which one a call is. A
//! session belongs to whoever opened it.

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response};

use super::{Inbound, InboundCall, call::Endpoint};
use crate::{
    adapters::mcp::{self, Failure, Message, session},
    protocol::{Capability, Code, Delivered, Problem, Protocol, excerpt, headers},
    transport::{Body, json_response},
};

/// How a call reaches its tool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolCall {
    /// The caller speaks MCP, and its message is passed on.
    Rpc,
    /// The caller named the capability and sent only arguments, so the sidecar speaks MCP for it.
    Bare,
}

impl Inbound {
    /// Narrows a call to the MCP endpoint down to its tool. A tool that is not listed is refused,
    /// since a server might take an unknown spelling for a tool that policy denies.
    pub(super) fn route_to_tool(&self, call: &mut InboundCall) -> Result<(), Problem> {
        // A server that is mounted at the path also answers below it.
        let is_below =
            self.mcp_path.as_ref().is_some_and(|path| !path.is_root() && call.path.is_within(path));
        if !is_below && call.capability().is_none_or(|at| at.protocol != Some(Protocol::Mcp)) {
            return Ok(());
        }
        let (profile, body) = (&call.active.profile, call.payload.bytes().map(|bytes| &bytes[..]));
        let named = headers::text(&call.headers, &headers::CAPABILITY);
        let bare = named.and_then(|name| profile.tool_index(name));
        let (index, how) = match bare
            .filter(|_| call.method == Method::POST && body.is_some_and(mcp::is_bare))
        {
            Some(index) => (index, ToolCall::Bare),
            None => match mcp::judge(&call.headers, body)? {
                Message::Other => return Ok(()),
                Message::ToolCall(name) => {
                    (profile.tool_index(&name).ok_or_else(|| self.no_tool(&name))?, ToolCall::Rpc)
                }
            },
        };
        (call.endpoint, call.tool) = (Endpoint::Capability(index), Some(how));
        Ok(())
    }

    /// Gives the server back its own session id, if the session is this caller's.
    pub(super) fn enter_mcp_session(&self, call: &mut InboundCall) -> Result<(), Problem> {
        let Some(sealed) = call.headers.get(session::HEADER) else { return Ok(()) };
        match self.seal.open(&call.scope(), sealed) {
            Some(id) => drop(call.headers.insert(session::HEADER, id)),
            // An MCP server may have copied the header into a call to an agent that is none.
            None if self.mcp_path.is_none() => drop(call.headers.remove(session::HEADER)),
            None => {
                let detail =
                    format!("{} has no such MCP session of yours: open a new one", self.name);
                return Err(Problem::refusal(Code::NotFound, detail));
            }
        }
        Ok(())
    }

    pub(super) fn seal_mcp_session(&self, call: &InboundCall, response: &mut HeaderMap) {
        let seal = |id: &http::HeaderValue| self.seal.close(&call.scope(), id.as_bytes());
        if let Some(sealed) = response.get(session::HEADER).and_then(seal) {
            response.insert(session::HEADER, sealed);
        }
    }

    /// Calls a tool with bare arguments, and answers with its result.
    pub(super) async fn call_tool(
        &self,
        tool: &Capability,
        request: Request<Body>,
    ) -> Result<Response<Body>, Problem> {
        let (head, body) = request.into_parts();
        // Routing has read it, so it is in memory.
        let arguments = body.bytes(usize::MAX).await.unwrap_or_default();
        let arguments = if arguments.is_empty() { b"{}" } else { &arguments[..] };
        let arguments = serde_json::from_slice(arguments).map_err(|error| {
            Problem::refusal(
                Code::BadRequest,
                format!("send a tool's arguments as a JSON object: {error}"),
            )
        })?;
        match mcp::call_tool(&self.agent.client, tool, arguments, head.headers).await {
            Ok(result) => Ok(json_response(&result)),
            Err(Failure::Send(error)) => Err(self.undelivered(error)),
            Err(failure) => {
                let detail = format!("the tool {} of {} failed: {failure}", tool.name, self.name);
                Err(Problem::new(Code::AgentFailed, detail).with_delivered(Delivered::Yes))
            }
        }
    }

    fn no_tool(&self, name: &str) -> Problem {
        let detail = format!(
            "{} lists no tool {}: see GET /v1/agents, or declare it in the profile with protocol: mcp-tool",
            self.name,
            excerpt(name)
        );
        Problem::refusal(Code::CapabilityNotFound, detail)
    }
}

/// The arguments of a JSON-RPC tool call, if the profile has a schema of its own for them. The
/// server's schema is left to the server, which may well coerce what does not fit.
pub fn arguments_to_check(call: &InboundCall) -> Option<Bytes> {
    call.capability().filter(|tool| !tool.schema_is_advisory)?;
    Some(mcp::arguments(call.payload.bytes()?))
}
