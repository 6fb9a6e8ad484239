//! A verified request from a peer, on its way to the agent.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, Method, uri::PathAndQuery};
use tokio::time::Instant;

use super::{ActiveProfile, mcp::ToolCall};
use crate::{
    policy::Contract,
    protocol::{AgentName, Capability, ContextId, Intent, MessageId, Problem, RoutePath, vouched},
    transport::{OpenCall, Payload},
};

pub struct InboundCall {
    /// The TLS peer, which is also who signed.
    pub caller: AgentName,
    /// The claims of a token, if the caller is a configured gateway that vouches for them.
    pub claims: Option<serde_json::Map<String, serde_json::Value>>,
    pub method: Method,
    /// Path and query, byte for byte as the agent will get them.
    pub target: PathAndQuery,
    pub path: RoutePath,
    pub headers: HeaderMap,
    pub payload: Payload,
    pub intent: Option<Intent>,
    pub context: ContextId,
    pub message: MessageId,
    pub timeout: Duration,
    pub deadline: Instant,
    pub active: Arc<ActiveProfile>,
    pub endpoint: Endpoint,
    /// Set if the capability is an MCP tool.
    pub tool: Option<ToolCall>,
    /// Set for an A2A message. It stands for the body in a claim, since a resend's bytes may differ.
    pub a2a_digest: Option<String>,
    pub open: OpenCall,
}

/// What a call's path leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// A position in the profile's list.
    Capability(usize),
    Health,
    Discovery,
    /// An A2A agent card.
    Card,
    /// Any path of an agent that declares no capabilities.
    Open,
}

impl InboundCall {
    pub fn capability(&self) -> Option<&Capability> {
        match self.endpoint {
            Endpoint::Capability(index) => self.active.profile.listed().get(index),
            _ => None,
        }
    }

    /// The capability's compiled schemas, if it has any.
    pub fn contract(&self) -> Option<&Arc<Contract>> {
        self.active.contracts.get(self.capability()?)
    }

    /// Whose sessions, message ids and results these are: an agent's, or those of one subject of
    /// a gateway. No agent's name begins as a JSON list does.
    pub fn scope(&self) -> String {
        match self.claims.as_ref().and_then(vouched::subject) {
            Some([issuer, subject]) => {
                serde_json::json!([self.caller, issuer, subject]).to_string()
            }
            None => self.caller.to_string(),
        }
    }

    pub fn check_intent(&self) -> Result<(), Problem> {
        self.capability().map_or(Ok(()), |capability| capability.check_intent(self.intent))
    }
}
