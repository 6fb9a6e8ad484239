//! Keeps a copy of an answer while it passes, for as long as it is small enough to store.

use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, header, response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::mpsc;

use crate::{
    config::Limits,
    protocol::headers,
    store::Answer,
    transport::{Body, BoxError, Buffers, Share},
};

/// A content type that holds one of these is a stream.
const STREAMS: [&str; 6] = ["event-stream", "ndjson", "jsonl", "json-seq", "grpc", "mixed-replace"];

pub type Frames = Vec<Frame<Bytes>>;

/// A frame, or the end of the body.
pub type Next = Result<Option<Frame<Bytes>>, BoxError>;

/// What an answer's head says of its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Of a length that can be kept, or JSON: it is expected to end soon.
    Document,
    /// A stream, a tunnel, or too large: it is never kept.
    Stream,
    /// It may be either.
    Unstated,
}

impl Shape {
    pub fn of(fields: &HeaderMap) -> Self {
        let kind = headers::media_type(fields);
        let length = headers::text(fields, &header::CONTENT_LENGTH);
        match length.and_then(|length| length.parse::<usize>().ok()) {
            _ if fields.contains_key(headers::UPGRADE) => Self::Stream,
            _ if STREAMS.iter().any(|stream| kind.contains(stream)) => Self::Stream,
            Some(length) if length > Answer::LIMIT => Self::Stream,
            Some(_) => Self::Document,
            None if kind.ends_with("json") => Self::Document,
            None => Self::Unstated,
        }
    }
}

/// However low the limits are, it has room for one answer of the largest size that is kept.
pub fn budget(limits: &Limits) -> Buffers {
    Buffers::new(&Limits { buffered_body: ByteSize::b(Answer::LIMIT as u64), ..*limits })
}

pub struct Capture {
    data: Option<Vec<u8>>,
    /// It outlasts a copy that outgrew it, since what was read ahead is still in memory.
    pub share: Option<Share>,
    trailers: HeaderMap,
    /// The last frame has been read.
    pub ended: bool,
}

impl Capture {
    /// With a `share`, the copy is given up when that cannot grow.
    pub fn of(body: &Body, share: Option<Share>) -> Self {
        let ended = body.is_end_stream();
        Self { data: Some(Vec::new()), share, trailers: HeaderMap::new(), ended }
    }

    pub fn is_kept(&self) -> bool {
        self.data.is_some()
    }

    pub fn discard(&mut self) {
        (self.data, self.share) = (None, None);
    }

    /// Safe to cancel.
    pub async fn next(&mut self, body: &mut Body) -> Next {
        let frame = body.frame().await.transpose()?;
        self.ended = frame.as_ref().is_none_or(Frame::is_trailers) || body.is_end_stream();
        if let Some(trailers) = frame.as_ref().and_then(Frame::trailers_ref) {
            self.trailers = trailers.clone();
        }
        if let Some(more) = frame.as_ref().and_then(Frame::data_ref) {
            self.data.take_if(|data| {
                let size = data.len() + more.len();
                size > Answer::LIMIT || self.share.as_mut().is_some_and(|share| !share.cover(size))
            });
            self.data.iter_mut().for_each(|data| data.extend_from_slice(more));
        }
        Ok(frame)
    }

    /// Reads until the body ends or proves too large. Safe to cancel.
    pub async fn read_ahead(&mut self, body: &mut Body, read: &mut Frames) -> Result<(), BoxError> {
        while !self.ended && self.is_kept() {
            read.extend(self.next(body).await?);
        }
        Ok(())
    }

    /// `None` unless the whole answer is here.
    pub fn into_answer(self, head: &response::Parts) -> Option<Answer> {
        let data = self.data.filter(|_| self.ended)?;
        let body = match self.share {
            Some(share) => share.bind(data),
            None => data.into(),
        };
        let (status, headers) = (head.status, head.headers.clone());
        Some(Answer { status, headers, body, trailers: self.trailers })
    }
}

/// A body of `first` and then whatever is sent. It ends only when it is told to, so that a sender
/// which goes away cannot pass half an answer off as a whole one.
pub fn relay(first: Frames) -> (mpsc::Sender<Next>, Body) {
    let (sender, mut receiver) = mpsc::channel::<Next>(1);
    let rest = stream::poll_fn(move |cx| {
        let cut = || Err("the answer was cut short".into());
        receiver.poll_recv(cx).map(|next| next.unwrap_or_else(cut).transpose())
    });
    (sender, Body::wrap(StreamBody::new(stream::iter(first).map(Ok).chain(rest))))
}
