//! Only a GET opens a tunnel, and it meets the same policy as a plain GET.

#![no_main]

use agent_reach_fuzz::{
    adapters::{
        http::classify::Http, operation::Classifier, trial, websocket::classify::WebSocket,
    },
    protocol::headers,
};

const CAPABILITIES: &str = r#"[{"name": "admin", "path": "/chat/admin"},
    {"name": "chat", "path": "/chat/*"}]"#;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some(request) = trial::request(text) else { return };
    let is_tunnel = WebSocket.framing(request.method(), request.headers()).is_some();
    let is_asked_for = request.headers().contains_key(headers::UPGRADE);
    assert_eq!(is_tunnel, is_asked_for && request.method() == "GET");

    let Ok(call) = trial::classify(&WebSocket, CAPABILITIES, &request) else { return };
    let plain = trial::classify(&Http, CAPABILITIES, &request).unwrap();
    assert_eq!((call.endpoint, call.other_readings), (plain.endpoint, plain.other_readings));
    // Both sidecars must take part in an upgrade, or one would read frames as HTTP.
    assert_eq!((call.translates_request, call.translates_answer), (is_tunnel, is_tunnel));
});
