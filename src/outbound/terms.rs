//! What the chosen instance's profile says about a call. The caller's sidecar fills these in so
//! that they are signed; the receiver checks them again, and has the last word.

use std::time::Duration;

use http::{HeaderValue, Method, uri::PathAndQuery};
use tokio::time::Instant;

use super::{
    call::{Context, OutboundCall},
    mcp,
};
use crate::protocol::{
    Capability, Code, Effect, Intent, Problem, Profile, TaskBody, claim, headers, timeout,
};

pub struct Terms {
    pub target: PathAndQuery,
    pub intent: Option<Intent>,
    pub capability: Option<HeaderValue>,
    pub effect: Effect,
    /// The context may be locked. One that was just generated cannot be, and costs no look.
    pub checks_lock: bool,
    pub timeout: Duration,
    pub deadline: Instant,
}

impl Terms {
    pub fn agree(call: &mut OutboundCall, profile: Option<&Profile>) -> Result<Self, Problem> {
        let endpoint =
            profile.filter(|_| call.path.is_root()).and_then(|profile| endpoint(profile, call));
        let target = match endpoint {
            Some(endpoint) => with_path(&call.to.target, &endpoint.call_path())?,
            None => call.to.target.clone(),
        };
        let capability = endpoint.or_else(|| profile?.capability_at(&call.path));
        let capability = capability.map(|at| mcp::tool_at(at, profile, call).unwrap_or(at));
        if capability.is_some_and(|capability| capability.task_spec) && call.method == Method::POST
        {
            take_context_from_body(call);
        }
        // A gRPC server may hold its headers back until the stream's first message.
        let long = capability.is_some_and(|capability| capability.long_running)
            || headers::is_grpc(&call.headers)
            || claim::prefers_async(&call.headers);
        let locks = |profile: &Profile| profile.listed().iter().any(|each| each.exclusive);
        let timeout =
            call.timeout.unwrap_or(if long { timeout::LONGEST } else { timeout::DEFAULT });
        Ok(Self {
            target,
            intent: call.intent.or_else(|| capability?.only_intent()),
            capability: capability.map_or(call.capability.clone(), Capability::header),
            effect: capability.map_or(Effect::Write, |capability| capability.effect),
            checks_lock: !call.context.generated && capability.and(profile).is_some_and(locks),
            timeout,
            deadline: call.started + timeout,
        })
    }
}

/// Where a call to `/` goes when it names a capability or an intent and `/` itself is not offered.
fn endpoint<'p>(profile: &'p Profile, call: &OutboundCall) -> Option<&'p Capability> {
    if profile.capability_at(&call.path).is_some() {
        return None;
    }
    let named =
        call.capability.as_ref().and_then(|name| profile.capability_named(name.to_str().ok()?));
    named.or_else(|| profile.endpoint_for(call.intent?))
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

/// A body that the receiver will refuse is left for it to refuse, with its reasons.
fn take_context_from_body(call: &mut OutboundCall) {
    let body = call.payload.bytes().filter(|_| call.context.generated);
    let Some(text) = body.and_then(|body| TaskBody::parse(body).ok()?.context_id) else { return };
    if let (Ok(id), Ok(header)) = (text.parse(), text.try_into()) {
        call.context = Context { id, header, generated: false };
    }
}
