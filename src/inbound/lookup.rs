//! Answers a caller from the store: its sessions, and the results of its calls. The agent is not
//! asked, and a caller can name nothing but its own.

use std::time::Duration;

use http::{HeaderValue, Method, Response, StatusCode, header};
use serde_json::json;

use super::{Inbound, InboundCall};
use crate::{
    adapters::Form,
    protocol::{
        AgentName, Code, Delivered, MessageId, Problem, SessionId, excerpt, headers, stateful,
    },
    store::{Answer, CallState},
    transport::{Body, FREE, Payload, charged, json_response},
};

impl Inbound {
    pub(super) async fn look_up(&self, call: InboundCall) -> Result<Response<Body>, Problem> {
        if call.path.as_str() == stateful::OWNER_PATH {
            return Ok(self.owner(&call).await);
        }
        let session = headers::parse::<SessionId>(&call.headers, &headers::SESSION_ID)?;
        let (store, scope) = (&self.store, &call.scope());
        let found = match (&call.method, call.path.as_str(), &session) {
            (_, stateful::CALL_PATH, _)
                if call.method != Method::GET || call.target.query().is_some() =>
            {
                Some(self.manage_calls(&call).await?)
            }
            (&Method::GET, stateful::CALL_PATH, _) => Some(self.result(&call).await?),
            (&Method::GET, stateful::SESSION_PATH, Some(id)) => {
                store.snapshot(scope, id).await?.map(|snapshot| json_response(&snapshot))
            }
            (&Method::DELETE, stateful::SESSION_PATH, Some(id)) => {
                let done = Answer { status: StatusCode::NO_CONTENT, ..Answer::default() };
                store.hang_up(scope, id).await?.then(|| response(done))
            }
            (&Method::GET, stateful::REPLAY_PATH, Some(id)) => {
                let turns = store.replay(scope, id).await?;
                let page = json!({"agent": self.name, "session_id": id.as_str(), "turns": turns});
                (!turns.is_empty()).then(|| json_response(&page))
            }
            _ => {
                let detail = "this path is between sidecars: use /v1/sessions or /v1/calls";
                return Err(Problem::refusal(Code::BadRequest, detail));
            }
        };
        let found = found.ok_or_else(|| {
            let detail = format!(
                "{} has no session {} with this caller: it was never opened, was hung up, or has expired",
                self.name,
                excerpt(session.as_ref().map_or("", SessionId::as_str))
            );
            Problem::refusal(Code::NotFound, detail)
        })?;
        Ok(found.map(|body| body.holding(call.open)))
    }

    async fn result(&self, call: &InboundCall) -> Result<Response<Body>, Problem> {
        let (scope, message) = (&call.scope(), &call.message);
        let answer = match self.store.call_state(scope, message).await? {
            Some(CallState::Running) => return Ok(pending(&self.name, message)),
            Some(state) => state.into_answer()?,
            None => {
                let detail = format!(
                    "{} knows no call {} from this caller: it was not delivered, had no key, or has expired",
                    self.name,
                    excerpt(message.as_str())
                );
                return Err(Problem::refusal(Code::NotFound, detail));
            }
        };
        let mut answer = Form::of(call.adapter, &call.operation, &call.headers).fit(answer).await?;
        // The answer to a HEAD states the length of a body that it does not have.
        answer.headers.insert(header::CONTENT_LENGTH, answer.body.len().into());
        if !answer.trailers.is_empty() || answer.body.is_empty() {
            answer.headers.remove(header::CONTENT_LENGTH);
        }
        answer.headers.insert(headers::CALL_STATE, HeaderValue::from_static("done"));
        Ok(replayed(self.hand_out(&call.caller, answer)?))
    }

    /// The response for an answer from the store, if there is room to hold it until it is read.
    pub(super) fn hand_out(
        &self,
        caller: &AgentName,
        answer: Answer,
    ) -> Result<Response<Body>, Problem> {
        let mut share = self.answers.share(caller.as_str());
        if answer.body.len() > FREE && !share.cover(answer.body.len()) {
            let detail = format!(
                "an instance of {} has the answer, but holds too many that are not yet read: ask again unchanged, or raise its limits.buffered_total",
                self.name
            );
            let busy = Problem::new(Code::Unavailable, detail).with_delivered(Delivered::Yes);
            return Err(busy.with_retry_after(Duration::from_secs(1)));
        }
        Ok(response(Answer { body: charged(answer.body.into(), Some(share)), ..answer }))
    }
}

/// The 202 that says where to poll.
pub fn pending(agent: &AgentName, message: &MessageId) -> Response<Body> {
    let location = stateful::location(agent, message);
    let page = json!({"state": "running", "message_id": message.as_str(), "location": location});
    let mut response = json_response(&page);
    *response.status_mut() = StatusCode::ACCEPTED;
    let fields = response.headers_mut();
    fields.extend(location.try_into().ok().map(|value: HeaderValue| (header::LOCATION, value)));
    fields.insert(headers::CALL_STATE, stateful::RUNNING);
    fields.insert(header::RETRY_AFTER, 1.into());
    response
}

pub fn response(answer: Answer) -> Response<Body> {
    let trailers = (!answer.trailers.is_empty()).then(|| Box::new(answer.trailers));
    let mut response = Response::new(Payload::Buffered { bytes: answer.body, trailers }.take());
    (*response.status_mut(), *response.headers_mut()) = (answer.status, answer.headers);
    response
}

pub fn replayed(mut response: Response<Body>) -> Response<Body> {
    response.headers_mut().insert(headers::REPLAYED, HeaderValue::from_static("true"));
    response
}
