//! The key in a call's body, read as its receiver will read it. Among agents that offer the same
//! capability, that key picks the one which has seen the call before.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Request, uri::PathAndQuery};

use super::Outbound;
use crate::{
    adapters::{self, Operation},
    protocol::{Capability, KeySource, Problem, Profile, RoutePath},
    transport::Body,
};

#[derive(Default)]
pub struct BodyKey {
    /// The one that the profile declares, and how long it is remembered.
    pub declared: Option<(HeaderValue, Duration)>,
    pub message_id: Option<HeaderValue>,
}

impl Outbound {
    /// A call that lacks its key is the receiver's to refuse.
    pub(super) async fn key_in_body(
        &self,
        request: &mut Request<Body>,
        target: &PathAndQuery,
        profile: &Arc<Profile>,
        capability: &Capability,
    ) -> Result<BodyKey, Problem> {
        let rules = profile.idempotency_of(Some(capability));
        let (life, source) = (rules.key_life(), rules.key.filter(KeySource::is_in_body));
        if (source.is_none() && capability.protocol.is_none())
            || adapters::framing(request.method(), request.headers()).is_some()
        {
            return Ok(BodyKey::default());
        }
        // An envelope's payload is in memory already, within the same budget.
        let mut payload = match request.body_mut().take_whole() {
            Some(bytes) => bytes.into(),
            None => {
                let body = std::mem::replace(request.body_mut(), Body::empty());
                self.envelopes.read(body, "capability").await?
            }
        };
        *request.body_mut() = payload.body();
        let (path, mut operation) = (&RoutePath::parse(target.path())?, Operation::default());
        let (method, fields, body) = (request.method(), request.headers(), payload.bytes());
        let read = adapters::Request { method, target, path, fields, body, profile };
        operation.route(profile, path, target.path());
        let (adapter, _) = adapters::classify(read, profile, &mut operation).await;
        if source.is_some() && operation.has_side_effect(method) {
            let _ = adapters::derive_key(adapter, read, profile, &mut operation, source).await;
        }
        Ok(BodyKey {
            declared: operation.key.and_then(|key| Some((key.declared?.try_into().ok()?, life))),
            message_id: operation.message_id.map(|id| id.header()),
        })
    }
}
