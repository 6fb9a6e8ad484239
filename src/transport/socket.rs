//! A TCP connection that keeps what is buffered for it small, in hyper and in the kernel.
//!
//! hyper's read buffer doubles whenever a read fills it, stays that large for as long as its
//! connection lasts, and a body that is not read on holds up to three. The kernel's buffers grow to
//! several MiB each way, and a container is charged for them.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::{Semaphore, SemaphorePermit},
};

use super::{Memory, memory::LARGEST_WINDOW};

/// Only this many connections may read in large pieces.
static LARGE_READS: Semaphore = Semaphore::const_new(64);

/// One byte short of filling hyper's first size of buffer, and its second.
const SMALLEST_READ: usize = (8 << 10) - 1;
const SMALL_READ: usize = (16 << 10) - 1;

pub struct Socket {
    pub(super) stream: TcpStream,
    large_reads: Option<SemaphorePermit<'static>>,
    /// The last read filled its buffer. Until then, memory is not worth a look.
    is_busy: bool,
    /// What the kernel was last told that it may hold unsent.
    most_unsent: u32,
}

impl Socket {
    /// The kernel sizes its receive buffer, which must cover a round trip.
    pub fn remote(stream: TcpStream) -> Self {
        Self { stream, large_reads: None, is_busy: false, most_unsent: 0 }
    }

    /// To a program nearby, where a link's window is buffer enough.
    pub fn local(stream: TcpStream) -> Self {
        // Linux doubles the figure. If it refuses, the connection still works.
        let _ = SockRef::from(&stream).set_recv_buffer_size(LARGEST_WINDOW as usize / 2);
        Self::remote(stream)
    }

    /// Like a link's window, this follows the memory that is left. Bytes in flight do not count,
    /// so it slows no distant client.
    fn limit_unsent(&mut self) {
        let window = Memory::now().window();
        if std::mem::replace(&mut self.most_unsent, window) != window {
            #[cfg(target_os = "linux")]
            let _ = SockRef::from(&self.stream).set_tcp_notsent_lowat(window);
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let most = match self.large_reads {
            _ if self.is_busy && Memory::now().is_short() => SMALLEST_READ,
            Some(_) => usize::MAX,
            None => SMALL_READ,
        };
        let (stream, before) = (Pin::new(&mut self.stream), buffer.filled().len());
        if buffer.remaining() <= most {
            ready!(stream.poll_read(context, buffer))?;
        } else {
            let mut piece = ReadBuf::new(buffer.initialize_unfilled_to(most));
            ready!(stream.poll_read(context, &mut piece))?;
            let read = piece.filled().len();
            buffer.advance(read);
        }
        let read = buffer.filled().len() - before;
        self.is_busy = read >= SMALLEST_READ;
        if read == SMALL_READ && self.large_reads.is_none() {
            self.large_reads = LARGE_READS.try_acquire().ok();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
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
        self.limit_unsent();
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use futures_util::FutureExt;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
        task::unconstrained,
    };

    use super::*;

    #[tokio::test]
    async fn the_kernel_holds_little_for_a_reader_that_was_fast_and_then_stops() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let connected = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut writer, mut reader) =
            (Socket::remote(connected), Socket::local(listener.accept().await.unwrap().0));
        let (sent, mut received) = (vec![b'~'; 32 << 20], vec![0; 32 << 20]);
        tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut received)).unwrap();
        assert!(received == sent);

        let mut held = writer.write(&sent).await.unwrap();
        while let Some(written) = unconstrained(writer.write(&sent)).now_or_never() {
            held += written.unwrap();
        }
        assert!(held <= 3 * LARGEST_WINDOW as usize, "{held} bytes");
        assert_eq!(SockRef::from(&reader.stream).recv_buffer_size().unwrap(), 256 << 10);
    }
}
