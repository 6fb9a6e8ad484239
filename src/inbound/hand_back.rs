//! Hands a call back, as not delivered, when its caller has a better place for it.
//!
//! This sidecar is the first to know that its agent is paused, busy or failing, and until it
//! delivers a call, even a write can safely go elsewhere. Nothing has been recorded or spent yet.

use std::time::Duration;

use http::{HeaderValue, Response};
use tokio::time::Instant;

use super::{Inbound, call::InboundCall};
use crate::{
    adapters::AgentStatus,
    protocol::{
        headers,
        routing::{HandBack, HandedBack},
    },
    transport::{Body, SendError},
};

/// An agent that has answered anything within this is taken to be running. So a busy one is never
/// checked, and a pause catches only the calls of its first moment.
pub const MOMENT: Duration = Duration::from_millis(10);

/// A running server closes a connection well within this, and asking another costs little more.
const READILY_AFTER: Duration = Duration::from_millis(50);

impl Inbound {
    /// The answer that hands the call back, if it is to go. Otherwise it has a slot, if one is free.
    pub(super) async fn hand_back(&self, call: &mut InboundCall) -> Option<Response<Body>> {
        let has_slot = self.take_free_slot(call);
        let offer = call.routing.hand_back?;
        let patience = match offer {
            HandBack::Readily => READILY_AFTER,
            HandBack::IfStalled => self.settings.agent.health.stall_after,
        };
        let why = if offer == HandBack::Readily && !has_slot {
            HandedBack::Busy
        } else if self.is_quiet_for(MOMENT) && !Box::pin(self.runs(patience, call.deadline)).await {
            HandedBack::Paused
        } else if !self.agent.failures.admits() {
            HandedBack::Ejected
        } else {
            return None;
        };
        Some(self.handed_back(why))
    }

    /// Notes whether the agent served the call.
    pub(super) fn note_outcome(
        &self,
        call: &InboundCall,
        sent: &Result<Response<Body>, SendError>,
    ) {
        let status = |answer: &Response<Body>| {
            answer.extensions().get().map_or(answer.status(), |AgentStatus(status)| *status)
        };
        let why = match sent.as_ref().map(status) {
            Ok(status) if !status.is_server_error() => return self.agent.failures.succeeded(),
            // Without a peer that serves, the fault may be common to all, and none should go.
            _ if call.routing.hand_back.is_none() => return,
            Ok(status) => format!("its calls fail with {}", status.as_u16()),
            Err(SendError::Lost(_)) => "its agent closes connections without an answer".to_owned(),
            // That an agent is down, and up again, the probes show sooner.
            Err(_) => return,
        };
        self.agent.failures.failed(call.deadline - call.timeout, why);
    }

    pub(super) fn is_quiet_for(&self, time: Duration) -> bool {
        self.agent.client.last_sign_of_life().is_none_or(|sign| sign.elapsed() >= time)
    }

    /// A call with little time left spends at most half of it here.
    async fn runs(&self, patience: Duration, deadline: Instant) -> bool {
        let left = deadline.saturating_duration_since(Instant::now());
        self.agent.client.is_running(patience.min(left / 2)).await
    }

    fn handed_back(&self, why: HandedBack) -> Response<Body> {
        let help = "Calls handed back to their callers' sidecars, to go to another instance.";
        let labels = [("reason", why.as_str())];
        self.metrics.counter("reach_calls_handed_back_total", help, &labels).increment(1);
        let mut response =
            self.unavailable(&format!("is {}: try again", why.as_str())).into_response();
        response.headers_mut().insert(headers::HANDED_BACK, HeaderValue::from_static(why.as_str()));
        response
    }
}
