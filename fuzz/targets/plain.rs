//! The rules of the capability that a strict server would run apply, and so do a lax server's.

#![no_main]

use agent_reach_fuzz::adapters::{http::classify::Http, operation::Endpoint, trial};

/// The most specific first.
const PATHS: [&str; 4] = ["/admin/open", "/admin/docs/*", "/admin/*", "/*"];
const CAPABILITIES: &str = r#"[{"name": "open", "path": "/admin/open"},
    {"name": "docs", "path": "/admin/docs/*"}, {"name": "admin", "path": "/admin/*"},
    {"name": "rest", "path": "/*"}]"#;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some(request) = trial::request(text) else { return };
    let Ok(operation) = trial::classify(&Http, CAPABILITIES, &request) else { return };
    let path = request.uri().path();
    let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
    for reading in [path, &decoded, &path.to_ascii_lowercase(), &decoded.to_ascii_lowercase()] {
        let Some(run) = PATHS.iter().position(|route| serves(route, reading)) else { continue };
        let is_judged = operation.endpoint == Endpoint::Capability(run)
            || operation.other_readings.contains(&run);
        assert!(is_judged, "{reading} is {}, but is judged as {operation:?}", PATHS[run]);
    }
});

fn serves(route: &str, path: &str) -> bool {
    match route.strip_suffix("/*") {
        Some(top) => path == top || path.starts_with(&format!("{top}/")),
        None => path == route,
    }
}
