//! The caller's reading of a call, by which it is routed and its answer is translated. What is
//! wrong with it is left for the receiver to say, which classifies it again.

use http::{HeaderValue, Method, Response, header};

use super::{Affinity, OutboundCall, Upstream};
use crate::{
    adapters::{
        self, Caller, Refused, Request,
        address::{self, Own, Translation},
        session,
    },
    protocol::{Code, Delivered, Problem, excerpt, headers},
    registry::Members,
    transport::Body,
};

pub async fn classify(call: &mut OutboundCall, members: &Members<Upstream>) {
    // Replicas may differ during a roll-out, but hardly in the protocol at a path.
    let profile = members.instances.iter().find_map(|instance| instance.record.profile.clone());
    let (profile, target) = (profile.unwrap_or_default(), &call.to.target);
    let (method, path, fields, body) =
        (&call.method, &call.path, &call.headers, call.payload.bytes());
    let request = Request { method, target, path, fields, body, profile: &profile };
    call.operation.route(&profile, path, target.path());
    (call.adapter, _) = adapters::classify(request, &profile, &mut call.operation).await;

    if let Some(id) = call.operation.message_id.take().filter(|_| call.message.is_generated()) {
        call.message = id;
    }
    if let Some(tool) =
        call.operation.tool.as_ref().and_then(|name| name.as_bytes().try_into().ok())
    {
        call.headers.insert(headers::CAPABILITY, tool);
    }
    if call.operation.translates_answer && body.is_some() {
        // In a form that can be rewritten.
        call.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        call.headers.remove(header::RANGE);
        call.extensions.insert(profile);
    }
    address::request_leaves(&mut call.headers, || call.origin.url(&call.to.route));
}

/// Holds a call in a server's session to its replica, whose sidecar gets back the id that it gave.
pub fn follow_session(call: &mut OutboundCall, members: &Members<Upstream>) -> Result<(), Problem> {
    let owner = if let Some((owner, target)) = session::unwrap_address(&call.to.target) {
        call.to.target = target;
        owner
    } else if let Some(name) = adapters::session_header(&call.headers)
        && let Some((owner, id)) = session::unwrap(&call.headers[&name])
    {
        call.headers.insert(name, id);
        owner
    } else {
        return Ok(());
    };
    if !members.instances.iter().any(|instance| instance.record.instance_id == owner) {
        return Err(session_over(&owner));
    }
    call.to.affinity = Affinity::Bound(owner);
    Ok(())
}

/// Makes a peer's answer what the caller's protocol expects.
pub async fn translate(
    call: &mut OutboundCall,
    mut response: Response<Body>,
) -> Result<Response<Body>, Problem> {
    let fields = response.headers_mut();
    if let Some(name) = adapters::session_header(fields)
        && let Some(instance) = headers::text(fields, &headers::INSTANCE)
        && let Some(wrapped) = session::wrap(instance, &fields[&name])
    {
        fields.insert(name, wrapped);
    }
    let (has_addresses, is_get) = (address::has_addresses(fields), call.method == Method::GET);
    if !(has_addresses || is_get || call.operation.translates_answer) {
        return Ok(response);
    }
    let own = Own::take(fields);
    let translation =
        || Translation { own, origin: call.origin.url(""), route: call.to.route.clone() };
    if has_addresses {
        translation().apply(response.status(), response.headers_mut());
    }
    let adapter = match call.operation.translates_answer {
        true => Some(call.adapter),
        false => adapters::answer_translator(&response, own).filter(|_| is_get),
    };
    let Some(adapter) = adapter else { return Ok(response) };
    let caller = Caller {
        agent: &call.to.agent,
        translation: translation(),
        method: &call.method,
        path: &call.path,
        spelled: call.to.target.path(),
        operation: &call.operation,
        profile: call.extensions.remove(),
        payload: &mut call.payload,
        extensions: &mut call.extensions,
    };
    adapter.translate_answer(response, caller).await
}

/// A session is over if its replica cannot be reached.
pub fn in_session(call: &OutboundCall, problem: Problem) -> Problem {
    match (&call.to.affinity, problem.code, call.delivered) {
        (Affinity::Bound(owner), Code::Unavailable, Delivered::No)
            if adapters::session_header(&call.headers).is_some() =>
        {
            session_over(owner)
        }
        _ => problem,
    }
}

/// Puts a sidecar's own error in a form that this caller's library shows. That may change its
/// status, so it comes after the call has been counted.
pub fn word_refusal(call: &OutboundCall, mut response: Response<Body>) -> Response<Body> {
    let (fields, body, operation) = (&call.headers, call.payload.bytes(), &call.operation);
    adapters::word_refusal(call.adapter, &mut response, Refused { fields, body, operation });
    response
}

fn session_over(owner: &str) -> Problem {
    session::over(format!("this session's instance {} is gone", excerpt(owner)))
}
