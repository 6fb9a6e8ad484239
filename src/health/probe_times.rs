//! How long the agent's health route usually takes, so that a slow one is not taken for a stall.

use std::{collections::VecDeque, time::Duration};

/// Enough that a few pauses do not move the middle one.
const KEPT: usize = 9;

/// No health route is excused for longer.
const LONGEST: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ProbeTimes(VecDeque<Duration>);

impl ProbeTimes {
    pub fn note(&mut self, took: Duration) {
        self.0.truncate(KEPT - 1);
        self.0.push_front(took.min(LONGEST));
    }

    /// What a probe may take before its silence begins to count: twice the median.
    pub fn allowance(&self) -> Duration {
        let mut times = Vec::from(self.0.clone());
        times.sort();
        times.get(times.len().saturating_sub(1) / 2).map_or(Duration::ZERO, |median| *median * 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowance(millis: &[u64]) -> u128 {
        let mut times = ProbeTimes::default();
        millis.iter().for_each(|took| times.note(Duration::from_millis(*took)));
        times.allowance().as_millis()
    }

    #[test]
    fn a_slow_route_is_allowed_for_and_a_pause_is_not() {
        assert_eq!(allowance(&[]), 0);
        assert_eq!(allowance(&[1000]), 2000);
        assert_eq!(allowance(&[30_000, 1]), 2);
        assert_eq!(allowance(&[1, 1, 2500, 1, 2500, 1, 2500]), 2);
        assert_eq!(allowance(&[[1; 50], [900; 50]].concat()), 1800);
        assert_eq!(allowance(&[60_000; 9]), 10_000);
    }
}
