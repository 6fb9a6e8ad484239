//! Leaves out an instance that keeps failing, for longer each time, and tries it with one call
//! before it returns. It has no I/O or clock. Callers keep one for each instance that they call,
//! and an instance's own sidecar keeps one for all its callers together.

use std::time::Duration;

use tokio::time::Instant;

/// Failures in a row that eject an instance.
const FAILURES: u32 = 3;

/// The first and the longest ejection. Each failed trial doubles it.
const PERIOD: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(60));

#[derive(Default)]
pub struct Ejection {
    failures: u32,
    /// Zero unless it is ejected or on trial.
    period: Duration,
    /// When it was last ejected. Calls that began before then say nothing new.
    since: Option<Instant>,
    until: Option<Instant>,
}

impl Ejection {
    /// The end of the ejection, while it lasts.
    pub fn until(&self, now: Instant) -> Option<Instant> {
        self.until.filter(|until| now < *until)
    }

    /// Whether its last call did not fail.
    pub fn is_clear(&self) -> bool {
        self.failures == 0
    }

    /// Notes that a call begins. The first after an ejection is the trial, and the instance stays
    /// out until that ends, or for a short period if it never does.
    pub fn begin(&mut self, now: Instant) {
        if self.until.is_some_and(|until| until <= now) {
            self.until = Some(now + PERIOD.0);
        }
    }

    pub fn succeeded(&mut self) {
        *self = Self::default();
    }

    /// Notes the failure of a call that `began` then. While `peers_serve` is false the fault may be
    /// the caller's or a common one, so the period does not grow: all must return when it is mended.
    pub fn failed(&mut self, began: Instant, now: Instant, peers_serve: bool) {
        self.failures = self.failures.saturating_add(1);
        if self.failures >= FAILURES && self.since.is_none_or(|since| since <= began) {
            let grown = if peers_serve { self.period * 2 } else { Duration::ZERO };
            self.period = grown.clamp(PERIOD.0, PERIOD.1);
            (self.since, self.until) = (Some(now), Some(now + self.period));
        }
    }

    /// Makes the next failure eject it.
    pub fn distrust(&mut self) {
        self.failures = self.failures.max(FAILURES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The lengths of the ejections of an instance whose every call fails.
    fn periods(peers_serve: bool) -> Vec<u64> {
        let (mut ejection, mut now) = (Ejection::default(), Instant::now());
        let mut fail = || {
            ejection.begin(now);
            ejection.failed(now, now, peers_serve);
            let period = ejection.until(now).map_or(Duration::ZERO, |until| until - now);
            now += period;
            period.as_secs()
        };
        (0..8).map(|_| fail()).collect()
    }

    #[test]
    fn each_failed_trial_doubles_the_period_while_peers_serve() {
        assert_eq!(periods(true), [0, 0, 5, 10, 20, 40, 60, 60]);
        assert_eq!(periods(false), [0, 0, 5, 5, 5, 5, 5, 5]);
    }

    #[test]
    fn calls_that_were_open_at_the_ejection_do_not_lengthen_it() {
        let (mut ejection, start) = (Ejection::default(), Instant::now());
        (0..50).for_each(|_| ejection.failed(start, start + SECOND, true));
        assert_eq!(ejection.until(start), Some(start + SECOND + PERIOD.0));
    }

    #[test]
    fn one_call_is_the_trial_and_its_success_clears_the_record() {
        let (mut ejection, start) = (Ejection::default(), Instant::now());
        ejection.distrust();
        ejection.failed(start, start, true);
        let later = start + PERIOD.0;
        assert_eq!(ejection.until(later), None);
        ejection.begin(later);
        assert!(ejection.until(later).is_some());
        ejection.succeeded();
        ejection.failed(later, later, true);
        assert_eq!(ejection.until(later), None);
    }
}
