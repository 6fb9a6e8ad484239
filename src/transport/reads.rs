//! Keeps hyper's read buffers small. One doubles whenever a read fills it, stays that large for as
//! long as its connection lasts, and a body that is not read on holds up to three.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, ReadBuf},
    net::TcpStream,
    sync::{Semaphore, SemaphorePermit},
};

use super::Memory;

/// Only this many connections may read in large pieces.
static LARGE_READS: Semaphore = Semaphore::const_new(64);

/// One byte short of filling hyper's first size of buffer, and its second.
const SMALLEST_READ: usize = (8 << 10) - 1;
const SMALL_READ: usize = (16 << 10) - 1;

/// How much one connection may read at once.
#[derive(Default)]
pub(super) struct Reads {
    large: Option<SemaphorePermit<'static>>,
    /// The last read filled its buffer. Until then, memory is not worth a look.
    is_busy: bool,
}

impl Reads {
    pub fn poll(
        &mut self,
        stream: &mut TcpStream,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let most = match self.large {
            _ if self.is_busy && Memory::now().is_short() => SMALLEST_READ,
            Some(_) => usize::MAX,
            None => SMALL_READ,
        };
        let before = buffer.filled().len();
        if buffer.remaining() <= most {
            ready!(Pin::new(stream).poll_read(context, buffer))?;
        } else {
            let mut piece = ReadBuf::new(buffer.initialize_unfilled_to(most));
            ready!(Pin::new(stream).poll_read(context, &mut piece))?;
            let read = piece.filled().len();
            buffer.advance(read);
        }
        let read = buffer.filled().len() - before;
        self.is_busy = read >= SMALLEST_READ;
        if read == SMALL_READ && self.large.is_none() {
            self.large = LARGE_READS.try_acquire().ok();
        }
        Poll::Ready(Ok(()))
    }
}
