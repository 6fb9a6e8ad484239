//! Builds the signed requests that go to another sidecar: a call, or a question about one.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderValue, Method, Request, uri::PathAndQuery};
use tokio::time::Instant;

use super::{
    Outbound, call::OutboundCall, options::CallOptions, placement::Placement, reserve::waited_ms,
};
use crate::{
    protocol::{
        self, headers,
        signature::{self, Signed},
        timeout,
    },
    transport::Body,
};

/// The most headers that are added here.
const OUR_HEADERS: usize = 15;

impl Outbound {
    /// Each attempt gets a fresh signature and is told the time that is left.
    pub(super) fn sign(
        &self,
        call: &mut OutboundCall,
        options: &CallOptions,
        placement: &Placement,
    ) -> Request<Body> {
        let mut fields = HeaderMap::with_capacity(call.headers.len() + OUR_HEADERS);
        fields.extend(call.headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        fields.insert(headers::TIMEOUT_MS, left_ms(options.deadline, options.timeout));
        fields.insert(
            headers::BODY_HASH,
            call.payload.bytes().map_or(signature::STREAM, |b| signature::body_hash(b)),
        );
        if let Some(intent) = options.intent {
            fields.insert(headers::INTENT, HeaderValue::from_static(intent.as_str()));
        }
        if let Some(capability) = &options.capability {
            fields.insert(headers::CAPABILITY, capability.clone());
        }
        if options.checks_lock {
            fields.insert(headers::CHECK_LOCK, HeaderValue::from_static("true"));
        }
        if let Some(hand_back) = placement.hand_back {
            fields.insert(headers::HAND_BACK, hand_back.header());
        }
        if placement.has_slots_for(&call.operation) {
            fields.insert(headers::WAITED_MS, waited_ms(call.started));
        }
        if let Some(number) = placement.reservation.as_ref().and_then(|it| it.number.clone()) {
            fields.insert(headers::SLOT, number);
        }
        let body = call.payload.body();
        self.seal(call, call.method.clone(), options.target.clone(), fields, body)
    }

    /// A GET that the instance's sidecar answers itself, in the name of the call's caller.
    pub(super) fn sign_question(
        &self,
        call: &OutboundCall,
        target: PathAndQuery,
        capability: Option<&HeaderValue>,
        deadline: Instant,
    ) -> Request<Body> {
        let mut fields = HeaderMap::with_capacity(OUR_HEADERS);
        for name in [headers::CLAIMS, headers::SESSION_ID, headers::TRACEPARENT] {
            fields.extend(call.headers.get(&name).map(|value| (name, value.clone())));
        }
        fields.extend(capability.map(|name| (headers::CAPABILITY, name.clone())));
        fields.insert(headers::TIMEOUT_MS, left_ms(deadline, timeout::LONGEST));
        fields.insert(headers::BODY_HASH, signature::body_hash(&[]));
        self.seal(call, Method::GET, target, fields, Body::empty())
    }

    fn seal(
        &self,
        call: &OutboundCall,
        method: Method,
        target: PathAndQuery,
        mut fields: HeaderMap,
        body: Body,
    ) -> Request<Body> {
        fields.insert(headers::VERSION, HeaderValue::from_static(protocol::VERSION));
        fields.insert(headers::FROM, self.from.clone());
        fields.insert(headers::FROM_INSTANCE, self.from_instance.clone());
        fields.insert(headers::TO, call.to.agent.header());
        fields.insert(headers::CONTEXT_ID, call.context.header.clone());
        fields.insert(headers::MESSAGE_ID, call.message.header());
        let signed = Signed { method: &method, target: target.as_str(), headers: &fields };
        let signature = self
            .identity
            .keys_for(&call.to.agent)
            .sign(signed, protocol::unix_seconds(SystemTime::now()));
        fields.insert(headers::SIGNATURE, signature);

        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut()) = (method, target.into());
        *request.headers_mut() = fields;
        request
    }
}

fn left_ms(deadline: Instant, most: Duration) -> HeaderValue {
    let left = deadline.saturating_duration_since(Instant::now());
    (left.as_millis() as u64 + 1).min(most.as_millis() as u64).into()
}
