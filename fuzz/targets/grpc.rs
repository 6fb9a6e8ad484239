//! Only gRPC's content types are streams, and a stream meets the same policy as a plain request.

#![no_main]

use agent_reach_fuzz::adapters::{
    grpc::classify::Grpc,
    http::classify::Http,
    operation::{Classifier, Framing},
    trial,
};

const CAPABILITIES: &str = r#"[{"name": "wipe", "path": "/shop.Stock/Wipe"},
    {"name": "stock", "path": "/shop.Stock/*"}]"#;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some(request) = trial::request(text) else { return };
    let kind = request.headers().get("content-type").map_or(&[][..], |kind| kind.as_bytes());
    let is_grpc = kind.split(|byte| b"+;".contains(byte)).next() == Some(b"application/grpc");
    let framing = Grpc.framing(request.method(), request.headers());
    assert_eq!(framing, is_grpc.then_some(Framing::Stream));

    let Ok(call) = trial::classify(&Grpc, CAPABILITIES, &request) else { return };
    let plain = trial::classify(&Http, CAPABILITIES, &request).unwrap();
    assert_eq!((call.endpoint, call.other_readings), (plain.endpoint, plain.other_readings));
    assert_eq!(call.is_long_running, is_grpc);
});
