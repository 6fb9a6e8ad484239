//! Something scarce, divided among parties so that a slow or greedy one holds up only itself.
//!
//! A party may hold three times as much as is still free, as ports do in a switch's shared buffer.
//! One that is alone gets three quarters, and however many there are, some room is left for the next.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::sync::{Mutex as Queue, Notify, OwnedMutexGuard};

use super::{
    Memory,
    memory::{LOOK_AGAIN, RESERVED},
};

/// The part of a budget that any party may hold even when nothing is free.
const GUARANTEED: usize = 128;

const MODEST: usize = 16;

pub struct Budget {
    size: usize,
    /// It counts bytes, which must fit `limits.memory` too.
    is_memory: bool,
    names: RandomState,
    ledger: Mutex<Ledger>,
    released: Notify,
    waiting: AtomicUsize,
    /// Lets one holder at a time finish, where all that hold something need more.
    overdraft: Arc<Queue<()>>,
}

#[derive(Default)]
struct Ledger {
    used: usize,
    parties: HashMap<u64, Party>,
}

#[derive(Default)]
struct Party {
    held: usize,
    /// Keeps a large request from being overtaken for ever by the party's small ones.
    queue: Arc<Queue<()>>,
}

/// What one holder has taken. It is given back when this is dropped.
pub struct Share {
    budget: Arc<Budget>,
    party: u64,
    held: usize,
    overdraft: Option<OwnedMutexGuard<()>>,
}

impl Budget {
    pub fn new(size: usize) -> Arc<Self> {
        Self::of(size, false)
    }

    pub fn of_bytes(size: usize) -> Arc<Self> {
        Self::of(size, true)
    }

    fn of(size: usize, is_memory: bool) -> Arc<Self> {
        let (names, ledger, released, waiting, overdraft) = Default::default();
        Arc::new(Self { size, is_memory, names, ledger, released, waiting, overdraft })
    }

    /// An empty share.
    pub fn share(self: &Arc<Self>, party: &str) -> Share {
        Share { budget: self.clone(), party: self.names.hash_one(party), held: 0, overdraft: None }
    }

    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    /// Whether a party that has `held` may take `more` while `used` is taken in all. A first
    /// request has only to fit, or the largest could never be served.
    fn allows(&self, used: usize, held: usize, more: usize) -> bool {
        let free = self.size.checked_sub(used + more);
        held + more <= self.size / GUARANTEED
            || free.is_some_and(|free| held == 0 || held + more <= 3 * free)
    }

    /// Whether the process has `more`, for a party that would then have `held` of `used` in all.
    fn fits_memory(&self, used: usize, held: usize, more: usize) -> bool {
        let fits = |memory: Memory| used <= memory.trickle() || memory.has_room_for(more);
        !self.is_memory || held <= self.size / GUARANTEED || fits(Memory::now())
    }
}

impl Share {
    /// Grows to `amount` in all, unless the party may not have that now.
    pub fn cover(&mut self, amount: usize) -> bool {
        let Some(more) = amount.checked_sub(self.held).filter(|more| *more > 0) else {
            return true;
        };
        let Ledger { used, parties } = &mut *self.budget.ledger.lock();
        let others = parties.get(&self.party).map_or(0, |party| party.held) - self.held;
        let may = self.budget.allows(*used - self.held, others, amount)
            && self.budget.fits_memory(*used + more, others + amount, more);
        if self.overdraft.is_none() && !may {
            return false;
        }
        RESERVED.fetch_add(more * usize::from(self.budget.is_memory), Relaxed);
        parties.entry(self.party).or_default().held += more;
        (*used, self.held) = (*used + more, amount);
        true
    }

    /// The same, but waits for the room. Safe to cancel.
    pub async fn grow(&mut self, amount: usize) {
        let budget = self.budget.clone();
        let queue = budget.ledger.lock().parties.get(&self.party).map(|party| party.queue.clone());
        // A modest request does not wait behind a large one, which may be waiting for long.
        let queue = queue.filter(|_| amount > budget.size / MODEST);
        let is_first = queue.as_ref().is_none_or(|queue| queue.try_lock().is_ok());
        if (is_first || self.held > 0) && self.cover(amount) {
            return;
        }
        let _waiting = Waiting::at(&budget);
        let _turn = match queue.filter(|_| self.held == 0) {
            Some(queue) => Some(queue.lock_owned().await),
            None => None,
        };
        let mut overdraft = std::pin::pin!(budget.overdraft.clone().lock_owned());
        loop {
            let released = budget.released.notified();
            if self.cover(amount) {
                return;
            }
            tokio::select! {
                () = released => {}
                () = tokio::time::sleep(LOOK_AGAIN), if budget.is_memory => {}
                overdraft = &mut overdraft, if self.held > 0 => self.overdraft = Some(overdraft),
            }
        }
    }

    /// Gives back what it has beyond `amount`.
    pub fn shrink(&mut self, amount: usize) {
        let Some(less) = self.held.checked_sub(amount).filter(|less| *less > 0) else { return };
        let Ledger { used, parties } = &mut *self.budget.ledger.lock();
        (*used, self.held) = (*used - less, amount);
        RESERVED.fetch_sub(less * usize::from(self.budget.is_memory), Relaxed);
        let party = parties.entry(self.party).or_default();
        party.held -= less;
        if party.held == 0 {
            parties.remove(&self.party);
        }
        self.budget.released.notify_waiters();
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shrink(0);
    }
}

struct Waiting<'b>(&'b Budget);

impl<'b> Waiting<'b> {
    fn at(budget: &'b Budget) -> Self {
        budget.waiting.fetch_add(1, Relaxed);
        Self(budget)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_greedy_party_leaves_room_for_the_next() {
        let budget = Budget::new(12_800);
        let take = |party, amount| {
            Some(budget.share(party)).and_then(|mut share| share.cover(amount).then_some(share))
        };
        let greedy: Vec<_> = std::iter::from_fn(|| take("greedy", 100)).collect();
        assert_eq!(greedy.len(), 96);
        let rest = take("large", 3200).unwrap();
        assert!(take("small", 100).is_some() && take("small", 101).is_none());
        drop((greedy, rest));
        assert!(take("whole", 12_800).is_some() && budget.ledger.lock().parties.is_empty());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn holders_that_all_need_more_still_finish_within_one_overdraft(
            holders in prop::collection::vec(("[ab]", 1..=10usize), 1..12),
        ) {
            let budget = Budget::new(1000);
            let read = async |(party, steps): &(String, usize)| {
                let mut share = budget.share(party);
                for step in 1..=*steps {
                    share.grow(100 * step).await;
                    assert!(budget.ledger.lock().used <= 2000);
                    tokio::task::yield_now().await;
                }
            };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
            let all = async { tokio::time::timeout(std::time::Duration::from_secs(1), join_all(holders.iter().map(read))).await };
            prop_assert!(runtime.block_on(all).is_ok());
            prop_assert_eq!(budget.ledger.lock().used, 0);
        }
    }
}
