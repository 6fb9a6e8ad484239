//! Request bodies: buffered where they can be, so that they can be hashed and sent again, within
//! a memory budget that makes callers wait rather than fail.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, Limited, StreamBody};
use tokio::time::{Instant, timeout_at};

use super::{Body, Budget, FREE, Share, Tunnel};
use crate::{
    config::Limits,
    protocol::{Code, Problem},
};

/// A body of a stated length is given its room at once, so that it cannot be stranded half read.
/// If it has not arrived after this long, it keeps only the room for what has.
const RESERVED_FOR: Duration = Duration::from_millis(500);

/// How many requests from peers may wait for room. Each holds up to a window of a link meanwhile.
const MOST_WAITING: usize = 256;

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
    budget: Arc<Budget>,
    /// Set if only so many may wait.
    waiting: Option<Arc<Budget>>,
    largest: usize,
    largest_stream: u64,
}

impl Buffers {
    pub fn new(limits: &Limits) -> Self {
        let clamp = |size: u64| size.min(u32::MAX.into()) as usize;
        let fitting = limits.memory.map_or(u64::MAX, |memory| memory.as_u64() / 2);
        let largest = clamp(limits.buffered_body.as_u64().min(fitting));
        Self {
            budget: Budget::of_bytes(clamp(limits.buffered_total.as_u64() / 2).max(largest)),
            waiting: None,
            largest,
            largest_stream: limits.streamed_body.as_u64().max(largest as u64),
        }
    }

    /// For requests that come over links, where a sender does not wait for its turn.
    pub fn for_peers(limits: &Limits) -> Self {
        Self { waiting: Some(Budget::new(MOST_WAITING)), ..Self::new(limits) }
    }

    /// Buffers `body` if it fits `limits.buffered_body`, and leaves it a stream if not. `party` is
    /// whom it is charged to: those who wait for one party do not hold up another's.
    pub async fn read(&self, mut body: Body, party: &str) -> Result<Payload, Problem> {
        let declared = body.size_hint().exact();
        if declared.is_some_and(|length| length > self.largest as u64) {
            return self.stream(body);
        }
        let (declared, mut share, mut reserved_until) =
            (declared.unwrap_or(0) as usize, None, None);
        if declared > FREE {
            Box::pin(self.make_room(&mut share, party, declared)).await?;
            reserved_until = Some(Instant::now() + RESERVED_FOR);
        }
        let (mut buffer, mut trailers) = (Vec::new(), None);
        loop {
            let frame = match reserved_until {
                Some(until) => Box::pin(timeout_at(until, body.frame())).await,
                None => Ok(body.frame().await),
            };
            let frame = match frame {
                Ok(Some(frame)) => frame.map_err(unreadable)?,
                Ok(None) => break,
                Err(_) => {
                    share.iter_mut().for_each(|share| share.shrink(buffer.len()));
                    reserved_until = None;
                    continue;
                }
            };
            let data = match frame.into_data() {
                Ok(data) => data,
                Err(frame) => {
                    trailers = frame.into_trailers().ok().map(Box::new);
                    break;
                }
            };
            let size = buffer.len() + data.len();
            if size > self.largest {
                let read = [charged(buffer, share), data].map(|data| Ok(Frame::data(data)));
                return self.stream(Body::wrap(StreamBody::new(
                    stream::iter(read).chain(BodyStream::new(body)),
                )));
            }
            if size > FREE && reserved_until.is_none() {
                Box::pin(self.make_room(&mut share, party, size)).await?;
            }
            if buffer.is_empty() && body.is_end_stream() {
                return Ok(holding(data, share).into());
            }
            // Pages that are not yet written take no memory.
            buffer.reserve_exact(declared.saturating_sub(buffer.len()));
            buffer.extend_from_slice(&data);
        }
        Ok(Payload::Buffered { bytes: charged(buffer, share), trailers })
    }

    async fn make_room(
        &self,
        share: &mut Option<Share>,
        party: &str,
        size: usize,
    ) -> Result<(), Problem> {
        let mut place = self.waiting.as_ref().map(|waiting| waiting.share(party));
        if place.as_mut().is_some_and(|place| !place.cover(1)) {
            let detail = "too many large requests are waiting for memory: try again, or raise the called agent's limits.buffered_total";
            return Err(Problem::refusal(Code::Unavailable, detail)
                .with_retry_after(Duration::from_secs(1)));
        }
        share.get_or_insert_with(|| self.share(party)).grow(size).await;
        Ok(())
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
            if self.budget.is_wanted() {
                return;
            }
        }
    }

    /// An empty share of the budget.
    pub fn share(&self, party: &str) -> Share {
        self.budget.share(party)
    }
}

fn unreadable(error: super::BoxError) -> Problem {
    Problem::refusal(Code::BadRequest, format!("the request's body could not be read: {error}"))
}

/// Bytes whose room stays taken for as long as they live.
pub fn charged(mut buffer: Vec<u8>, share: Option<Share>) -> Bytes {
    if buffer.len() > FREE {
        buffer.shrink_to_fit();
    }
    holding(buffer.into(), share)
}

fn holding(bytes: Bytes, share: Option<Share>) -> Bytes {
    let Some(mut share) = share.filter(|_| bytes.len() > FREE) else { return bytes };
    share.shrink(bytes.len());
    Bytes::from_owner(Charged { bytes, _share: share })
}

struct Charged {
    bytes: Bytes,
    _share: Share,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::Pin,
        task::{Context, Poll},
    };

    use bytesize::ByteSize;
    use futures_util::FutureExt;
    use http_body::SizeHint;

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
        assert_eq!(
            buffers.read(chunked(100), "a").await.unwrap().bytes().unwrap().len(),
            100 << 10
        );
        let mut payload = buffers.read(chunked(300), "a").await.unwrap();
        assert!(payload.bytes().is_none());
        assert_eq!(
            payload.body().bytes(1 << 20).await.unwrap(),
            chunked(300).bytes(1 << 20).await.unwrap()
        );
        assert!(payload.is_spent());
        assert!(
            buffers.read(chunked(301), "a").await.unwrap().body().bytes(1 << 20).await.is_err()
        );
        let declared = Bytes::from(vec![0; 301 << 10]).into();
        assert_eq!(buffers.read(declared, "a").await.err().unwrap().code, Code::TooLarge);
    }

    #[tokio::test]
    async fn a_body_that_comes_in_one_piece_is_not_copied() {
        for size in [1, FREE, FREE + 1, 100 << 10] {
            let piece = Bytes::from(vec![0; size]);
            let payload = buffers().read(piece.clone().into(), "a").await.unwrap();
            assert_eq!(payload.bytes().unwrap().as_ptr_range(), piece.as_ptr_range());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_upload_that_stalls_holds_only_what_has_arrived() {
        struct Stalled(Option<u64>);
        impl http_body::Body for Stalled {
            type Data = Bytes;
            type Error = BoxError;
            fn poll_frame(
                self: Pin<&mut Self>,
                _: &mut Context<'_>,
            ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
                Poll::Pending
            }
            fn size_hint(&self) -> SizeHint {
                self.0.map_or_else(SizeHint::default, SizeHint::with_exact)
            }
        }
        let buffers = buffers();
        for length in [None, Some(100 << 10)] {
            tokio::select! {
                biased;
                _ = buffers.read(Body::wrap(Stalled(length)), "a") => panic!("it ended"),
                other = buffers.read(chunked(100), "a") => assert!(other.unwrap().is_charged()),
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_has_too_many_waiting_is_refused_and_another_is_not() {
        let buffers = Buffers { waiting: Some(Budget::new(4)), ..buffers() };
        let read = |party, kib: usize| {
            Box::pin(buffers.read(Bytes::from(vec![0; kib << 10]).into(), party))
        };
        let (_first, mut waiting) = (read("a", 60).await, [(); 3].map(|()| read("a", 60)));
        assert!(waiting.iter_mut().all(|each| each.now_or_never().is_none()));
        assert_eq!(read("a", 60).await.err().unwrap().code, Code::Unavailable);
        assert!(read("b", 20).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn large_bodies_wait_for_room_and_small_ones_do_not() {
        let buffers = buffers();
        let first = buffers.read(chunked(60), "a").await.unwrap();
        let mut second = Box::pin(buffers.read(Bytes::from(vec![0; 60 << 10]).into(), "a"));
        assert!((&mut second).now_or_never().is_none());
        assert!(buffers.read(chunked(16), "a").now_or_never().is_some());
        buffers.wanted_back().await;
        drop(first);
        assert_eq!(second.await.unwrap().bytes().unwrap().len(), 60 << 10);
    }
}
