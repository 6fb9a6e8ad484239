//! How full the store is, and how much of that is this agent's doing.

use super::{
    Store, StoreError,
    batch::{Batch, Op},
};

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub used: u64,
    /// `None` if there is none, or this login may not ask.
    pub limit: Option<u64>,
    /// This agent's kept answers in Redis, with those that have expired since its last was kept.
    pub answers: u64,
}

impl Usage {
    /// Caches stop at three quarters, so past this it is records that fill the store.
    const NEARLY_FULL: f64 = 0.85;

    pub fn ratio(self) -> Option<f64> {
        Some(self.used as f64 / self.limit? as f64)
    }

    pub fn is_nearly_full(self) -> bool {
        self.ratio().is_some_and(|ratio| ratio > Self::NEARLY_FULL)
    }
}

impl Store {
    pub async fn usage(&self) -> Result<Usage, StoreError> {
        let (sum, mut batch) = (self.key("answer", "ledger:bytes"), Batch::default());
        let (memory, answers) = (batch.add(&sum, Op::Memory), batch.add(sum, Op::Get));
        let replies = self.run(batch).await?;
        let number = |at: usize| str::from_utf8(replies.list(memory).get(at)?).ok()?.parse().ok();
        Ok(Usage {
            used: number(0).unwrap_or(0),
            limit: number(1).filter(|limit| *limit > 0),
            answers: replies.number(answers).unwrap_or(0),
        })
    }
}
