//! Connections to the agent on loopback.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, Uri, Version, header};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};
use url::{Position, Url};

use super::{
    Body, SendError, Socket,
    connection::Connection,
    early_answer::EarlyAnswer,
    grpc_health,
    idle::{IDLE_LIMIT, IdlePool},
    link::{Link, Pool},
    liveness::Liveness,
};
use crate::{config::Limits, protocol::headers};

/// The most that [`AgentClient::fetch`] reads: ample for a metrics page or a self-description.
const FETCH_LIMIT: usize = 4 << 20;

/// The most redirects that [`AgentClient::fetch_following`] follows.
const REDIRECTS: usize = 5;

/// In a request's extensions: it must not go down a connection that has been used before.
///
/// A server that wakes from a pause may find a kept connection past its idle time, and close it
/// with a request unread. That cannot be told from a crash, so a keyed call could never run again.
/// A new connection has no such timer running: it waits in the accept queue.
#[derive(Clone, Copy)]
pub struct FreshConnection;

#[derive(Clone)]
pub struct AgentClient(Arc<Shared>);

struct Shared {
    port: u16,
    grpc_port: u16,
    host: HeaderValue,
    limits: Limits,
    on_ipv6: AtomicBool,
    idle: IdlePool<Body>,
    h2: Pool,
    /// Apart, so that calls never ride a link that the probing thread drives.
    h2_probes: Pool,
    speaks_only_grpc: AtomicBool,
    liveness: Arc<Liveness>,
}

impl AgentClient {
    pub fn new(port: u16, limits: &Limits) -> Self {
        Self::with_grpc_port(port, port, limits)
    }

    pub fn with_grpc_port(port: u16, grpc_port: u16, limits: &Limits) -> Self {
        let host = HeaderValue::try_from(format!("127.0.0.1:{port}"))
            .expect("an address is a valid header");
        Self(Arc::new(Shared {
            port,
            grpc_port,
            host,
            limits: *limits,
            on_ipv6: false.into(),
            idle: IdlePool::new(),
            h2: Pool::default(),
            h2_probes: Pool::default(),
            speaks_only_grpc: false.into(),
            liveness: Arc::default(),
        }))
    }

    pub fn port(&self) -> u16 {
        self.0.port
    }

    /// Sends a request whose URI is a path: gRPC over HTTP/2, and all else over HTTP/1.1.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, SendError> {
        if headers::is_grpc(request.headers()) {
            return Box::pin(self.send_h2(&self.0.h2, self.0.grpc_port, request)).await;
        }
        *request.version_mut() = Version::HTTP_11;
        request.headers_mut().insert(header::HOST, self.0.host.clone());
        let shares = request.extensions().get::<FreshConnection>().is_none();
        loop {
            let pooled = shares.then(|| self.0.idle.take()).flatten();
            let reused = pooled.is_some();
            let mut connection = match pooled {
                Some(connection) => connection,
                None => Box::pin(self.open()).await?,
            };
            let mut error = match connection.send(request).await {
                Ok(response) => {
                    self.0.liveness.note_sign();
                    let connection =
                        (shares && stays_open(&response)).then(|| self.0.idle.reusable(connection));
                    return Ok(response.map(|body| Body::from_agent(body, connection)));
                }
                Err(error) => error,
            };
            request = match error.take_message() {
                Some(unsent) if reused => unsent.map(|paced| paced.0),
                Some(_) => return Err(SendError::NotSent(error.into_error().into())),
                None => return Err(SendError::Lost(error.into_error().into())),
            };
        }
    }

    /// When the agent last answered anything.
    pub fn last_sign_of_life(&self) -> Option<Instant> {
        self.0.liveness.last_sign()
    }

    /// Whether the agent shows that it is running, before it has left the question open for
    /// `patience`. Callers share one check.
    pub async fn is_running(&self, patience: Duration) -> bool {
        let connect = || {
            let agent = self.clone();
            async move { agent.connect(agent.0.port).await }
        };
        self.0.liveness.confirm(patience, connect).await
    }

    async fn grpc_health(&self) -> Result<Response<Bytes>, SendError> {
        let answer = self.send_h2(&self.0.h2_probes, self.0.port, grpc_health::question()?).await?;
        grpc_health::as_page(answer).await
    }

    /// Sends a request over HTTP/2 with prior knowledge.
    async fn send_h2(
        &self,
        pool: &Pool,
        port: u16,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, SendError> {
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let uri = Uri::try_from(format!("http://127.0.0.1:{port}{target}"));
        *request.uri_mut() = uri.map_err(|error| SendError::NotSent(error.into()))?;
        request.headers_mut().remove(header::HOST);
        let connect = || async {
            Link::open(self.connect(port).await?, &self.0.limits, false, std::future::pending())
                .await
        };
        let link = pool.get(connect).await.map_err(SendError::Connect)?;
        link.send(request).await.inspect(|_| self.0.liveness.note_sign())
    }

    /// A GET on a connection of its own, read whole. It has no time-out. A server that turns out
    /// to speak only gRPC is asked for its health instead.
    pub async fn fetch(&self, path: &str) -> Result<Response<Bytes>, SendError> {
        let mut failure = None;
        if !self.0.speaks_only_grpc.load(Relaxed) {
            match async { self.get(&mut self.open().await?, path).await }.await {
                Err(error @ (SendError::Lost(_) | SendError::NotSent(_))) => failure = Some(error),
                page => return page,
            }
        }
        let page = Box::pin(self.grpc_health()).await;
        self.0.speaks_only_grpc.store(page.is_ok(), Relaxed);
        page.map_err(|error| failure.unwrap_or(error))
    }

    /// A [`Self::fetch`] for probes, which follows redirects to the agent's own port.
    pub async fn fetch_following(&self, path: &str) -> Result<Response<Bytes>, SendError> {
        let (sent, mut path) = (Instant::now(), path.to_owned());
        let mut page = self.fetch(&path).await?;
        self.0.liveness.note_probe(sent);
        for _ in 0..REDIRECTS {
            let Some(next) = own_redirect(&page, &path, self.0.port) else { break };
            (page, path) = (self.fetch(&next).await?, next);
        }
        Ok(page)
    }

    /// Finds out with GETs of `path` whether connections may be reused: the agent must keep one
    /// open after an answer, and serve others meanwhile, which a one-thread server cannot.
    pub async fn learn_reuse(&self, path: &str) {
        let trial = || async {
            let started = Instant::now();
            let mut kept = self.open().await.ok()?;
            self.get(&mut kept, path).await.ok().filter(stays_open)?;
            // Short enough that a blocked agent is not taken for a stalled one.
            let patience = Duration::from_millis(200).max(started.elapsed() * 4);
            if timeout(patience, self.fetch(path)).await.is_err() {
                return Some(false);
            }
            self.get(&mut kept, path).await.ok().map(|_| true)
        };
        self.0.idle.reset(false);
        // A slow moment looks like a blocked agent, so that result alone is tried again.
        for _ in 0..5 {
            match trial().await {
                Some(true) => return self.0.idle.reset(true),
                Some(false) => sleep(IDLE_LIMIT).await,
                None => return,
            }
        }
    }

    async fn get(
        &self,
        connection: &mut Connection<Body>,
        path: &str,
    ) -> Result<Response<Bytes>, SendError> {
        let request = Request::get(path)
            .header(header::HOST, &self.0.host)
            .header(header::USER_AGENT, "agent-reach")
            .body(Body::empty())
            .map_err(|error| SendError::NotSent(error.into()))?;
        let lost = |error: hyper::Error| SendError::Lost(error.into());
        connection.sender.ready().await.map_err(lost)?;
        let answer = connection.send(request).await.map_err(|error| lost(error.into_error()))?;
        let (head, body) = answer.into_parts();
        Ok(Response::from_parts(
            head,
            Body::from(body).bytes(FETCH_LIMIT).await.map_err(SendError::Lost)?,
        ))
    }

    async fn open(&self) -> Result<Connection<Body>, SendError> {
        let stream = self.connect(self.0.port).await.map_err(SendError::Connect)?;
        let opened =
            Connection::over(EarlyAnswer::new(Socket::local(stream)), &self.0.limits).await;
        opened.map_err(|error| SendError::NotSent(error.into()))
    }

    /// Connects on the loopback address that worked last, else on the other.
    async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let dial = |ipv6: bool| {
            let address: IpAddr =
                if ipv6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() };
            TcpStream::connect((address, port))
        };
        let ipv6 = self.0.on_ipv6.load(Relaxed);
        let stream = match dial(ipv6).await {
            Ok(stream) => stream,
            Err(error) => {
                let stream = dial(!ipv6).await.map_err(|_| error)?;
                self.0.on_ipv6.store(!ipv6, Relaxed);
                stream
            }
        };
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

fn stays_open<B>(response: &Response<B>) -> bool {
    response.version() == Version::HTTP_11
        && !response.status().is_informational()
        && !headers::has_token(response.headers(), &header::CONNECTION, "close")
}

/// The path and query that the answer to a GET of `path` redirects to, if that is on `port` too.
fn own_redirect<B>(answer: &Response<B>, path: &str, port: u16) -> Option<String> {
    let location = headers::text(answer.headers(), &header::LOCATION)?;
    let target = Url::parse(&format!("http://127.0.0.1:{port}{path}")).ok()?.join(location).ok()?;
    let host = target.host_str()?;
    let is_own = target.scheme() == "http"
        && target.port_or_known_default() == Some(port)
        && (headers::is_loopback_host(host) || matches!(host, "0.0.0.0" | "[::]"));
    (answer.status().is_redirection() && is_own)
        .then(|| target[Position::BeforePath..Position::AfterQuery].to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirect_to_the_agents_own_port_is_followed() {
        let follow = |status: u16, location| {
            let answer = Response::builder().status(status).header("location", location);
            own_redirect(&answer.body(()).unwrap(), "/a/metrics", 8000)
        };
        for location in ["metrics/?x", "/a/metrics/?x#y", "http://localhost:8000/a/metrics/?x"] {
            assert_eq!(follow(307, location).as_deref(), Some("/a/metrics/?x"), "{location}");
        }
        for location in ["//example.org:8000/", "http://127.0.0.1:1/", "https://127.0.0.1:8000/"] {
            assert_eq!(follow(302, location), None, "{location}");
        }
        assert_eq!(follow(201, "/made"), None);
    }
}
