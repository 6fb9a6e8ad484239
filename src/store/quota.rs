//! How many idempotency records and sessions an agent may have. Past that its new ones are refused,
//! and none is evicted.
//!
//! Beside the numbers that can be set, each agent must leave room free in proportion to what it
//! holds. So the largest stops first, and however many there are, some room is left for the next.

use std::time::Duration;

use bytes::Bytes;

use super::{
    Store,
    batch::{Batch, Op, Test},
    millis,
    record::DAY,
};
use crate::protocol::{AgentName, Code, Idempotency, Problem, now_ms};

/// Records are counted together by when they expire, in this many steps to a lifetime.
const STEPS: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quota {
    Keys,
    Sessions,
}

impl Quota {
    pub const ALL: [Self; 2] = [Self::Keys, Self::Sessions];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Keys => "keys",
            Self::Sessions => "sessions",
        }
    }

    /// About what one takes in Redis.
    pub(super) fn bytes(self) -> u64 {
        match self {
            Self::Keys => 360,
            Self::Sessions => 3000,
        }
    }

    /// What must be left free for each. An agent that is alone may fill three quarters of Redis with
    /// keys, and about half with sessions, once they have grown from their first turn to their largest.
    pub(super) fn headroom(self) -> u64 {
        match self {
            Self::Keys => self.bytes() / 3,
            Self::Sessions => 5 * self.bytes(),
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Keys => {
                "raise store.max_keys or Redis's maxmemory, or shorten idempotency.within"
            }
            Self::Sessions => {
                "raise store.max_sessions or Redis's maxmemory, or shorten sessions.idle"
            }
        }
    }

    /// `whose` is the agent that has too many.
    pub fn exceeded(self, whose: &AgentName) -> Problem {
        let detail = format!(
            "{whose} has all the {} that it may keep, so this new one was refused: try later, \
             or have its operator {}",
            self.as_str(),
            self.remedy()
        );
        Problem::refusal(Code::QuotaExceeded, detail).with_retry_after(Duration::from_secs(60))
    }
}

impl Store {
    pub(super) fn most(&self, quota: Quota) -> Option<u64> {
        match quota {
            Quota::Keys => self.0.settings.max_keys,
            Quota::Sessions => self.0.settings.max_sessions,
        }
    }

    /// The key under which something that the agent holds is added up.
    pub(super) fn ledger(&self, of: &str) -> String {
        self.key("usage", of)
    }

    /// `None` if there is nothing to count for: a store in memory bounds itself.
    fn counted(&self, quota: Quota) -> Option<String> {
        let counts = self.0.settings.names_redis() || self.most(quota).is_some();
        counts.then(|| self.ledger(quota.as_str()))
    }

    /// The test that one more may be made. One for which the key `unless` exists is not new.
    pub(super) fn within(&self, quota: Quota, unless: Option<String>) -> Option<(String, Test)> {
        let (most, headroom) = (self.most(quota).unwrap_or(u64::MAX), quota.headroom());
        Some((self.counted(quota)?, Test::WithinQuota { most, headroom, unless }))
    }

    pub(super) fn tally_key(&self, batch: &mut Batch, life: Duration) {
        let until = (now_ms() + millis(life)).next_multiple_of((millis(life) / STEPS).max(1));
        let tally = Op::Tally { name: Bytes::new(), until, life: Idempotency::LONGEST + DAY };
        self.counted(Quota::Keys).map(|ledger| batch.add(ledger, tally));
    }

    /// Counts the session with this key for `life` from now.
    pub(super) fn tally_session(&self, batch: &mut Batch, key: &str, life: Duration) {
        self.counted(Quota::Sessions).map(|ledger| batch.add(ledger, tally(key, life, life)));
    }

    pub(super) fn untally_session(&self, batch: &mut Batch, key: &str) {
        self.counted(Quota::Sessions).map(|ledger| batch.add(ledger, untally(key)));
    }
}

/// Counts the thing with this key once, for that long. The tally itself lasts for `life`.
pub(super) fn tally(key: &str, counts_for: Duration, life: Duration) -> Op {
    Op::Tally { name: name_of(key), until: now_ms() + millis(counts_for), life }
}

pub(super) fn untally(key: &str) -> Op {
    Op::Unrank { member: [&b"1 "[..], &name_of(key)].concat().into() }
}

fn name_of(key: &str) -> Bytes {
    Bytes::copy_from_slice(&super::digest(&[key]).as_bytes()[..16])
}
