//! `/v1/agents`: who is there, what they offer and how they are, as this sidecar sees it.

use std::{borrow::Cow, collections::HashSet, convert::Infallible, fmt, sync::Arc};

use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Outbound, Upstream, pick::Instance};
use crate::{
    protocol::{AgentName, Code, Problem, Profile, excerpt, headers},
    registry::{Members, Record},
    transport::{Body, json_response, offload},
};

pub const PATH: &str = "/v1/agents";

/// Where a caller looks for agents.
pub struct Scope {
    pub namespace: String,
    pub group: Option<String>,
}

impl Scope {
    /// From a request's reserved headers.
    pub fn of(ours: &HeaderMap, home: &str) -> Self {
        let text = |name| {
            let value = ours.get(name).filter(|value| !value.is_empty())?;
            Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let namespace =
            text(headers::NAMESPACE).map_or(home.to_owned(), |name| name.to_lowercase());
        Self { namespace, group: text(headers::GROUP) }
    }

    /// Groups match by whole segments: `buying` holds `buying/eu`, but not `buying-old`.
    pub fn holds(&self, profile: &Profile) -> bool {
        let plain = |group: &str| format!("{}/", group.trim_matches('/').to_lowercase());
        self.group.as_deref().map(plain).is_none_or(|wanted| {
            profile.groups.iter().any(|group| plain(group).starts_with(&wanted))
        })
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "namespace {}", self.namespace)?;
        self.group.iter().try_for_each(|group| write!(f, " and group {}", excerpt(group)))
    }
}

impl Outbound {
    /// `named` is the rest of the path: one agent, or nothing for all.
    pub(super) async fn catalogue(
        &self,
        named: &str,
        request: &Request<Body>,
    ) -> Result<Response<Body>, Problem> {
        if self.hides_catalogue {
            let detail = "this gateway does not list the mesh's agents: set gateway.catalogue";
            return Err(Problem::refusal(Code::Forbidden, detail));
        }
        let bad = |detail| Problem::refusal(Code::BadRequest, detail);
        let ours = headers::take_reserved(&mut request.headers().clone())?;
        let (mut scope, mut capability) = (Scope::of(&ours, self.name.namespace()), None);
        let query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        for (key, value) in query.filter(|(_, value)| !value.is_empty()) {
            match &*key {
                "namespace" => scope.namespace = value.to_lowercase(),
                "group" => scope.group = Some(value.into_owned()),
                "capability" => capability = Some(value),
                _ => {
                    return Err(bad(format!(
                        "unknown filter {}: use namespace, group or capability",
                        excerpt(&key)
                    )));
                }
            }
        }
        let named = named.trim_matches('/');
        if !named.is_empty() {
            let name = AgentName::from_route(named, &scope.namespace).map_err(bad)?;
            let agent = self.directory.agent(&name).await?;
            if agent.with_drained().next().is_none() {
                let detail =
                    format!("no instance of {name} is registered: GET {PATH} lists the agents");
                return Err(Problem::refusal(Code::AgentNotFound, detail));
            }
            return Ok(offload(size(&agent), move || {
                json_response(&entry(&agent, &overall(&agent)))
            })
            .await);
        }
        let agents = self.directory.namespace(&scope.namespace).await?;
        let mut response = json_response(&());
        *response.body_mut() = listing(agents, scope, capability.map(Cow::into_owned));
        Ok(response)
    }
}

/// Written an agent at a time as the caller reads, since the whole can be larger than a sidecar.
fn listing(agents: Vec<Arc<Members<Upstream>>>, scope: Scope, capability: Option<String>) -> Body {
    let (end, filter) =
        (format!("],\"namespace\":{}}}\n", json!(scope.namespace)), Arc::new((scope, capability)));
    let entries = stream::iter(agents).filter_map(move |agent| {
        let filter = filter.clone();
        offload(size(&agent), move || {
            let ((scope, capability), profile) = (&*filter, overall(&agent));
            let offers =
                capability.as_ref().is_none_or(|name| profile.capability_named(name).is_some());
            (offers && scope.holds(&profile)).then(|| entry(&agent, &profile).to_string())
        })
    });
    let entries = entries
        .enumerate()
        .map(|(index, entry)| if index == 0 { entry } else { format!(",{entry}") });
    let parts =
        stream::iter(["{\"agents\":[".to_owned()]).chain(entries).chain(stream::iter([end]));
    Body::wrap(StreamBody::new(parts.map(|part| Ok::<_, Infallible>(Frame::data(part.into())))))
}

/// Roughly how many bytes an agent's entry has.
fn size(agent: &Members<Upstream>) -> usize {
    let profiles = agent.instances.iter().flat_map(|instance| &instance.record.profile);
    512 * (agent.instances.len() + profiles.map(|profile| profile.listed().len()).sum::<usize>())
}

fn entry(agent: &Members<Upstream>, profile: &Profile) -> Value {
    json!({
        "name": agent.name,
        "agent_id": agent.name.id(),
        "namespace": agent.name.namespace(),
        "state": agent.with_drained().map(|instance| instance.record.state).min(),
        "profile": profile,
        "instances": agent.with_drained().map(describe).collect::<Vec<_>>(),
    })
}

/// The healthiest instance's profile, with the capabilities that only the others have added.
fn overall(agent: &Members<Upstream>) -> Profile {
    let mut instances: Vec<_> = agent.with_drained().collect();
    instances.sort_by_key(|instance| (instance.last_resort, instance.record.state));
    let profiles: Vec<_> =
        instances.iter().filter_map(|each| each.record.profile.as_deref()).collect();
    let mut overall = profiles.first().copied().cloned().unwrap_or_default();
    let mut seen = HashSet::new();
    let all = profiles.iter().flat_map(|profile| profile.listed());
    let all: Vec<_> = all.filter(|capability| seen.insert(&capability.name)).cloned().collect();
    if !all.is_empty() {
        overall.capabilities = Some(all);
    }
    overall
}

/// The instance's record, with only the names of its capabilities, and without what only
/// sidecars read. This sidecar's own ejection of it is shown too.
fn describe(instance: &Instance) -> Value {
    let first_hand = instance.local.look(Instant::now()).ejected.map(|fault| fault.to_string());
    let ejected = instance.record.ejected.clone().or(first_hand);
    let (profile, hands_back, keeps_sessions) = (None, false, false);
    let mut json =
        json!(Record { profile, ejected, hands_back, keeps_sessions, ..instance.record.clone() });
    if let Some(fields) = json.as_object_mut() {
        fields.retain(|key, _| {
            !matches!(key.as_str(), "format" | "agent_id" | "namespace" | "profile")
        });
    }
    let listed = instance.record.profile.iter().flat_map(|profile| profile.listed());
    json["capabilities"] = listed.map(|capability| capability.name.as_str()).collect();
    json["last_resort"] = instance.last_resort.into();
    json
}
