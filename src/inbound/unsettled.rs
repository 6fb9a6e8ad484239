//! Keyed calls with no known outcome, for those who must deal with them. A caller sees and cancels
//! its own. The called agent's side sees them all, and alone can know how one ended.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use http::{Method, Response};
use serde_json::{Value, json};

use super::{Inbound, InboundCall};
use crate::{
    protocol::{
        Code, Problem, excerpt,
        stateful::{self, CallList},
    },
    store::{Selection, Unsettled},
    transport::{Body, json_response},
};

const MOST_LISTED: usize = 1000;

const COUNT_EVERY: Duration = Duration::from_secs(10);

impl Inbound {
    pub(super) async fn manage_calls(&self, call: &InboundCall) -> Result<Response<Body>, Problem> {
        let scope = call.scope();
        let is_own = scope == self.name.as_str();
        let visible = Selection { scope: (!is_own).then_some(&scope), id: None };
        let ran = match (&call.method, call.target.as_str()) {
            (&Method::GET, stateful::LIST_RUNNING) => return self.list(visible, true).await,
            (&Method::GET, stateful::LIST_UNKNOWN) => return self.list(visible, false).await,
            (&Method::DELETE, stateful::CALL_PATH) => None,
            (&Method::POST, _) if !is_own => {
                let detail = format!(
                    "only {} can know how its calls ended: settle this through its own sidecar",
                    self.name
                );
                return Err(Problem::refusal(Code::Forbidden, detail));
            }
            (&Method::POST, stateful::SETTLE_RAN) => Some(true),
            (&Method::POST, stateful::SETTLE_NOT_RUN) => Some(false),
            _ => {
                let detail = "this path is between sidecars: use /v1/calls";
                return Err(Problem::refusal(Code::BadRequest, detail));
            }
        };
        let id = call.message.as_str();
        let found = only(self.store.unsettled(Selection { id: Some(id), ..visible }).await?, id)?;
        let (event, state, done) = match ran {
            None => ("cancel", "cancelled", !found.is_running || self.store.cancel(&found).await?),
            Some(ran) => {
                may_settle(found.is_running, found.is_over(), ran, found.details.deadline_ms)?;
                (
                    "settle",
                    if ran { "ran" } else { "not_run" },
                    self.store.settle(&found, ran).await?,
                )
            }
        };
        if !done {
            return Err(missing(id));
        }
        self.audit(event, &found.name, &found.details, json!({"by": scope, "state": state})).await;
        Ok(json_response(&json!({"id": id, "state": state})))
    }

    async fn list(&self, visible: Selection<'_>, running: bool) -> Result<Response<Body>, Problem> {
        let mut found = self.store.unsettled(visible).await?;
        found.retain(|call| call.is_running == running);
        let calls = found.iter().take(MOST_LISTED).map(|call| describe(call, visible));
        Ok(json_response(&CallList {
            calls: calls.collect(),
            truncated: found.len() > MOST_LISTED,
        }))
    }

    /// Keeps the gauge current. It is read from the store, since a sidecar that died counts nothing.
    pub async fn count_unknown(self: Arc<Self>) {
        let help =
            "Keyed calls to this agent whose outcome is unknown, and which nobody has settled.";
        let gauge = self.metrics.gauge("reach_unknown_outcomes", help, &[]);
        loop {
            tokio::time::sleep(COUNT_EVERY).await;
            // That the store is away is logged by whatever needs it.
            if let Ok(calls) = self.store.unsettled(Selection::default()).await {
                let unknown = calls.iter().filter(|call| !call.is_running).count();
                gauge.set(unknown as f64);
            }
        }
    }
}

/// Callers choose their own ids, so the called agent knows a call by its record's name.
fn describe(call: &Unsettled, visible: Selection<'_>) -> Value {
    let details = &call.details;
    json!({
        "id": if visible.scope.is_some() { &details.message_id } else { &call.name },
        "state": if call.is_running { "running" } else { "unknown" },
        "caller": details.scope,
        "message_id": details.message_id,
        "capability": details.capability,
        "instance": details.instance,
        "trace_id": details.trace_id,
        "started_at": time(details.started_ms),
        "deadline": time(details.deadline_ms),
    })
}

fn only(mut found: Vec<Unsettled>, id: &str) -> Result<Unsettled, Problem> {
    if found.iter().any(|call| call.name == id) {
        found.retain(|call| call.name == id);
    }
    if found.len() > 1 {
        let detail = format!(
            "several calls have the message id {}: give the id that `reach calls list` shows beside the called agent",
            excerpt(id)
        );
        return Err(Problem::refusal(Code::BadRequest, detail));
    }
    found.pop().ok_or_else(|| missing(id))
}

fn missing(id: &str) -> Problem {
    let detail = format!(
        "no call {} is running or unknown: it has ended, was settled, or had no key",
        excerpt(id)
    );
    Problem::refusal(Code::NotFound, detail)
}

/// An owner that is only frozen may yet wake and deliver, so a key is freed only once it cannot.
fn may_settle(is_running: bool, is_over: bool, ran: bool, deadline_ms: u64) -> Result<(), Problem> {
    let detail = match (is_running, is_over || ran) {
        (false, true) => return Ok(()),
        (true, _) => "the call is still running: wait for its end, or cancel it".to_owned(),
        (false, false) => format!(
            "the call's sidecar may be frozen, and could still deliver it: settle it as not run after its deadline, {}",
            time(deadline_ms)
        ),
    };
    Err(Problem::refusal(Code::ContextLocked, detail))
}

fn time(unix_ms: u64) -> String {
    // The formatter fails past the year 9999.
    let time = UNIX_EPOCH + Duration::from_millis(unix_ms.min(1 << 47));
    humantime::format_rfc3339_millis(time).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_freed_only_once_nobody_can_deliver_its_call() {
        let allowed =
            |is_running, is_over, ran| may_settle(is_running, is_over, ran, u64::MAX).is_ok();
        assert!(allowed(false, true, false) && allowed(false, false, true));
        assert!(!allowed(false, false, false) && !allowed(true, false, true));
    }
}
