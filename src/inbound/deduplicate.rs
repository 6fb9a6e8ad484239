//! Asks the store whether a call may run, and answers a duplicate from what the first one left.
//!
//! Such a call has a task of its own. Its caller may leave at any moment, but a record that has been
//! written must be settled.

use std::{sync::Arc, time::Duration};

use http::Response;
use serde_json::json;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until},
};

use super::{
    Inbound, InboundCall, audit, lookup,
    run::{Reply, Run},
};
use crate::{
    adapters::Form,
    protocol::{Code, Delivered, Intent, Problem, SessionId, excerpt, headers, stateful, timeout},
    store::{Admission, Answer, CallState, Callback, Entry, Outcome, Reservation, Role, Turn},
    transport::Body,
};

/// The first and the longest pause between a waiting duplicate's looks at the store.
const LOOKS: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(250));

/// How long an async duplicate waits before it is told to poll. A record whose call was not
/// delivered is usually freed by then, and the duplicate runs in its place.
const ASYNC_PATIENCE: Duration = Duration::from_millis(300);

/// What the store is asked for one call.
struct Entries {
    /// For its message id, where another key decides.
    preliminary: Option<Entry>,
    main: Entry,
}

enum Verdict {
    Run(Box<Reservation>),
    Duplicate(CallState),
}

/// The caller, while its call waits for a verdict.
struct Waiting {
    reply: Reply,
    is_async: bool,
    /// The call's own message id is recorded, so its caller can be told to poll that.
    can_poll: bool,
}

impl Inbound {
    pub(super) fn needs_store(&self, call: &InboundCall) -> bool {
        call.operation.key.is_some()
            || call.headers.contains_key(headers::SESSION_ID)
            || call.capabilities().any(|capability| capability.exclusive || call.may_be_locked)
            || self.is_awaited_plan(call)
    }

    pub(super) async fn deduplicate_and_deliver(
        self: &Arc<Self>,
        mut call: InboundCall,
    ) -> Result<Response<Body>, Problem> {
        let entries = self.entries(&call)?;
        // A call waits before its record is written, so that leaving the queue costs it no key.
        if call.routing.lacks_slot() && !self.is_recorded(&entries.main).await {
            self.wait_for_slot(&call).await?;
        }
        // A streamed body cannot outlive its request, and a preference may be declined.
        let is_async =
            stateful::take_async_preference(&mut call.headers) && call.payload.bytes().is_some();
        let (reply, replied) = oneshot::channel();
        let waiting = Waiting { reply: Reply::to(reply), is_async, can_poll: false };
        self.detached.tasks.spawn(self.clone().run_detached(call, entries, waiting));
        replied.await.unwrap_or_else(|_| Err(self.stopping()))
    }

    async fn is_recorded(&self, entry: &Entry) -> bool {
        let Some(key) = &entry.key else { return false };
        matches!(self.store.follow(&key.name, false).await, Ok(Some(_)))
    }

    async fn run_detached(
        self: Arc<Self>,
        call: InboundCall,
        mut entries: Entries,
        mut waiting: Waiting,
    ) {
        let _shield = self.detached.shield(&call);
        if self.is_awaited_plan(&call) {
            // Before delivery, since the agent may execute while it serves the plan.
            self.store.record_plan(call.context).await;
        }
        let verdict = self.decide_both(&call, &mut entries, &mut waiting).await;
        let (Entries { main, .. }, Waiting { mut reply, is_async, .. }) = (entries, waiting);
        if main.key.is_some() {
            self.count_verdict(&verdict);
        }
        match verdict {
            Ok(Verdict::Run(reservation)) => {
                if let Some((key, details)) =
                    main.key.as_ref().and_then(|key| Some((key, key.details.as_ref()?)))
                {
                    let path = audit::text(call.target.path().as_bytes());
                    let more = json!({"method": call.method.as_str(), "path": path, "context_id": call.context.to_string()});
                    self.audit("delivery", &key.name, details, more).await;
                }
                Run::new(&self, &call, &main, *reservation, reply).serve(call, is_async).await;
            }
            Ok(Verdict::Duplicate(state)) => {
                let answer = self.repeat(&call, state, is_async).await;
                reply.send(answer.map(|answer| answer.map(|body| body.holding(call.open))));
            }
            Err(problem) => reply.send(Err(problem)),
        }
    }

    /// A duplicate by its declared key still ends its own message id's record, with the first
    /// call's answer, so polling and callbacks need not know of declared keys.
    async fn decide_both(
        &self,
        call: &InboundCall,
        Entries { preliminary, main }: &mut Entries,
        waiting: &mut Waiting,
    ) -> Result<Verdict, Problem> {
        let by_id = match preliminary {
            Some(entry) => self.decide(call, entry, waiting).await?,
            None => None,
        };
        let by_id = match by_id {
            Some(Verdict::Run(reservation)) => *reservation,
            Some(duplicate) => return Ok(duplicate),
            None => {
                main.key
                    .iter_mut()
                    .flat_map(|key| &mut key.details)
                    .for_each(|own| own.id_record = None);
                return self.decide(call, main, waiting).await?.ok_or_else(reused);
            }
        };
        waiting.can_poll = true;
        let keep_alive = by_id.keep_alive();
        let mut verdict = tokio::select! {
            verdict = self.decide(call, main, waiting) => verdict.and_then(|verdict| verdict.ok_or_else(reused)),
            // Nobody cancels a preliminary record, and an admission must not be dropped.
            never = async { keep_alive.await; std::future::pending().await } => never,
        };
        let left = waiting.is_async && (verdict.is_ok() || waiting.reply.is_sent());
        let problem = match &mut verdict {
            Ok(Verdict::Run(reservation)) => {
                reservation.absorb(by_id);
                return verdict;
            }
            Ok(Verdict::Duplicate(state)) => fitted(call, state.clone()).await,
            Err(problem) => Err(problem.clone()),
        };
        let outcome = match problem {
            Ok(answer) if answer.status.is_redirection() => {
                Outcome::Declined { status: answer.status.as_u16(), answer: Some(answer) }
            }
            Ok(answer) => {
                Outcome::Answered { status: answer.status.as_u16(), answer: Some(answer) }
            }
            Err(problem) => Outcome::NotDelivered(left.then(|| problem.into())),
        };
        by_id.finish(&outcome, None).await;
        verdict
    }

    /// `None` if the entry yields to the main one.
    async fn decide(
        &self,
        call: &InboundCall,
        entry: &mut Entry,
        waiting: &mut Waiting,
    ) -> Result<Option<Verdict>, Problem> {
        let (began, mut pause, mut has_waited) = (Instant::now(), LOOKS.0, false);
        loop {
            entry.timeout = call.deadline.saturating_duration_since(Instant::now());
            match self.store.admit(entry).await {
                Ok(Admission::Granted(reservation)) => return Ok(Some(Verdict::Run(reservation))),
                Ok(Admission::Duplicate(CallState::Running)) => has_waited = true,
                Ok(Admission::Duplicate(state)) => return Ok(Some(Verdict::Duplicate(state))),
                Ok(Admission::Yielded) => return Ok(None),
                Ok(Admission::Reused) => return Err(reused()),
                Ok(Admission::ExecutedInContext) => return Err(executed_in_context(call)),
                Ok(Admission::OverQuota(quota)) => return Err(quota.exceeded(&self.name)),
                Ok(Admission::ContextLocked) => return Err(self.locked(call)),
                // `store_unavailable` would say "not delivered" of a call that is known to run.
                Err(_) if has_waited => {}
                Err(error) if entry.key.is_some() || entry.exclusive => return Err(error.into()),
                Err(_) => return Ok(Some(Verdict::Run(Box::new(self.store.unrecorded())))),
            }
            call.routing.free_slot();
            while let Some(key) = &entry.key {
                self.pause(call, &mut pause, &mut waiting.reply).await?;
                let leaves = waiting.is_async && began.elapsed() > ASYNC_PATIENCE;
                if leaves && waiting.can_poll {
                    waiting
                        .reply
                        .send(Ok(lookup::replayed(lookup::pending(&self.name, &call.message))));
                }
                let leaves = leaves && !waiting.can_poll;
                match self.store.follow(&key.name, leaves).await {
                    Ok(Some(CallState::Running)) if leaves => {
                        return Ok(Some(Verdict::Duplicate(CallState::Running)));
                    }
                    Ok(Some(CallState::Running)) | Err(_) => {}
                    // The agent's refusal freed the key, but is still the answer to wait for.
                    Ok(Some(CallState::Answered(answer)))
                        if answer.is_agents_refusal() && key.holder.is_none() =>
                    {
                        return Ok(Some(Verdict::Duplicate(CallState::Answered(answer))));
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
            () = reply.caller_left() => {}
            () = self.detached.interrupt.cancelled() => return Err(self.stopping()),
            () = sleep_until(call.deadline) => {}
            () = sleep_until(until) => return Ok(()),
        }
        Err(timeout::exceeded(call.timeout, Delivered::Unknown))
    }

    async fn repeat(
        &self,
        call: &InboundCall,
        state: CallState,
        is_async: bool,
    ) -> Result<Response<Body>, Problem> {
        Ok(lookup::replayed(match state {
            CallState::Running | CallState::Answered(_) if is_async => {
                lookup::pending(&self.name, &call.message)
            }
            state => self.hand_out(&call.caller, fitted(call, state).await?)?,
        }))
    }

    fn entries(&self, call: &InboundCall) -> Result<Entries, Problem> {
        let capability = call.capability();
        let turn = || Turn {
            capability: capability.map(|capability| capability.name.clone()),
            intent: call.intent,
            ..Turn::begin(&call.message, call.context, &self.settings.agent.instance, call.timeout)
        };
        let session = headers::parse::<SessionId>(&call.headers, &headers::SESSION_ID)?;
        let (key, id, is_declared) = match self.keys(call, &call.idempotency())? {
            Some(keys) => (Some(keys.main), keys.id, keys.is_declared),
            None => (None, None, false),
        };
        let mut main = Entry {
            scope: call.scope(),
            context: call.context,
            timeout: call.timeout,
            key,
            once: (self.runs_once(call))
                .then(|| call.capability_name().unwrap_or(call.path.as_str()).to_owned()),
            exclusive: call.capabilities().any(|capability| capability.exclusive),
            session: session.map(|id| (id, turn())),
            callback: callback(call)?,
            role: Role::Main,
        };
        let preliminary = id.map(|id| Entry {
            scope: main.scope.clone(),
            key: Some(id),
            callback: main.callback.take(),
            role: Role::Preliminary {
                yields: is_declared && !stateful::is_deferred(&call.headers),
            },
            once: None,
            exclusive: false,
            session: None,
            ..main
        });
        Ok(Entries { preliminary, main })
    }

    /// A plan that `context.plan_before_execute` wants remembered.
    fn is_awaited_plan(&self, call: &InboundCall) -> bool {
        self.settings.context.plan_before_execute && call.intent == Some(Intent::Plan)
    }

    fn count_verdict(&self, verdict: &Result<Verdict, Problem>) {
        self.detached.warned_of_memory.call_once(|| {
            if self.store.id().is_none() {
                tracing::warn!(
                    "idempotency records are kept in this instance's memory, so another replica or a restart can run a message again: set store.redis"
                );
            }
        });
        let result = match verdict {
            Ok(Verdict::Run(_)) => "granted",
            Ok(Verdict::Duplicate(CallState::Running | CallState::Answered(_))) => "replayed",
            Ok(Verdict::Duplicate(CallState::Executed(_))) => Code::AlreadyExecuted.as_str(),
            Ok(Verdict::Duplicate(CallState::Unknown)) => Code::OutcomeUnknown.as_str(),
            Err(problem) => problem.code.as_str(),
        };
        let help = "Keyed calls: granted, replayed, or the code of the refusal.";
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

async fn fitted(call: &InboundCall, state: CallState) -> Result<Answer, Problem> {
    Form::of(call.adapter, &call.operation, &call.headers).fit(state.into_answer()?).await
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

/// Models read this and the next, so neither hints at a way to make the call run.
fn reused() -> Problem {
    let detail = "an earlier call had this key or message id, and differs from this one, which was \
                  not delivered: that call stands, and resending it unchanged gives its result";
    Problem::refusal(Code::MessageIdReused, detail)
}

fn executed_in_context(call: &InboundCall) -> Problem {
    let detail = format!(
        "{} was already executed in context {}, and execute_once is set: do not repeat it",
        excerpt(call.target.path()),
        call.context
    );
    Problem::refusal(Code::AlreadyExecuted, detail)
}
