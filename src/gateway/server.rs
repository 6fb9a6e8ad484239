//! The public port: TLS, then a token on every request but that for the metadata, then the calling routes.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, Method, Request, Response, Uri, header, uri::Scheme};
use serde_json::{Map, Value};
use tokio::{
    net::TcpStream,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{keys::IssuerKeys, metadata, tls::Certificate, token::Token};
use crate::{
    adapters::grpc,
    config::JwtSettings,
    outbound::Outbound,
    protocol::{Code, Problem, headers, route, vouched::Vouched},
    transport::{Body, HeaderTimeout, Lingering, Listener, Socket, json_response, serve_http},
};

/// A connection that has shown no valid token by then is closed, whatever it is in the middle of.
const PROVE_WITHIN: Duration = Duration::from_secs(30);

/// A connection then takes no new call, so that busy callers find the replicas that an autoscaler
/// has added, and the connections of callers that vanished end.
const CONNECTION_LIFE: Duration = Duration::from_secs(600);

pub struct Server {
    outbound: Arc<Outbound>,
    certificate: Certificate,
    keys: IssuerKeys,
    jwt: JwtSettings,
    connections: Semaphore,
}

impl Server {
    pub fn new(
        outbound: Arc<Outbound>,
        certificate: Certificate,
        keys: IssuerKeys,
        jwt: JwtSettings,
    ) -> Arc<Self> {
        // One for each call that may be open, and as many again that are idle.
        let connections = Semaphore::new(2 * outbound.limits.open_calls);
        Arc::new(Self { outbound, certificate, keys, jwt, connections })
    }

    /// After `stop`, returns once the open calls have ended.
    pub async fn serve(self: Arc<Self>, listener: Listener, stop: CancellationToken) {
        listener.serve(stop.clone(), |tcp| self.clone().connection(tcp, stop.child_token())).await;
    }

    async fn connection(self: Arc<Self>, tcp: TcpStream, stop: CancellationToken) {
        let Ok(_place) = self.connections.try_acquire() else { return self.turn_away("limit") };
        let proved = CancellationToken::new();
        let serve = async {
            let accept = self.certificate.acceptor().accept(Lingering::new(Socket::remote(tcp)));
            let Ok(tls) = accept.await else { return };
            let stop = async { drop(timeout(CONNECTION_LIFE, stop.cancelled()).await) };
            let handle = |request| self.clone().answer(request, proved.clone());
            serve_http(tls, self.outbound.limits, HeaderTimeout::Bounded, stop, handle).await;
        };
        tokio::select! {
            () = serve => {}
            Some(()) = proved.run_until_cancelled(sleep(PROVE_WITHIN)) => self.turn_away("no_token"),
        }
    }

    fn turn_away(&self, reason: &str) {
        let (name, help) =
            ("reach_gateway_connections_cut_total", "Connections closed, by reason.");
        self.outbound.metrics.counter(name, help, &[("reason", reason)]).increment(1);
    }

    async fn answer(
        self: Arc<Self>,
        mut request: Request<Body>,
        proved: CancellationToken,
    ) -> Response<Body> {
        make_absolute(&mut request);
        if let Some(document) = metadata::document(&request, &self.jwt) {
            return json_response(&document);
        }
        let is_grpc = headers::is_grpc(request.headers());
        let mut response = match self.authenticate(request.headers()).await {
            Ok(claims) => {
                proved.cancel();
                // An agent that held the token could act as its subject.
                request.headers_mut().remove(header::AUTHORIZATION);
                request.extensions_mut().insert(Vouched::new(&claims));
                self.route(request).await
            }
            Err(problem) => self.challenge(problem, &request),
        };
        if is_grpc {
            grpc::translate(&mut response);
        }
        response
    }

    async fn authenticate(&self, fields: &HeaderMap) -> Result<Map<String, Value>, Problem> {
        let (token, mut keys) = (Token::of(fields)?, self.keys.known());
        if let Some(claims) = token.verify(&keys, &self.jwt)? {
            return Ok(claims);
        }
        if !token.key_id.as_deref().is_some_and(|id| keys.has(id)) {
            keys = self.keys.fresh().await?;
        }
        token.verify(&keys, &self.jwt)?.ok_or_else(|| token.unsigned(&keys))
    }

    async fn route(&self, request: Request<Body>) -> Response<Body> {
        let names_agent = route::named_beside_path(&request).is_some();
        if request.method() == Method::POST && request.uri().path() == "/v1/reach" && !names_agent {
            let plain = |plain| self.outbound.serve(plain);
            return Box::pin(self.outbound.serve_envelope(request, plain)).await;
        }
        self.outbound.serve(request).await
    }

    fn challenge(&self, problem: Problem, request: &Request<Body>) -> Response<Body> {
        let (code, mut response) = (problem.code, self.outbound.refuse(problem));
        if code == Code::TokenInvalid {
            let challenge = metadata::challenge(request, &self.jwt);
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }
}

/// HTTP/1 leaves the scheme unsaid, and the addresses in an A2A card must lead back over TLS.
fn make_absolute<B>(request: &mut Request<B>) {
    let mut parts = request.uri().clone().into_parts();
    let host = || headers::text(request.headers(), &header::HOST)?.parse().ok();
    (parts.scheme, parts.authority) = (Some(Scheme::HTTPS), parts.authority.or_else(host));
    if let Ok(absolute) = Uri::from_parts(parts) {
        *request.uri_mut() = absolute;
    }
}
