//! What an agent's replicas must remember together: idempotency records, answers, sessions and
//! callbacks.
//!
//! Every rule is written once, as a [`Batch`] of guarded steps that runs atomically in one round
//! trip. Redis and memory only run batches, so they cannot disagree about a rule.

mod admission;
mod affinity;
mod answer;
mod backlog;
mod batch;
mod callbacks;
mod calls;
mod edges;
mod error;
mod format;
mod loss;
mod mask;
mod memory;
mod observer;
mod quota;
mod record;
mod redis;
mod reservation;
mod session_state;
mod sessions;
#[cfg(test)]
mod tests;
mod transcript;
mod unsettled;
mod usage;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::sync::{Notify, watch};

pub use self::{
    admission::{Admission, Entry, Role},
    answer::Answer,
    batch::Review,
    callbacks::{Callback, Due, PermitState},
    edges::Report,
    error::StoreError,
    format::{digest, key_prefix},
    loss::Standing,
    observer::{Observer, Recorded},
    quota::Quota,
    record::{CallState, Details, RecordKey},
    redis::{KEYS_PAGE, Keyspace, Rights, Scan, StoredKey, grant, users},
    reservation::{Outcome, Reservation},
    sessions::{Turn, TurnState},
    transcript::{INDEXED_SESSIONS, Message, TranscribedTurn, Transcript},
    unsettled::{Selection, Unsettled},
    usage::Usage,
};
use self::{
    backlog::Backlog,
    batch::{Backend, Batch, Replies},
    format::{decode, encode, millis},
    loss::Continuity,
    memory::Memory,
    redis::Redis,
};
use crate::{
    config::{RedisLogin, StoreSettings},
    protocol::AgentName,
};

/// One agent's part of the store.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    backend: Arc<dyn Backend>,
    prefix: String,
    settings: StoreSettings,
    session_idle: OnceLock<Duration>,
    backlog: Backlog,
    continuity: Option<Continuity>,
    /// This instance has made a callback due.
    released: Notify,
}

impl Store {
    /// Never waits: Redis is dialled when it is first needed.
    pub fn start(
        settings: &StoreSettings,
        agent: &AgentName,
        login: Option<watch::Receiver<RedisLogin>>,
    ) -> anyhow::Result<Self> {
        if !settings.names_redis() {
            let memory = Memory::new(settings.memory_limit, None);
            return Ok(Self::over(Arc::new(memory), agent, Some(settings)));
        }
        let redis = Redis::new(settings, login, &key_prefix(agent))?;
        Ok(Self::over(Arc::new(redis), agent, Some(settings)))
    }

    /// A store in memory for several sidecars of one process; see [`Self::for_agent`].
    pub fn shared_memory(agent: &AgentName) -> Self {
        let limit = StoreSettings::default().memory_limit;
        Self::over(Arc::new(Memory::new(limit, Some("memory"))), agent, None)
    }

    /// Another sidecar's part of the same store.
    pub fn for_agent(&self, agent: &AgentName) -> Self {
        Self::over(self.0.backend.clone(), agent, None)
    }

    /// Equal for replicas that share their idempotency records. `None` if this instance is alone.
    pub fn id(&self) -> Option<String> {
        self.0.backend.id()
    }

    pub async fn review(&self) -> Result<Review, StoreError> {
        self.0.backend.review().await
    }

    fn over(
        backend: Arc<dyn Backend>,
        agent: &AgentName,
        settings: Option<&StoreSettings>,
    ) -> Self {
        let settings = settings.cloned().unwrap_or_default();
        let continuity = settings.names_redis().then(|| Continuity::new(&settings));
        let (backlog, released) = Default::default();
        Self(Arc::new(Inner {
            backend,
            prefix: key_prefix(agent),
            settings,
            session_idle: OnceLock::new(),
            backlog,
            continuity,
            released,
        }))
    }

    fn key(&self, kind: &str, digest: &str) -> String {
        [&self.0.prefix, kind, ":", digest].concat()
    }

    async fn run(&self, batch: Batch) -> Result<Replies, StoreError> {
        self.0.backend.run(Arc::new(batch)).await
    }
}
