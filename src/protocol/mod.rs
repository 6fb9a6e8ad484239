//! What sidecars say to agents and to each other: names, headers, signatures, profiles and
//! errors. Nothing here does I/O, so every rule can be tested as a plain function.

pub mod baggage;
pub mod copied;
pub mod delegation;
pub mod discovery;
pub mod envelope;
pub mod handle;
pub mod headers;
mod idempotency;
mod ids;
pub mod lineage;
mod name;
mod path;
mod problem;
mod problem_response;
mod profile;
pub mod restriction;
pub mod route;
pub mod routing;
pub mod session;
pub mod signature;
mod state;
pub mod stateful;
pub mod stop;
mod task;
pub mod timeout;
mod traceparent;
pub mod vouched;

pub use idempotency::{Idempotency, KeyScope, KeySource, RetryOn};
pub use ids::{ContextId, Intent, MessageId, SessionId, TraceId};
pub use name::{AgentName, NamePattern};
pub use path::RoutePath;
pub use problem::{Code, Delivered, Problem, excerpt};
pub use profile::{Auth, Capability, Concurrency, Effect, Profile, Protocol, RateLimit, Skill};
pub use state::State;
pub use task::TaskBody;
pub use traceparent::Traceparent;

/// The protocol version that this build speaks.
pub const VERSION: &str = "1.3";

/// On Kubernetes, the name of the sidecar's container.
pub const CONTAINER: &str = "agent-reach";

/// The label on every pod that has a sidecar, which NetworkPolicies and monitors select.
pub const INJECTED: &str = "agent-reach.io/injected";

/// Seconds since the Unix epoch, as signatures and stored records count time.
pub fn unix_seconds(time: std::time::SystemTime) -> u64 {
    time.duration_since(std::time::UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

/// Milliseconds since the Unix epoch.
pub fn now_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

/// Some editors and runtimes begin UTF-8 with a byte order mark.
pub fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// Whether an agent's answer to a probe shows it failing. Any other shows a live server, even one
/// without the route or with a login in front of it.
pub fn is_failure(status: http::StatusCode) -> bool {
    status.is_server_error() && status != http::StatusCode::NOT_IMPLEMENTED
}
