//! Calls whose outcome is unknown: how soon that is known, and what can be done about them.

use super::*;

async fn calls(sidecar: &Sidecar, args: &[&str]) -> Outcome {
    reach(&[&["calls"], args, &["--json", "--url", &sidecar.url("")]].concat()).await
}

fn audit_lines(sidecar: &Sidecar, event: &str) -> Vec<Value> {
    let lines =
        Vec::from_iter(sidecar.process.stdout().lines().flat_map(serde_json::from_str::<Value>));
    lines.into_iter().filter(|line| line["event"] == event).collect()
}

#[tokio::test]
async fn a_dead_owners_call_is_audited_soon_unknown_and_not_freed_before_its_deadline() {
    let rig = Replicas::start().await;
    let send = || rig.send("/hold", "m").header("agent-reach-timeout-ms", 900_000);
    let first = tokio::spawn(send().answer());
    rig.agent.has_had(1).await;
    let owner = rig.busy_worker().await;
    let survivor = rig.workers.iter().find(|worker| worker.instance != owner.instance).unwrap();
    owner.process.kill();
    assert_eq!(first.await.unwrap().json()["delivered"], "unknown");
    send().answer().await.problem(409, "outcome_unknown");

    let listed = calls(survivor, &["list", "worker"]).await.json(0)["calls"][0].take();
    let [line] = &audit_lines(owner, "delivery")[..] else { panic!("{}", owner.process.stdout()) };
    assert_eq!((&line["call_id"], &line["message_id"]), (&listed["id"], &json!("m")));
    let id = listed["id"].as_str().unwrap();
    let early = calls(survivor, &["settle", "worker", id, "--not-run"]).await.json(4);
    assert!(early.to_string().contains("deadline"), "{early}");
    eventually("it is counted", async || {
        survivor.metrics().await.0.contains("reach_unknown_outcomes{agent=\"demo/worker\"} 1")
    })
    .await;

    calls(survivor, &["settle", "worker", id, "--ran"]).await.json(0);
    send().answer().await.problem(409, "already_executed");
    assert_eq!(rig.agent.count(), 1);
}

#[tokio::test]
async fn each_caller_lists_its_own_and_the_called_agent_alone_settles() {
    let rig = declaring(json!({"key": "arguments"})).await;
    let other = rig.mesh.sidecar("other").start().await;
    let send = |caller| post(caller, "/reset", json!({})).header("idempotency-key", "m/1").answer();
    for caller in [&rig.caller, &other] {
        assert_eq!(send(caller).await.json()["delivered"], "unknown");
        let own = caller.get("/v1/calls/worker?state=unknown").answer().await.ok().json();
        assert_eq!(
            (own["calls"].as_array().unwrap().len(), &own["calls"][0]["id"]),
            (1, &json!("m/1"))
        );
    }
    assert!(
        calls(&other, &["settle", "worker", "m/1", "--not-run"])
            .await
            .json(4)
            .to_string()
            .contains("forbidden")
    );

    let worker = &rig.workers[0];
    let all = calls(worker, &["list", "worker"]).await.json(0);
    assert_eq!([0, 1].map(|n| &all["calls"][n]["caller"]), ["demo/caller", "demo/other"]);
    assert!(
        calls(worker, &["settle", "worker", "m/1", "--ran"])
            .await
            .json(4)
            .to_string()
            .contains("several")
    );
    calls(worker, &["settle", "worker", all["calls"][0]["id"].as_str().unwrap(), "--not-run"])
        .await
        .json(0);
    let settled: Vec<_> =
        rig.workers.iter().flat_map(|worker| audit_lines(worker, "settle")).collect();
    assert_eq!((settled.len(), &settled[0]["state"]), (1, &json!("not_run")));

    send(&other).await.problem(409, "outcome_unknown");
    assert_eq!(rig.agent.count(), 2);
    send(&rig.caller).await;
    assert_eq!(rig.agent.count(), 3);
}

#[tokio::test]
async fn a_cancelled_call_stops_and_never_runs_again() {
    let rig = Replicas::start().await;
    let first = tokio::spawn(rig.send("/hold", "m").answer());
    rig.agent.has_had(1).await;
    let other = rig.mesh.sidecar("other").start().await;
    other
        .request(http::Method::DELETE, "/v1/calls/worker/m")
        .answer()
        .await
        .problem(404, "not_found");
    assert_eq!(
        calls(&rig.caller, &["list", "worker", "--state", "running"]).await.json(0)["calls"][0]["id"],
        "m"
    );

    calls(&rig.caller, &["cancel", "worker", "m"]).await.json(0);
    first.await.unwrap().problem(409, "outcome_unknown");
    rig.send("/hold", "m").answer().await.problem(409, "outcome_unknown");
    assert_eq!(rig.agent.count(), 1);
}
