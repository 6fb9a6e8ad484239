//! `reach restrict`: a caller is denied or slowed at every replica, with no restart.

use reqwest::Method;
use serde_json::json;

use crate::support::*;

async fn restrict(at: &Sidecar, args: &[&str]) -> Outcome {
    reach(&[&["restrict", "--url", &at.url("")], args].concat()).await
}

#[tokio::test]
async fn a_restriction_holds_for_one_caller_at_every_replica_until_it_ends() {
    let (mesh, agent) = tokio::join!(Mesh::start(), Agent::echo());
    let worker = || mesh.sidecar("worker").agent(agent.port).start();
    let (first, noisy, quiet) =
        tokio::join!(worker(), mesh.sidecar("noisy").start(), mesh.sidecar("quiet").start());
    let call = async |from: &Sidecar| from.post("/agents/worker/x").answer().await;
    let gets =
        async |status| eventually("it holds", async || call(&noisy).await.status == status).await;

    assert!(restrict(&first, &["worker", "demo/noisy", "--deny"]).await.ok().contains("denied"));
    gets(403).await;
    assert!(first.process.stdout().contains(r#""event":"restrict""#));
    let later = worker().await;
    first.process.signal(Signal::TERM);
    first.process.exited().await;
    assert!(restrict(&later, &["demo/worker"]).await.ok().contains("demo/noisy"));
    let before = agent.count();
    let refusal = call(&noisy).await.problem(403, "forbidden");
    assert!(refusal["detail"].as_str().unwrap().contains("--lift") && agent.count() == before);
    call(&quiet).await.ok();

    restrict(&later, &["worker", "noisy", "--rps", "0.001"]).await.ok();
    gets(200).await;
    let slowed = call(&noisy).await;
    slowed.problem(429, "rate_limited");
    assert!(slowed.header("retry-after").is_some());
    call(&quiet).await.ok();

    assert!(restrict(&later, &["worker", "noisy", "--lift"]).await.ok().contains("No caller"));
    gets(200).await;
    restrict(&later, &["worker", "noisy", "--deny", "--for", "3s"]).await.ok();
    gets(403).await;
    mesh.etcd.members[0].process.kill();
    gets(200).await;
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause() {
    let agent = Agent::echo().await;
    let Pair { caller, worker, .. } = &Pair::with(agent.port, json!({})).await;
    for (at, args, code, cause) in [
        (worker, &["other", "caller", "--deny"][..], 2, "this is the sidecar of demo/worker"),
        (worker, &["worker", "caller"], 2, "--deny"),
        (worker, &["worker", "a b", "--deny"], 2, "a b"),
        (worker, &["worker", "caller", "--rps=-1"], 4, "rps must be"),
        (worker, &["worker", "caller", "--deny", "--for", "1y"], 4, "1s to 30d"),
        (caller, &["caller", "worker", "--deny"], 4, "serves no agent"),
    ] {
        let outcome = restrict(at, args).await;
        assert_eq!(outcome.code, Some(code), "{args:?}: {}", outcome.stderr);
        assert!(outcome.stderr.contains(cause), "{}", outcome.stderr);
    }
    let put = worker.request(Method::PUT, "/v1/restrictions/caller").body(r#"{"rate": 1}"#);
    put.answer().await.problem(400, "bad_request");
    caller.get("/agents/worker/x").answer().await.ok();
}
