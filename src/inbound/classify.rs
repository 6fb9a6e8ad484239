//! Decides what a call is: its capability from the path, and the rest by its protocol's adapter.

use std::time::SystemTime;

use super::{ActiveProfile, Inbound, InboundCall};
use crate::{
    adapters::{self, Endpoint, address},
    protocol::{
        self, AgentName, Capability, Code, Intent, Problem, Profile, discovery, excerpt, headers,
        signature::Signed,
    },
};

/// How many paths a refusal lists.
const SHOWN: usize = 10;

impl Inbound {
    pub(super) async fn classify(&self, call: &mut InboundCall) -> Result<(), Problem> {
        let mut operation = adapters::Operation::default();
        let (request, profile) = (call.request(), &call.active.profile);
        let health = self.settings.agent.health.path.split('?').next().unwrap_or_default();
        operation.route(profile, &call.path, call.target.path());
        operation.route_page(request, health, Endpoint::Health);
        operation.route_page(request, discovery::PATH, Endpoint::Discovery);
        let (mut adapter, read) = adapters::classify(request, profile, &mut operation).await;
        read?;
        if operation.is_refused(profile) || operation.references.is_some() || call.is_for_user() {
            let ActiveProfile { observed, is_closed, .. } = &*call.active;
            let found = observed.reroute(request, &operation, &self.agent.client, !is_closed);
            if let Some(rerouted) = Box::pin(found).await {
                operation = rerouted;
                let read;
                (adapter, read) =
                    Box::pin(adapters::classify(request, profile, &mut operation)).await;
                read?;
            }
        }
        if operation.is_refused(profile) {
            let intent = call.intent.filter(|_| call.path.is_root());
            return Err(not_offered(&self.name, profile, call.target.path(), intent));
        }
        (call.adapter, call.operation) = (adapter, operation);
        self.correct_capability(call);
        address::request_arrives(&mut call.headers, self.agent.client.port());
        Ok(())
    }

    /// The caller's sidecar named the capability from a registry record that may be out of date.
    /// The agent is told the true one, under a new signature in case it verifies too.
    fn correct_capability(&self, call: &mut InboundCall) {
        let named = call.headers.get(headers::CAPABILITY).map(|name| name.as_bytes());
        if call.operation.endpoint == Endpoint::Unlisted
            || named == call.capability().map(|capability| capability.name.as_bytes())
        {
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
        let signature = self
            .identity
            .keys_for(&call.caller)
            .sign(signed, protocol::unix_seconds(SystemTime::now()));
        call.headers.insert(headers::SIGNATURE, signature);
    }
}

/// `intent` is given for a call to `/`, which it alone would have routed.
fn not_offered(name: &AgentName, profile: &Profile, path: &str, intent: Option<Intent>) -> Problem {
    let supported = discovery::supported_intents(profile);
    if let Some(intent) = intent.filter(|intent| !supported.contains(intent)) {
        let supported = Intent::list(&supported);
        let detail = format!("{name} does not take the intent {intent}; it takes: {supported}");
        return Problem::refusal(Code::IntentNotSupported, detail);
    }
    let paths: Vec<_> = profile.listed().iter().take(SHOWN).map(Capability::call_path).collect();
    let detail = format!(
        "{name} offers nothing at {}: call one of {paths:?}, or add the path to its capabilities",
        excerpt(path)
    );
    Problem::refusal(Code::CapabilityNotFound, detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_blames_the_intent_only_if_no_capability_takes_it() {
        let profile = r#"{"capabilities": [{"name": "quote", "intents": ["plan"]}]}"#;
        let (name, profile) = ("demo/a".parse().unwrap(), serde_json::from_str(profile).unwrap());
        let refusal = |intent| not_offered(&name, &profile, "/", intent);
        assert_eq!(refusal(Some(Intent::Execute)).code, Code::IntentNotSupported);
        for intent in [None, Some(Intent::Plan)] {
            assert_eq!(refusal(intent).code, Code::CapabilityNotFound);
            assert!(refusal(intent).detail.contains(r#"["/quote"]"#));
        }
    }
}
