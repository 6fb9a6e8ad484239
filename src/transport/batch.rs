//! Gathers a link's writes. The h2 crate flushes after every data frame, which would cost a TLS
//! record and a system call each; here all that one turn of the connection wrote leaves together.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Past this, a write waits for the socket: four full TLS records.
const BATCH: usize = 64 << 10;

/// A write of this size fills records by itself, so copying it here would gain nothing.
const LARGE: usize = 32 << 10;

/// One clone goes to h2. The connection's task keeps the other, and calls [`Self::send`] after
/// each poll of the connection.
pub struct Batched<T>(Arc<Mutex<Inner<T>>>);

struct Inner<T> {
    io: T,
    queued: Vec<u8>,
    unflushed: bool,
}

impl<T: AsyncWrite + Unpin> Batched<T> {
    pub fn new(io: T) -> (Self, Self) {
        let inner = Arc::new(Mutex::new(Inner { io, queued: Vec::new(), unflushed: false }));
        (Self(inner.clone()), Self(inner))
    }

    /// Writes what the socket will take; the task is woken for the rest.
    pub fn send(&self, cx: &mut Context<'_>) -> io::Result<()> {
        match self.0.lock().poll_send(cx) {
            Poll::Ready(result) => result,
            Poll::Pending => Ok(()),
        }
    }
}

impl<T: AsyncWrite + Unpin> Inner<T> {
    /// One write of what is queued and then `more`. Gives how much of `more` it took.
    fn poll_write_behind_queued(
        &mut self,
        cx: &mut Context<'_>,
        more: &[u8],
    ) -> Poll<io::Result<usize>> {
        let slices = [IoSlice::new(&self.queued), IoSlice::new(more)];
        let written = ready!(Pin::new(&mut self.io).poll_write_vectored(cx, &slices))?;
        self.unflushed = true;
        let of_queued = self.queued.drain(..written.min(self.queued.len())).len();
        Poll::Ready(if written == 0 {
            Err(io::ErrorKind::WriteZero.into())
        } else {
            Ok(written - of_queued)
        })
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.queued.is_empty() {
            ready!(self.poll_write_behind_queued(cx, &[]))?;
        }
        if self.unflushed {
            ready!(Pin::new(&mut self.io).poll_flush(cx))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Batched<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut inner = self.0.lock();
        if data.len() >= LARGE {
            loop {
                if let taken @ 1.. = ready!(inner.poll_write_behind_queued(cx, data))? {
                    return Poll::Ready(Ok(taken));
                }
            }
        }
        if inner.queued.len() >= BATCH {
            ready!(inner.poll_send(cx))?;
        }
        let taken = data.len().min(BATCH - inner.queued.len());
        inner.queued.extend_from_slice(&data[..taken]);
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut inner = self.0.lock();
        ready!(inner.poll_send(cx))?;
        Pin::new(&mut inner.io).poll_shutdown(cx)
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Batched<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().io).poll_read(cx, buffer)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn writes_of_any_size_arrive_in_order(sizes in prop::collection::vec(0..3 * LARGE, 0..8), room in 500..4 * BATCH) {
            let writes: Vec<Vec<u8>> = sizes.iter().map(|size| (0..*size).map(|at| (at % 251) as u8).collect()).collect();
            let ((near, mut far), mut read) = (duplex(room), Vec::new());
            let write = async {
                let (mut batched, _) = Batched::new(near);
                for data in &writes {
                    batched.write_all(data).await?;
                }
                batched.shutdown().await
            };
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(async { tokio::try_join!(write, far.read_to_end(&mut read)) }).unwrap();
            prop_assert!(read == writes.concat());
        }
    }
}
