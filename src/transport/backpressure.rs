//! Stops reading a body while the socket that it goes to is full.
//!
//! hyper would go on queueing it, up to twice `limits.headers` for each connection. That is outside
//! any link's window, so peers that stop reading could take a sidecar past `limits.memory`.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use http_body::{Body, Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Whether a connection's last write had to wait.
#[derive(Clone, Default)]
pub struct Backpressure(Arc<AtomicBool>);

/// A connection that reports its [`Backpressure`].
pub struct Watched<I>(pub I, pub Backpressure);

/// A body that waits while there is [`Backpressure`]. It must be polled by the task that writes to
/// the connection, as in HTTP/1. HTTP/2 needs none, since it has flow control.
pub struct Paced<B>(pub B, pub Option<Backpressure>);

impl Backpressure {
    fn note<T>(&self, write: Poll<T>, context: &Context<'_>) -> Poll<T> {
        if self.0.load(Relaxed) != write.is_pending() {
            self.0.store(write.is_pending(), Relaxed);
            if write.is_ready() {
                context.waker().wake_by_ref();
            }
        }
        write
    }
}

impl<B: Body + Unpin> Body for Paced<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        if self.1.as_ref().is_some_and(|pressure| pressure.0.load(Relaxed)) {
            return Poll::Pending;
        }
        Pin::new(&mut self.0).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl<I: AsyncRead + Unpin> AsyncRead for Watched<I> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl<I: AsyncWrite + Unpin> AsyncWrite for Watched<I> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.0).poll_write(context, bytes);
        self.1.note(write, context)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.0).poll_write_vectored(context, slices);
        self.1.note(write, context)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::{future::pending, sync::atomic::AtomicUsize, time::Duration};

    use bytes::Bytes;
    use futures_util::{StreamExt, stream};
    use http::Response;
    use http_body_util::StreamBody;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt, duplex},
        time::{sleep, timeout},
    };

    use super::*;
    use crate::{
        config::Limits,
        transport::{self, BoxError, HeaderTimeout, serve_http},
    };

    pub const PIECE: usize = 8 << 10;
    pub const PIECES: usize = 100;

    pub fn counted_pieces(taken: &'static AtomicUsize) -> transport::Body {
        let pieces = stream::iter(0..PIECES).then(move |_| async move {
            sleep(Duration::from_millis(1)).await;
            taken.fetch_add(1, Relaxed);
            Ok::<_, BoxError>(Frame::data(Bytes::from_static(&[b'~'; PIECE])))
        });
        transport::Body::wrap(StreamBody::new(pieces))
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_is_read_no_further_than_its_client_reads_and_then_arrives_whole() {
        static TAKEN: AtomicUsize = AtomicUsize::new(0);
        let answer = |_| async { Response::new(counted_pieces(&TAKEN)) };
        let (mut client, server) = duplex(PIECE);
        tokio::spawn(serve_http(server, Limits::default(), HeaderTimeout::None, pending(), answer));

        client.write_all(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n").await.unwrap();
        sleep(Duration::from_secs(1)).await;
        assert_eq!(TAKEN.load(Relaxed), 1);

        let mut read = Vec::new();
        timeout(Duration::from_secs(60), client.read_to_end(&mut read)).await.unwrap().unwrap();
        assert_eq!(read.iter().filter(|byte| **byte == b'~').count(), PIECE * PIECES);
    }
}
