//! Counts the calls in flight, for the limits, the backlog figure and the drain.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{
            AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{Memory, memory::OPEN_CALLS};
use crate::protocol::{Code, Problem};

/// Far less than any call that waits for a model takes.
const MOMENT: Duration = Duration::from_millis(10);

/// Parties are counted in this many groups, by the hash of their names, which takes no lock.
const GROUPS: usize = 256;

/// A party with no more calls open than this is not the one that has used up the room.
const FEW: usize = 32;

/// A call is cancelled at its time-out, so every call counted here is still within it, or is a stream.
pub struct OpenCalls {
    count: AtomicUsize,
    /// Those of them that are event streams on which nothing happens.
    idle: AtomicUsize,
    /// When a drain began to wait for them.
    closing: watch::Sender<Option<Instant>>,
    limit: usize,
    names: RandomState,
    by_party: [AtomicUsize; GROUPS],
    none_left: Notify,
    /// Calls that have ended since the pace was last taken.
    ended: AtomicUsize,
    /// When that was, and how many calls were then ending in a [`MOMENT`].
    pace: Mutex<(Instant, usize)>,
}

/// One call's place in the count.
pub struct OpenCall {
    calls: Arc<OpenCalls>,
    group: usize,
    is_idle: bool,
}

impl OpenCalls {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            count: AtomicUsize::new(0),
            idle: AtomicUsize::new(0),
            closing: watch::Sender::default(),
            limit,
            names: RandomState::new(),
            by_party: [const { AtomicUsize::new(0) }; GROUPS],
            none_left: Notify::new(),
            ended: AtomicUsize::new(0),
            pace: Mutex::new((Instant::now(), 0)),
        })
    }

    /// `party` is the agent at the call's other end. One that has few calls open is let in when
    /// others have filled the limit.
    pub fn enter(self: &Arc<Self>, party: &str) -> Result<OpenCall, Problem> {
        let group = self.names.hash_one(party) as usize % GROUPS;
        let own = self.by_party[group].fetch_add(1, Relaxed) + 1;
        let all = self.count.fetch_add(1, SeqCst) + 1;
        OPEN_CALLS.fetch_add(1, Relaxed);
        let call = OpenCall { calls: self.clone(), group, is_idle: false };
        let detail = if all > self.limit && own > FEW.min(self.limit / GROUPS) {
            format!("{} calls are open already: try later, or raise limits.open_calls", self.limit)
        } else if !Memory::now().admits_call(own > FEW) {
            format!(
                "a sidecar has no memory for one more call, with {all} open: try later, or raise its limits.memory"
            )
        } else {
            return Ok(call);
        };
        Err(Problem::refusal(Code::Unavailable, detail))
    }

    pub fn count(&self) -> usize {
        self.count.load(SeqCst)
    }

    /// The open calls, without the idle event streams.
    pub fn working(&self) -> usize {
        self.count().saturating_sub(self.idle.load(Relaxed))
    }

    /// The open calls that will outlast the next [`MOMENT`], at the pace at which calls have ended.
    pub fn lasting(&self, now: Instant) -> usize {
        let (since, pace) = &mut *self.pace.lock();
        let moments = now.saturating_duration_since(*since).div_duration_f64(MOMENT);
        if moments >= 1. {
            (*since, *pace) = (now, (self.ended.swap(0, Relaxed) as f64 / moments) as usize);
        }
        self.count().saturating_sub(*pace)
    }

    /// Resolves when no call is open. From now on, event streams that stay idle are cut.
    pub async fn finished(&self) {
        self.closing.send_modify(|since| *since = since.or(Some(Instant::now())));
        loop {
            let none_left = self.none_left.notified();
            if self.count() == 0 {
                return;
            }
            none_left.await;
        }
    }

    /// The drain is called off.
    pub fn reopen(&self) {
        self.closing.send_replace(None);
    }
}

impl OpenCall {
    pub(super) fn is_idle(&self) -> bool {
        self.is_idle
    }

    pub(super) fn set_idle(&mut self, idle: bool) {
        match (std::mem::replace(&mut self.is_idle, idle), idle) {
            (false, true) => self.calls.idle.fetch_add(1, Relaxed),
            (true, false) => self.calls.idle.fetch_sub(1, Relaxed),
            _ => return,
        };
    }

    /// Waits for a drain, and gives the time at which it began.
    pub(super) fn closing(&self) -> impl Future<Output = Instant> + use<> {
        let mut closing = self.calls.closing.subscribe();
        async move {
            let since = closing.wait_for(Option::is_some).await.ok().and_then(|since| *since);
            since.unwrap_or_else(Instant::now)
        }
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.set_idle(false);
        OPEN_CALLS.fetch_sub(1, Relaxed);
        self.calls.by_party[self.group].fetch_sub(1, Relaxed);
        self.calls.ended.fetch_add(1, Relaxed);
        if self.calls.count.fetch_sub(1, SeqCst) == 1 {
            self.calls.none_left.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_party_that_fills_the_limit_leaves_a_few_calls_to_another() {
        let calls = OpenCalls::new(1024);
        let fill = |party: &str| Vec::from_iter(std::iter::from_fn(|| calls.enter(party).ok()));
        let greedy = fill("greedy");
        // One name in 256 shares its group.
        let others = ["a", "b", "c", "d"].map(|party| fill(party).len());
        assert_eq!((greedy.len(), others.iter().max()), (1024, Some(&4)));
    }

    #[test]
    fn calls_count_as_lasting_unless_others_end_as_fast() {
        let calls = OpenCalls::new(100);
        let start = calls.pace.lock().0;
        let _burst: Vec<_> = (0..64).map(|_| calls.enter("a").unwrap()).collect();
        assert_eq!(calls.lasting(start), 64);
        (0..100).for_each(|_| drop(calls.enter("a")));
        assert_eq!(calls.lasting(start + MOMENT * 2), 14);
        (0..100).for_each(|_| drop(calls.enter("a")));
        assert_eq!(calls.lasting(start + MOMENT * 3), 0);
        (0..100).for_each(|_| drop(calls.enter("a")));
        assert_eq!(calls.lasting(start + MOMENT * 1000), 64);
    }
}
