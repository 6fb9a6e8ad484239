//! An instance leaves the mesh without losing a call.

use std::time::Duration;

use http_body::Frame;
use serde_json::json;

use crate::{proxying::streaming_agent, support::*};

#[tokio::test]
async fn sigterm_under_load_fails_no_call_though_callers_hear_of_it_late() {
    let slow = async |_| {
        tokio::time::sleep(Duration::from_millis(200)).await;
        reply(200, "")
    };
    let (mesh, leaving_agent, staying_agent) =
        (Mesh::start().await, Agent::start(slow).await, Agent::start(slow).await);
    let relay = Relay::to(mesh.etcd.members[0].port).await;
    let late = json!({"registry": {"etcd": [format!("http://{}", relay.address())]}});
    let (leaving, hasty, _staying, caller) = tokio::join!(
        mesh.sidecar("worker").agent(leaving_agent.port).start(),
        // With no grace it is gone before the caller hears anything.
        mesh.sidecar("worker")
            .agent(leaving_agent.port)
            .settings(json!({"drain": {"grace": "1ms"}}))
            .start(),
        mesh.sidecar("worker").agent(staying_agent.port).start(),
        mesh.sidecar("caller").settings(late).start(),
    );
    let loads: Vec<_> =
        (0..4).map(|_| Load::start(caller.post("/agents/worker/x").body("x"))).collect();
    eventually("the leaving ones have calls", async || leaving_agent.count() > 20).await;
    relay.delay(Duration::from_secs(2));
    for sidecar in [&leaving, &hasty] {
        sidecar.process.signal(Signal::TERM);
    }
    assert!(leaving.process.exited().await.success() && hasty.process.exited().await.success());
    loads[0].more(10).await;

    let made: usize =
        futures_util::future::join_all(loads.into_iter().map(Load::finish)).await.iter().sum();
    assert_eq!(made, leaving_agent.count() + staying_agent.count());
    assert_eq!(mesh.etcd.records("demo/worker/").await.len(), 1);
}

#[tokio::test]
async fn reach_drain_waits_for_open_calls_and_the_agent_can_still_call_out() {
    let ((agent, mut streams), other) = (streaming_agent().await, Agent::echo().await);
    let pair = Pair::with(agent.port, json!({"drain": {"grace": "1ms"}})).await;
    let _other = pair.mesh.sidecar("other").agent(other.port).start().await;
    let stream = pair.caller.get("/agents/worker/events").send().await.unwrap();
    let frames = streams.recv().await.unwrap();

    let config = pair.worker.path("reach.yaml");
    let drain = Process::spawn(
        "reach drain",
        reach_command(&["drain", "--config", config.to_str().unwrap()]),
    );
    let drained = tokio::spawn(pair.worker.admin("/drained").answer());
    eventually("it says so", async || {
        pair.mesh.etcd.records("demo/worker/").await[0]["state"] == "draining"
    })
    .await;
    eventually("new calls are refused as not delivered", async || {
        let answer = pair
            .caller
            .get("/agents/worker/small")
            .header("agent-reach-timeout-ms", 500)
            .answer()
            .await;
        answer.status == 503 && answer.problem(503, "unavailable")["delivered"] == "no"
    })
    .await;
    assert!(drain.is_running() && !drained.is_finished() && !pair.worker.is_ready().await);

    frames.send(Frame::data("last words".into())).await.unwrap();
    drop(frames);
    assert_eq!(stream.text().await.unwrap(), "last words");
    assert!(drain.exited().await.success());
    assert_eq!(drained.await.unwrap().json()["open_calls"], 0);
    pair.worker.post("/agents/other/x").answer().await.ok();
    pair.worker.process.signal(Signal::TERM);
    assert!(pair.worker.process.exited().await.success());
}

#[tokio::test]
async fn a_call_that_never_ends_holds_the_exit_only_until_the_time_out() {
    let (agent, _streams) = streaming_agent().await;
    let pair = Pair::with(agent.port, json!({"drain": {"grace": "1ms", "timeout": "1s"}})).await;
    let stream = pair.caller.get("/agents/worker/events").send().await.unwrap();
    assert!(
        reach(&["drain", "--url", &pair.worker.url("")]).await.failed().contains("drain.timeout")
    );
    pair.worker.process.signal(Signal::TERM);
    assert!(pair.worker.process.exited().await.success());
    assert!(stream.bytes().await.is_err());
}

#[tokio::test]
async fn a_drained_instance_is_listed_as_such_and_can_be_put_back_again_and_again() {
    let agent = Agent::echo().await;
    let pair = Pair::with(agent.port, json!({"drain": {"grace": "1ms"}})).await;
    let (caller, worker) = (pair.caller.url(""), pair.worker.url(""));
    let is_listed = async |state| reach(&["agents", "--url", &caller]).await.ok().contains(state);
    let call = async || pair.caller.post("/agents/worker/x").answer().await;
    for _ in 0..2 {
        reach(&["drain", "--url", &worker]).await.ok();
        eventually("it is listed as drained", async || is_listed("drained").await).await;
        eventually("callers take it for gone", async || call().await.status == 404).await;
        assert!(!pair.worker.is_ready().await && pair.worker.status().await["drained"] == true);

        reach(&["drain", "--undo", "--url", &worker]).await.ok();
        eventually("it takes calls", async || call().await.status == 200).await;
        assert!(pair.worker.is_ready().await && is_listed("ready").await);
    }
    reach(&["drain", "--url", &worker]).await.ok();
    pair.worker.process.signal(Signal::TERM);
    assert!(pair.worker.process.exited().await.success());
    assert!(pair.mesh.etcd.records("demo/worker/").await.is_empty());
}
