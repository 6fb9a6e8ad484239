//! A sidecar's error as each of A2A's bindings writes one.

use http::StatusCode;
use serde_json::{Value, json, value::RawValue};

use crate::{
    adapters::{grpc, jsonrpc},
    protocol::{Code, Problem},
};

const TASK_NOT_FOUND: i32 = -32001;

/// `id` is that of a JSON-RPC request. Without one, the error is a `google.rpc.Status` as well as a
/// problem document.
pub fn word(problem: &Problem, id: Option<&RawValue>) -> (StatusCode, Value) {
    // Clients show the text only of an error whose reason A2A defines.
    let (code, reason) = match problem.code {
        Code::NotFound => (TASK_NOT_FOUND, "TASK_NOT_FOUND"),
        _ if problem.status().is_client_error() => (jsonrpc::code(problem), "INVALID_REQUEST"),
        _ => (jsonrpc::code(problem), "INTERNAL_ERROR"),
    };
    let details = json!([{
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": reason,
        "domain": "a2a-protocol.org",
        "metadata": {"code": problem.code, "delivered": problem.delivered},
    }]);
    if id.is_some() {
        return (StatusCode::OK, jsonrpc::error(id, code, problem, details));
    }
    let mut body = json!(problem);
    body["error"] = json!({
        "code": problem.status,
        "status": grpc::status_name(problem),
        "message": problem.to_string(),
        "details": details,
    });
    (problem.status(), body)
}
