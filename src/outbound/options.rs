//! What the chosen instance's profile says about a call. The caller's sidecar fills these in so
//! that they are signed; the receiver checks them again, and has the last word.

use std::time::Duration;

use http::{HeaderValue, Method, uri::PathAndQuery};
use tokio::time::Instant;

use super::call::{Context, OutboundCall};
use crate::adapters::Endpoint;
use crate::protocol::{
    Capability, Code, ContextId, Effect, Intent, Problem, Profile, TaskBody, headers, stateful,
    timeout,
};

pub struct CallOptions {
    pub target: PathAndQuery,
    pub intent: Option<Intent>,
    pub capability: Option<HeaderValue>,
    pub effect: Effect,
    /// Asks an older sidecar to look for a lock, which a context that was just generated cannot have.
    pub checks_lock: bool,
    pub timeout: Duration,
    pub deadline: Instant,
}

impl CallOptions {
    pub fn at(call: &mut OutboundCall, profile: Option<&Profile>) -> Result<Self, Problem> {
        let target = match profile {
            Some(profile) => route(call, profile)?,
            None => call.to.target.clone(),
        };
        let capability = profile.and_then(|profile| call.operation.capability(profile));
        if capability.is_some_and(|capability| capability.task_spec) && call.method == Method::POST
        {
            take_context_from_body(call);
        }
        let long = capability.is_some_and(|capability| capability.long_running)
            || call.operation.is_long_running
            || stateful::prefers_async(&call.headers);
        let locks = capability.and(profile).is_some_and(Profile::locks_contexts);
        if locks && call.context.generated {
            seed_context(call);
        }
        let timeout = call.timeout_or(if long { timeout::LONGEST } else { timeout::DEFAULT });
        Ok(Self {
            target,
            intent: call.intent.or_else(|| capability?.only_intent()),
            capability: capability.and_then(Capability::header),
            effect: profile.map_or(Effect::Write, |profile| call.operation.effect(profile)),
            checks_lock: !call.context.generated && locks,
            timeout,
            deadline: call.started + timeout,
        })
    }
}

/// Gives a call the context that it will be sent in, for a step that comes before its placement.
pub fn settle_context(call: &mut OutboundCall, profile: Option<&Profile>) -> Result<(), Problem> {
    CallOptions::at(call, profile).map(drop)
}

/// Routes the operation by this instance's profile, and gives the target to send.
fn route(call: &mut OutboundCall, profile: &Profile) -> Result<PathAndQuery, Problem> {
    // A tool's name need not be ASCII.
    let named = call.headers.get(headers::CAPABILITY);
    let named = named.and_then(|name| str::from_utf8(name.as_bytes()).ok());
    let (operation, mut target) = (&mut call.operation, call.to.target.clone());
    operation.route(profile, &call.path, target.path());
    if call.path.is_root()
        && operation.endpoint == Endpoint::Unlisted
        && let Some(index) = stand_in(profile, named, call.intent)
    {
        target = with_path(&target, &profile.listed()[index].call_path())?;
        operation.endpoint = Endpoint::Capability(index);
    }
    if let Some(tool) = operation.capability(profile).and_then(|at| profile.tool_at(at, named?)) {
        operation.endpoint = Endpoint::Capability(tool);
    }
    Ok(target)
}

/// Where a call to `/` goes when it names a capability or an intent and `/` itself is not offered.
fn stand_in(profile: &Profile, named: Option<&str>, intent: Option<Intent>) -> Option<usize> {
    let named = named.and_then(|name| profile.capability_named(name));
    profile.listed().element_offset(named.or_else(|| profile.endpoint_for(intent?))?)
}

fn with_path(target: &PathAndQuery, path: &str) -> Result<PathAndQuery, Problem> {
    let text = target.query().map_or(path.to_owned(), |query| format!("{path}?{query}"));
    text.try_into().map_err(|error| {
        Problem::refusal(
            Code::CapabilityNotFound,
            format!("the capability's path {path:?} cannot be called: {error}"),
        )
    })
}

/// Spares the receiver a look for a lock, without its having to trust that the context is new.
fn seed_context(call: &mut OutboundCall) {
    let seed = call.headers.entry(headers::CONTEXT_SEED).or_insert(call.context.header.clone());
    let id = ContextId::of_seed(seed);
    call.context = Context { id, header: id.header(), generated: true, is_named: false };
}

/// A body that the receiver will refuse is left for it to refuse, with its reasons.
fn take_context_from_body(call: &mut OutboundCall) {
    let body = call.payload.bytes().filter(|_| !call.context.is_named);
    let Some(text) = body.and_then(|body| TaskBody::parse(body).ok()?.context_id) else { return };
    if let (Ok(id), Ok(header)) = (text.parse(), text.try_into()) {
        call.context = Context { id, header, generated: false, is_named: false };
    }
}
