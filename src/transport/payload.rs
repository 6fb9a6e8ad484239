//! Request bodies: buffered where they can be, so that they can be hashed and sent again, within
//! a memory budget that makes callers wait rather than fail.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, Limited, StreamBody};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Body, Tunnel};
use crate::{
    config::Limits,
    protocol::{Code, Problem},
};

/// Bodies up to this size skip the budget, so that small calls never queue behind large ones.
/// `limits.open_calls` bounds them.
const FREE: usize = 16 << 10;

pub enum Payload {
    Buffered {
        bytes: Bytes,
        trailers: Option<Box<HeaderMap>>,
    },
    Stream(Body),
    /// What the caller will send once its connection is upgraded. Until then, nothing is spent.
    Tunnel(Tunnel),
    /// Handed on; it cannot be sent again.
    Spent,
}

impl Payload {
    pub fn bytes(&self) -> Option<&Bytes> {
        match self {
            Self::Buffered { bytes, .. } => Some(bytes),
            Self::Stream(_) | Self::Tunnel(_) | Self::Spent => None,
        }
    }

    /// A body for one attempt. A buffered payload keeps a copy; a stream is spent.
    pub fn body(&mut self) -> Body {
        match self {
            Self::Buffered { bytes, trailers } => Body::whole(bytes.clone(), trailers.clone()),
            Self::Tunnel(tunnel) => tunnel.body(),
            _ => self.take(),
        }
    }

    /// The body, keeping no copy, so that its memory is free as soon as it has been written.
    pub fn take(&mut self) -> Body {
        match std::mem::replace(self, Self::Spent) {
            Self::Buffered { bytes, trailers } => Body::whole(bytes, trailers),
            Self::Stream(body) => body,
            Self::Tunnel(_) | Self::Spent => Body::empty(),
        }
    }

    pub fn is_spent(&self) -> bool {
        matches!(self, Self::Spent)
    }

    /// Whether keeping this takes from the budget.
    pub fn is_charged(&self) -> bool {
        self.bytes().is_some_and(|bytes| bytes.len() > FREE)
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        Self::Buffered { bytes, trailers: None }
    }
}

/// The buffer budget of one direction. Each direction has half of `limits.buffered_total`: were
/// it shared, an agent's own call could wait for ever on bodies queued up for that busy agent.
pub struct Buffers {
    budget: Arc<Semaphore>,
    waiting: AtomicUsize,
    largest: usize,
    largest_stream: u64,
}

impl Buffers {
    pub fn new(limits: &Limits) -> Self {
        // The semaphore counts a request in 32 bits.
        let clamp = |size: u64| size.min(u32::MAX.into()) as usize;
        let largest = clamp(limits.buffered_body.as_u64());
        Self {
            budget: Arc::new(Semaphore::new(
                clamp(limits.buffered_total.as_u64() / 2).max(largest),
            )),
            waiting: AtomicUsize::new(0),
            largest,
            largest_stream: limits.streamed_body.as_u64().max(largest as u64),
        }
    }

    /// Buffers `body` if it fits `limits.buffered_body`, and leaves it a stream if not.
    pub async fn read(&self, mut body: Body) -> Result<Payload, Problem> {
        let declared = body.size_hint().exact();
        if declared.is_some_and(|length| length > self.largest as u64) {
            return self.stream(body);
        }
        // A reader reserves once, for the most it may need. Never waiting for more while holding
        // some is what rules out deadlock.
        let most = declared.map_or(self.largest, |length| length as usize);
        let mut permit =
            if declared.is_some() && most > FREE { self.reserve(most).await } else { None };
        let (mut buffer, mut trailers) = (Vec::new(), None);
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| {
                Problem::refusal(
                    Code::BadRequest,
                    format!("the request's body could not be read: {error}"),
                )
            })?;
            let data = match frame.into_data() {
                Ok(data) => data,
                Err(frame) => {
                    trailers = frame.into_trailers().ok().map(Box::new);
                    break;
                }
            };
            if buffer.is_empty() && data.len() <= FREE.min(most) && body.is_end_stream() {
                return Ok(data.into());
            }
            if buffer.len() + data.len() > self.largest {
                let read = [Charged::bytes(buffer, permit), data].map(|data| Ok(Frame::data(data)));
                return self.stream(Body::wrap(StreamBody::new(
                    stream::iter(read).chain(BodyStream::new(body)),
                )));
            }
            if permit.is_none() && buffer.len() + data.len() > FREE {
                permit = self.reserve(most).await;
            }
            if declared.is_some() {
                buffer.reserve_exact(most.saturating_sub(buffer.len()));
            }
            buffer.extend_from_slice(&data);
        }
        Ok(Payload::Buffered { bytes: Charged::bytes(buffer, permit), trailers })
    }

    /// Leaves `body` a stream, of at most `limits.streamed_body`.
    pub fn stream(&self, body: Body) -> Result<Payload, Problem> {
        if body.size_hint().lower() > self.largest_stream {
            return Err(self.too_large());
        }
        let limit = usize::try_from(self.largest_stream).unwrap_or(usize::MAX);
        Ok(Payload::Stream(Body::wrap(Limited::new(body, limit))))
    }

    pub fn too_large(&self) -> Problem {
        let detail = format!(
            "the request's body is over {} bytes: send less, or raise limits.streamed_body",
            self.largest_stream
        );
        Problem::refusal(Code::TooLarge, detail)
    }

    /// Resolves once a caller has kept its copy for a while and others are waiting for the room.
    /// The answer that it awaits may depend on one of them.
    pub async fn wanted_back(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if self.waiting.load(Relaxed) > 0 {
                return;
            }
        }
    }

    /// An empty share of the budget, for a holder that cannot wait.
    pub fn share(&self) -> Share {
        Share { budget: self.budget.clone(), permit: None }
    }

    async fn reserve(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        struct Waiting<'b>(&'b AtomicUsize);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        self.waiting.fetch_add(1, Relaxed);
        let _waiting = Waiting(&self.waiting);
        self.budget.clone().acquire_many_owned(bytes as u32).await.ok()
    }
}

/// Room for one buffer that grows.
pub struct Share {
    budget: Arc<Semaphore>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Share {
    /// Grows to `bytes` in all, unless the budget has no room now.
    pub fn cover(&mut self, bytes: usize) -> bool {
        let held = self.permit.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        if bytes <= held.max(FREE) {
            return true;
        }
        let more = u32::try_from(bytes - held).unwrap_or(u32::MAX);
        let Ok(mut permit) = self.budget.clone().try_acquire_many_owned(more) else { return false };
        if let Some(held) = self.permit.take() {
            permit.merge(held);
        }
        self.permit = Some(permit);
        true
    }

    /// The room stays taken for as long as the bytes live.
    pub fn bind(self, buffer: Vec<u8>) -> Bytes {
        Charged::bytes(buffer, self.permit)
    }
}

/// A buffer that returns its share of the budget when the last reference to it goes.
struct Charged {
    buffer: Vec<u8>,
    _permit: OwnedSemaphorePermit,
}

impl Charged {
    fn bytes(mut buffer: Vec<u8>, permit: Option<OwnedSemaphorePermit>) -> Bytes {
        let Some(mut permit) = permit else { return buffer.into() };
        buffer.shrink_to_fit();
        drop(permit.split(permit.num_permits().saturating_sub(buffer.len())));
        Bytes::from_owner(Self { buffer, _permit: permit })
    }
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

#[cfg(test)]
mod tests {
    use bytesize::ByteSize;
    use futures_util::FutureExt;

    use super::*;
    use crate::transport::BoxError;

    fn buffers() -> Buffers {
        Buffers::new(&Limits {
            buffered_body: ByteSize::kib(100),
            buffered_total: ByteSize::kib(200),
            streamed_body: ByteSize::kib(300),
            ..Limits::default()
        })
    }

    fn chunked(kib: usize) -> Body {
        let chunk = |n| Ok::<_, BoxError>(Frame::data(Bytes::from(vec![n as u8; 1024])));
        Body::wrap(StreamBody::new(stream::iter((0..kib).map(chunk))))
    }

    #[tokio::test]
    async fn a_body_past_the_buffer_limit_streams_whole_up_to_the_stream_limit() {
        let buffers = buffers();
        assert_eq!(buffers.read(chunked(100)).await.unwrap().bytes().unwrap().len(), 100 << 10);
        let mut payload = buffers.read(chunked(300)).await.unwrap();
        assert!(payload.bytes().is_none());
        assert_eq!(
            payload.body().bytes(1 << 20).await.unwrap(),
            chunked(300).bytes(1 << 20).await.unwrap()
        );
        assert!(payload.is_spent());
        assert!(buffers.read(chunked(301)).await.unwrap().body().bytes(1 << 20).await.is_err());
        let declared = Bytes::from(vec![0; 301 << 10]).into();
        assert_eq!(buffers.read(declared).await.err().unwrap().code, Code::TooLarge);
    }

    #[test]
    fn a_share_takes_only_the_room_that_is_free() {
        let buffers = buffers();
        let (mut first, mut second) = (buffers.share(), buffers.share());
        assert!(first.cover(50 << 10) && first.cover(90 << 10));
        assert!(second.cover(FREE) && !second.cover(FREE + 1));
        drop(first);
        assert!(second.cover(100 << 10) && !second.cover(101 << 10));
    }

    #[tokio::test(start_paused = true)]
    async fn large_bodies_wait_for_room_and_small_ones_do_not() {
        let buffers = buffers();
        let first = buffers.read(chunked(60)).await.unwrap();
        let mut second = Box::pin(buffers.read(chunked(60)));
        assert!((&mut second).now_or_never().is_none());
        assert!(buffers.read(chunked(16)).now_or_never().is_some());
        buffers.wanted_back().await;
        drop(first);
        assert_eq!(second.await.unwrap().bytes().unwrap().len(), 60 << 10);
    }
}
