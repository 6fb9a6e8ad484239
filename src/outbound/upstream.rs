//! What this sidecar knows first-hand about one instance that it calls: its links, the work
//! outstanding there, and how its last calls went.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::transport::link::Pool;

/// Failures in a row that eject an instance. One more, after its return, does so again.
const FAILURES: u32 = 3;

const EJECTED_FOR: Duration = Duration::from_secs(5);

/// An instance that is avoided sends no new figure, so an old one must stop counting.
const REPORT_HOLDS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Upstream {
    pub links: Pool,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    outstanding: u32,
    /// The work that the instance last reported beyond ours, and until when that counts.
    others: Option<(u32, Instant)>,
    failures: u32,
    ejected_until: Option<Instant>,
}

/// One call's place in the outstanding work, until its answer has been read.
pub struct Outstanding(Arc<Upstream>);

impl Upstream {
    pub fn begin(self: &Arc<Self>) -> Outstanding {
        self.tally.lock().outstanding += 1;
        Outstanding(self.clone())
    }

    pub fn work(&self, now: Instant) -> u32 {
        let tally = self.tally.lock();
        let others = tally.others.filter(|(_, until)| now < *until).map_or(0, |(work, _)| work);
        tally.outstanding.saturating_add(others)
    }

    pub fn is_ejected(&self, now: Instant) -> bool {
        self.tally.lock().ejected_until.is_some_and(|until| now < until) || self.links.is_silent()
    }

    /// Notes the load figure that rode back on an answer.
    pub fn reported(&self, load: u32) {
        let mut tally = self.tally.lock();
        tally.others =
            Some((load.saturating_sub(tally.outstanding), Instant::now() + REPORT_HOLDS));
    }

    pub fn succeeded(&self) {
        let mut tally = self.tally.lock();
        (tally.failures, tally.ejected_until) = (0, None);
    }

    /// An instance that fails fast has no outstanding work, and would otherwise draw every call.
    pub fn failed(&self) {
        let mut tally = self.tally.lock();
        tally.failures = tally.failures.saturating_add(1);
        if tally.failures >= FAILURES {
            tally.ejected_until = Some(Instant::now() + EJECTED_FOR);
        }
    }

    /// One failure to connect is enough: the next might cost another whole connect time-out.
    pub fn unreachable(&self) {
        self.tally.lock().failures = FAILURES;
        self.failed();
    }
}

impl Drop for Outstanding {
    fn drop(&mut self) {
        self.0.tally.lock().outstanding -= 1;
    }
}
