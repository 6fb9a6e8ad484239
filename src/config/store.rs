//! Where idempotency records and sessions are kept, and what replay keeps.

use std::{fmt, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Moved, StoreAddress};

/// With no server named the store is in memory, and holds for this instance only.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StoreSettings {
    /// A `redis://` or `rediss://` URL, of one server or of any node of a Redis Cluster. Give this
    /// or `sentinel`.
    pub redis: Option<String>,
    pub sentinel: SentinelSettings,
    pub user: Option<String>,
    /// The variable that holds the user's password.
    pub password_env: Option<String>,
    /// A file that holds it, read again for each new connection.
    pub password_file: Option<PathBuf>,
    pub tls: StoreTls,
    /// How many replicas must acknowledge an idempotency record. Default: those that Sentinel or
    /// the cluster could promote, or else none.
    pub replicas: Option<u32>,
    /// What becomes of keyed calls once Redis is found to have lost data.
    pub on_loss: OnLoss,
    /// How long one exchange with Redis may take.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    /// What this agent's kept answers and replay records may take in Redis. Past it, the oldest go.
    #[schemars(with = "String")]
    pub budget: ByteSize,
    /// The most idempotency records that this agent may have. Default: its share of Redis.
    pub max_keys: Option<u64>,
    /// The most sessions that it may have. Default: its share of Redis.
    pub max_sessions: Option<u64>,
    pub keep: Lifetimes,
    /// What the store may hold when it is in memory.
    #[schemars(with = "String")]
    pub memory_limit: ByteSize,
    /// How often the console's counts are written to Redis. `0s` writes none.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub edge_interval: Duration,
}

impl Default for StoreSettings {
    fn default() -> Self {
        Self {
            redis: None,
            sentinel: SentinelSettings::default(),
            user: None,
            password_env: None,
            password_file: None,
            tls: StoreTls::default(),
            replicas: None,
            on_loss: OnLoss::default(),
            timeout: Duration::from_secs(2),
            budget: ByteSize::mib(128),
            max_keys: None,
            max_sessions: None,
            keep: Lifetimes::default(),
            memory_limit: ByteSize::mib(64),
            edge_interval: Duration::from_secs(5),
        }
    }
}

impl StoreSettings {
    /// Whether a Redis is named, directly or through Sentinel.
    pub fn names_redis(&self) -> bool {
        self.redis.is_some() || !self.sentinel.urls.is_empty()
    }

    pub fn at(&self, address: &StoreAddress) -> Self {
        let urls = address.urls().to_vec();
        let (redis, sentinel) = match address.sentinel_name().map(str::to_owned) {
            Some(name) => (None, SentinelSettings { urls, name, ..self.sentinel.clone() }),
            None => (urls.into_iter().next(), SentinelSettings::default()),
        };
        Self { redis, sentinel, ..self.clone() }
    }

    fn address(&self) -> StoreAddress {
        match &self.redis {
            Some(url) => StoreAddress::new(vec![url.clone()], None),
            None => StoreAddress::new(self.sentinel.urls.clone(), Some(self.sentinel.name.clone())),
        }
    }
}

/// How long things are kept. Keys and answers have theirs in the profile, under `idempotency`.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Lifetimes {
    /// A session's replay record, after its last turn. `0s` keeps none.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub replay: Duration,
    /// That a context has had an `execute_once` call, or a plan.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub contexts: Duration,
    /// Which replica and which subject have a task, after its last use.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub tasks: Duration,
}

impl Default for Lifetimes {
    fn default() -> Self {
        let day = Duration::from_secs(24 * 3600);
        Self { replay: day, contexts: day, tasks: day }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnLoss {
    #[default]
    Warn,
    Refuse,
}

impl OnLoss {
    pub fn consequence(self) -> &'static str {
        match self {
            Self::Warn => "a keyed call that is resent may run twice",
            Self::Refuse => "keyed calls are refused",
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SentinelSettings {
    /// Every Sentinel's URL. With `rediss://`, the servers that they name are dialled with TLS too.
    pub urls: Vec<String>,
    /// The name under which they monitor the primary.
    pub name: String,
    /// The variable that holds the Sentinels' own password.
    pub password_env: Option<String>,
    pub password_file: Option<PathBuf>,
}

impl Default for SentinelSettings {
    fn default() -> Self {
        let name = "mymaster".to_owned();
        Self { urls: Vec::new(), name, password_env: None, password_file: None }
    }
}

/// PEM files for `rediss://`, read again for each new connection.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StoreTls {
    /// Default: the system's roots.
    pub roots: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

/// An agent's own Redis user, as the issuer hands it out.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RedisLogin {
    pub user: String,
    pub password: String,
    /// PEM: the roots that the server's certificate chains to, in place of the settings'.
    pub roots: Option<String>,
    pub sentinel: Option<SentinelLogin>,
    pub moved: Option<Moved>,
}

/// For Sentinels that ask for one. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SentinelLogin {
    pub user: Option<String>,
    pub password: String,
}

impl RedisLogin {
    /// The move of the Redis that `settings` name, if it has been moved.
    pub fn move_of(&self, settings: &StoreSettings) -> Option<&Moved> {
        self.moved.as_ref().filter(|moved| moved.covers(&settings.address()))
    }
}

impl fmt::Debug for RedisLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisLogin").field("user", &self.user).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ReplaySettings {
    /// Keep each turn's payloads too.
    pub payloads: bool,
    /// JSON fields to mask in kept payloads, at any depth and in any letter case.
    pub redact: Vec<String>,
}
