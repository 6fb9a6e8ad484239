//! A caller's share of a session: its id, and the instance that its turns prefer.
//!
//! The instance of the last turn is an affinity entry in the caller's store. Without one the session's id
//! decides, so replicas of a caller that share no store still choose alike.

use std::time::Duration;

use http::Response;

use super::{Affinity, Outbound, OutboundCall, Upstream, canary::Lot, pick::Instance};
use crate::{
    protocol::{Delivered, SessionId, State, headers, stateful},
    registry::{Members, Record},
    store::{self, TurnState},
    transport::Body,
};

/// Outlasts an idle session, and the longest turn before it.
const AFFINITY_LIFE: Duration = Duration::from_secs(45 * 60);

/// In a call's extensions: the instance that the store has for its session.
#[derive(Clone)]
struct LastInstance(String);

impl Outbound {
    pub(super) async fn join_session(&self, call: &mut OutboundCall, members: &Members<Upstream>) {
        let Some(mut id) = session(call) else { return };
        if id.asks_for_new() {
            // From the message id, so that a resend opens the same session.
            let parts = [self.name.as_str(), call.to.agent.as_str(), call.message.as_str()];
            id = SessionId::of_digest(&store::digest(&parts));
            call.headers.insert(headers::SESSION_ID, id.header());
        }
        if !matches!(call.to.affinity, Affinity::Any) {
            return;
        }
        let name = entry_name(call, &id);
        let last = self.store.renew_affinity(&name, AFFINITY_LIFE).await.unwrap_or_default();
        let group = Lot::of_digest(&store::digest(&[id.as_str()])).group(&members.canaries);
        let ready =
            members.instances.iter().filter(|it| !it.last_resort && takes_sessions(&it.record));
        // Where the lot fell on canaries that are all away, the session goes to the others.
        let ready = ready.filter(|it| it.record.canary.is_none() || it.record.canary == group);
        let rank = |it: &&Instance| {
            (it.record.canary == group, store::digest(&[id.as_str(), &it.record.instance_id]))
        };
        let known = |id: &&String| members.instances.iter().any(|i| i.record.instance_id == **id);
        let drawn = || ready.max_by_key(rank).map(|instance| &instance.record.instance_id);
        if let Some(instance) = last.as_ref().filter(known).or_else(drawn) {
            call.to.affinity = Affinity::Prefer(instance.clone());
        }
        if let Some(last) = last {
            call.extensions.insert(LastInstance(last));
        }
    }

    /// Tells the caller its session's id, and remembers where the turn went.
    pub(super) async fn end_turn(&self, call: &OutboundCall, response: &mut Response<Body>) {
        let Some(id) = session(call).filter(|id| !id.asks_for_new()) else { return };
        let fields = response.headers_mut();
        fields.entry(headers::SESSION_ID).or_insert(id.header());
        if stateful::is_lookup(&call.path) {
            return;
        }
        let state = match (fields.contains_key(headers::ERROR), call.delivered) {
            (false, _) => TurnState::Answered,
            (true, Delivered::No) => TurnState::NotDelivered,
            (true, _) => TurnState::Interrupted,
        };
        let help = "Turns that this agent took in others' sessions, by how they ended.";
        for each in TurnState::ENDINGS {
            let labels = [("state", each.as_str())];
            let turns = self.metrics.counter("reach_session_calls_total", help, &labels);
            turns.increment((each == state).into());
        }
        let last = call.extensions.get().map(|LastInstance(instance)| instance.as_str());
        // Any replica may replay an answer, so that tells nothing of where the session lives.
        if let Some(instance) = headers::text(fields, &headers::INSTANCE)
            && state == TurnState::Answered
            && !fields.contains_key(headers::REPLAYED)
            && last != Some(instance)
        {
            // A failure is logged where it happens, and costs only affinity.
            let _ = self.store.set_affinity(&entry_name(call, &id), instance, AFFINITY_LIFE).await;
        }
    }
}

/// A modest backlog comes and goes, and must not make callers draw differently.
fn takes_sessions(record: &Record) -> bool {
    let is_fit =
        record.state == State::Ready || (record.state == State::Degraded && record.keeps_sessions);
    is_fit && record.ejected.is_none()
}

fn session(call: &OutboundCall) -> Option<SessionId> {
    headers::parse(&call.headers, &headers::SESSION_ID).ok()?
}

fn entry_name<'c>(call: &'c OutboundCall, id: &'c SessionId) -> [&'c str; 3] {
    ["session", call.to.agent.as_str(), id.as_str()]
}
