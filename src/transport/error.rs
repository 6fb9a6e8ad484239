//! The error of every client here.

use rustix::io::Errno;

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

impl SendError {
    /// Whether this process had no descriptor or memory for a socket, which is no fault of the
    /// other side.
    pub fn is_own_shortage(&self) -> bool {
        let shortages = [Errno::MFILE, Errno::NFILE, Errno::NOBUFS, Errno::NOMEM];
        let Self::Connect(error) = self else { return false };
        Errno::from_io_error(error).is_some_and(|errno| shortages.contains(&errno))
    }
}
