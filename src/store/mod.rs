//! What an agent's replicas must remember together: idempotency records, answers, sessions and
//! callbacks.
//!
//! Every rule is written once, as a [`Batch`] of guarded steps that runs atomically in one round
//! trip. Redis and memory only run batches, so they cannot disagree about a rule.

mod affinity;
mod answer;
mod backlog;
mod batch;
mod callbacks;
mod edges;
mod idempotency;
mod loss;
mod memory;
mod observer;
mod redis;
mod reservation;
mod sessions;
#[cfg(test)]
mod tests;
mod transcript;

use std::{sync::Arc, time::Duration};

use aws_lc_rs::digest;
use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::sync::Notify;

pub use self::{
    answer::Answer,
    callbacks::{Callback, Due, GrantState},
    edges::Report,
    idempotency::{Admission, CallState, Entry},
    loss::Standing,
    observer::{Observer, Recorded},
    redis::{Rights, grant, users},
    reservation::{Outcome, Reservation},
    sessions::{Turn, TurnState},
    transcript::{INDEXED_SESSIONS, Message, TranscribedTurn, Transcript},
};
use self::{
    backlog::Backlog,
    batch::{Backend, Batch, Replies},
    loss::Continuity,
    memory::Memory,
    redis::Redis,
};
use crate::{
    config::{RedisLogin, StoreSettings},
    protocol::{AgentName, Code, Problem},
};

/// The version of every stored record. It changes only if an old reader would misread a new record.
const FORMAT: u32 = 1;

/// One agent's part of the store.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    backend: Arc<dyn Backend>,
    prefix: String,
    backlog: Backlog,
    continuity: Option<Continuity>,
    /// This instance has made a callback due.
    released: Notify,
}

/// What Redis's own settings say about at-most-once delivery.
#[derive(Debug, Default)]
pub struct Review {
    /// Each with its remedy.
    pub weaknesses: Vec<String>,
    /// Why nodes of a cluster cannot be used.
    pub out_of_reach: Vec<String>,
    /// What the promise also rests on, but could not be seen.
    pub unchecked: Vec<String>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct StoreError {
    reason: String,
    /// The batch left this process, so it may have run, or may yet.
    in_doubt: bool,
}

impl Store {
    /// Never waits: Redis is dialled when it is first needed.
    pub fn start(
        settings: &StoreSettings,
        agent: &AgentName,
        login: Option<RedisLogin>,
    ) -> anyhow::Result<Self> {
        if !settings.names_redis() {
            return Ok(Self::over(Arc::new(Memory::new(settings.memory_limit, None)), agent, None));
        }
        let redis = Redis::new(settings, login, &key_prefix(agent))?;
        Ok(Self::over(Arc::new(redis), agent, Some(Continuity::new(settings))))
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

    fn over(backend: Arc<dyn Backend>, agent: &AgentName, continuity: Option<Continuity>) -> Self {
        let (backlog, released) = Default::default();
        Self(Arc::new(Inner { backend, prefix: key_prefix(agent), backlog, continuity, released }))
    }

    fn key(&self, kind: &str, digest: &str) -> String {
        [&self.0.prefix, kind, ":", digest].concat()
    }

    async fn run(&self, batch: Batch) -> Result<Replies, StoreError> {
        self.0.backend.run(Arc::new(batch)).await
    }
}

impl StoreError {
    fn unsent(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), in_doubt: false }
    }

    fn in_doubt(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), in_doubt: true }
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        let detail = format!(
            "this needs the store, which is unavailable ({error}): try again with the same message id"
        );
        Problem::refusal(Code::StoreUnavailable, detail).with_retry_after(Duration::from_secs(1))
    }
}

/// What all of an agent's keys begin with. The braces keep them in one slot of a cluster.
pub fn key_prefix(agent: &AgentName) -> String {
    format!("agent-reach:{{{agent}}}:")
}

/// Names a list of texts. Going through JSON keeps `["a", "bc"]` apart from `["ab", "c"]`.
pub fn digest(parts: &[&str]) -> String {
    let json = serde_json::to_vec(parts).expect("strings are valid JSON");
    hex::encode(digest::digest(&digest::SHA256, &json))
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

fn encode(record: &impl Serialize) -> Bytes {
    let json = serde_json::to_vec(&Versioned { format: FORMAT, record });
    json.expect("records are plain structs").into()
}

/// `None` for a record that is damaged or of another format. Unknown fields are ignored.
fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let stored: Versioned<T> = serde_json::from_slice(bytes).ok()?;
    (stored.format == FORMAT).then_some(stored.record)
}

pub fn now_ms() -> u64 {
    millis(std::time::UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}
