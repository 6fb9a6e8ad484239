//! `/capabilities/<name>`: finds the agent that offers a capability. Any agent can take any name,
//! so where several do, the caller's settings decide and never the order of arrival.

use std::{borrow::Cow, cmp::Reverse, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, Request, Response, Uri};
use percent_encoding::percent_decode_str;
use tokio::time::Instant;

use super::{Affinity, Destination, Outbound, Upstream, catalogue::Scope, pick::Instance};
use crate::{
    adapters::{self, Operation},
    protocol::{
        AgentName, Capability, Code, Idempotency, Problem, RoutePath, State, copied, excerpt,
        headers, signature,
    },
    registry::Members,
    transport::Body,
};

pub const PREFIX: &str = "/capabilities/";

/// How many names a refusal lists.
const SHOWN: usize = 10;

/// In a request's extensions: only this agent is asked for the capability.
#[derive(Clone)]
pub struct NamedProvider(pub AgentName);

/// An agent, and those of its instances that offer the capability.
struct Provider<'m> {
    agent: &'m Members<Upstream>,
    instances: Vec<(&'m Instance, &'m Capability)>,
}

impl Outbound {
    pub(super) async fn call_capability(&self, mut request: Request<Body>) -> Response<Body> {
        copied::forget(request.headers_mut(), &self.name);
        let destination = match self.provider(&mut request).await {
            Ok(destination) => destination,
            Err(problem) => return self.refuse(problem),
        };
        // MCP tools share one path, so only the name tells them apart.
        if let Ok(name) = HeaderValue::try_from(named_in(request.uri()).2.as_bytes()) {
            request.headers_mut().insert(headers::CAPABILITY, name);
        }
        let provider = destination.agent.header();
        let mut response = self.call(destination, request).await;
        response.headers_mut().insert(headers::FROM, provider);
        response
    }

    async fn provider(&self, request: &mut Request<Body>) -> Result<Destination, Problem> {
        let uri = request.uri().clone();
        let (spelled, below, name) = named_in(&uri);
        let destination = |agent: &AgentName, path: &str| {
            let query = uri.query().map_or(String::new(), |query| format!("?{query}"));
            let target = format!("{path}{query}").try_into().map_err(|error| {
                Problem::refusal(
                    Code::BadRequest,
                    format!("cannot call {}: {error}", excerpt(path)),
                )
            })?;
            Ok(Destination::new(agent.clone(), target))
        };
        let mut fields = request.headers().clone();
        let ours = headers::take_reserved(&mut fields)?;
        let message = ours.get(headers::MESSAGE_ID).or(fields.get(headers::IDEMPOTENCY_KEY));
        let mut scope = Scope::of(&ours, self.name.namespace());
        let named = request.extensions().get().cloned();
        let agents = match &named {
            Some(NamedProvider(agent)) => {
                let members = self.directory.agent(agent).await?;
                let profiles = members.instances.iter().flat_map(|each| &each.record.profile);
                if profiles.flat_map(|profile| &profile.capabilities).next().is_none() {
                    // An agent that lists no capabilities has each at its default path.
                    return destination(agent, &format!("/{spelled}"));
                }
                scope.group = None;
                vec![members]
            }
            None => self.directory.namespace(&scope.namespace).await?,
        };

        let mut providers: Vec<_> =
            agents.iter().filter_map(|agent| Provider::of(agent, &name, &scope)).collect();
        let equals = self.routing.equals.get(&*name).map(Vec::as_slice).unwrap_or_default();
        if providers.len() > 1 {
            let is_listed = |provider: &Provider<'_>| {
                equals.iter().any(|equal| equal.matches(&provider.agent.name))
            };
            if !providers.iter().any(is_listed) {
                return Err(ambiguous(&name, &providers));
            }
            providers.retain(is_listed);
        }
        let binds = named.is_none() && !equals.is_empty();
        let declared = if binds { self.declared_key(request, &providers).await? } else { None };
        let (message, life) = match &declared {
            Some((key, life)) => (Some(key), Idempotency::WITHIN.max(*life)),
            None => (message, Idempotency::WITHIN),
        };
        let mut provider = self.choose(&providers, &ours, message);
        if let Some((chosen, message)) = provider.zip(message).filter(|_| binds) {
            let id = String::from_utf8_lossy(message.as_bytes());
            let entry = ["provider", &scope.to_string(), &name, &id];
            let first = self.store.bind_affinity(&entry, chosen.agent.name.as_str(), life).await?;
            let same = providers.iter().find(|provider| provider.agent.name.as_str() == first);
            provider = Some(same.ok_or_else(|| gone(&first, &name))?);
        }
        let (provider, capability) = provider
            .and_then(|provider| Some((provider, provider.best()?.1)))
            .ok_or_else(|| not_found(&name, &scope, &agents))?;

        let base = capability.call_path();
        let path = match below {
            "" | "/" => base.clone(),
            _ if capability.is_subtree() => format!("{}{below}", base.trim_end_matches('/')),
            _ => {
                let detail = format!(
                    "capability {} has no paths below it: call {PREFIX}{spelled}",
                    excerpt(&name)
                );
                return Err(Problem::refusal(Code::CapabilityNotFound, detail));
            }
        };
        // During a rollout, some replicas may lack the capability or have it at another path.
        let able = provider.instances.iter().filter(|(_, theirs)| theirs.path == capability.path);
        let able: Vec<_> = able.map(|(instance, _)| instance.record.instance_id.clone()).collect();
        let all = able.len() == provider.agent.instances.len();
        let affinity = if all { Affinity::Any } else { Affinity::Only(able) };
        Ok(Destination { affinity, ..destination(&provider.agent.name, &path)? })
    }

    /// The key that one of `providers` finds in the arguments, and how long it remembers that. A
    /// call that lacks it is the receiver's to refuse.
    async fn declared_key(
        &self,
        request: &mut Request<Body>,
        providers: &[Provider<'_>],
    ) -> Result<Option<(HeaderValue, Duration)>, Problem> {
        let declared = providers.iter().find_map(|provider| {
            let (instance, capability) = provider.best()?;
            let profile = instance.record.profile.as_ref()?;
            let rules = profile.idempotency_of(Some(capability));
            rules.key.as_ref()?.is_in_body().then_some((profile, rules))
        });
        let declared =
            declared.filter(|_| adapters::framing(request.method(), request.headers()).is_none());
        let Some((profile, rules)) = declared.filter(|_| !request.method().is_safe()) else {
            return Ok(None);
        };
        // An envelope's payload is in memory already, within the same budget.
        let mut payload = match request.body_mut().take_whole() {
            Some(bytes) => bytes.into(),
            None => {
                self.envelopes
                    .read(std::mem::replace(request.body_mut(), Body::empty()), "capability")
                    .await?
            }
        };
        *request.body_mut() = payload.body();
        let Some(target) = request.uri().path_and_query() else { return Ok(None) };
        let (method, fields, path) =
            (request.method(), request.headers(), &RoutePath::parse(target.path())?);
        let read =
            adapters::Request { method, target, path, fields, body: payload.bytes(), profile };
        let (mut operation, life) = (Operation::default(), rules.key_life());
        let _ = adapters::identify(adapters::PLAIN, read, profile, &mut operation, rules.key).await;
        Ok(operation.key.and_then(|key| Some((key.declared?.try_into().ok()?, life))))
    }

    /// Picks among equals. Sessions and keys belong to one agent, so for a call that has either,
    /// every replica of this caller picks the same of these providers, healthy or not.
    fn choose<'o, 'm>(
        &self,
        providers: &'o [Provider<'m>],
        ours: &HeaderMap,
        message: Option<&HeaderValue>,
    ) -> Option<&'o Provider<'m>> {
        if let [only] = providers {
            return Some(only);
        }
        // A session's first turn has no id yet, so all of a caller's sessions go to one agent.
        let pinned = ours.get(headers::SESSION_ID).map(|_| &self.from).or(message);
        let key = pinned.or(ours.get(headers::CONTEXT_ID));
        let key = key
            .map_or_else(|| fastrand::u64(..).to_be_bytes().into(), |key| key.as_bytes().to_vec());
        providers.iter().max_by_key(|provider| {
            let health =
                provider.best().filter(|_| pinned.is_none()).map(|(best, _)| standing(best));
            let lot = signature::body_hash(
                &[provider.agent.name.as_str().as_bytes(), b" ", &key].concat(),
            );
            (Reverse(health), lot)
        })
    }
}

impl<'m> Provider<'m> {
    fn of(agent: &'m Members<Upstream>, name: &str, scope: &Scope) -> Option<Self> {
        let offering = |instance: &'m Instance| {
            let profile = instance.record.profile.as_deref().filter(|p| scope.holds(p))?;
            Some((instance, profile.capability_named(name)?))
        };
        let instances: Vec<_> = agent.instances.iter().filter_map(offering).collect();
        (!instances.is_empty()).then_some(Self { agent, instances })
    }

    fn best(&self) -> Option<(&'m Instance, &'m Capability)> {
        self.instances.iter().copied().min_by_key(|(instance, _)| standing(instance))
    }
}

/// The capability as the route spells it, the path below it, and its name.
fn named_in(uri: &Uri) -> (&str, &str, Cow<'_, str>) {
    let rest = uri.path().strip_prefix(PREFIX).unwrap_or_default();
    let (spelled, below) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    (spelled, below, percent_decode_str(spelled).decode_utf8_lossy())
}

/// Less is better.
fn standing(instance: &Instance) -> (bool, bool, State) {
    let ejected = instance.local.look(Instant::now()).ejected;
    let doubtful = instance.last_resort || instance.record.ejected.is_some() || ejected.is_some();
    (instance.record.state > State::Degraded, doubtful, instance.record.state)
}

fn ambiguous(name: &str, providers: &[Provider<'_>]) -> Problem {
    let agents: Vec<_> =
        providers.iter().take(SHOWN).map(|provider| provider.agent.name.as_str()).collect();
    let detail = format!(
        "capability {} is offered by {}: call one by name, narrow the choice with \
         Agent-Reach-Group, or list them in the caller's routing.equals",
        excerpt(name),
        agents.join(", ")
    );
    Problem::refusal(Code::AmbiguousCapability, detail)
}

fn gone(agent: &str, name: &str) -> Problem {
    let detail = format!(
        "this call first went to {agent}, which does not offer {} now, and another agent could run it \
         again: resend it unchanged when {agent} is back",
        excerpt(name)
    );
    Problem::refusal(Code::Unavailable, detail)
}

fn not_found(name: &str, scope: &Scope, agents: &[Arc<Members<Upstream>>]) -> Problem {
    let place = match agents {
        [only] if scope.group.is_none() => format!("{} does not offer", only.name),
        _ => format!("no agent in {scope} offers"),
    };
    let detail = format!(
        "{place} capability {}: GET /v1/agents lists what is offered, and \
         Agent-Reach-Namespace looks in another namespace",
        excerpt(name)
    );
    Problem::refusal(Code::CapabilityNotFound, detail)
}
