//! gRPC. A method is a path, and messages pass unread.

mod classify;
mod status;

pub use classify::Grpc;
pub use status::{status_name, translate};

impl super::adapter::Adapter for Grpc {}
