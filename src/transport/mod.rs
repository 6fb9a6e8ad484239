//! Listeners, connections and bodies. This layer moves HTTP and knows whether a request left; it
//! knows nothing of identities, registries or policy.

mod agent;
mod backpressure;
mod batch;
mod body;
mod boxed;
mod budget;
mod connection;
mod early_answer;
mod error;
mod event_stream;
mod grpc_health;
mod idle;
mod linger;
pub mod link;
mod liveness;
mod memory;
mod offload;
mod open_calls;
mod payload;
pub mod remote;
mod serve;
mod socket;
mod tunnel;

pub use agent::{AgentClient, FreshConnection};
pub use body::{Body, BoxError, json_response};
pub use boxed::boxed;
pub use budget::{Budget, Share};
pub use error::SendError;
pub use event_stream::is_listening;
pub use linger::Lingering;
pub use memory::{FREE, Memory};
pub use offload::{SMALL, offload};
pub use open_calls::{OpenCall, OpenCalls};
pub use payload::{Buffers, Payload, charged};
pub use serve::{HeaderTimeout, Listener, serve_http};
pub use socket::Socket;
pub use tunnel::Tunnel;

/// Header lines in one HTTP/1 message. hyper's default of 100 is met long before the size limit.
const MOST_HEADERS: usize = 512;

/// What a connection's parser accepts, given `limits.headers`. The slack lets the sidecar add its
/// own headers, and answer a modest excess with its own error rather than a bare 431 or a reset.
fn header_ceiling(limits: &crate::config::Limits) -> u32 {
    u32::try_from(limits.headers.as_u64().saturating_mul(2)).unwrap_or(u32::MAX).max(32 << 10)
}
