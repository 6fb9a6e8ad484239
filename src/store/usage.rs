//! How full the store is, and how much of that is one agent's doing.

use std::{fmt, time::Duration};

use bytes::Bytes;
use bytesize::ByteSize;

use super::{
    Quota, Store, StoreError,
    batch::{Batch, Op},
};

/// The names of an agent's caches.
const ANSWERS: &str = "answers";
const REPLAY: &str = "replay";

/// Replay records get this part of `store.budget`, and answers the rest.
const REPLAY_PART: u64 = 4;

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub used: u64,
    /// `None` if there is none, or this login may not ask.
    pub limit: Option<u64>,
    /// The agent's caches in Redis, with what has expired since it last added to them.
    pub answers: u64,
    pub replay: u64,
    /// In the order of [`Quota::ALL`].
    counts: [u64; 2],
    most: [Option<u64>; 2],
}

impl Usage {
    /// One agent alone stops well short of this.
    const NEARLY_FULL: f64 = 0.85;
    const NEAR_QUOTA: f64 = 0.9;

    pub fn ratio(self) -> Option<f64> {
        Some(self.used as f64 / self.limit? as f64)
    }

    pub fn is_nearly_full(self) -> bool {
        self.ratio().is_some_and(|ratio| ratio > Self::NEARLY_FULL)
    }

    pub fn count(self, quota: Quota) -> u64 {
        self.counts[quota as usize]
    }

    /// At 1, new ones are refused.
    pub fn quota_ratio(self, quota: Quota) -> f64 {
        let count = self.count(quota) as f64;
        let by_number = self.most[quota as usize].map_or(0., |most| count / most as f64);
        let by_room = self.limit.map_or(0., |limit| {
            let (free, needed) = (limit.saturating_sub(self.used), count * quota.headroom() as f64);
            // Of as many as there will be when the room that they leave is just enough.
            let held = count * quota.bytes() as f64;
            (held + needed) / (held + free as f64).max(1.)
        });
        by_number.max(by_room)
    }

    pub fn near_quota(self) -> Option<Quota> {
        Quota::ALL.into_iter().find(|quota| self.quota_ratio(*quota) > Self::NEAR_QUOTA)
    }

    /// About what the agent holds in all.
    pub fn held(self) -> u64 {
        let counted = Quota::ALL.map(|quota| self.count(quota).saturating_mul(quota.bytes()));
        counted.into_iter().chain([self.answers, self.replay]).fold(0, u64::saturating_add)
    }
}

/// What the agent holds.
impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([keys, sessions], cached) = (self.counts, self.answers.saturating_add(self.replay));
        let cached = ByteSize(cached);
        write!(f, "{keys} keys, {sessions} sessions and {cached} of answers and replay records")
    }
}

impl Store {
    pub(super) fn keep_answer(&self, value: Bytes, life: Duration) -> Op {
        let all = self.0.settings.budget.as_u64();
        let (ledger, budget) = (self.ledger(ANSWERS), all - all / REPLAY_PART);
        Op::Keep { value, life, ledger, budget, items: 0 }
    }

    /// Appends to a replay record of at most that many `items`.
    pub(super) fn keep_replay(&self, value: Bytes, items: usize) -> Op {
        let settings = &self.0.settings;
        let (ledger, budget) = (self.ledger(REPLAY), settings.budget.as_u64() / REPLAY_PART);
        Op::Keep { value, life: settings.keep.replay, ledger, budget, items }
    }

    pub async fn usage(&self) -> Result<Usage, StoreError> {
        let mut batch = Batch::default();
        let memory = batch.add(self.ledger(ANSWERS), Op::Memory);
        let cached =
            [ANSWERS, REPLAY].map(|cache| batch.add(self.ledger(cache) + ":bytes", Op::Get));
        let counts = Quota::ALL.map(|quota| batch.add(self.ledger(quota.as_str()), Op::Tallied));
        let replies = self.run(batch).await?;
        let number = |at: usize| str::from_utf8(replies.list(memory).get(at)?).ok()?.parse().ok();
        let [answers, replay] = cached.map(|slot| replies.number(slot).unwrap_or(0));
        Ok(Usage {
            used: number(0).unwrap_or(0),
            limit: number(1).filter(|limit| *limit > 0),
            answers,
            replay,
            counts: counts.map(|slot| replies.number(slot).unwrap_or(0)),
            most: Quota::ALL.map(|quota| self.most(quota)),
        })
    }
}
