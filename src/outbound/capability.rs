//! `/capabilities/<name>`: finds the agent that offers a capability. Any agent can take any name,
//! so where several do, the caller's settings decide and never the order of arrival.

use std::{borrow::Cow, cmp::Reverse, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, Request, Response, Uri};
use percent_encoding::percent_decode_str;
use tokio::time::Instant;

use super::{
    Affinity, Destination, Outbound, Upstream, catalogue::Scope, key::BodyKey, pick::Instance,
};
use crate::{
    chain::Parent,
    protocol::{
        AgentName, Capability, Code, Idempotency, Problem, Profile, State, copied, excerpt,
        headers, signature, stateful,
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
        // Tools share one path, so only the name tells them apart.
        if let Ok(name) = HeaderValue::try_from(named_in(request.uri()).2.as_bytes()) {
            request.headers_mut().insert(headers::CAPABILITY, name);
        }
        let destination = match self.provider(&mut request).await {
            Ok(destination) => destination,
            Err(problem) => return self.refuse_unrouted(&request, problem),
        };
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
        let mut ours = headers::take_reserved(&mut fields)?;
        if let Some(context) = Parent::context_in(request.extensions()) {
            ours.entry(headers::CONTEXT_ID).or_insert(context.header());
        }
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
            None => self.directory.offering(&scope.namespace, &name).await?,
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
        let mut in_body = BodyKey::default();
        if let Some((provider, (instance, capability))) =
            providers.first().and_then(|first| Some((first, first.best()?)))
            && let Some(profile) = instance.record.profile.as_ref().filter(|_| binds)
        {
            let target = destination(&provider.agent.name, &path_below(capability, below)?)?.target;
            in_body = self.key_in_body(request, &target, profile, capability).await?;
        }
        let (key, life) =
            in_body.declared.map_or((None, Duration::ZERO), |(key, life)| (Some(key), life));
        let as_sent = key.as_ref().or(message).or(in_body.message_id.as_ref());
        let as_sent = as_sent.map(|key| String::from_utf8_lossy(key.as_bytes()));
        let message = as_sent.as_deref().map(stateful::unquoted);
        let mut provider = self.choose(&providers, &ours, message);
        if let Some((chosen, as_sent)) = provider.zip(as_sent.as_deref()).filter(|_| binds) {
            let (scope, mut first) = (scope.to_string(), chosen.agent.name.to_string());
            // An older sidecar knows an id by its quotes too.
            let mut keys = vec![as_sent, stateful::unquoted(as_sent)];
            keys.dedup();
            for key in keys {
                let entry = ["provider", &scope, &name, key];
                first =
                    self.store.bind_affinity(&entry, &first, life.max(Idempotency::WITHIN)).await?;
            }
            let same = providers.iter().find(|provider| provider.agent.name.as_str() == first);
            provider = Some(same.ok_or_else(|| gone(&first, &name))?);
        }
        let (provider, capability) = provider
            .and_then(|provider| Some((provider, provider.best()?.1)))
            .ok_or_else(|| not_found(&name, &scope, &agents))?;

        let path = path_below(capability, below)?;
        // During a rollout, some replicas may lack the capability or have it at another path.
        let able = provider.instances.iter().filter(|(_, theirs)| theirs.path == capability.path);
        let affinity = match able.clone().count() == provider.agent.instances.len() {
            true => Affinity::Any,
            false => Affinity::Only(
                able.map(|(instance, _)| instance.record.instance_id.clone()).collect(),
            ),
        };
        Ok(Destination { affinity, ..destination(&provider.agent.name, &path)? })
    }

    /// Picks among equals. Sessions and keys belong to one agent, so for a call that has either,
    /// every replica of this caller picks the same of these providers, healthy or not.
    fn choose<'o, 'm>(
        &self,
        providers: &'o [Provider<'m>],
        ours: &HeaderMap,
        message: Option<&str>,
    ) -> Option<&'o Provider<'m>> {
        if let [only] = providers {
            return Some(only);
        }
        // A session's first turn has no id yet, so all of a caller's sessions go to one agent.
        let pinned = ours
            .get(headers::SESSION_ID)
            .map(|_| self.from.as_bytes())
            .or(message.map(str::as_bytes));
        let key = pinned.or(ours.get(headers::CONTEXT_ID).map(HeaderValue::as_bytes));
        let key = key.map_or_else(|| fastrand::u64(..).to_be_bytes().into(), <[u8]>::to_vec);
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
        // Replicas mostly share one profile, which is then searched once.
        let mut last: Option<(&Arc<Profile>, Option<&Capability>)> = None;
        let offering = |instance: &'m Instance| {
            let profile = instance.record.profile.as_ref()?;
            last.take_if(|(known, _)| !Arc::ptr_eq(known, profile));
            let search =
                || (profile, profile.capability_named(name).filter(|_| scope.holds(profile)));
            Some((instance, last.get_or_insert_with(search).1?))
        };
        let instances: Vec<_> = agent.instances.iter().filter_map(offering).collect();
        (!instances.is_empty()).then_some(Self { agent, instances })
    }

    fn best(&self) -> Option<(&'m Instance, &'m Capability)> {
        let all = self.instances.iter().copied();
        let sound =
            all.clone().find(|(instance, _)| standing(instance) == (false, false, State::Ready));
        sound.or_else(|| all.min_by_key(|(instance, _)| standing(instance)))
    }
}

/// The path to call, given what follows the capability's name on the route.
fn path_below(capability: &Capability, below: &str) -> Result<String, Problem> {
    let (base, name) = (capability.call_path(), &capability.name);
    match below {
        "" | "/" => Ok(base),
        _ if capability.is_subtree() => Ok(format!("{}{below}", base.trim_end_matches('/'))),
        _ => {
            let detail =
                format!("capability {} has no paths below it: call {PREFIX}{name}", excerpt(name));
            Err(Problem::refusal(Code::CapabilityNotFound, detail))
        }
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
