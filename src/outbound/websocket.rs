//! A caller's end of a WebSocket. It crosses the link as a GET with a body in each direction.

use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use hyper::upgrade::OnUpgrade;

use super::OutboundCall;
use crate::{
    protocol::headers,
    transport::{Body, Payload, Tunnel},
};

/// No other upgrade is passed on: through one such as `h2c`, later requests would escape policy.
pub fn is_asked_for(method: &Method, fields: &HeaderMap) -> bool {
    method == Method::GET && headers::has_token(fields, &header::UPGRADE, "websocket")
}

/// Says so to the peer, since a link carries no `Upgrade` header, and gives the frames' way there.
pub fn begin(call: &mut OutboundCall) -> Payload {
    call.headers.remove(header::CONTENT_LENGTH);
    call.headers.insert(headers::UPGRADE, headers::WEBSOCKET);
    Payload::Tunnel(Tunnel::default())
}

/// Switches the caller's connection over, if the agent accepted the handshake.
pub fn complete(call: &mut OutboundCall, mut response: Response<Body>) -> Response<Body> {
    let (Some(_), Payload::Tunnel(tunnel), Some(upgrade)) = (
        response.headers_mut().remove(headers::UPGRADE),
        std::mem::replace(&mut call.payload, Payload::Spent),
        call.extensions.remove::<OnUpgrade>(),
    ) else {
        return response;
    };
    let (mut head, frames) = response.into_parts();
    tunnel.join(upgrade, frames);
    head.status = StatusCode::SWITCHING_PROTOCOLS;
    head.headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    head.headers.insert(header::UPGRADE, headers::WEBSOCKET);
    Response::from_parts(head, Body::empty())
}
