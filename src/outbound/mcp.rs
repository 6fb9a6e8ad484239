//! A caller's share of MCP: sessions stay with the replica that opened them, and a tool call is
//! sent on that tool's terms.

use http::{HeaderMap, HeaderValue};

use super::{Affinity, OutboundCall, Upstream};
use crate::{
    adapters::mcp::{self, Message, session},
    protocol::{Capability, Code, Delivered, Problem, Profile, Protocol, excerpt, headers},
    registry::Members,
};

/// Names the tool, so that its effect and time-out apply. The receiver judges the body again.
pub fn name_tool(call: &mut OutboundCall) {
    let body = call.payload.bytes().map(|bytes| &bytes[..]);
    let is_named = call.capability.is_some() && body.is_some_and(mcp::is_bare);
    if !is_named && let Ok(Message::ToolCall(name)) = mcp::judge(&call.headers, body) {
        call.capability = HeaderValue::try_from(name).ok();
    }
}

/// The tool that a call names, if `endpoint` is where the agent's tools are.
pub fn tool_at<'p>(
    endpoint: &Capability,
    profile: Option<&'p Profile>,
    call: &OutboundCall,
) -> Option<&'p Capability> {
    let profile = profile.filter(|_| endpoint.protocol == Some(Protocol::Mcp))?;
    profile.listed().get(profile.tool_index(call.capability.as_ref()?.to_str().ok()?)?)
}

/// Holds a call to its session's replica, whose sidecar gets back the id that it gave.
pub fn enter_session(call: &mut OutboundCall, members: &Members<Upstream>) -> Result<(), Problem> {
    let Some((owner, id)) = call.headers.get(session::HEADER).and_then(session::unwrap) else {
        return Ok(());
    };
    if !members.instances.iter().any(|instance| instance.record.instance_id == owner) {
        return Err(session_over(&owner));
    }
    call.headers.insert(session::HEADER, id);
    call.to.affinity = Affinity::Only(vec![owner]);
    Ok(())
}

pub fn mark_session(response: &mut HeaderMap) {
    let wrap = |id| session::wrap(headers::text(response, &headers::INSTANCE)?, id);
    if let Some(wrapped) = response.get(session::HEADER).and_then(wrap) {
        response.insert(session::HEADER, wrapped);
    }
}

/// To an MCP client, 404 means that it should open a new session.
pub fn explain(call: &OutboundCall, problem: Problem) -> Problem {
    match (&call.to.affinity, problem.code, call.delivered) {
        (Affinity::Only(owner), Code::Unavailable, Delivered::No)
            if call.headers.contains_key(session::HEADER) =>
        {
            session_over(&owner.concat())
        }
        _ => problem,
    }
}

fn session_over(owner: &str) -> Problem {
    let detail = format!("this MCP session's instance {} is gone: open a new one", excerpt(owner));
    Problem::refusal(Code::NotFound, detail)
}
