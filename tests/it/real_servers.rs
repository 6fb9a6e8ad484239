//! Habits of real servers that must not cost a call, or be taken for ill health.

use std::time::Duration;

use http_body::Frame;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;

use crate::{proxying::streaming_agent, support::*};

#[tokio::test]
async fn a_keyed_call_survives_a_pause_that_outlasts_uvicorns_keep_alive() {
    let agent = PythonAgent::start("tests/agents/keep_alive_agent.py", &[]).await;
    let pair = Pair::around(agent.port).await;
    let connection = async || pair.caller.post("/agents/worker/port").answer().await.ok().text();
    eventually("connections are reused", async || connection().await == connection().await).await;

    agent.process.signal(Signal::STOP);
    let call = pair.caller.post("/agents/worker/pay").header("idempotency-key", "invoice-1");
    let pause = async {
        // The input: longer than the agent's keep-alive time of 2 s.
        tokio::time::sleep(Duration::from_millis(2500)).await;
        agent.process.signal(Signal::CONT);
    };
    assert_eq!(tokio::join!(call.answer(), pause).0.ok().text(), "1");
}

#[tokio::test]
async fn an_upload_that_is_refused_from_its_headers_gets_that_refusal() {
    let agent = PythonAgent::start("tests/agents/refusing.py", &[]).await;
    let pair = Pair::with(agent.port, json!({"limits": {"buffered_body": "6MiB"}})).await;
    let upload = |path: &str, mib: usize| {
        pair.caller.post(&format!("/agents/worker/{path}")).body(vec![0; mib << 20])
    };
    for _ in 0..15 {
        let answer = upload("refuse", 5).answer().await;
        assert_eq!((answer.status, answer.text().as_str()), (413, "too large"));
    }
    let silent = upload("hang-up", 5).answer().await;
    assert_eq!(silent.problem(502, "agent_failed")["delivered"], "unknown");
}

#[tokio::test]
async fn a_health_route_that_is_always_slow_is_no_stall() {
    let agent = Agent::raw(|request| async move {
        if request.uri() == "/health" {
            tokio::time::sleep(Duration::from_millis(700)).await;
        }
        reply(404, "")
    });
    let (agent, mesh) = tokio::join!(agent, Mesh::start());
    let settings = json!({"agent": {"health": {"interval": "100ms"}}});
    let worker = mesh.sidecar("worker").agent(agent.port).settings(settings).start().await;
    let mut run = 0;
    eventually("it stays ready through several probes", async || {
        run = if worker.status().await["state"] == "ready" { run + 1 } else { 0 };
        run == 50
    })
    .await;
}

#[tokio::test]
async fn probes_follow_redirects_on_the_agents_own_port() {
    let agent = Agent::raw(|request| async move {
        let own = format!("http://{}", request.headers()["host"].to_str().unwrap());
        match request.uri().path() {
            "/health" => reply(308, "").with_header("location", "health/"),
            "/health/" => reply(200, r#"{"gc_pause_ms": 7}"#),
            "/metrics" => reply(307, "").with_header("location", &format!("{own}/metrics/")),
            "/metrics/" => reply(200, "waiting 100"),
            _ => reply(404, ""),
        }
    });
    let (agent, mesh) = tokio::join!(agent, Mesh::start());
    let health = json!({"metrics_path": "/metrics", "backlog_metric": "waiting"});
    let plan = mesh.sidecar("worker").agent(agent.port);
    let worker = plan.settings(json!({"agent": {"health": health}})).start().await;
    eventually("both pages are read", async || {
        let health = worker.status().await["health"].take();
        health["backlog"] == 100 && health["last_pause_ms"] == 7
    })
    .await;
}

#[tokio::test]
async fn idle_event_streams_are_no_backlog_and_do_not_hold_a_drain() {
    let (agent, mut streams) = streaming_agent().await;
    let settings = json!({"drain": {"grace": "1ms"}, "agent": {"health": {"interval": "50ms"}}});
    let pair = Pair::with(agent.port, settings).await;
    let mut open = Vec::new();
    for _ in 0..40 {
        let listener = pair.caller.get("/agents/worker/events").send().await.unwrap();
        let frames = streams.recv().await.unwrap();
        frames.send(Frame::data(": ping\n\n".into())).await.unwrap();
        open.push((listener, frames));
    }
    agent.page("/health", 200, json!({"backlog": 1}));
    let backlog = async || pair.worker.status().await["health"]["backlog"] == 1;
    eventually("the backlog is the agent's own figure", backlog).await;

    assert_eq!(pair.worker.post("/v1/drain?wait").answer().await.ok().json()["open_calls"], 0);
    for (listener, _frames) in open {
        assert!(listener.bytes().await.is_err());
    }
}

#[tokio::test]
async fn a_sidecar_out_of_descriptors_does_not_blame_its_agent() {
    let agent = Agent::echo().await;
    let pair = Pair::with(agent.port, json!({"agent": {"health": {"interval": "20ms"}}})).await;
    let keyed = |key| pair.caller.post("/agents/worker/x").header("idempotency-key", key);
    keyed("1").answer().await.ok();
    let limit = |current| {
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        let pid = Pid::from_raw(pair.worker.process.pid().try_into().unwrap());
        prlimit(pid, Resource::Nofile, Rlimit { current, maximum }).unwrap().current
    };
    let usual = limit(Some(3));
    pair.worker.process.wait_for_log("raise its limit of open files").await;
    let refused = keyed("2").header("agent-reach-timeout-ms", 1500).answer().await;
    let problem = refused.problem(503, "unavailable");
    assert!(problem["detail"].as_str().unwrap().contains("limit of open files"), "{problem}");
    assert_eq!(pair.mesh.etcd.records("demo/worker/").await[0]["state"], "ready");
    limit(usual);
    keyed("2").answer().await.ok();
}
