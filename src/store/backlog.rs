//! Writes that the store missed, tried again in the background within a budget of time and memory.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Semaphore, time::Instant};
use tokio_util::task::TaskTracker;

use super::{Store, batch::Batch};
use crate::transport::Memory;

/// How long a failed write is retried: past any failover, and as long as the longest time-out.
pub(super) const RETRY_FOR: Duration = Duration::from_secs(15 * 60);
const RETRY_WAITS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));

/// The bytes that writes waiting for a retry may hold, and the least that one counts for.
const BACKLOG_BYTES: usize = 64 << 20;
const LEAST_BYTES: usize = 4 << 10;

/// The writes that are waiting for the store to come back.
pub(super) struct Backlog {
    tasks: TaskTracker,
    room: Arc<Semaphore>,
}

impl Default for Backlog {
    fn default() -> Self {
        let tasks = TaskTracker::new();
        // A closed tracker still takes tasks; closing only lets `wait` return when none is left.
        tasks.close();
        Self { tasks, room: Arc::new(Semaphore::new(BACKLOG_BYTES)) }
    }
}

impl Store {
    /// Waits until no outcome is left to record.
    pub async fn flushed(&self) {
        self.0.backlog.tasks.wait().await;
    }

    /// One try now. What a promise rests on is then retried; the rest is best effort.
    pub(super) async fn write(&self, batch: Batch) {
        let batch = Arc::new(batch);
        if !batch.steps.is_empty()
            && self.0.backend.run(batch.clone()).await.is_err()
            && batch.durable
        {
            self.write_later(batch);
        }
    }

    /// An answer may use half the room. That its call ran, and with which status, may use it all.
    pub(super) fn write_later(&self, mut batch: Arc<Batch>) {
        let Backlog { tasks, room } = &self.0.backlog;
        let size = batch.size();
        if room.available_permits() < BACKLOG_BYTES / 2 + size || !Memory::now().has_room_for(size)
        {
            batch = Arc::new(batch.without_cache());
        }
        let weight = u32::try_from(batch.size().max(LEAST_BYTES)).unwrap_or(u32::MAX);
        let Ok(room) = room.clone().try_acquire_many_owned(weight) else {
            tracing::warn!("too many outcomes are waiting for the store; one stays unknown");
            return;
        };
        let backend = self.0.backend.clone();
        tasks.spawn(async move {
            let (give_up, mut wait) = (Instant::now() + RETRY_FOR, RETRY_WAITS.0);
            while let Err(error) = backend.run(batch.clone()).await {
                if Instant::now() > give_up {
                    tracing::warn!(%error, "gave up recording a call's outcome; it stays unknown");
                    break;
                }
                tokio::time::sleep(wait).await;
                wait = (wait * 2).min(RETRY_WAITS.1);
            }
            drop(room);
        });
    }
}
