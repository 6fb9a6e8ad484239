//! Decides whether a call is keyed, and under which names the store is to know it.
//!
//! A key that the profile declares decides what is a duplicate. The message id is still recorded
//! beside it, as it came, since polling, callbacks and older sidecars know a call by nothing else.

use http::{HeaderMap, Method, header};

use super::{Inbound, InboundCall};
use crate::{
    adapters::{self, Operation},
    protocol::{
        Code, Idempotency, Intent, KeyScope, KeySource, MessageId, Problem, headers,
        stateful::{self, unquoted},
    },
    store::{self, Details, RecordKey},
};

/// Which of a call's names count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Keyed {
    by_id: bool,
    /// By a key that belongs to its capability.
    by_declared: bool,
}

pub struct Keys {
    /// The one that decides.
    pub main: RecordKey,
    /// The message id's, if that is another.
    pub id: Option<RecordKey>,
    /// A declared key also decides that a call is new whose id was used before.
    pub is_declared: bool,
}

impl Inbound {
    pub(super) async fn derive_key(&self, call: &mut InboundCall) -> Result<(), Problem> {
        let rules = call.idempotency();
        let keyed = Keyed::of(call, &rules)?;
        if keyed == Keyed::default() && !self.runs_once(call) {
            return Ok(());
        }
        let (mut operation, source) =
            (std::mem::take(&mut call.operation), rules.key.filter(|_| keyed.by_declared));
        let (request, profile) = (call.request(), &call.active.profile);
        let found =
            Box::pin(adapters::derive_key(call.adapter, request, profile, &mut operation, source))
                .await;
        call.operation = operation;
        found
    }

    /// Whether `execute_once` applies.
    pub(super) fn runs_once(&self, call: &InboundCall) -> bool {
        call.intent == Some(Intent::Execute)
            && (self.settings.context.execute_once || call.capabilities().any(|c| c.execute_once))
    }

    /// `None` for a call that is not keyed.
    pub(super) fn keys(
        &self,
        call: &InboundCall,
        rules: &Idempotency,
    ) -> Result<Option<Keys>, Problem> {
        let Some(key) = &call.operation.key else { return Ok(None) };
        let (keyed, scope, id) = (Keyed::of(call, rules)?, call.scope(), call.message.as_str());
        let capability = call.capability_name().map(str::to_owned);
        let meaning = |intent: Option<Intent>| {
            store::digest(&[&key.fingerprint, intent.map_or("", Intent::as_str)])
        };
        // A plan or a validation is the same only as its exact repeat, and uses up no declared key.
        let rehearsal = call.intent.filter(|intent| !intent.has_side_effect());
        let by_id = RecordKey {
            name: RecordKey::name_of(&scope, id),
            meaning: stored(meaning(call.intent)),
            fingerprint: format_1_fingerprint(call, key.format_1.as_deref()),
            holder: keyed.by_declared.then(|| holder(&scope, &call.headers)),
            target: call.target.to_string(),
            within: rules.within.unwrap_or(Idempotency::WITHIN),
            keep_answer: rules.keep_answer.unwrap_or(Idempotency::KEEP_ANSWER),
            details: None,
        };
        let name = if keyed.by_declared {
            let whose = if rules.scope == Some(KeyScope::Agent) { "" } else { &scope };
            let value = key.declared.as_deref().unwrap_or(unquoted(id));
            let rehearsed = rehearsal.map_or(String::new(), |_| meaning(rehearsal));
            store::digest(&[whose, capability.as_deref().unwrap_or_default(), &rehearsed, value])
        } else if keyed.by_id {
            RecordKey::name_of(&scope, unquoted(id))
        } else {
            // Its id is to be ignored, and `execute_once` needs a record all the same.
            RecordKey::name_of(&scope, MessageId::generate().as_str())
        };
        let has_two = keyed.by_id && name != by_id.name;
        let details = Details {
            message_id: id.to_owned(),
            trace_id: headers::text(&call.headers, &headers::TRACEPARENT)
                .and_then(|parent| Some(parent.get(3..35)?.to_owned())),
            instance: self.settings.agent.instance.clone(),
            id_record: has_two.then(|| by_id.name.clone()),
            scope,
            capability,
            ..Details::default()
        };
        let (within, meaning) = match keyed.by_declared {
            true => (rules.key_life(), meaning(rehearsal)),
            false => (by_id.within, meaning(call.intent)),
        };
        let (meaning, details) = (stored(meaning), Some(details));
        let mut main = RecordKey { name, within, meaning, details, ..by_id.clone() };
        if keyed.by_declared {
            // No older sidecar knows this record's name.
            main.fingerprint.clear();
        }
        Ok(Some(Keys { main, id: has_two.then_some(by_id), is_declared: keyed.by_declared }))
    }
}

impl Keyed {
    fn of(call: &InboundCall, rules: &Idempotency) -> Result<Self, Problem> {
        Self::decide(
            rules,
            &call.operation,
            &call.method,
            call.intent,
            &call.message,
            &call.headers,
        )
    }

    fn decide(
        rules: &Idempotency,
        operation: &Operation,
        method: &Method,
        intent: Option<Intent>,
        id: &MessageId,
        fields: &HeaderMap,
    ) -> Result<Self, Problem> {
        let by_id = stateful::records_id(intent, id, fields);
        let by_declared = match &rules.key {
            // The result of a call that does not wait for it can be found by its id alone.
            Some(KeySource::None) => {
                return Ok(Self { by_id: stateful::is_deferred(fields), by_declared: false });
            }
            _ if !operation.has_side_effect(method) => false,
            Some(KeySource::Header) if id.is_generated() => {
                let detail = "this capability needs a message id: send an Idempotency-Key header, the same on every try";
                return Err(Problem::refusal(Code::IdempotencyKeyRequired, detail));
            }
            Some(_) if operation.arguments.is_some() && operation.request_id.is_none() => {
                let detail = "a tool call with no JSON-RPC id gets no result, and could not be resent: give it one";
                return Err(Problem::refusal(Code::BadRequest, detail));
            }
            Some(_) => true,
            None => rules.scope == Some(KeyScope::Agent) && !id.is_generated(),
        };
        Ok(Self { by_id, by_declared })
    }
}

/// A meaning is only ever compared with that of another call with the same key, so 48 bits do.
fn stored(mut meaning: String) -> String {
    meaning.truncate(12);
    meaning
}

/// Who may have the answer: this caller, with these credentials.
fn holder(scope: &str, fields: &HeaderMap) -> String {
    let values = [header::AUTHORIZATION, header::COOKIE].map(|name| {
        fields.get_all(name).iter().map(|value| hex::encode(value) + " ").collect::<String>()
    });
    store::digest(&[scope, &values[0], &values[1]])[..32].to_owned()
}

/// What an older sidecar requires to be the same in a resend.
fn format_1_fingerprint(call: &InboundCall, body: Option<&str>) -> String {
    let body = body.or(headers::text(&call.headers, &headers::BODY_HASH)).unwrap_or_default();
    let intent = call.intent.map_or("", Intent::as_str);
    let tool = call.operation.tool.as_deref().unwrap_or_default();
    store::digest(&[call.method.as_str(), call.target.as_str(), intent, tool, body])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_declared_key_applies_to_side_effects_and_leaves_the_id_recorded() {
        let (neither, id, declared, both) =
            ((false, false), (true, false), (false, true), (true, true));
        for (rules, method, message, expected) in [
            (json!({}), Method::POST, "auto_1", Some(neither)),
            (json!({}), Method::GET, "m", Some(id)),
            (json!({"key": "arguments"}), Method::POST, "auto_1", Some(declared)),
            (json!({"key": "arguments"}), Method::GET, "auto_1", Some(neither)),
            (json!({"key": ["/order"]}), Method::DELETE, "m", Some(both)),
            (json!({"key": "header"}), Method::POST, "auto_1", None),
            (json!({"key": "header"}), Method::GET, "auto_1", Some(neither)),
            (json!({"key": "none"}), Method::POST, "m", Some(neither)),
            (json!({"scope": "agent"}), Method::POST, "m", Some(both)),
            (json!({"scope": "agent"}), Method::POST, "auto_1", Some(neither)),
        ] {
            let (read, message) =
                (serde_json::from_value(rules.clone()).unwrap(), message.parse().unwrap());
            let keyed = Keyed::decide(
                &read,
                &Operation::default(),
                &method,
                None,
                &message,
                &HeaderMap::new(),
            );
            assert_eq!(
                keyed.ok().map(|keyed| (keyed.by_id, keyed.by_declared)),
                expected,
                "{rules} {method}"
            );
        }
    }
}
