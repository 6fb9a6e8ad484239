//! The calling end of callbacks: permitting one with a call, and posting the results that this
//! agent owes. The queue is in the store, so any replica may post any of them.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use http::{HeaderValue, Method, Request, header};
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    Affinity, Destination, Outbound, OutboundCall, Upstream, chain::any_profile,
    options::settle_context,
};
use crate::{
    chain::Parent,
    protocol::{AgentName, Code, Problem, headers, stateful},
    registry::Members,
    store::{Answer, CallState, Callback, Due, Quota},
    transport::{Body, Budget},
};

/// How long the calling agent has to take a result.
const TIMEOUT: Duration = Duration::from_secs(30);

/// How long other replicas keep off a callback that is being posted.
const LEASE: Duration = Duration::from_secs(35);

/// The first and the longest pause between attempts.
const RETRY_WAITS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

/// How often the queue is read while it holds something, and while it is empty. The second is
/// how a replica learns of what a dead one left.
const LOOKS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));

/// Each holds a result of up to 1 MiB. The callers share them.
const AT_ONCE: usize = 32;

/// How much of the queue one look reads.
const PAGE: usize = 64;

/// After this long with no callback posted, callers that have their share make way for the others.
const MAKE_WAY_AFTER: Duration = Duration::from_millis(100);

impl Outbound {
    /// Lets the called agent post this call's result, if the call asks for that.
    pub(super) async fn permit_callback(
        &self,
        call: &mut OutboundCall,
        members: &Members<Upstream>,
    ) -> Result<(), Problem> {
        let Some(target) = stateful::callback_target(&call.headers)? else { return Ok(()) };
        if !self.serves && self.directory.agent(&self.name).await?.instances.is_empty() {
            let detail = format!(
                "{} has no instance to call back: set agent.port, or poll the answer's Location",
                self.name
            );
            return Err(Problem::refusal(Code::BadRequest, detail));
        }
        let mut permit = self.store.callback_permit(&call.to.agent, call.message.as_str(), target);
        if call.extensions.get::<Parent>().is_some_and(|parent| parent.delegation.is_some()) {
            settle_context(call, any_profile(members))?;
            permit = permit.in_context(call.context.id);
        }
        if permit.open().await? { Ok(()) } else { Err(Quota::Keys.exceeded(&self.name)) }
    }

    /// Posts callbacks as they fall due. After `stop` it posts those that are due once more.
    pub async fn post_callbacks(self: Arc<Self>, stop: CancellationToken) {
        let shared = self.store.id().is_some();
        let (mut posting, mut waiting, slots) = (JoinSet::new(), false, Budget::new(AT_ONCE));
        loop {
            let (last, mut in_the_way) = (stop.is_cancelled(), Vec::new());
            if let Ok((any, due)) = self.store.due_callbacks(PAGE).await {
                waiting = any;
                let hides_others = due.len() == PAGE;
                let callers = self.store.callback_callers(&due).await.unwrap_or_default();
                for (name, caller) in due.into_iter().zip(callers) {
                    let mut slot = slots.share(caller.as_ref().map_or("", AgentName::as_str));
                    if !slot.cover(1) {
                        in_the_way.extend(hides_others.then_some(name));
                    // Taken here, so that the next look no longer finds it due.
                    } else if let Ok(Some(due)) = self.store.take_callback(name, LEASE).await {
                        posting.spawn(self.clone().settle(due).map(|()| drop(slot)));
                    }
                }
            }
            if last {
                return drop(posting.join_all().await);
            }
            tokio::select! {
                () = self.store.callback_released() => waiting = true,
                Some(_) = posting.join_next() => {}
                () = sleep(MAKE_WAY_AFTER), if !in_the_way.is_empty() => {
                    self.store.postpone_callbacks(&in_the_way).await;
                }
                () = sleep(if waiting { LOOKS.0 } else { LOOKS.1 }), if waiting || shared => {}
                () = stop.cancelled() => {}
            }
            while posting.try_join_next().is_some() {}
        }
    }

    async fn settle(self: Arc<Self>, mut due: Due) {
        let callback = &due.callback;
        let answer = match due.state.take().unwrap_or(CallState::Unknown) {
            // This replica's clock is ahead of the store's.
            CallState::Running => return self.store.return_callback(&due, Some(LOOKS.0)).await,
            state => state.into_answer().unwrap_or_else(Answer::from),
        };
        let (result, why) = match self.post(callback, answer).await {
            Ok(status) if stateful::asks_to_repeat(status) => ("failed", status.to_string()),
            Ok(status) if status.is_success() => ("delivered", String::new()),
            Ok(status) => ("refused", status.to_string()),
            // A retry would outlast the stop, and set the runaway going again.
            Err(problem) if problem.code == Code::ContextStopped => {
                ("refused", problem.to_string())
            }
            Err(problem) => ("failed", problem.to_string()),
        };
        let help = "Attempts to post a result: delivered, refused for good, or failed and retried.";
        self.metrics.counter("reach_callbacks_total", help, &[("result", result)]).increment(1);
        if result == "refused" || (result == "failed" && due.attempt.is_power_of_two()) {
            let (caller, message_id) = (&callback.caller, &callback.message_id);
            tracing::warn!(%caller, message_id, attempt = due.attempt, result, why, "a callback was not taken");
        }
        let wait = (RETRY_WAITS.0 * (1 << due.attempt.saturating_sub(1).min(8))).min(RETRY_WAITS.1);
        self.store.return_callback(&due, (result == "failed").then_some(wait)).await;
    }

    async fn post(&self, callback: &Callback, answer: Answer) -> Result<http::StatusCode, Problem> {
        let damaged = |error: http::Error| Problem::refusal(Code::BadRequest, error.to_string());
        let mut request = Request::builder()
            .method(Method::POST)
            .header(headers::MESSAGE_ID, &callback.message_id)
            .header(headers::CONTEXT_ID, &callback.context_id);
        if let Some(parent) = &callback.traceparent {
            request = request.header(headers::TRACEPARENT, parent);
        }
        let (head, ()) = request.body(()).map_err(damaged)?.into_parts();
        let target = callback.target.parse().map_err(http::Error::from).map_err(damaged)?;
        let affinity = callback.instance.clone().map_or(Affinity::Any, Affinity::Prefer);
        let to = Destination { affinity, ..Destination::new(callback.caller.clone(), target) };
        let mut call = OutboundCall::read(head, to, &self.name, &self.limits)?;
        call.timeout = Some(TIMEOUT);
        call.headers.insert(headers::RESULT_STATUS, HeaderValue::from(answer.status.as_u16()));
        let carried = [
            header::CONTENT_TYPE,
            header::CONTENT_ENCODING,
            headers::ERROR,
            headers::SUSPICIOUS,
            headers::SESSION_ID,
            headers::TURN,
        ];
        for name in carried {
            call.headers.extend(answer.headers.get(&name).map(|value| (name, value.clone())));
        }
        Ok(self.carry(&mut call, Body::from(answer.body)).await?.status())
    }
}
