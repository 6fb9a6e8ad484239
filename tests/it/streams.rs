//! Streams, WebSocket and uploads between stock clients and servers, through two sidecars.

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

const FASTAPI: &str = "tests/agents/fastapi_agent.py";

/// The agent names its caller, and holds back the rest until told that this has arrived.
async fn first_chunk_arrives_alone(port: u16) {
    let Pair { caller, .. } = &Pair::around(port).await;
    let mut stream = caller.get("/agents/worker/stream").send().await.unwrap();
    let first = in_time("the first chunk", stream.chunk()).await.unwrap().unwrap();
    assert!(String::from_utf8_lossy(&first).contains("demo/caller"), "{first:?}");
    caller.post("/agents/worker/release").answer().await.ok();
    assert!(in_time("the rest", stream.text()).await.unwrap().contains("second"));
}

#[tokio::test]
async fn events_from_fastapi_are_not_held_back() {
    let agent = PythonAgent::start(FASTAPI, &[]).await;
    first_chunk_arrives_alone(agent.port).await;
}

#[tokio::test]
async fn lines_from_flask_are_not_held_back() {
    let agent = PythonAgent::start("tests/agents/flask_agent.py", &[]).await;
    first_chunk_arrives_alone(agent.port).await;
}

#[tokio::test]
async fn events_from_node_are_not_held_back() {
    let agent = NodeAgent::start("tests/agents/node_agent.js", &[]).await;
    first_chunk_arrives_alone(agent.port).await;
}

#[tokio::test]
async fn websockets_work_by_route_and_through_a_proxy_tunnel() {
    let agent = PythonAgent::start(FASTAPI, &[]).await;
    let Pair { caller, .. } = &Pair::around(agent.port).await;
    run(python(&["tests/agents/websocket_client.py", &caller.local.to_string()])).await.ok();
    let closes = async || caller.get("/agents/worker/closes").answer().await.ok().json();
    eventually("the agent sees the client's close", async || closes().await == json!([4002])).await;
}

/// Sends `head` and reads the answer's.
async fn ask(sidecar: &Sidecar, head: &str) -> (TcpStream, String) {
    let mut socket = TcpStream::connect(sidecar.local).await.unwrap();
    socket.write_all(format!("{head}\r\n\r\n").as_bytes()).await.unwrap();
    let mut answer = String::new();
    while !answer.ends_with("\r\n\r\n") {
        answer.push(in_time("an answer", socket.read_u8()).await.unwrap().into());
    }
    (socket, answer)
}

#[tokio::test]
async fn a_bad_frame_or_a_lost_client_ends_that_socket_alone() {
    const UPGRADE: &str = "GET /agents/worker/chat HTTP/1.1\r\nHost: localhost\r\n\
        Connection: keep-alive, Upgrade\r\nUpgrade: WebSocket\r\nSec-WebSocket-Version: 13\r\n\
        Sec-WebSocket-Protocol: chat\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
    let agent = PythonAgent::start(FASTAPI, &[]).await;
    let Pair { caller, .. } = &Pair::around(agent.port).await;
    let ((mut bad, answer), (good, _)) = (ask(caller, UPGRADE).await, ask(caller, UPGRADE).await);
    assert!(answer.starts_with("HTTP/1.1 101"), "{answer}");
    let closed = async || {
        let codes = caller.get("/agents/worker/closes").answer().await.ok().json();
        codes.as_array().unwrap().len()
    };

    bad.write_all(&[0xf3, 0x80, 0, 0, 0, 0]).await.unwrap();
    let mut rest = Vec::new();
    in_time("the socket's end", bad.read_to_end(&mut rest)).await.unwrap();
    let protocol_error = 1002u16.to_be_bytes();
    assert!(rest.windows(2).any(|pair| pair == protocol_error), "{rest:?}");
    eventually("the agent has closed one", async || closed().await == 1).await;

    drop(good);
    eventually("the agent sees the other leave", async || closed().await == 2).await;
}

#[tokio::test]
async fn a_proxy_tunnel_leads_only_to_agents() {
    let agent = Agent::echo().await;
    let Pair { caller, .. } = &Pair::around(agent.port).await;
    let direct = format!("CONNECT 127.0.0.1:{0} HTTP/1.1\r\nHost: 127.0.0.1:{0}", agent.port);
    let with_tls = "CONNECT worker.reach:443 HTTP/1.1\r\nHost: worker.reach:443";
    for head in [&direct, with_tls] {
        let (_, answer) = ask(caller, head).await;
        assert!(answer.starts_with("HTTP/1.1 400"), "{answer}");
    }
    assert_eq!(agent.count(), 0);
}

fn peak_mib(sidecar: &Sidecar) -> u64 {
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", sidecar.process.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

#[tokio::test]
async fn a_500_mib_upload_passes_in_constant_memory() {
    let agent = PythonAgent::start(FASTAPI, &[]).await;
    let Pair { caller, worker, .. } = &Pair::around(agent.port).await;
    let before = [caller, worker].map(peak_mib);
    let (url, size) = (caller.url("/agents/worker/upload"), (500 << 20).to_string());
    run(python(&["tests/agents/upload_client.py", &url, &size])).await.ok();
    let after = [caller, worker].map(peak_mib);
    println!("peak MiB of caller and callee: {before:?}, then {after:?}");
    // The caller buffers the first 16 MiB, in a buffer that doubles, before it starts to stream.
    assert!(after[0] < before[0] + 80 && after[1] < before[1] + 40);
}
