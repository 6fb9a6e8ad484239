//! A connection whose answer is read even if its request could not be written to the end.
//!
//! A server may refuse an upload from its headers and close. hyper gives up at the failed write,
//! although the refusal is waiting to be read.

use std::{
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Socket;

/// Once the server has closed, what is written is discarded, and reading decides how the call ends.
pub(super) struct EarlyAnswer {
    socket: Socket,
    /// The kernel reports a reset once. If a write took the report, the end of the data must
    /// repeat it, or an answer of unstated length that was cut short would look whole.
    reset: bool,
}

impl EarlyAnswer {
    pub(super) fn new(socket: Socket) -> Self {
        Self { socket, reset: false }
    }
}

impl AsyncRead for EarlyAnswer {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
        if self.reset && room > 0 && buffer.remaining() == room {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for EarlyAnswer {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match ready!(Pin::new(&mut self.socket).poll_write_vectored(context, slices)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
            {
                self.reset |= error.kind() == ErrorKind::ConnectionReset;
                Poll::Ready(Ok(slices.iter().map(|slice| slice.len()).sum()))
            }
            written => Poll::Ready(written),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
