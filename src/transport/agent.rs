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
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use super::{
    Body, MOST_HEADERS, SendError, grpc_health, header_ceiling,
    idle::{IDLE_LIMIT, IdlePool},
    link::{Link, Pool},
};
use crate::{config::Limits, protocol::headers};

/// The most that [`AgentClient::fetch`] reads: ample for a metrics page or a self-description.
const FETCH_LIMIT: usize = 4 << 20;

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
        loop {
            let pooled = self.0.idle.take();
            let reused = pooled.is_some();
            let mut connection = match pooled {
                Some(connection) => connection,
                None => Box::pin(self.open()).await?,
            };
            let mut error = match connection.try_send_request(request).await {
                Ok(response) => {
                    let connection =
                        stays_open(&response).then(|| self.0.idle.reusable(connection));
                    return Ok(response.map(|body| Body::from_agent(body, connection)));
                }
                Err(error) => error,
            };
            request = match error.take_message() {
                Some(unsent) if reused => unsent,
                Some(_) => return Err(SendError::NotSent(error.into_error().into())),
                None => return Err(SendError::Lost(error.into_error().into())),
            };
        }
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
        pool.get(connect).await.map_err(SendError::Connect)?.send(request).await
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
        connection: &mut SendRequest<Body>,
        path: &str,
    ) -> Result<Response<Bytes>, SendError> {
        let request = Request::get(path)
            .header(header::HOST, &self.0.host)
            .header(header::USER_AGENT, "agent-reach")
            .body(Body::empty())
            .map_err(|error| SendError::NotSent(error.into()))?;
        let lost = |error: hyper::Error| SendError::Lost(error.into());
        connection.ready().await.map_err(lost)?;
        let (head, body) = connection.send_request(request).await.map_err(lost)?.into_parts();
        Ok(Response::from_parts(
            head,
            Body::from(body).bytes(FETCH_LIMIT).await.map_err(SendError::Lost)?,
        ))
    }

    async fn open(&self) -> Result<SendRequest<Body>, SendError> {
        let stream = self.connect(self.0.port).await.map_err(SendError::Connect)?;
        let (sender, connection) = http1::Builder::new()
            .title_case_headers(true)
            .max_headers(MOST_HEADERS)
            // An unread answer pins up to three such buffers, and hyper's default is 400 KiB.
            .max_buf_size(header_ceiling(&self.0.limits) as usize)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| SendError::NotSent(error.into()))?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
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
