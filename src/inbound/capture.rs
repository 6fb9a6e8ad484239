//! Keeps a copy of an answer while it passes, for as long as it is small enough to store. Until
//! then the agent is read at its own pace, however slowly the caller reads.

use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::stream;
use http::{HeaderMap, header, response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use crate::{
    config::Limits,
    protocol::headers,
    store::Answer,
    transport::{Body, BoxError, Buffers, FREE, Share, charged},
};

/// A content type that holds one of these is a stream.
const STREAMS: [&str; 5] = ["ndjson", "jsonl", "json-seq", "grpc", "mixed-replace"];

/// A frame, or the end of the body.
pub type Next = Result<Option<Frame<Bytes>>, BoxError>;

/// What an answer's head says of its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Of a length that can be kept, or JSON: it is expected to end soon.
    Document,
    /// A stream, a tunnel, or too large: it is never kept.
    Stream,
    /// It may be either, as server-sent events may.
    Unstated,
}

impl Shape {
    pub fn of(fields: &HeaderMap) -> Self {
        let kind = headers::media_type(fields);
        match length(fields) {
            _ if fields.contains_key(headers::UPGRADE) => Self::Stream,
            _ if STREAMS.iter().any(|stream| kind.contains(stream)) => Self::Stream,
            Some(length) if length > Answer::LIMIT => Self::Stream,
            Some(_) => Self::Document,
            None if kind.ends_with("json") => Self::Document,
            None => Self::Unstated,
        }
    }
}

fn length(fields: &HeaderMap) -> Option<usize> {
    headers::text(fields, &header::CONTENT_LENGTH)?.parse().ok()
}

/// However low the limits are, it has room for one answer of the largest size that is kept.
pub fn budget(limits: &Limits) -> Buffers {
    Buffers::new(&Limits { buffered_body: ByteSize::b(Answer::LIMIT as u64), ..*limits })
}

pub struct Capture {
    /// All so far while it is kept, and then only what the caller has yet to be sent.
    data: Vec<u8>,
    sent: usize,
    /// The bytes still to come, if the head says and no trailers can follow them.
    left: Option<usize>,
    share: Option<Share>,
    pub trailers: HeaderMap,
    pub is_kept: bool,
    /// The last frame has been read.
    pub ended: bool,
}

impl Capture {
    /// The copy is given up when `share` cannot grow.
    pub fn of(fields: &HeaderMap, body: &Body, share: Share) -> Self {
        let ended = body.is_end_stream();
        let is_kept = ended || Shape::of(fields) != Shape::Stream;
        let (left, trailers) = (length(fields).filter(|_| is_kept), HeaderMap::new());
        Self { data: Vec::new(), sent: 0, left, share: Some(share), trailers, is_kept, ended }
    }

    /// Reads one frame. Safe to cancel.
    pub async fn read(&mut self, body: &mut Body) -> Result<(), BoxError> {
        let frame = body.frame().await.transpose()?;
        let more = frame.as_ref().and_then(Frame::data_ref);
        self.left = self.left.map(|left| left.saturating_sub(more.map_or(0, Bytes::len)));
        self.ended = more.is_none() || self.left == Some(0) || body.is_end_stream();
        self.data.extend_from_slice(more.map_or(&[], |more| more));
        let size = self.data.len();
        self.is_kept = self.is_kept
            && size <= Answer::LIMIT
            && (size <= FREE || self.share.as_mut().is_some_and(|share| share.cover(size)));
        self.trailers = frame.and_then(|frame| frame.into_trailers().ok()).unwrap_or_default();
        Ok(())
    }

    /// Reads until the body ends or proves too large. Safe to cancel.
    pub async fn fill(&mut self, body: &mut Body) -> Result<(), BoxError> {
        while !self.ended && self.is_kept {
            self.read(body).await?;
        }
        Ok(())
    }

    /// The same for an answer whose only way out is the store. It waits for room, and the agent with
    /// it. At `until` the copy is given up, while there is still time to record that the call ran.
    pub async fn fill_patiently(
        &mut self,
        body: &mut Body,
        until: Instant,
    ) -> Result<(), BoxError> {
        let mut share = self.share.take();
        while !self.ended && self.data.len() + self.left.unwrap_or(0) <= FREE {
            self.read(body).await?;
        }
        let size = self.data.len() + self.left.unwrap_or(0);
        let most = if self.left.is_some() || self.ended { size } else { Answer::LIMIT };
        self.is_kept = size <= Answer::LIMIT;
        if let Some(share) = share.as_mut().filter(|_| self.is_kept && size > FREE) {
            self.is_kept = timeout_at(until, share.grow(most)).await.is_ok();
            self.data.reserve_exact(self.left.filter(|_| self.is_kept).unwrap_or(0));
        }
        self.share = share;
        self.fill(body).await
    }

    pub fn has_unsent(&self) -> bool {
        self.sent < self.data.len()
    }

    /// What the caller has yet to be sent, or a piece of it while the whole is still kept.
    pub fn take_unsent(&mut self) -> Bytes {
        const PIECE: usize = 64 << 10;
        if self.is_kept {
            let piece = &self.data[self.sent..self.data.len().min(self.sent + PIECE)];
            self.sent += piece.len();
            return Bytes::copy_from_slice(piece);
        }
        self.take_data().slice(std::mem::take(&mut self.sent)..)
    }

    /// The answer, if the whole of it is here, and what the caller has yet to be sent of its body.
    pub fn finish(&mut self, head: &response::Parts) -> (Option<Answer>, Bytes) {
        let (body, status, trailers) = (self.take_data(), head.status, self.trailers.clone());
        let unsent = body.slice(std::mem::take(&mut self.sent)..);
        let answer = || Answer { status, headers: head.headers.clone(), body, trailers };
        ((self.is_kept && self.ended).then(answer), unsent)
    }

    /// Its room stays taken for as long as the bytes live.
    fn take_data(&mut self) -> Bytes {
        charged(std::mem::take(&mut self.data), self.share.take())
    }
}

/// A body of whatever is sent. It ends only when it is told to, so that a sender which goes away
/// cannot pass half an answer off as a whole one.
pub fn relay() -> (mpsc::Sender<Next>, Body) {
    let (sender, mut receiver) = mpsc::channel::<Next>(1);
    let frames = stream::poll_fn(move |cx| {
        let cut = || Err("the answer was cut short".into());
        receiver.poll_recv(cx).map(|next| next.unwrap_or_else(cut).transpose())
    });
    (sender, Body::wrap(StreamBody::new(frames)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_caller_gets_every_byte_at_any_pace(chunks in prop::collection::vec((0..400usize, any::<bool>()), 0..6)) {
            let data = |(n, (kib, _)): (usize, &(usize, bool))| Bytes::from(vec![n as u8; kib << 10]);
            let frames: Vec<_> = chunks.iter().enumerate().map(data).collect();
            let whole = frames.concat();
            let mut body = Body::wrap(StreamBody::new(stream::iter(frames.into_iter().map(|data| Ok::<_, BoxError>(Frame::data(data))))));
            let (mut capture, mut got) = (Capture::of(&HeaderMap::new(), &body, budget(&Limits::default()).share("a")), Vec::new());
            for sends in chunks.iter().map(|chunk| chunk.1).chain([false]) {
                futures_util::FutureExt::now_or_never(capture.read(&mut body)).unwrap().unwrap();
                got.extend_from_slice(&if sends { capture.take_unsent() } else { Bytes::new() });
            }
            let (answer, rest) = capture.finish(&http::Response::new(()).into_parts().0);
            got.extend_from_slice(&rest);
            prop_assert!(got == whole);
            prop_assert!(answer.map(|answer| answer.body == whole) == (whole.len() <= Answer::LIMIT).then_some(true));
        }
    }
}
