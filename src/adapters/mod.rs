//! What the sidecar knows of the protocols that agents speak on top of HTTP. The pipelines call
//! in here only for calls that use one of them.

pub mod a2a;
mod discovery;
mod events;
pub mod grpc;
mod json;
pub mod mcp;

pub use discovery::Discovered;
