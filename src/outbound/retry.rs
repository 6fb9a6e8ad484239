//! Decides whether a failed attempt is followed by another. Only a call that provably did not
//! arrive, that is safe to repeat, or that will meet its own record is ever sent again.

use std::time::Duration;

use tokio::time::Instant;

use super::{CallOptions, OutboundCall};
use crate::{
    protocol::{Code, Delivered, Effect, Problem, stateful, timeout},
    registry::Record,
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

pub struct Failure {
    pub problem: Problem,
    /// The pauses before resending, should the call have been lost on its way.
    resends: &'static [Duration],
}

impl Failure {
    pub fn of(problem: Problem) -> Self {
        Self { problem, resends: &[] }
    }

    /// Of an attempt at `instance`. A write that may have arrived there is bound to that instance's
    /// store, where alone a resend is sure to meet its record.
    pub fn at(
        instance: &Record,
        problem: Problem,
        call: &mut OutboundCall,
        options: &CallOptions,
    ) -> Self {
        let keyed = stateful::records_id(options.intent, &call.message, &call.headers);
        let store = instance.store_id.as_ref().filter(|_| keyed);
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
        Self { problem, resends }
    }
}

#[derive(Default)]
pub struct Attempts {
    tried: Vec<String>,
    deadline: Option<Instant>,
    undelivered: usize,
    lost: usize,
    /// Why the call was first resent.
    loss: Option<Box<Problem>>,
}

impl Attempts {
    pub fn tried(&self) -> &[String] {
        &self.tried
    }

    pub fn is_new(&self, instance: &Record) -> bool {
        !self.tried.contains(&instance.instance_id)
    }

    pub fn failed_at(&mut self, instance: &Record, deadline: Instant) {
        self.tried.push(instance.instance_id.clone());
        self.deadline = Some(deadline);
    }

    /// When to try again, or the problem to give up with. `another` says that an instance which
    /// has not been tried is there.
    pub fn next(
        &mut self,
        failure: Failure,
        another: bool,
        call: &OutboundCall,
    ) -> Result<Instant, Problem> {
        let deadline =
            self.deadline.unwrap_or(call.started + call.timeout.unwrap_or(timeout::DEFAULT));
        let at = self.pause(&failure, another).map(|pause| Instant::now() + pause);
        at.filter(|at| *at < deadline && !call.payload.is_spent()).ok_or_else(|| {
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
    use super::*;
    use crate::{
        config::Limits,
        outbound::Destination,
        protocol::{AgentName, Intent, Profile},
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
}
