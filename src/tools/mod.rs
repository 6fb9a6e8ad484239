//! What the command-line tools do, apart from their flags and output. They are clients: of an
//! agent, or of a sidecar's local API.

pub mod call;
mod client;
mod failure;
pub mod keys;
mod local;
pub mod replay;
pub mod sign;
mod target;

pub use client::{Client, Trust, parse_url};
pub use failure::{Exit, Failure};
pub use local::Local;
pub use target::{Place, Target};
