//! The contexts that have been stopped.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;

use crate::protocol::{
    AgentName, ContextId, Problem,
    stop::{Initiator, Stop},
};

/// An agent may have as many stops here as are still free of these. An operator's always fit.
const MOST: usize = 20_000;

const SWEEP_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Stops {
    /// Spares calls the lock while there are none.
    any: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    until: HashMap<(ContextId, Option<Initiator>), SystemTime>,
    counts: HashMap<AgentName, usize>,
    next_sweep: Option<SystemTime>,
}

impl Stops {
    pub fn admit(&self, context: ContextId, initiator: &Initiator) -> Result<(), Problem> {
        match self.any.load(Relaxed) {
            true => self.admit_at(context, initiator, SystemTime::now()),
            false => Ok(()),
        }
    }

    fn admit_at(
        &self,
        context: ContextId,
        initiator: &Initiator,
        now: SystemTime,
    ) -> Result<(), Problem> {
        let mut state = self.state.lock();
        state.sweep(now);
        self.any.store(!state.until.is_empty(), Relaxed);
        for key in [(context, None), (context, Some(initiator.clone()))] {
            if let Some(&until) = state.until.get(&key).filter(|until| now < **until) {
                return Err(Stop { context, by: key.1, until }.refusal());
            }
        }
        Ok(())
    }

    /// False if it is over, or there is no room for it.
    pub(super) fn add(&self, stop: &Stop, now: SystemTime) -> bool {
        let (state, key) = (&mut *self.state.lock(), (stop.context, stop.by.clone()));
        state.sweep(now);
        if stop.until <= now {
            return false;
        }
        if let Some(by) = stop.by.as_ref().filter(|_| !state.until.contains_key(&key)) {
            let held = state.counts.get(&by.agent).copied().unwrap_or_default();
            if held + state.until.len() >= MOST {
                tracing::warn!(by = %by.agent, context = %stop.context, "too many stops: this one is ignored");
                return false;
            }
            state.counts.insert(by.agent.clone(), held + 1);
        }
        state.until.insert(key, stop.until.min(now + Stop::LASTS));
        self.any.store(true, Relaxed);
        true
    }
}

impl State {
    fn sweep(&mut self, now: SystemTime) {
        if self.next_sweep.is_some_and(|due| now < due) {
            return;
        }
        self.next_sweep = Some(now + SWEEP_EVERY);
        self.until.retain(|_, until| now < *until);
        self.counts.clear();
        for by in self.until.keys().filter_map(|(_, by)| by.as_ref()) {
            *self.counts.entry(by.agent.clone()).or_default() += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agent(name: &str) -> Initiator {
        Initiator::new(name.parse().unwrap(), None)
    }

    #[test]
    fn a_stop_lasts_an_hour_whatever_it_says() {
        let (stops, context, now) = (Stops::default(), ContextId::generate(), SystemTime::now());
        assert!(!stops.add(&Stop { context, by: None, until: now }, now));
        assert!(stops.add(&Stop { context, by: None, until: now + 9 * Stop::LASTS }, now));
        let admits = |after| stops.admit_at(context, &agent("n/a"), now + after).is_ok();
        assert!(!admits(Stop::LASTS - Duration::from_secs(1)) && admits(Stop::LASTS));
        assert!(admits(Stop::LASTS + SWEEP_EVERY) && !stops.any.load(Relaxed));
    }

    #[test]
    fn one_agents_stops_leave_room_for_anothers() {
        let (stops, now) = (Stops::default(), SystemTime::now());
        let add = |by| stops.add(&Stop::from_now(ContextId::generate(), by), now);
        let fill = |name| (0..).take_while(|_| add(Some(agent(name)))).count();
        assert_eq!([fill("n/a"), fill("n/b")], [MOST / 2, MOST / 4]);
        assert!(add(None));
    }
}
