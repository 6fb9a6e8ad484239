//! A request that a gateway lets through names every task that a lax server would touch, and
//! lists none.

#![no_main]

use agent_reach_fuzz::{
    adapters::{
        a2a::{
            classify::A2a,
            references::{context, task},
        },
        trial,
    },
    lax,
};
use percent_encoding::percent_decode_str;

const CAPABILITIES: &str = r#"[{"name": "a2a", "path": "/*", "protocol": "a2a"}]"#;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some(request) = trial::request(text) else { return };
    let Ok(operation) = trial::classify(&A2a, CAPABILITIES, &request) else { return };
    let Some(named) = operation.references.filter(|named| named.unbounded.is_none()) else {
        return;
    };
    let check = |id: &str, digest: fn(&str) -> String| {
        let is_named = named.minted.iter().chain(&named.mentioned).any(|key| *key == digest(id));
        assert!(id.is_empty() || is_named, "{id:?} is not checked");
    };

    // As Express routes: letter case is ignored, and a segment is decoded after the split.
    let mut segments = request.uri().path().split('/');
    if segments.any(|segment| segment.eq_ignore_ascii_case("tasks")) {
        let segment = segments.next().filter(|id| !id.is_empty()).expect("tasks are listed");
        let id = [":cancel", ":subscribe"].iter().find_map(|verb| segment.strip_suffix(verb));
        check(&percent_decode_str(id.unwrap_or(segment)).decode_utf8_lossy(), task);
    }

    let body = str::from_utf8(request.body()).unwrap();
    for method in lax::texts(body, &["method"]) {
        let is_listing = ["ListTasks", "tasks/list"].iter().any(|of| lax::is_spelling(&method, of));
        assert!(!is_listing, "tasks are listed");
    }
    for params in [body].into_iter().chain(lax::values(body, &["params"])) {
        for keys in [&["id"][..], &["taskId"], &["message", "taskId"], &["request", "taskId"]] {
            lax::texts(params, keys).iter().for_each(|id| check(id, task));
        }
        lax::texts(params, &["message", "contextId"]).iter().for_each(|id| check(id, context));
        for list in lax::values(params, &["message", "referenceTaskIds"]) {
            let ids: Vec<String> = serde_json::from_str(list).unwrap_or_default();
            ids.iter().for_each(|id| check(id, task));
        }
    }
});
