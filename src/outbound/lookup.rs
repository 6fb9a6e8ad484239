//! `/v1/sessions` and `/v1/calls`. State belongs to the called agent, so each is a call to one of
//! its sidecars.

use std::collections::BTreeMap;

use http::{HeaderMap, Method, Request, Response, request, uri::PathAndQuery};
use percent_encoding::percent_decode_str;

use super::{Affinity, Destination, Outbound};
use crate::{
    protocol::{AgentName, Code, MessageId, Problem, SessionId, State, excerpt, headers, stateful},
    transport::Body,
};

const SESSIONS_ROUTE: &str = "/v1/sessions/";

/// How many stores are asked, one after another, when an agent's replicas each have their own.
const MOST_STORES: usize = 32;

pub fn is_route(path: &str) -> bool {
    path.starts_with(SESSIONS_ROUTE) || path.starts_with(stateful::CALLS_ROUTE)
}

impl Outbound {
    pub(super) async fn look_up(&self, request: Request<Body>) -> Response<Body> {
        let (mut head, _) = request.into_parts();
        let (agent, path) = match self.question(&mut head) {
            Ok(question) => question,
            Err(problem) => return self.refuse(problem),
        };
        let ask = |affinity| {
            let to = Destination::new(agent.clone(), PathAndQuery::from_static(path));
            let request = Request::from_parts(head.clone(), Body::empty());
            self.call(Destination { affinity, ..to }, request)
        };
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

    /// Turns the route into the headers that say what is looked up, and gives whom to ask and where.
    fn question(&self, head: &mut request::Parts) -> Result<(AgentName, &'static str), Problem> {
        let route = head.uri.path();
        let unknown = || {
            let detail = format!(
                "the sidecar has no route {} {}: use GET or DELETE {SESSIONS_ROUTE}<agent>/<id>, GET {SESSIONS_ROUTE}<agent>/<id>/replay, or GET {}<agent>/<message id>",
                head.method,
                excerpt(route),
                stateful::CALLS_ROUTE
            );
            Problem::refusal(Code::NotFound, detail)
        };
        let session = route.strip_prefix(SESSIONS_ROUTE);
        let rest = session.or(route.strip_prefix(stateful::CALLS_ROUTE)).unwrap_or_default();
        let (agent, id) = rest.split_once('/').ok_or_else(unknown)?;
        let agent = AgentName::from_route(agent, self.name.namespace())
            .map_err(|fault| Problem::refusal(Code::BadRequest, fault))?;
        let (path, id) = match (&head.method, session, id.strip_suffix("/replay")) {
            (&Method::GET, None, _) => (stateful::CALL_PATH, id),
            (&Method::GET, Some(_), Some(id)) => (stateful::REPLAY_PATH, id),
            (&Method::GET | &Method::DELETE, Some(_), None) => (stateful::SESSION_PATH, id),
            _ => return Err(unknown()),
        };
        let id = percent_decode_str(id).decode_utf8_lossy();
        let mut fields = HeaderMap::new();
        match session {
            Some(_) => fields.insert(headers::SESSION_ID, id.parse::<SessionId>()?.header()),
            None => fields.insert(headers::MESSAGE_ID, id.parse::<MessageId>()?.header()),
        };
        for name in [headers::TRACEPARENT, headers::CONTEXT_ID, headers::TIMEOUT_MS] {
            fields.extend(head.headers.get(&name).map(|value| (name, value.clone())));
        }
        head.headers = fields;
        Ok((agent, path))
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
