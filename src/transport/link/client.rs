//! The calling end of a link, and the pool of links to one address.

use std::{
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use h2::{
    Ping, PingPong, Reason,
    client::{ResponseFuture, SendRequest},
};
use http::{HeaderMap, Request, Response};
use http_body::Body as _;
use http_body_util::LengthLimitError;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, sleep, timeout},
};

use super::{
    CONNECTION_WINDOW, DEFAULT_FRAME, ERROR_RESETS, GONE_AFTER, LARGEST_FRAME, STREAM_WINDOW,
    STREAMS, Window, pump,
};
use crate::{
    config::Limits,
    protocol::headers,
    transport::{Body, BoxError, SendError, batch::Batched, header_ceiling},
};

/// A link in use is pinged this often, and its peer is suspect once an answer takes as long.
const PING_EVERY: Duration = Duration::from_secs(1);

/// An idle link is pinged too, so that the next call is not the one to find it dead.
const IDLE_PING_EVERY: Duration = Duration::from_secs(5);

const CLOSE_IDLE_AFTER: Duration = Duration::from_secs(120);

/// One request in this many enters the header table whole, so that its names can be sent as indexes.
const INDEX_EVERY: u32 = 1024;

/// One HTTP/2 connection. It closes when this is dropped and its last stream has ended.
pub struct Link {
    state: Arc<State>,
}

struct State {
    /// `None` once the link takes no new call.
    sender: Mutex<Option<SendRequest<Bytes>>>,
    /// Each open stream holds a clone, so the reference count is their number and one.
    streams: Arc<()>,
    sent: AtomicU32,
    used: AtomicBool,
    silent: AtomicBool,
}

/// A stream whose head has been queued.
struct Sending {
    answer: ResponseFuture,
    /// Sends the body, unless all of that has been queued too.
    upload: Option<BoxFuture<'static, Result<(), BoxError>>>,
    counted: Arc<()>,
}

impl Link {
    /// Speaks HTTP/2 on `io`. After `retire`, the link takes no new call; open ones finish.
    ///
    /// Only a sidecar is pinged or may send large frames. gRPC servers hang up on frequent pings,
    /// and cut headers into small frames, of which h2 allows fewer the larger a frame may be.
    pub async fn open<T>(
        io: T,
        limits: &Limits,
        is_sidecar: bool,
        retire: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<Self>
    where
        T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let (io, batch) = Batched::new(io);
        let (sender, mut connection) = h2::client::Builder::new()
            .enable_push(false)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(STREAMS as usize)
            .max_send_buffer_size(STREAM_WINDOW as usize)
            .max_frame_size(if is_sidecar { LARGEST_FRAME } else { DEFAULT_FRAME as u32 })
            .max_header_list_size(header_ceiling(limits))
            .max_concurrent_reset_streams(STREAMS as usize)
            .max_local_error_reset_streams(Some(ERROR_RESETS))
            .handshake(io)
            .await
            .map_err(io::Error::other)?;
        let mut pings = connection.ping_pong().filter(|_| is_sidecar);
        let mut window = Window(STREAM_WINDOW);
        let mut connection = Box::pin(poll_fn(move |cx| {
            window.fit(|size| connection.set_initial_window_size(size));
            let result = Pin::new(&mut connection).poll(cx);
            batch.send(cx)?;
            result.map_err(io::Error::other)
        }));
        if let Some(pings) = &mut pings {
            // In TLS 1.3 a client learns that its certificate was refused only after the handshake.
            // One round trip makes that a failure to connect, which is provably not delivered.
            tokio::select! {
                biased;
                pong = pings.ping(Ping::opaque()) => if pong.is_err() {
                    connection.await?;
                    return Err(io::ErrorKind::UnexpectedEof.into());
                },
                ended = &mut connection => return Err(ended.err().unwrap_or(io::ErrorKind::UnexpectedEof.into())),
            }
        }
        let state = Arc::new(State {
            sender: Mutex::new(Some(sender)),
            streams: Arc::default(),
            sent: 0.into(),
            used: true.into(),
            silent: false.into(),
        });
        let (driver, keeper) = (state.clone(), state.clone());
        // The timers have a task of their own, so that a frame does not poll them too.
        let mut keeper = tokio::spawn(async move {
            let retired = retire.map(|()| keeper.retire());
            tokio::select! {
                () = keeper.keep(pings) => {}
                () = retired.then(|()| std::future::pending()) => {}
            }
        });
        tokio::spawn(async move {
            tokio::select! {
                biased;
                result = connection => if let Err(error) = result {
                    tracing::debug!(%error, "a link failed");
                },
                _ = &mut keeper => tracing::debug!("a link's peer stopped answering pings"),
            }
            keeper.abort();
            driver.retire();
        });
        Ok(Self { state })
    }

    /// Sends a request. A body that outlasts the answer's headers goes on in a task of its own.
    ///
    /// The head is queued before this returns, so that no future has to hold it.
    pub fn send(
        &self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, SendError>> + use<> {
        let sending = self.open_stream(request);
        async move {
            let Sending { mut answer, upload, counted } = sending?;
            let answer = match upload {
                None => answer.await,
                Some(mut upload) => tokio::select! {
                    biased;
                    uploaded = &mut upload => match uploaded {
                        Err(error) if error.is::<LengthLimitError>() => return Err(SendError::Lost(error)),
                        // The peer may have answered before it stopped reading.
                        _ => answer.await,
                    },
                    answer = &mut answer => answer.inspect(|_| drop(tokio::spawn(upload))),
                },
            };
            let (head, stream) = answer.map_err(classify)?.into_parts();
            let body = Body::from_link(stream, &head.headers).holding(counted);
            Ok(Response::from_parts(head, body))
        }
    }

    fn open_stream(&self, request: Request<Body>) -> Result<Sending, SendError> {
        let (mut head, mut body) = request.into_parts();
        let bodiless = body.is_end_stream();
        if !self.state.sent.fetch_add(1, Relaxed).is_multiple_of(INDEX_EVERY) {
            keep_out_of_index(&mut head.headers);
        }
        let sender = self.state.sender.lock().clone();
        let mut sender = sender.ok_or_else(|| SendError::NotSent("the link has closed".into()))?;
        let sent = sender.send_request(Request::from_parts(head, ()), bodiless);
        drop(sender);
        let (answer, mut stream) = sent.map_err(|error| {
            // Any other error is about this request, and leaves the link sound.
            if error.is_io() || error.is_go_away() {
                self.state.retire();
            }
            SendError::NotSent(error.into())
        })?;
        self.state.used.store(true, Relaxed);
        let upload = if bodiless {
            None
        } else if let Some(bytes) = body.take_whole() {
            // h2 queues them without a copy. If the stream has failed, the answer says how.
            let _ = stream.send_data(bytes, true);
            None
        } else {
            Some(pump(body, stream).boxed())
        };
        Ok(Sending { answer, upload, counted: self.state.streams.clone() })
    }

    fn has_room(&self) -> bool {
        let room =
            |sender: &SendRequest<Bytes>| sender.current_max_send_streams().min(STREAMS as usize);
        self.state
            .sender
            .lock()
            .as_ref()
            .is_some_and(|sender| Arc::strong_count(&self.state.streams) <= room(sender))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.state.retire();
    }
}

/// Values that are never seen twice would push those that are out of HPACK's table.
fn keep_out_of_index(fields: &mut HeaderMap) {
    for (name, value) in fields.iter_mut() {
        if headers::ONE_OFF.contains(name) {
            value.set_sensitive(true);
        }
    }
}

/// RFC 9113, section 8.7: a refused stream, or one past a GOAWAY's last stream, was not processed.
/// h2 gives a remote GOAWAY as a stream's error only to those past it.
fn classify(error: h2::Error) -> SendError {
    let unprocessed = match error.reason() {
        Some(Reason::REFUSED_STREAM) => error.is_reset(),
        Some(Reason::NO_ERROR) => error.is_go_away(),
        _ => false,
    };
    if unprocessed && error.is_remote() {
        SendError::NotSent(error.into())
    } else {
        SendError::Lost(error.into())
    }
}

impl State {
    fn retire(&self) {
        self.sender.lock().take();
    }

    /// Pings the peer and retires the link when it is idle. Returns if the peer is gone.
    async fn keep(&self, mut pings: Option<PingPong>) {
        let (mut last_used, mut last_ping) = (Instant::now(), Instant::now());
        loop {
            sleep(PING_EVERY).await;
            let streams = Arc::strong_count(&self.streams) - 1;
            if self.used.swap(false, Relaxed) || streams > 0 {
                last_used = Instant::now();
            } else if last_used.elapsed() > CLOSE_IDLE_AFTER {
                self.retire();
            } else if last_ping.elapsed() < IDLE_PING_EVERY {
                continue;
            }
            let Some(pings) = &mut pings else { continue };
            let mut pong = pin!(pings.ping(Ping::opaque()));
            if timeout(PING_EVERY, &mut pong).await.is_err() {
                self.silent.store(true, Relaxed);
                if timeout(GONE_AFTER, pong).await.is_err() {
                    return;
                }
                self.silent.store(false, Relaxed);
            }
            last_ping = Instant::now();
        }
    }
}

/// The links to one address: usually one, and more when it is full of streams.
#[derive(Default)]
pub struct Pool {
    links: Mutex<Vec<Arc<Link>>>,
    /// Held while connecting. It keeps the last failure, for those who waited on that attempt.
    connecting: tokio::sync::Mutex<Option<(Instant, io::Error)>>,
}

impl Pool {
    /// A link with room for a stream. Callers that find none share one attempt to `connect`.
    pub async fn get<F>(&self, connect: impl FnOnce() -> F) -> io::Result<Arc<Link>>
    where
        F: Future<Output = io::Result<Link>>,
    {
        if let Some(link) = self.with_room() {
            return Ok(link);
        }
        let asked = Instant::now();
        let mut failure = self.connecting.lock().await;
        if let Some(link) = self.with_room() {
            return Ok(link);
        }
        if let Some((_, error)) = failure.as_ref().filter(|(at, _)| *at > asked) {
            return Err(copy(error));
        }
        // Boxed, so that a handshake's state does not enlarge the future of every call.
        let link = Box::pin(connect()).await;
        *failure = link.as_ref().err().map(|error| (Instant::now(), copy(error)));
        let link = Arc::new(link?);
        let mut links = self.links.lock();
        links.retain(|link| link.state.sender.lock().is_some());
        links.push(link.clone());
        Ok(link)
    }

    /// Whether the peer has left a ping unanswered on a link that is still open.
    pub fn is_silent(&self) -> bool {
        let links = self.links.lock();
        links
            .iter()
            .any(|link| link.state.silent.load(Relaxed) && link.state.sender.lock().is_some())
    }

    /// A link that is open already, and has room for a stream.
    pub fn with_room(&self) -> Option<Arc<Link>> {
        self.links.lock().iter().find(|link| link.has_room()).cloned()
    }
}

/// With the system's error number, which tells whose fault it was.
fn copy(error: &io::Error) -> io::Error {
    let described = || io::Error::other(error.to_string());
    error.raw_os_error().map_or_else(described, io::Error::from_raw_os_error)
}
