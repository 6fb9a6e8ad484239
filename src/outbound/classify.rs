//! The caller's reading of a call, by which it is routed and its answer is translated. What is
//! wrong with it is left for the receiver to say, which classifies it again.

use http::{HeaderValue, Response, header};

use super::{Affinity, OutboundCall, Upstream};
use crate::{
    adapters::{self, Caller, Refused, Request, session},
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
    if let Some(tool) = call.operation.tool.as_ref().and_then(|name| name.try_into().ok()) {
        call.headers.insert(headers::CAPABILITY, tool);
    }
    if call.operation.translates_answer && body.is_some() {
        // In a form that can be rewritten.
        call.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        call.headers.remove(header::RANGE);
    }
}

/// Holds a call in a server's session to its replica, whose sidecar gets back the id that it gave.
pub fn follow_session(call: &mut OutboundCall, members: &Members<Upstream>) -> Result<(), Problem> {
    let Some(name) = adapters::session_header(&call.headers) else { return Ok(()) };
    let Some((owner, id)) = session::unwrap(&call.headers[&name]) else { return Ok(()) };
    if !members.instances.iter().any(|instance| instance.record.instance_id == owner) {
        return Err(session_over(&owner));
    }
    call.headers.insert(name, id);
    call.to.affinity = Affinity::Only(vec![owner]);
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
    if !call.operation.translates_answer {
        return Ok(response);
    }
    let caller = Caller {
        agent: &call.to.agent,
        base: call.origin.url(&call.to.route),
        payload: &mut call.payload,
        extensions: &mut call.extensions,
    };
    call.adapter.translate_answer(response, caller).await
}

/// The sidecar's own error, in a form that this caller's library shows.
pub fn refusal(call: &OutboundCall, problem: Problem) -> Response<Body> {
    let problem = match (&call.to.affinity, problem.code, call.delivered) {
        (Affinity::Only(owner), Code::Unavailable, Delivered::No)
            if adapters::session_header(&call.headers).is_some() =>
        {
            session_over(&owner.concat())
        }
        _ => problem,
    };
    let (fields, body, operation) = (&call.headers, call.payload.bytes(), &call.operation);
    adapters::word_refusal(call.adapter, problem, Refused { fields, body, operation })
}

/// On a 404, a client opens a new session.
fn session_over(owner: &str) -> Problem {
    let detail = format!("this session's instance {} is gone: open a new one", excerpt(owner));
    Problem::refusal(Code::NotFound, detail)
}
