//! A verified request from a peer, on its way to the agent.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, Method, uri::PathAndQuery};
use tokio::time::Instant;

use super::{ActiveProfile, routing::Routing};
use crate::{
    adapters::{Adapter, Operation, Request},
    chain::Held,
    policy::{Attempt, Caller, Contract},
    protocol::{
        AgentName, Capability, ContextId, Idempotency, Intent, MessageId, Problem, RoutePath,
        delegation::Delegation, lineage::Position, stop::Initiator, vouched,
    },
    store::StoreError,
    transport::{OpenCall, Payload},
};

pub struct InboundCall {
    /// The TLS peer, which is also who signed.
    pub caller: AgentName,
    /// The claims of a token, if the caller is a configured gateway that vouches for them.
    pub claims: Option<serde_json::Map<String, serde_json::Value>>,
    pub position: Position,
    pub initiator: Initiator,
    /// The caller's delegation token, until it has been verified.
    pub token: Option<HeaderValue>,
    /// The same afterwards, until the agent is given its handle.
    pub held: Option<Arc<Held>>,
    pub delegation: Option<Arc<Delegation>>,
    /// It has a subject, and is in a server's session that the caller opened with none.
    pub is_in_callers_session: bool,
    pub grants: Grants,
    pub method: Method,
    /// Path and query, byte for byte as the agent will get them.
    pub target: PathAndQuery,
    pub path: RoutePath,
    pub headers: HeaderMap,
    pub payload: Payload,
    pub intent: Option<Intent>,
    pub context: ContextId,
    /// An exclusive call may be running in its context.
    pub may_be_locked: bool,
    pub message: MessageId,
    pub timeout: Duration,
    pub deadline: Instant,
    pub active: Arc<ActiveProfile>,
    pub adapter: &'static dyn Adapter,
    pub operation: Operation,
    pub routing: Routing,
    pub open: OpenCall,
}

/// The claims that the agent has granted a caller in its call's session.
#[derive(Default)]
pub struct Grants {
    pub held: Vec<String>,
    pub unread: Option<Box<StoreError>>,
}

impl Grants {
    /// A caller that is refused while its grants cannot be read may yet hold what it needs.
    pub fn excuse(&self, refusal: Problem) -> Problem {
        self.unread.as_deref().cloned().map_or(refusal, Problem::from)
    }
}

impl InboundCall {
    pub fn request(&self) -> Request<'_> {
        let Self { method, target, path, headers: fields, .. } = self;
        Request {
            method,
            target,
            path,
            fields,
            body: self.payload.bytes(),
            profile: &self.active.profile,
        }
    }

    pub fn capability(&self) -> Option<&Capability> {
        self.operation.capability(&self.active.profile)
    }

    /// That of the first reading which declares a key, if any does.
    pub fn idempotency(&self) -> Idempotency {
        let profile = &self.active.profile;
        if self.operation.unlisted_tool(profile).is_some() {
            return profile.idempotency_of(None);
        }
        let mut rules = self.capabilities().map(|each| profile.idempotency_of(Some(each)));
        rules
            .find(|rules| rules.key.is_some())
            .unwrap_or_else(|| profile.idempotency_of(self.capability()))
    }

    /// A tool has the same before and after it is listed.
    pub fn capability_name(&self) -> Option<&str> {
        self.operation.tool.as_deref().or_else(|| Some(&self.capability()?.name))
    }

    /// Every capability that the agent might take the call for.
    pub fn capabilities(&self) -> impl Iterator<Item = &Capability> {
        self.operation.capabilities(&self.active.profile)
    }

    /// What policy would judge, were the call one to `capability`.
    pub fn attempt_at<'c>(&'c self, capability: Option<&'c Capability>) -> Attempt<'c> {
        Attempt {
            caller: Caller {
                name: &self.caller,
                claims: self.claims.as_ref(),
                grants: &self.grants.held,
            },
            delegation: self.delegation.as_deref(),
            depth: self.position.depth(),
            capability,
            intent: self.intent,
            method: &self.method,
            path: &self.path,
            spelled: self.target.path(),
        }
    }

    /// The capability's compiled schemas, if it has any.
    pub fn contract(&self) -> Option<&Arc<Contract>> {
        self.active.contracts.get(self.capability()?)
    }

    /// Whether its subject is a token's, whose claims count here.
    pub fn is_for_user(&self) -> bool {
        self.delegation.as_deref().is_some_and(Delegation::is_for_user)
    }

    /// Whose sessions, message ids and results these are: the caller's, or those of one subject
    /// that it calls for. That only divides what is the caller's, so the claims need not count.
    pub fn scope(&self) -> String {
        let passed_on = self.delegation.as_deref().filter(|_| self.claims.is_none());
        match passed_on.and_then(|it| it.token_subject().zip(it.chain.first())) {
            Some(([issuer, subject], gateway)) => {
                serde_json::json!([self.caller, issuer, subject, gateway]).to_string()
            }
            None => self.direct_caller(),
        }
    }

    /// The calling agent, or one subject of the calling gateway. No agent's name begins as a JSON
    /// list does.
    pub fn direct_caller(&self) -> String {
        match self.claims.as_ref().and_then(vouched::subject) {
            Some([issuer, subject]) => {
                serde_json::json!([self.caller, issuer, subject]).to_string()
            }
            None => self.caller.to_string(),
        }
    }
}
