//! Decides whether a failed attempt is followed by another. Only a call that provably did not
//! arrive, that is safe to repeat, or that will meet its own record is ever sent again.

use std::time::Duration;

use http::Response;
use tokio::time::{Instant, sleep_until};

use super::{
    Affinity, CallOptions, Outbound, OutboundCall, Upstream,
    attempts::{Attempts, Queue},
    placement::Placement,
};
use crate::{
    protocol::{Code, Delivered, Effect, Problem, routing::HandedBack, stateful, timeout},
    registry::{Members, Record},
    transport::Body,
};

/// The pauses when a call was not delivered and no other instance is left to try. Together they
/// outlast a restart of the only replica.
const BACK_OFF: [Duration; 4] = [
    Duration::from_millis(200),
    Duration::from_millis(600),
    Duration::from_millis(1700),
    Duration::from_secs(5),
];

const READ_RESENDS: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(2), Duration::from_secs(4)];

/// A moment in which the lost link is noticed, so that the resend does not take it too.
const KEYED_RESENDS: [Duration; 1] = [Duration::from_millis(50)];

/// The instance's answer. Its sidecar's own error is a failure.
pub type Sent = Result<Response<Body>, Failure>;

pub struct Failure {
    pub problem: Problem,
    pub handed_back: Option<HandedBack>,
    /// The pauses before resending, should the call have been lost on its way.
    resends: &'static [Duration],
}

/// Whether the called sidecar keeps an idempotency record of the call.
pub fn is_keyed(call: &OutboundCall, options: &CallOptions) -> bool {
    stateful::records_id(options.intent, &call.message, &call.headers)
}

impl Outbound {
    /// Waits until the next attempt is due, or gives the problem to end with.
    pub(super) async fn before_retry(
        &self,
        failure: Failure,
        members: &Members<Upstream>,
        call: &OutboundCall,
        attempts: &mut Attempts,
    ) -> Result<(), Problem> {
        if failure.handed_back.is_some() && !call.payload.is_spent() {
            return Ok(());
        }
        let next = self.pick(&self.choice(members, call, attempts));
        let another = next.is_some_and(|next| attempts.is_new(&next.record));
        sleep_until(attempts.next(failure, another, call, || self.may_repeat(members))?).await;
        self.retries.increment(1);
        Ok(())
    }

    /// Whether the retry budget lets a call that may have arrived be sent again.
    pub(super) fn may_repeat(&self, members: &Members<Upstream>) -> bool {
        let allowed = self.budgets.spend(members);
        let help = "Resends and second sends that the retry budget did not allow.";
        self.metrics.counter("reach_retries_denied_total", help, &[]).increment((!allowed).into());
        allowed
    }
}

impl Failure {
    pub fn of(problem: Problem) -> Self {
        Self { problem, handed_back: None, resends: &[] }
    }

    /// Of an attempt at `instance`. A write that may have arrived there is bound to that instance's
    /// store, where alone a resend is sure to meet its record.
    fn at(
        instance: &Record,
        problem: Problem,
        call: &mut OutboundCall,
        options: &CallOptions,
    ) -> Self {
        let store = instance.store_id.as_ref().filter(|_| is_keyed(call, options));
        if options.effect == Effect::Write && problem.delivered != Delivered::No {
            call.bound_to = store.cloned();
            // The key may rest on an intent that the next instance's profile would not fill in.
            call.intent = options.intent;
        }
        Self::lost(problem, options.effect, store.is_some())
    }

    fn lost(problem: Problem, effect: Effect, meets_record: bool) -> Self {
        let resends: &[_] = match effect {
            Effect::Read => &READ_RESENDS,
            Effect::Write if meets_record => &KEYED_RESENDS,
            Effect::Write => &[],
        };
        Self { resends, ..Self::of(problem) }
    }
}

impl Attempts {
    /// Remembers an attempt's failure, and says what it means for this call.
    pub fn note(
        &mut self,
        failure: Failure,
        placement: &Placement,
        call: &mut OutboundCall,
        options: &CallOptions,
    ) -> Failure {
        let Failure { problem, handed_back, .. } = failure;
        let instance = &placement.instance.record;
        call.delivered = call.delivered.max(problem.delivered);
        self.deadline = Some(options.deadline);
        // One instance's queue was full, and the call has yet to try the others'.
        let is_turn = matches!(call.to.affinity, Affinity::Prefer(_));
        let may_queue = placement.has_alternative && self.queue.is_none() && !is_turn;
        let is_full = problem.code == Code::Overloaded && problem.delivered == Delivered::No;
        let handed_back = handed_back.or((is_full && may_queue).then_some(HandedBack::Busy));
        match handed_back {
            Some(HandedBack::Busy) => {
                let capability = options.capability.clone();
                self.queue = Some(Queue { capability, deadline: options.deadline });
            }
            Some(HandedBack::Paused) => self.handed_back(instance),
            Some(HandedBack::Ejected) | None => self.tried.push(instance.instance_id.clone()),
        }
        Failure { handed_back, ..Failure::at(instance, problem, call, options) }
    }

    /// When to try again, or the problem to give up with. `another` says that an instance which
    /// has not been tried is there. `may_repeat` is asked before a lost call is resent.
    fn next(
        &mut self,
        failure: Failure,
        another: bool,
        call: &OutboundCall,
        may_repeat: impl FnOnce() -> bool,
    ) -> Result<Instant, Problem> {
        let deadline = self.deadline.unwrap_or(call.started + call.timeout_or(timeout::DEFAULT));
        let at = self.pause(&failure, another).map(|pause| Instant::now() + pause);
        let at = at.filter(|at| *at < deadline && !call.payload.is_spent());
        at.filter(|_| failure.problem.delivered == Delivered::No || may_repeat()).ok_or_else(|| {
            // A resend that finds no outcome has nothing to add, and the loss names the cause.
            let loss = self.loss.take().filter(|_| failure.problem.code == Code::OutcomeUnknown);
            loss.map_or(failure.problem, |loss| *loss)
        })
    }

    fn pause(&mut self, failure: &Failure, another: bool) -> Option<Duration> {
        match (failure.problem.code, failure.problem.delivered) {
            (Code::Unavailable | Code::StoreUnavailable, Delivered::No) => {
                let pause = *BACK_OFF.get(self.undelivered)?;
                self.undelivered += 1;
                // Replicas share their store, so once two lack it only waiting can help.
                let another =
                    another && (failure.problem.code == Code::Unavailable || self.undelivered == 1);
                // Jitter, so that callers who failed together do not return together.
                Some(if another {
                    Duration::ZERO
                } else {
                    pause.mul_f64(1. - fastrand::f64() / 10.)
                })
            }
            (Code::AgentFailed, Delivered::Unknown) => {
                self.lost += 1;
                self.loss.get_or_insert_with(|| Box::new(failure.problem.clone()));
                failure.resends.get(self.lost - 1).copied()
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{
        config::Limits,
        outbound::Destination,
        protocol::{AgentName, Intent, Profile},
        registry::Instance,
    };

    fn pauses(code: Code, delivered: Delivered, effect: Effect, another: bool) -> Vec<Duration> {
        let failure =
            Failure::lost(Problem::new(code, "").with_delivered(delivered), effect, false);
        let mut attempts = Attempts::default();
        std::iter::from_fn(|| attempts.pause(&failure, another)).collect()
    }

    #[test]
    fn an_undelivered_call_is_retried_four_times() {
        assert_eq!(
            pauses(Code::Unavailable, Delivered::No, Effect::Write, true),
            [Duration::ZERO; 4]
        );
        let alone = pauses(Code::Unavailable, Delivered::No, Effect::Write, false);
        assert!(alone.len() == 4 && alone.is_sorted() && alone[0] > Duration::from_millis(150));
    }

    #[test]
    fn many_replicas_do_not_use_up_the_time_that_a_failover_needs() {
        let pauses = pauses(Code::StoreUnavailable, Delivered::No, Effect::Write, true);
        assert!(pauses[0].is_zero() && pauses.iter().sum::<Duration>() > Duration::from_secs(6));
    }

    #[test]
    fn a_lost_write_that_will_meet_its_record_is_resent_once() {
        let lost = Problem::new(Code::AgentFailed, "");
        let (failure, mut attempts) =
            (Failure::lost(lost, Effect::Write, true), Attempts::default());
        assert_eq!(std::iter::from_fn(|| attempts.pause(&failure, true)).count(), 1);
    }

    #[test]
    fn any_other_write_that_may_have_arrived_is_never_resent() {
        for code in Code::ALL {
            for delivered in [Delivered::Unknown, Delivered::Yes] {
                assert!(pauses(*code, delivered, Effect::Write, true).is_empty());
            }
        }
        assert_eq!(pauses(Code::AgentFailed, Delivered::Unknown, Effect::Read, true), READ_RESENDS);
        assert!(pauses(Code::Timeout, Delivered::Unknown, Effect::Read, true).is_empty());
    }

    #[test]
    fn a_resend_is_still_keyed_at_an_instance_with_another_profile() {
        let name: AgentName = "demo/bank".parse().unwrap();
        let to = Destination::new(name.clone(), "/pay".parse().unwrap());
        let (head, ()) = http::Request::new(()).into_parts();
        let mut call = OutboundCall::read(head, to, &name, &Limits::default()).unwrap();
        let profile = r#"{"capabilities": [{"name": "pay", "intents": ["execute"]}]}"#;
        let profile: Profile = serde_json::from_str(profile).unwrap();
        let options = CallOptions::at(&mut call, Some(&profile)).unwrap();
        let first =
            Record { store_id: Some("redis".into()), ..Record::new(&name, "bank-0".to_owned()) };
        let lost = Problem::new(Code::AgentFailed, "");
        assert_eq!(Failure::at(&first, lost, &mut call, &options).resends, KEYED_RESENDS);
        assert_eq!(CallOptions::at(&mut call, None).unwrap().intent, Some(Intent::Execute));
    }

    #[test]
    fn a_full_queue_sends_a_call_to_the_others_once_and_never_a_bound_one() {
        let name: AgentName = "demo/model".parse().unwrap();
        let to = Destination::new(name.clone(), "/ask".parse().unwrap());
        let (head, ()) = http::Request::new(()).into_parts();
        let mut call = OutboundCall::read(head, to, &name, &Limits::default()).unwrap();
        let options = CallOptions::at(&mut call, None).unwrap();
        let record = Record::new(&name, "model-0");
        let instance = Arc::new(Instance { record, last_resort: false, local: Arc::default() });
        let mut attempts = Attempts::default();
        let moves = [false, true, true].map(|has_alternative| {
            let placement = Placement { has_alternative, ..Placement::at(instance.clone()) };
            let full = Failure::of(Problem::refusal(Code::Overloaded, ""));
            attempts.note(full, &placement, &mut call, &options).handed_back.is_some()
        });
        assert_eq!((moves, call.delivered), ([false, true, false], Delivered::No));
        assert!(pauses(Code::Overloaded, Delivered::No, Effect::Read, true).is_empty());
    }
}
