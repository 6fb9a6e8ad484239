//! Asks the store whether a call may run, and answers a duplicate from what the first one left.
//!
//! Such a call has a task of its own. Its caller may leave at any moment, but a claim that has been
//! made must be settled.

use std::{
    sync::{Arc, Once},
    time::Duration,
};

use bytes::Bytes;
use http::Response;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Inbound, InboundCall, lookup, run::Run};
use crate::{
    adapters,
    protocol::{Code, Delivered, Intent, Problem, SessionId, excerpt, headers, stateful, timeout},
    store::{self, Admission, CallState, Callback, Entry, Reservation, Turn},
    transport::{Body, offload},
};

/// The first and the longest pause between a waiting duplicate's looks at the store.
const LOOKS: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(250));

/// How long an async duplicate waits before it is told to poll. A claim whose call was not
/// delivered is usually freed by then, and the duplicate runs in its place.
const ASYNC_PATIENCE: Duration = Duration::from_millis(300);

pub type Reply = oneshot::Sender<Result<Response<Body>, Problem>>;

/// The calls that have tasks of their own.
pub struct Owned {
    pub tasks: TaskTracker,
    /// The process is about to end, so what still runs will never be answered.
    pub interrupt: CancellationToken,
    warned_of_memory: Once,
}

impl Default for Owned {
    fn default() -> Self {
        let tasks = TaskTracker::new();
        // A closed tracker still takes tasks; closing only lets `wait` return when none is left.
        tasks.close();
        Self { tasks, interrupt: CancellationToken::new(), warned_of_memory: Once::new() }
    }
}

enum Verdict {
    Run(Box<Reservation>),
    Answer(Response<Body>),
}

impl Inbound {
    pub(super) async fn identify(&self, call: &mut InboundCall) -> Result<(), Problem> {
        if stateful::records_id(call.intent, &call.message, &call.headers) {
            let body =
                call.payload.bytes().filter(|_| call.operation.message_id.is_some()).cloned();
            let size = body.as_ref().map_or(0, Bytes::len);
            let digest = Box::pin(offload(size, move || adapters::legacy_digest(&body?))).await;
            call.operation.key = Some(fingerprint(call, digest));
        }
        Ok(())
    }

    pub(super) fn needs_store(&self, call: &InboundCall) -> bool {
        call.operation.key.is_some()
            || call.headers.contains_key(headers::SESSION_ID)
            || (call.capability().is_some() && call.active.locks_contexts)
            || self.is_awaited_plan(call)
    }

    pub(super) async fn deduplicate_and_deliver(
        self: &Arc<Self>,
        mut call: InboundCall,
    ) -> Result<Response<Body>, Problem> {
        let entry = self.entry(&call)?;
        // A streamed body cannot outlive its request, and a preference may be declined.
        let is_async =
            stateful::take_async_preference(&mut call.headers) && call.payload.bytes().is_some();
        let (reply, replied) = oneshot::channel();
        self.owned.tasks.spawn(self.clone().own(call, entry, is_async, reply));
        replied.await.unwrap_or_else(|_| Err(self.stopping()))
    }

    /// Waits until every outcome is in the store.
    pub async fn recorded(&self) {
        self.owned.tasks.wait().await;
        self.store.flushed().await;
    }

    /// Cancels the calls that still run, so that their duplicates need not wait for the deadline.
    pub fn interrupt(&self) {
        self.owned.interrupt.cancel();
    }

    pub(super) fn stopping(&self) -> Problem {
        let detail = format!(
            "an instance of {} stopped while the call ran: check before you repeat it, and raise its drain.timeout",
            self.name
        );
        Problem::new(Code::AgentFailed, detail)
    }

    async fn own(
        self: Arc<Self>,
        call: InboundCall,
        mut entry: Entry,
        is_async: bool,
        mut reply: Reply,
    ) {
        if self.is_awaited_plan(&call) {
            // Before delivery, since the agent may execute while it serves the plan.
            self.store.record_plan(call.context).await;
        }
        let verdict = self.decide(&call, &mut entry, is_async, &mut reply).await;
        if entry.fingerprint.is_some() {
            self.count_claim(&verdict);
        }
        match verdict {
            Ok(Verdict::Run(reservation)) => {
                Run::new(self, &call, &entry, *reservation, reply).serve(call, is_async).await;
            }
            Ok(Verdict::Answer(answer)) => {
                drop(reply.send(Ok(answer.map(|body| body.holding(call.open)))));
            }
            Err(problem) => drop(reply.send(Err(problem))),
        }
    }

    async fn decide(
        &self,
        call: &InboundCall,
        entry: &mut Entry,
        is_async: bool,
        reply: &mut Reply,
    ) -> Result<Verdict, Problem> {
        let (began, mut pause, mut waiting) = (Instant::now(), LOOKS.0, false);
        loop {
            entry.timeout = call.deadline.saturating_duration_since(Instant::now());
            match self.store.admit(entry).await {
                Ok(Admission::Granted(reservation)) => return Ok(Verdict::Run(reservation)),
                Ok(Admission::Duplicate(CallState::Running)) => waiting = true,
                Ok(Admission::Duplicate(state)) => return self.repeat(call, state, is_async),
                Ok(Admission::Reused) => return Err(reused(call)),
                Ok(Admission::ExecutedInContext) => return Err(executed_in_context(call)),
                Ok(Admission::ContextLocked) => return Err(self.locked(call)),
                // `store_unavailable` would say "not delivered" of a call that is known to run.
                Err(_) if waiting => {}
                Err(error) if entry.fingerprint.is_some() || entry.exclusive => {
                    return Err(error.into());
                }
                Err(_) => return Ok(Verdict::Run(Box::new(self.store.unrecorded()))),
            }
            loop {
                self.pause(call, &mut pause, reply).await?;
                let leaves = is_async && began.elapsed() > ASYNC_PATIENCE;
                match self.store.follow(&entry.scope, &call.message, leaves).await {
                    Ok(Some(CallState::Running)) if leaves => {
                        return self.repeat(call, CallState::Running, is_async);
                    }
                    Ok(Some(CallState::Running)) | Err(_) => {}
                    // The agent's refusal freed the claim, but is still the answer to wait for.
                    Ok(Some(CallState::Answered(answer))) if answer.is_agents_refusal() => {
                        return self.repeat(call, CallState::Answered(answer), is_async);
                    }
                    Ok(_) => break,
                }
            }
        }
    }

    /// Fails when a duplicate has no more reason to wait.
    async fn pause(
        &self,
        call: &InboundCall,
        pause: &mut Duration,
        reply: &mut Reply,
    ) -> Result<(), Problem> {
        let until = Instant::now() + *pause;
        *pause = (*pause * 2).min(LOOKS.1);
        tokio::select! {
            biased;
            () = reply.closed() => {}
            () = self.owned.interrupt.cancelled() => return Err(self.stopping()),
            () = sleep_until(call.deadline) => {}
            () = sleep_until(until) => return Ok(()),
        }
        Err(timeout::exceeded(call.timeout, Delivered::Unknown))
    }

    fn repeat(
        &self,
        call: &InboundCall,
        state: CallState,
        is_async: bool,
    ) -> Result<Verdict, Problem> {
        let answer = match state {
            CallState::Running | CallState::Answered(_) if is_async => {
                lookup::pending(&self.name, &call.message)
            }
            state => {
                let mut answer = state.into_answer(call.message.as_str())?;
                let id = call.operation.request_id.as_ref();
                if let Some(body) = id.and_then(|id| adapters::with_id(&answer.body, id)) {
                    headers::forget_bytes(&mut answer.headers);
                    answer.body = body;
                }
                self.hand_out(answer)?
            }
        };
        Ok(Verdict::Answer(lookup::replayed(answer)))
    }

    fn entry(&self, call: &InboundCall) -> Result<Entry, Problem> {
        let capability = call.capability();
        let once = call.intent == Some(Intent::Execute)
            && (self.settings.context.execute_once || capability.is_some_and(|c| c.execute_once));
        let turn = || Turn {
            capability: capability.map(|capability| capability.name.clone()),
            intent: call.intent,
            ..Turn::begin(&call.message, call.context, &self.settings.agent.instance, call.timeout)
        };
        let session = headers::parse::<SessionId>(&call.headers, &headers::SESSION_ID)?;
        Ok(Entry {
            scope: call.scope(),
            message_id: call.message.clone(),
            context: call.context,
            timeout: call.timeout,
            fingerprint: call.operation.key.clone(),
            once: once.then(|| capability.map_or(call.path.as_str(), |c| &c.name).to_owned()),
            exclusive: capability.is_some_and(|capability| capability.exclusive),
            session: session.map(|id| (id, turn())),
            callback: callback(call)?,
        })
    }

    /// A plan that `context.plan_before_execute` wants remembered.
    fn is_awaited_plan(&self, call: &InboundCall) -> bool {
        self.settings.context.plan_before_execute && call.intent == Some(Intent::Plan)
    }

    fn count_claim(&self, verdict: &Result<Verdict, Problem>) {
        self.owned.warned_of_memory.call_once(|| {
            if self.store.id().is_none() {
                tracing::warn!(
                    "claims are kept in this instance's memory, so another replica or a restart can run a message again: set store.redis"
                );
            }
        });
        let result = match verdict {
            Ok(Verdict::Run(_)) => "granted",
            Ok(Verdict::Answer(_)) => "replayed",
            Err(problem) => problem.code.as_str(),
        };
        let help = "Calls that asked for a claim: granted, replayed, or the code of the refusal.";
        self.metrics.counter("reach_claims_total", help, &[("result", result)]).increment(1);
    }

    fn locked(&self, call: &InboundCall) -> Problem {
        let detail = format!(
            "{} is running an exclusive call in context {}: try again when it has ended",
            self.name, call.context
        );
        Problem::refusal(Code::ContextLocked, detail).with_retry_after(Duration::from_secs(1))
    }
}

/// What must be the same in a resend.
fn fingerprint(call: &InboundCall, digest: Option<String>) -> String {
    let hash = headers::text(&call.headers, &headers::BODY_HASH);
    let body = digest.as_deref().or(hash).unwrap_or_default();
    let intent = call.intent.map_or("", Intent::as_str);
    // Several tools share one path, and a body of bare arguments does not name its tool.
    let tool = call.operation.tool.as_deref().unwrap_or_default();
    store::digest(&[call.method.as_str(), call.target.as_str(), intent, tool, body])
}

fn callback(call: &InboundCall) -> Result<Option<Callback>, Problem> {
    let Some(target) = stateful::callback_target(&call.headers)? else { return Ok(None) };
    if call.claims.is_some() {
        let detail = "a caller behind a gateway cannot be called back: poll the answer's Location";
        return Err(Problem::refusal(Code::BadRequest, detail));
    }
    let text = |name| headers::text(&call.headers, &name).map(str::to_owned);
    Ok(Some(Callback {
        caller: call.caller.clone(),
        instance: text(headers::FROM_INSTANCE),
        target: target.to_owned(),
        message_id: call.message.as_str().to_owned(),
        context_id: text(headers::CONTEXT_ID).unwrap_or_default(),
        traceparent: text(headers::TRACEPARENT),
    }))
}

fn reused(call: &InboundCall) -> Problem {
    let detail = format!(
        "message id {} was used with another method, target, intent or body: take a new id for a new call",
        excerpt(call.message.as_str())
    );
    Problem::refusal(Code::MessageIdReused, detail)
}

fn executed_in_context(call: &InboundCall) -> Problem {
    let detail = format!(
        "{} was already executed in context {}, and execute_once is set: use a new context",
        excerpt(call.target.path()),
        call.context
    );
    Problem::refusal(Code::AlreadyExecuted, detail)
}
