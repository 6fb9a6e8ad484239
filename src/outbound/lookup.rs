//! `/v1/sessions` and `/v1/calls`. State belongs to the called agent, so each is a call to one of
//! its sidecars.

use std::collections::BTreeMap;

use http::{HeaderMap, Method, Request, Response, header, request, uri::PathAndQuery};
use percent_encoding::percent_decode_str;

use super::{Affinity, Destination, Outbound};
use crate::{
    protocol::{
        AgentName, Code, MessageId, Problem, SessionId, State, excerpt, headers,
        stateful::{self, CallList},
    },
    transport::{Body, json_response},
};

const SESSIONS_ROUTE: &str = "/v1/sessions/";

/// How many stores are asked, one after another, when an agent's replicas each have their own.
const MOST_STORES: usize = 32;

/// Ample for the most calls that one list holds.
const LARGEST_LIST: usize = 4 << 20;

pub fn is_route(path: &str) -> bool {
    path.starts_with(SESSIONS_ROUTE) || path.starts_with(stateful::CALLS_ROUTE)
}

impl Outbound {
    pub(super) async fn look_up(&self, request: Request<Body>) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        let (agent, target) = match self.question(&mut head, body).await {
            Ok(question) => question,
            Err(problem) => return self.refuse(problem),
        };
        let ask = |affinity| {
            let to = Destination::new(agent.clone(), target.clone());
            let request = Request::from_parts(head.clone(), Body::empty());
            self.call(Destination { affinity, ..to }, request)
        };
        if head.method == Method::GET && target.query().is_some() {
            return self.list_calls(&agent, ask).await;
        }
        let is_missing = |answer: &Response<Body>| {
            answer.extensions().get::<Problem>().is_some_and(|found| found.code == Code::NotFound)
        };
        let mut answer = ask(Affinity::Any).await;
        if is_missing(&answer) {
            for instances in self.separate_stores(&agent).await {
                answer = ask(Affinity::Only(instances)).await;
                if !is_missing(&answer) {
                    break;
                }
            }
        }
        answer
    }

    /// Joins the lists of every store that the agent's replicas have.
    async fn list_calls<F: Future<Output = Response<Body>>>(
        &self,
        agent: &AgentName,
        ask: impl Fn(Affinity) -> F,
    ) -> Response<Body> {
        let stores = self.separate_stores(agent).await;
        if stores.is_empty() {
            return ask(Affinity::Any).await;
        }
        let mut all = CallList::default();
        for instances in stores {
            let answer = ask(Affinity::Only(instances)).await;
            if !answer.status().is_success() {
                return answer;
            }
            let list = answer.into_body().bytes(LARGEST_LIST).await.unwrap_or_default();
            let Ok(CallList { calls, truncated }) = serde_json::from_slice(&list) else {
                return self.refuse(Problem::new(Code::AgentFailed, "a list broke off: ask again"));
            };
            all.truncated |= truncated;
            let new: Vec<_> = calls.into_iter().filter(|call| !all.calls.contains(call)).collect();
            all.calls.extend(new);
        }
        json_response(&all)
    }

    /// Turns the route into the headers that say what is looked up, and gives whom to ask and where.
    async fn question(
        &self,
        head: &mut request::Parts,
        body: Body,
    ) -> Result<(AgentName, PathAndQuery), Problem> {
        let (route, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
        let unknown = || {
            let detail = format!(
                "the sidecar has no route {} {}: use GET or DELETE {SESSIONS_ROUTE}<agent>/<id> or {calls}<agent>/<message id>, \
                 GET {SESSIONS_ROUTE}<agent>/<id>/replay, GET {calls}<agent>?state=unknown, or POST {calls}<agent>/<id>/settle",
                head.method,
                excerpt(route),
                calls = stateful::CALLS_ROUTE
            );
            Problem::refusal(Code::NotFound, detail)
        };
        let session = route.strip_prefix(SESSIONS_ROUTE);
        let rest = session.or(route.strip_prefix(stateful::CALLS_ROUTE)).unwrap_or_default();
        let (agent, id) = rest.split_once('/').unwrap_or((rest, ""));
        let agent = AgentName::from_route(agent, self.name.namespace())
            .map_err(|fault| Problem::refusal(Code::BadRequest, fault))?;
        let (target, id) = match (&head.method, session, id.rsplit_once('/')) {
            (&Method::GET, None, _) if id.is_empty() && !query.is_empty() => {
                (stateful::list_target(query)?, None)
            }
            (_, _, _) if id.is_empty() => return Err(unknown()),
            (&Method::POST, None, Some((id, "settle"))) => (settlement(body).await?, Some(id)),
            (_, None, Some((_, "settle"))) => return Err(unknown()),
            (&Method::GET | &Method::DELETE, None, _) => (stateful::CALL_PATH, Some(id)),
            (&Method::GET, Some(_), Some((id, "replay"))) => (stateful::REPLAY_PATH, Some(id)),
            (&Method::GET | &Method::DELETE, Some(_), None) => (stateful::SESSION_PATH, Some(id)),
            _ => return Err(unknown()),
        };
        let mut fields = HeaderMap::new();
        match (session, id.map(|id| percent_decode_str(id).decode_utf8_lossy())) {
            (Some(_), Some(id)) => {
                fields.insert(headers::SESSION_ID, id.parse::<SessionId>()?.header())
            }
            (None, Some(id)) => {
                fields.insert(headers::MESSAGE_ID, id.parse::<MessageId>()?.header())
            }
            (_, None) => None,
        };
        for name in [
            headers::TRACEPARENT,
            headers::CONTEXT_ID,
            headers::TIMEOUT_MS,
            header::ACCEPT_ENCODING,
        ] {
            fields.extend(head.headers.get(&name).map(|value| (name, value.clone())));
        }
        head.headers = fields;
        Ok((agent, PathAndQuery::from_static(target)))
    }

    /// The agent's instances, grouped by store. None if they all have the same.
    async fn separate_stores(&self, agent: &AgentName) -> Vec<Vec<String>> {
        let Ok(members) = self.directory.agent(agent).await else { return Vec::new() };
        let mut stores = BTreeMap::<_, Vec<_>>::new();
        let live = members.instances.iter().filter(|instance| !instance.last_resort);
        for record in live.map(|i| &i.record).filter(|record| record.state != State::Unhealthy) {
            let store = record.store_id.as_ref().ok_or(&record.instance_id);
            stores.entry(store).or_default().push(record.instance_id.clone());
        }
        let asked = if stores.len() > 1 { MOST_STORES } else { 0 };
        stores.into_values().take(asked).collect()
    }
}

/// The target that settles a call as `body` says.
async fn settlement(body: Body) -> Result<&'static str, Problem> {
    let body = body.bytes(1024).await.unwrap_or_default();
    match serde_json::from_slice::<serde_json::Value>(&body)
        .ok()
        .and_then(|body| body["ran"].as_bool())
    {
        Some(true) => Ok(stateful::SETTLE_RAN),
        Some(false) => Ok(stateful::SETTLE_NOT_RUN),
        None => {
            let detail = r#"say how the call ended: send {"ran": true} or {"ran": false}"#;
            Err(Problem::refusal(Code::BadRequest, detail))
        }
    }
}
