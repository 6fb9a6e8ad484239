//! JSON-RPC, which several protocols are written in.

use serde_json::{Value, json, value::RawValue};

use super::json::Object;
use crate::protocol::{Code, Problem};

pub const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_REQUEST: i32 = -32600;

/// The start of the range that JSON-RPC leaves to servers.
const SERVER_ERROR: i32 = -32000;

pub fn code(problem: &Problem) -> i32 {
    if problem.code == Code::BadRequest { INVALID_REQUEST } else { SERVER_ERROR }
}

/// It has no other members, since some clients take none.
pub fn error(id: Option<&RawValue>, code: i32, problem: &Problem, data: Value) -> Value {
    let error = json!({"code": code, "message": problem.to_string(), "data": data});
    json!({"jsonrpc": "2.0", "id": id, "error": error})
}

/// A message's id. One that is no string or number, or is absurdly long, is not worth echoing.
pub fn id(message: &Object<'_>) -> Option<Box<RawValue>> {
    const LONGEST: usize = 1024;
    let is_sound = |id: &&RawValue| {
        id.get().len() <= LONGEST
            && message.get::<Value>("id").is_some_and(|id| id.is_string() || id.is_number())
    };
    message.raw("id").filter(is_sound).map(ToOwned::to_owned)
}
