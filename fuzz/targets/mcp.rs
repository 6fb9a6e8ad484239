//! The tool and the arguments that policy judges are those that any server would run.

#![no_main]

use agent_reach_fuzz::{
    adapters::{mcp::classify::Mcp, operation::Endpoint, trial},
    lax,
};
use serde_json::value::RawValue;

const NAMES: [&str; 3] = ["mcp", "count", "wipe"];
const CAPABILITIES: &str = r#"[{"name": "mcp", "protocol": "mcp"},
    {"name": "count", "protocol": "mcp-tool"}, {"name": "wipe", "protocol": "mcp-tool"}]"#;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some(request) = trial::request(text) else { return };
    let Ok(operation) = trial::classify(&Mcp, CAPABILITIES, &request) else { return };
    // Otherwise the path is closed.
    let Endpoint::Capability(judged) = operation.endpoint else { return };
    // A tool that is not listed is judged at the endpoint, under its own name.
    let tool = operation.tool.as_deref();
    let listed =
        NAMES.iter().position(|name| tool.is_some_and(|tool| lax::is_spelling(tool, name)));
    assert_eq!(judged, listed.unwrap_or(0));
    assert!(listed.is_none() || (judged > 0 && tool == Some(NAMES[judged])));
    let (body, arguments) = (request.body(), operation.arguments_in(request.body()));
    if operation.translates_request {
        // The sidecar writes the call itself, around these.
        return assert_eq!(arguments, body);
    }

    let body = str::from_utf8(body).unwrap();
    let is_call = |message: &str| {
        lax::texts(message, &["method"]).iter().any(|name| lax::is_spelling(name, "tools/call"))
    };
    let batch: Vec<&RawValue> = serde_json::from_str(body).unwrap_or_default();
    assert!(!batch.iter().any(|message| is_call(message.get())), "a batch hides a tool call");
    assert_eq!(is_call(body), operation.tool.is_some());
    if is_call(body) {
        assert_eq!(lax::texts(body, &["params", "name"]), [tool.unwrap()]);
        assert_eq!(lax::values(body, &["params", "arguments"]).concat(), arguments);
    }
});
