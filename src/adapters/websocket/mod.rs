//! WebSocket. A link carries neither `Upgrade` nor a 101, so a socket crosses it as a GET and a 200
//! whose bodies are the frames in each direction.

mod classify;

pub use classify::WebSocket;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::upgrade::OnUpgrade;

use super::adapter::{Adapter, Caller};
use crate::{
    protocol::{Capability, Problem, headers},
    transport::{AgentClient, Body, Payload, SendError, Tunnel},
};

const TOKEN: HeaderValue = HeaderValue::from_static("websocket");

impl Adapter for WebSocket {
    /// No other upgrade is passed on: through one such as `h2c`, later requests would escape policy.
    fn carry_over(&self, method: &Method, fields: &mut HeaderMap) {
        if method == Method::GET && headers::has_token(fields, &header::UPGRADE, "websocket") {
            to_link(fields);
        }
    }

    /// Switches the caller's connection over, if the agent accepted the handshake.
    fn translate_answer<'a>(
        &self,
        mut response: Response<Body>,
        caller: Caller<'a>,
    ) -> BoxFuture<'a, Result<Response<Body>, Problem>> {
        if let (Some(_), Payload::Tunnel(tunnel), Some(upgrade)) = (
            response.headers_mut().remove(headers::UPGRADE),
            std::mem::replace(caller.payload, Payload::Spent),
            caller.extensions.remove::<OnUpgrade>(),
        ) {
            tunnel.join(upgrade, std::mem::replace(response.body_mut(), Body::empty()));
            *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
            from_link(response.headers_mut());
        }
        Box::pin(async { Ok(response) })
    }

    fn deliver<'a>(
        &self,
        mut request: Request<Body>,
        agent: &'a AgentClient,
        _: Option<&'a Capability>,
    ) -> BoxFuture<'a, Result<Response<Body>, SendError>> {
        from_link(request.headers_mut());
        let frames = std::mem::replace(request.body_mut(), Body::empty());
        Box::pin(async move {
            let mut response = agent.send(request).await?;
            headers::clean_answer(&mut response);
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                let mut tunnel = Tunnel::default();
                *response.body_mut() = tunnel.body();
                tunnel.join(hyper::upgrade::on(&mut response), frames);
                *response.status_mut() = StatusCode::OK;
                to_link(response.headers_mut());
            }
            Ok(response)
        })
    }
}

fn to_link(fields: &mut HeaderMap) {
    fields.remove(header::CONTENT_LENGTH);
    fields.insert(headers::UPGRADE, TOKEN);
}

fn from_link(fields: &mut HeaderMap) {
    headers::remove_where(fields, |name| {
        name == headers::UPGRADE || name == header::CONTENT_LENGTH
    });
    fields.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    fields.insert(header::UPGRADE, TOKEN);
}
