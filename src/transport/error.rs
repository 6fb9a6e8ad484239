//! The error of every client here.

use super::BoxError;

/// Why a request got no answer. The difference decides whether sending it again is safe.
#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// Nothing listens there, or the connection could not be set up.
    #[error("cannot connect: {0}")]
    Connect(#[source] std::io::Error),
    /// The other side provably did not act on the request.
    #[error("not sent: {0}")]
    NotSent(#[source] BoxError),
    /// The other side may have acted on it.
    #[error("connection lost: {0}")]
    Lost(#[source] BoxError),
}
