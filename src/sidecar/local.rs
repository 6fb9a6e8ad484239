//! The local port: the agent's own way into the mesh.

mod accept_loss;
mod connect;
mod doctor;
mod profile;
mod restrictions;

use std::sync::Arc;

use http::{HeaderName, Method, Request, Response, StatusCode, Uri, header};

use super::Sidecar;
use crate::{
    adapters::grpc,
    protocol::{Code, Problem, excerpt, headers, route::host_of},
    transport::{Body, json_response},
};

const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

impl Sidecar {
    pub(super) async fn serve_local(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        let is_grpc = headers::is_grpc(request.headers());
        let mut response = match guard(&request) {
            _ if request.method() == Method::CONNECT => self.serve_connect(request),
            Err(problem) => self.outbound.refuse(problem),
            Ok(Addressee::Sidecar)
                if request.method() == Method::POST && request.uri().path() == "/v1/reach" =>
            {
                Box::pin(self.outbound.serve_envelope(request, |plain| route(&self, plain))).await
            }
            Ok(Addressee::Sidecar) if request.uri().path().starts_with("/v1/") => {
                Box::pin(route(&self, request)).await
            }
            Ok(_) => self.outbound.serve(request).await,
        };
        if is_grpc {
            grpc::translate(&mut response);
        }
        let active = self.serving.as_ref().map(|serving| serving.inbound.agent.active.borrow());
        if active.is_some_and(|active| active.as_ref().is_some_and(|active| active.legacy_headers))
        {
            headers::add_legacy_spellings(response.headers_mut());
        }
        response
    }
}

/// The sidecar's own routes, and failing those the calling routes.
async fn route(sidecar: &Sidecar, request: Request<Body>) -> Response<Body> {
    match (request.method(), request.uri().path()) {
        (&Method::POST, "/v1/drain") => {
            let query = request.uri().query().unwrap_or_default().as_bytes();
            let waits = form_urlencoded::parse(query)
                .any(|(name, value)| name == "wait" && value != "false");
            drain(sidecar, waits).await
        }
        (&Method::DELETE, "/v1/drain") => match sidecar.resume().await {
            true => json_response(&serde_json::json!({"state": "serving"})),
            false => {
                let detail = "this sidecar is stopping, and cannot be put back: start another";
                sidecar.outbound.refuse(Problem::refusal(Code::Unavailable, detail))
            }
        },
        _ if restrictions::is_route(&request) => restrictions::serve(sidecar, request)
            .await
            .unwrap_or_else(|problem| sidecar.outbound.refuse(problem)),
        (&Method::POST, "/v1/store/accept-loss") => Box::pin(accept_loss::serve(sidecar)).await,
        (&Method::GET, "/v1/doctor") => Box::pin(doctor::serve(sidecar)).await,
        (&Method::GET | &Method::PUT, "/v1/profile") => profile::serve(sidecar, request)
            .await
            .unwrap_or_else(|problem| sidecar.outbound.refuse(problem)),
        _ => sidecar.outbound.serve(request).await,
    }
}

#[derive(Debug, PartialEq)]
enum Addressee {
    Sidecar,
    /// Named by the host or the target header, so the whole path is that agent's.
    Agent,
}

/// Whoever can use this port acts as the agent. A web page must not: neither by a name that
/// resolves to loopback, nor by a request from another site.
fn guard<B>(request: &Request<B>) -> Result<Addressee, Problem> {
    let forbidden = |detail: String| Err(Problem::refusal(Code::Forbidden, detail));
    let fields = request.headers();
    let host = host_of(request).unwrap_or("localhost");
    let by_host = headers::reach_host(host).is_some();
    if !by_host && !headers::is_loopback_host(host) {
        return forbidden(format!(
            "the sidecar serves only loopback and .reach hosts, not {}: call that host without this proxy",
            excerpt(host)
        ));
    }
    for origin in fields.get_all(header::ORIGIN) {
        let uri = Uri::try_from(origin.as_bytes()).ok().filter(|uri| uri.scheme().is_some());
        // WebSocket libraries send the address that they dial as the origin.
        let ours =
            |named: &str| headers::is_loopback_host(named) || named.eq_ignore_ascii_case(host);
        if !uri.is_some_and(|uri| uri.host().is_some_and(ours)) {
            let origin = excerpt(&String::from_utf8_lossy(origin.as_bytes()));
            return forbidden(format!(
                "a page from {origin} may not use the agent's identity: go through `reach gateway`"
            ));
        }
    }
    // A browser sends no Origin for an image or a link, but does say where those come from.
    if fields.get(FETCH_SITE).is_some_and(|site| site == "cross-site")
        && !fields.contains_key(header::ORIGIN)
    {
        return forbidden("a page from another site may not use the agent's identity".to_owned());
    }
    Ok(if by_host || fields.contains_key(headers::TARGET) {
        Addressee::Agent
    } else {
        Addressee::Sidecar
    })
}

async fn drain(sidecar: &Sidecar, wait: bool) -> Response<Body> {
    sidecar.drain.begin();
    if wait {
        return json_response(&sidecar.drain.ended().await);
    }
    let mut response = json_response(&serde_json::json!({"state": "draining"}));
    *response.status_mut() = StatusCode::ACCEPTED;
    response
}
