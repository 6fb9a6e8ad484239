//! The sidecar's settings, with their defaults. Doc comments here become the JSON Schema's text.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    ChainSettings, GatewaySettings, IdentitySettings, RegistrySettings, ReplaySettings,
    SigningSettings, StoreSettings, TracingSettings,
};
use crate::protocol::{AgentName, NamePattern};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Settings {
    pub agent: AgentSettings,
    pub listen: ListenSettings,
    pub registry: RegistrySettings,
    pub identity: IdentitySettings,
    pub signing: SigningSettings,
    pub store: StoreSettings,
    pub sessions: SessionSettings,
    pub replay: ReplaySettings,
    pub policy: PolicySettings,
    pub routing: RoutingSettings,
    pub results: ResultSettings,
    pub context: ContextSettings,
    pub chain: ChainSettings,
    pub drain: DrainSettings,
    pub limits: Limits,
    pub log: LogSettings,
    pub tracing: TracingSettings,
    /// For `reach gateway` alone.
    pub gateway: Option<GatewaySettings>,
    /// Threads that carry calls. Default: 1.
    pub workers: Option<std::num::NonZeroU8>,
    /// What the loader found unwise, to be logged once there is a log.
    #[serde(skip)]
    pub warnings: Vec<String>,
    /// The file that these were read from, whose `policy` section is followed.
    #[serde(skip)]
    pub file: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AgentSettings {
    /// A DNS label. Required.
    pub id: String,
    /// May hold dots, as in `prod.east-1`.
    pub namespace: String,
    /// Tells replicas apart. Default: the host name.
    pub instance: String,
    /// The agent's port on loopback. Leave it out for an agent that only calls.
    pub port: Option<u16>,
    /// Where gRPC calls go, for an agent that serves them apart from HTTP. Default: `port`.
    pub grpc_port: Option<u16>,
    pub profile: Option<PathBuf>,
    /// Where the agent serves MCP, as in `/mcp`. Its tools then become capabilities.
    pub mcp_path: Option<String>,
    /// Instances with the same value together get that percentage of new calls and sessions.
    pub canary: Option<u8>,
    pub health: HealthSettings,
}

impl AgentSettings {
    pub fn name(&self) -> anyhow::Result<AgentName> {
        AgentName::new(&self.namespace, &self.id).map_err(anyhow::Error::msg)
    }
}

impl Default for AgentSettings {
    fn default() -> Self {
        Self {
            id: String::new(),
            namespace: "default".to_owned(),
            instance: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            port: None,
            grpc_port: None,
            profile: None,
            mcp_path: None,
            canary: None,
            health: HealthSettings::default(),
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HealthSettings {
    pub path: String,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub interval: Duration,
    /// A probe that is unanswered for this much longer than usual marks the agent as stalled.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub stall_after: Duration,
    /// The agent's Prometheus endpoint, read for GC pauses and backlog.
    pub metrics_path: Option<String>,
    /// The gauge there that holds the backlog.
    pub backlog_metric: Option<String>,
    pub backlog_threshold: u32,
}

impl Default for HealthSettings {
    fn default() -> Self {
        Self {
            path: "/health".to_owned(),
            interval: Duration::from_secs(1),
            stall_after: Duration::from_millis(500),
            metrics_path: None,
            backlog_metric: None,
            backlog_threshold: 32,
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ListenSettings {
    /// For the agent. Must be loopback.
    pub local: SocketAddr,
    /// mTLS, for peers.
    pub mesh: SocketAddr,
    /// Read-only: metrics, probes and status.
    pub admin: SocketAddr,
    /// The `host:port` that peers dial. Default: `mesh` if that names one address, else this host's.
    pub advertise: Option<String>,
}

impl Default for ListenSettings {
    fn default() -> Self {
        Self {
            local: (Ipv4Addr::LOCALHOST, 8910).into(),
            mesh: (Ipv4Addr::UNSPECIFIED, 8912).into(),
            admin: (Ipv4Addr::UNSPECIFIED, 8913).into(),
            advertise: None,
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PolicySettings {
    /// Who may call this agent. Default: its own namespace.
    pub allow: Option<Vec<NamePattern>>,
    /// Who may not, whatever `allow` says.
    pub deny: Vec<NamePattern>,
    /// The gateways that may vouch for a token's claims. They must pass `allow` too.
    pub gateways: Vec<NamePattern>,
    /// Each role, and the callers that hold it.
    pub roles: BTreeMap<String, Vec<NamePattern>>,
    /// A Rego file, or a folder of them, that defines `data.agent_reach.allow`.
    pub rego: Option<PathBuf>,
    /// A decision that takes longer than this is a denial.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub rego_timeout: Duration,
}

impl Default for PolicySettings {
    fn default() -> Self {
        let rego_timeout = Duration::from_millis(250);
        Self {
            allow: None,
            deny: Vec::new(),
            gateways: Vec::new(),
            roles: BTreeMap::new(),
            rego: None,
            rego_timeout,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RoutingSettings {
    /// For each capability, the agents that this one accepts as interchangeable providers of it.
    pub equals: BTreeMap<String, Vec<NamePattern>>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ResultSettings {
    /// Phrases, in any letter case, that make an answer suspicious.
    pub apologies: Vec<String>,
}

impl Default for ResultSettings {
    fn default() -> Self {
        let apologies = [
            "as an AI language model",
            "I'm sorry, but I",
            "I am sorry, but I",
            "I'm sorry, I can",
            "I'm sorry, I don't",
            "I apologize, but I",
            "I cannot fulfill",
            "I can't assist with",
            "I cannot assist with",
            "作为一个AI",
            "作为一个人工智能",
            "作为AI语言模型",
            "抱歉，我无法",
            "抱歉，我不能",
            "抱歉，我不明白",
            "抱歉，我不知道",
            "对不起，我无法",
            "对不起，我不能",
        ];
        Self { apologies: apologies.map(str::to_owned).into() }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ContextSettings {
    /// Refuse a caller's second `execute` of a capability in one context.
    pub execute_once: bool,
    /// Refuse this agent's own `execute` until it has sent or received a `plan` in that context.
    pub plan_before_execute: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SessionSettings {
    /// How long a session, with its state, lasts without a turn. Up to a year.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub idle: Duration,
}

impl Default for SessionSettings {
    fn default() -> Self {
        Self { idle: Duration::from_secs(30 * 60) }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DrainSettings {
    /// How long open calls may take to finish.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    /// How long new calls are still accepted, from callers that have not heard of the drain.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub grace: Duration,
}

impl Default for DrainSettings {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(120), grace: Duration::from_secs(3) }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Limits {
    /// The process's private memory. Near it, calls wait or are refused. Default: no limit.
    #[schemars(with = "Option<String>")]
    pub memory: Option<ByteSize>,
    /// A request's or response's headers, and its trailers.
    #[schemars(with = "String")]
    pub headers: ByteSize,
    /// A body up to this size is buffered, hashed and can be resent.
    #[schemars(with = "String")]
    pub buffered_body: ByteSize,
    /// All buffered bodies together. Past it, callers wait.
    #[schemars(with = "String")]
    pub buffered_total: ByteSize,
    /// A request body that is streamed.
    #[schemars(with = "String")]
    pub streamed_body: ByteSize,
    /// Nesting in a JSON body that the sidecar reads.
    pub json_depth: usize,
    /// Values in such a body. An object counts as 8.
    pub json_values: usize,
    #[schemars(with = "String")]
    pub profile: ByteSize,
    /// Calls open at once, in each direction.
    pub open_calls: usize,
}

impl Limits {
    pub const LEAST_MEMORY: ByteSize = ByteSize::mib(32);
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory: None,
            headers: ByteSize::kib(64),
            buffered_body: ByteSize::mib(16),
            buffered_total: ByteSize::mib(64),
            streamed_body: ByteSize::gib(1),
            json_depth: 128,
            json_values: 1_000_000,
            profile: ByteSize::kib(256),
            open_calls: 10_000,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LogSettings {
    pub level: LogLevel,
    pub format: LogFormat,
    /// Write one JSON line to standard output for every inbound call and refusal.
    pub audit: bool,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self { level: LogLevel::Info, format: LogFormat::Json, audit: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Json,
    Text,
}
