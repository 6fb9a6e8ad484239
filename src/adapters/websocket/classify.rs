//! A handshake is known by the header that stands for `Upgrade` between sidecars.

use http::{HeaderMap, Method};

use crate::{
    adapters::operation::{Classifier, Framing, Operation, Request},
    protocol::{Problem, headers},
};

pub struct WebSocket;

impl Classifier for WebSocket {
    fn framing(&self, method: &Method, fields: &HeaderMap) -> Option<Framing> {
        (method == Method::GET && fields.contains_key(headers::UPGRADE)).then_some(Framing::Tunnel)
    }

    fn classify(&self, _: Request<'_>, operation: &mut Operation) -> Result<(), Problem> {
        (operation.translates_request, operation.translates_answer) = (true, true);
        Ok(())
    }
}
