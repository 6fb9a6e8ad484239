//! Decides which capability a call is, from its path; for an MCP tool, from its body too.

use std::time::SystemTime;

use http::Method;

use super::{Inbound, InboundCall, call::Endpoint};
use crate::adapters::a2a::card;
use crate::protocol::{
    self, Capability, Code, Problem, Profile, discovery, excerpt, headers, signature::Signed,
};

/// How many paths a refusal lists.
const SHOWN: usize = 10;

impl Inbound {
    pub(super) fn route(&self, call: &mut InboundCall) -> Result<(), Problem> {
        let profile = &call.active.profile;
        let reads = matches!(call.method, Method::GET | Method::HEAD);
        let found = profile.capability_index_at(&call.path);
        // A subtree such as `/*` does not swallow the pages that every caller may read.
        let declared = found.is_some_and(|index| !profile.listed()[index].is_subtree());
        call.endpoint = match found {
            _ if reads && !declared && call.path == self.health_path => Endpoint::Health,
            _ if reads && !declared && call.path.as_str() == discovery::PATH => Endpoint::Discovery,
            _ if reads && !declared && card::PATHS.contains(&call.path.as_str()) => Endpoint::Card,
            Some(index) => Endpoint::Capability(index),
            None if profile.capabilities.is_none() => return Ok(()),
            None => return Err(self.not_offered(profile, call)),
        };
        self.route_to_tool(call)?;
        self.correct_capability(call);
        Ok(())
    }

    /// The caller's sidecar named the capability from a registry record that may be out of date.
    /// The agent is told the true one, under a new signature in case it verifies too.
    fn correct_capability(&self, call: &mut InboundCall) {
        let named = call.headers.get(headers::CAPABILITY).map(|name| name.as_bytes());
        if named == call.capability().map(|capability| capability.name.as_bytes()) {
            return;
        }
        match call.capability().and_then(Capability::header) {
            Some(name) => call.headers.insert(headers::CAPABILITY, name),
            None => call.headers.remove(headers::CAPABILITY),
        };
        self.sign_again(call);
    }

    /// Renews the signature after this sidecar has changed a signed header.
    pub(super) fn sign_again(&self, call: &mut InboundCall) {
        let signed =
            Signed { method: &call.method, target: call.target.as_str(), headers: &call.headers };
        let signature =
            self.identity.keys().sign(signed, protocol::unix_seconds(SystemTime::now()));
        call.headers.insert(headers::SIGNATURE, signature);
    }

    fn not_offered(&self, profile: &Profile, call: &InboundCall) -> Problem {
        if let Some(intent) = call.intent.filter(|_| call.path.is_root()) {
            let supported = discovery::supported_intents(profile);
            if !supported.contains(&intent) {
                let supported = protocol::Intent::list(&supported);
                let detail = format!(
                    "{} does not take the intent {intent}; it takes: {supported}",
                    self.name
                );
                return Problem::refusal(Code::IntentNotSupported, detail);
            }
        }
        let paths: Vec<_> =
            profile.listed().iter().take(SHOWN).map(Capability::call_path).collect();
        let detail = format!(
            "{} offers nothing at {}: call one of {paths:?}, or add the path to its capabilities",
            self.name,
            excerpt(call.target.path())
        );
        Problem::refusal(Code::CapabilityNotFound, detail)
    }
}
