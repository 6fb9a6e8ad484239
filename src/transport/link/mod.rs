//! HTTP/2 between sidecars, on the h2 crate directly. That tells exactly when a stream was not
//! processed, and needs no extra task or channel for each call.

mod client;
mod server;
#[cfg(test)]
mod tests;

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
pub use client::{Link, Pool};
use h2::{Reason, SendStream};
use http_body::Body as _;
pub use server::serve;

use super::{Body, BoxError, Memory, memory::LARGEST_WINDOW};

pub(super) const STREAM_WINDOW: u32 = LARGEST_WINDOW;

/// The protocol's maximum, so that unread streams never starve the others on their connection.
pub(super) const CONNECTION_WINDOW: u32 = (1 << 31) - 1;

/// Streams on one link; the pool opens another link past it. A server allows twice this, since
/// it may count a stream for a moment after the client has stopped counting it.
const STREAMS: u32 = 1000;

/// A link ends once its peer has provoked this many resets, since each costs work and memory.
/// h2 counts over the link's whole life, and counts every frame that comes late for a call that
/// was given up. So its default of 1,024 would end a sound link, and every call on it, after one
/// burst of time-outs. This allows for a whole window of late frames on every stream.
const ERROR_RESETS: usize = STREAMS as usize * (STREAM_WINDOW as usize / DEFAULT_FRAME);

/// A peer that leaves a ping unanswered for this long is gone, and its streams end.
const GONE_AFTER: Duration = Duration::from_secs(20);

/// A body that fits one frame is not copied to be put together, and is cheaper to frame.
const LARGEST_FRAME: u32 = 128 << 10;

/// HTTP/2's own size. A body's end that is no longer is queued without waiting for room.
const DEFAULT_FRAME: usize = 16 << 10;

/// The window of a link's streams, which follows the memory that is left.
struct Window(u32);

impl Window {
    /// `set` fails while the peer has yet to acknowledge the last size, and is then tried again
    /// when it has. Narrowing needs h2 0.4.21: earlier releases could stall a stream.
    fn fit(&mut self, set: impl FnOnce(u32) -> Result<(), h2::Error>) {
        let wanted = Memory::now().window();
        // Widened only by a clear margin, since each change visits every stream.
        let is_due = wanted < self.0 || wanted >= (4 * self.0).min(STREAM_WINDOW);
        if wanted != self.0 && is_due && set(wanted).is_ok() {
            self.0 = wanted;
        }
    }
}

/// Copies `body` to `stream`, reading no further ahead than the peer has room for.
async fn pump(mut body: Body, mut stream: SendStream<Bytes>) -> Result<(), BoxError> {
    let mut waiting = None;
    let result = poll_fn(|cx| poll_pump(&mut body, &mut stream, &mut waiting, cx)).await;
    if result.is_err() {
        // A reset, so that the peer cannot take a cut body for a whole one.
        stream.send_reset(Reason::CANCEL);
    }
    result
}

fn poll_pump(
    body: &mut Body,
    stream: &mut SendStream<Bytes>,
    waiting: &mut Option<Bytes>,
    cx: &mut Context<'_>,
) -> Poll<Result<(), BoxError>> {
    loop {
        if let Some(data) = waiting {
            stream.reserve_capacity(data.len());
            while stream.capacity() == 0 {
                ready!(stream.poll_capacity(cx)).ok_or("the peer closed the stream")??;
            }
            let part = data.split_to(data.len().min(stream.capacity()));
            waiting.take_if(|rest| rest.is_empty());
            let last = waiting.is_none() && body.is_end_stream();
            stream.send_data(part, last)?;
            if last {
                return Poll::Ready(Ok(()));
            }
            continue;
        }
        let Poll::Ready(frame) = Pin::new(&mut *body).poll_frame(cx) else {
            // While the body is silent, only a reset shows that the reader has left.
            return stream.poll_reset(cx).map(|reason| Err(h2::Error::from(reason?).into()));
        };
        match frame.transpose()?.map(http_body::Frame::into_data) {
            Some(Ok(data)) if data.len() <= DEFAULT_FRAME && body.is_end_stream() => {
                return Poll::Ready(Ok(stream.send_data(data, true)?));
            }
            Some(Ok(data)) => *waiting = Some(data).filter(|data| !data.is_empty()),
            Some(Err(other)) => {
                if let Ok(trailers) = other.into_trailers() {
                    return Poll::Ready(Ok(stream.send_trailers(trailers)?));
                }
            }
            None => return Poll::Ready(Ok(stream.send_data(Bytes::new(), true)?)),
        }
    }
}
