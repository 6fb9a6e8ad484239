//! An instance's ejection of itself. Its sidecar sees the calls of all callers, so it learns that
//! the agent keeps failing from three calls in all, where each caller would need three of its own.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::ejection::Ejection;

/// A busy agent with a few errors is ejected now and then, until its next answer. Only an ejection
/// that lasts this long is worth a write to etcd.
const PUBLISHED_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Failures {
    /// Whether the last call failed. While it did not, calls take no lock.
    failing: AtomicBool,
    run: Mutex<Run>,
    changed: Notify,
}

/// The failures since the last success.
#[derive(Default)]
struct Run {
    ejection: Ejection,
    last: String,
    published_from: Option<Instant>,
}

impl Failures {
    /// Whether to take a call that another replica could serve. It may become the trial.
    pub fn admits(&self) -> bool {
        if !self.failing.load(Relaxed) {
            return true;
        }
        let (now, mut run) = (Instant::now(), self.run.lock());
        let admitted = run.ejection.until(now).is_none();
        run.ejection.begin(now);
        admitted
    }

    pub fn succeeded(&self) {
        if self.failing.load(Relaxed) {
            let mut run = self.run.lock();
            self.failing.store(false, Relaxed);
            if std::mem::take(&mut *run).published_from.is_some() {
                self.changed.notify_one();
            }
        }
    }

    /// For a call that `began` then, and whose caller had another replica that serves.
    pub fn failed(&self, began: Instant, why: String) {
        let (now, mut run) = (Instant::now(), self.run.lock());
        self.failing.store(true, Relaxed);
        run.ejection.failed(began, now, true);
        run.last = why;
        if run.ejection.until(now).is_some() {
            run.published_from.get_or_insert(now + PUBLISHED_AFTER);
            self.changed.notify_one();
        }
    }

    /// Why the instance is ejected, if that is to be published, and a future that resolves when
    /// the answer may have changed. It serves one follower.
    pub fn follow(&self) -> (Option<String>, impl Future<Output = ()>) {
        let (now, run) = (Instant::now(), self.run.lock());
        let (reason, next) = match run.published_from.zip(run.ejection.until(now)) {
            Some((from, _)) if now < from => (None, Some(from)),
            Some((_, until)) => (Some(run.last.clone()), Some(until)),
            None => (None, None),
        };
        let changed = async move {
            tokio::select! {
                () = self.changed.notified() => {}
                () = sleep_until(next.unwrap_or(now)), if next.is_some() => {}
            }
        };
        (reason, changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_ejection_is_published_while_it_lasts_and_ends_with_one_trial() {
        let (failures, start) = (Failures::default(), Instant::now());
        (0..3).for_each(|_| failures.failed(start, "500".to_owned()));
        assert!(!failures.admits());
        let mut published = Vec::new();
        for _ in 0..3 {
            failures.follow().1.await;
            published.push((start.elapsed().as_secs(), failures.follow().0.is_some()));
        }
        assert_eq!(published, [(0, false), (1, true), (5, false)]);
        assert!(failures.admits() && !failures.admits());
        failures.succeeded();
        assert!(failures.admits() && failures.follow().0.is_none());
    }
}
