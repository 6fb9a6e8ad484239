//! JSON-RPC, which several protocols are written in.

use bytes::Bytes;
use http::{HeaderValue, Response, header};
use serde_json::{json, value::RawValue};

use super::json::Object;
use crate::protocol::Problem;

/// The start of the range that JSON-RPC leaves to servers.
const SERVER_ERROR: i32 = -32000;

/// A problem that is also a JSON-RPC error, which is the only kind whose text such a client shows.
pub fn error<B: From<Bytes>>(problem: Problem, id: Option<&RawValue>) -> Response<B> {
    let mut body = json!(problem);
    body["jsonrpc"] = "2.0".into();
    body["id"] = json!(id);
    body["error"] = json!({"code": SERVER_ERROR, "message": problem.to_string()});
    let mut response = problem.into_response().map(|_: Bytes| Bytes::from(body.to_string()).into());
    let kind = HeaderValue::from_static("application/json");
    response.headers_mut().insert(header::CONTENT_TYPE, kind);
    response
}

/// A message's id. One that is no string or number, or is absurdly long, is not worth echoing.
pub fn id(message: &Object<'_>) -> Option<Box<RawValue>> {
    const LONGEST: usize = 1024;
    let is_sound = |id: &&RawValue| {
        id.get().len() <= LONGEST
            && message
                .get::<serde_json::Value>("id")
                .is_some_and(|id| id.is_string() || id.is_number())
    };
    message.raw("id").filter(is_sound).map(ToOwned::to_owned)
}
