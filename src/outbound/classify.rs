//! The caller's reading of a call, by which it is routed and its answer is translated. What is
//! wrong with it is left for the receiver to say, which classifies it again.

use http::{HeaderValue, header};

use super::{OutboundCall, Upstream};
use crate::{
    adapters::{self, Request, address},
    protocol::headers,
    registry::Members,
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
