//! Hands a call to the agent, and makes its answer fit to leave.

use http::{HeaderValue, Request, Response, StatusCode, header};
use tokio::time::Instant;

use super::{Inbound, InboundCall};
use crate::{
    adapters::{Endpoint, address},
    policy::Slot,
    protocol::{Code, Delivered, Intent, Problem, Profile, baggage, copied, discovery, headers},
    transport::{
        AgentClient, Body, FreshConnection, Payload, SendError, is_listening, json_response,
    },
};

impl Inbound {
    /// It has no time-out of its own. The call stays open until the answer's body is dropped.
    pub(super) async fn deliver(
        &self,
        mut call: Box<InboundCall>,
    ) -> Result<Response<Body>, Problem> {
        self.wait_for_slot(&call).await?;
        let (delivery, agent) = (self.begin_delivery(&mut call)?, &self.agent.client);
        let mut slot = call.routing.take_slot().map(Slot::delivered);
        let sent = tokio::select! {
            biased;
            sent = send(&mut call, agent) => sent,
            why = delivery.stopped() => return Err(why.with_delivered(Delivered::Unknown)),
        };
        self.note_outcome(&call, &sent);
        let mut response = match sent {
            Ok(response) => delivery.until_read(&call.method, response),
            Err(error) => {
                delivery.failed();
                return Err(self.undelivered(error));
            }
        };
        baggage::take_handles(response.headers_mut());
        address::answer_leaves(response.headers_mut(), agent.port());
        slot.iter_mut().for_each(Slot::answered);
        self.seal_session(&call, response.headers_mut());
        if call.operation.creates {
            response = self.read_answer(&call, response);
        }
        if matches!(call.operation.endpoint, Endpoint::Health | Endpoint::Discovery) {
            describe(&mut response, call.operation.endpoint, &call.active.profile);
        }
        if let Some(slot) = slot.filter(|_| !is_listening(&call.method, &response)) {
            response = response.map(|body| body.holding(slot));
        }
        Ok(call.open.until_read(&call.method, response))
    }

    fn undelivered(&self, error: SendError) -> Problem {
        let (name, port) = (&self.name, self.agent.client.port());
        match error {
            SendError::Lost(error) => Problem::new(
                Code::AgentFailed,
                format!(
                    "{name} closed the connection without an answer, and the call may have run: {error}; see its log"
                ),
            ),
            error if error.is_own_shortage() => self.unavailable(&format!(
                "has a sidecar that cannot open a connection: {error}; raise its limit of open files"
            )),
            error => Problem::refusal(
                Code::Unavailable,
                format!(
                    "{name} is not answering on its port {port}: {error}; check that the agent is running"
                ),
            ),
        }
    }
}

async fn send(call: &mut InboundCall, agent: &AgentClient) -> Result<Response<Body>, SendError> {
    if call.operation.translates_request {
        let request = request_for_agent(call);
        return call.adapter.deliver(request, agent, call.capability()).await;
    }
    let mut response = agent.send(request_for_agent(call)).await?;
    headers::clean_answer(&mut response);
    Ok(response)
}

fn request_for_agent(call: &mut InboundCall) -> Request<Body> {
    let mut fields = std::mem::take(&mut call.headers);
    let left = call.deadline.saturating_duration_since(Instant::now());
    fields.insert(headers::TIMEOUT_MS, (left.as_millis() as u64).max(1).into());
    if let Payload::Buffered { bytes, trailers: None } = &call.payload
        && !bytes.is_empty()
    {
        // Many small servers cannot read a chunked request.
        fields.insert(header::CONTENT_LENGTH, bytes.len().into());
    }
    if call.operation.creates {
        // The answer is read on its way out.
        fields.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    copied::mark(&mut fields);
    if call.active.legacy_headers {
        headers::add_legacy_spellings(&mut fields);
    }
    let mut request = Request::new(call.payload.take());
    *request.method_mut() = call.method.clone();
    *request.uri_mut() = call.target.clone().into();
    *request.headers_mut() = fields;
    if call.operation.key.is_some() {
        request.extensions_mut().insert(FreshConnection);
    }
    request
}

/// Speaks for an agent that does not describe itself.
fn describe(response: &mut Response<Body>, endpoint: Endpoint, profile: &Profile) {
    let lacks_page = matches!(
        response.status(),
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED
    );
    if endpoint == Endpoint::Discovery && lacks_page {
        *response = json_response(&discovery::Document::describing(profile));
    }
    if let Ok(intents) = Intent::list(&discovery::supported_intents(profile)).try_into() {
        response.headers_mut().entry(headers::SUPPORTED_INTENTS).or_insert(intents);
    }
}
