//! The admin port. The network can reach it, so it only ever reads.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use tokio::time::timeout;

use super::Sidecar;
use crate::{
    protocol::{Code, Problem},
    transport::{Body, json_response},
};

/// The kubelet also runs the agent's preStop hook, which waits on `/drained`, when it restarts
/// that container alone. No drain follows then, so the wait must end.
const DRAIN_MUST_BEGIN_WITHIN: Duration = Duration::from_secs(10);

impl Sidecar {
    pub(super) async fn serve_admin(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        let reads = matches!(*request.method(), Method::GET | Method::HEAD);
        match request.uri().path() {
            "/livez" if reads => text(StatusCode::OK, "ok\n".to_owned()),
            "/readyz" if reads => match self.blockers().as_slice() {
                [] => text(StatusCode::OK, "ok\n".to_owned()),
                blockers => text(StatusCode::SERVICE_UNAVAILABLE, blockers.join("\n") + "\n"),
            },
            "/status" if reads => json_response(&self.status()),
            "/metrics" if reads => {
                self.update_gauges();
                let mut page = text(StatusCode::OK, self.metrics.render());
                let kind = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
                page.headers_mut().insert(header::CONTENT_TYPE, kind);
                page
            }
            "/drained" if reads => {
                match timeout(DRAIN_MUST_BEGIN_WITHIN, self.drain.begun()).await {
                    Ok(()) => json_response(&self.drain.ended().await),
                    Err(_) => text(
                        StatusCode::CONFLICT,
                        "no drain has begun: start one with `reach drain`\n".to_owned(),
                    ),
                }
            }
            _ => Problem::refusal(
                Code::NotFound,
                "the admin port serves GET /metrics, /livez, /readyz, /status and /drained",
            )
            .into_response(),
        }
    }
}

fn text(status: StatusCode, text: String) -> Response<Body> {
    let mut response = Response::new(Bytes::from(text).into());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}
