//! `signing.pairs`: keys that two agents share with nobody else.

use aws_lc_rs::digest;
use serde_json::{Value, json};

use crate::support::*;

const KEY: &str = "a-key-that-only-the-pair-has";
const NEXT: &str = "the-key-that-follows-it";

fn id(key: &str) -> String {
    hex::encode(&digest::digest(&digest::SHA256, key.as_bytes()).as_ref()[..4])
}

fn paired(plan: SidecarPlan, peer: &str, keys: &str) -> SidecarPlan {
    let pairs = json!({"signing": {"pairs": {peer: {"key_file": "pair.key"}}}});
    plan.file("pair.key", keys).settings(pairs)
}

/// Whether the agent's last call bears a signature by `key`.
fn is_signed_with(agent: &Agent, key: &str) -> bool {
    agent.last_call().header("agent-reach-signature").unwrap().contains(&id(key))
}

async fn keys_finding(sidecar: &Sidecar) -> Value {
    let report = sidecar.get("/v1/doctor").answer().await.ok().json();
    let mut findings = report["checks"].as_array().unwrap().iter();
    findings.find(|finding| finding["check"] == "keys").unwrap().clone()
}

#[tokio::test]
async fn a_pair_uses_its_key_both_ways_and_the_meshs_is_refused_from_that_peer_alone() {
    let (mesh, bank, planner) = tokio::join!(Mesh::start(), Agent::echo(), Agent::echo());
    let by_variable = json!({"signing": {"pairs": {"demo/bank": {"key_env": "PAIR_KEY"}}}});
    let (at_bank, at_planner, other, unpaired) = tokio::join!(
        paired(mesh.sidecar("bank").agent(bank.port), "demo/planner", KEY).start(),
        mesh.sidecar("planner")
            .agent(planner.port)
            .settings(by_variable)
            .env("PAIR_KEY", KEY)
            .start(),
        mesh.sidecar("other").start(),
        mesh.sidecar("planner").start(),
    );
    at_planner.post("/agents/bank/x").answer().await.ok();
    at_bank.post("/agents/planner/x").answer().await.ok();
    assert!(is_signed_with(&bank, KEY) && is_signed_with(&planner, KEY));
    at_planner.post("/agents/bank/x").header("agent-reach-callback", "/done").answer().await.ok();
    eventually("the callback comes", async || planner.count() == 2).await;
    assert!(is_signed_with(&planner, KEY));
    other.post("/agents/bank/x").answer().await.ok();
    assert!(is_signed_with(&bank, SIGNING_KEY));

    let refusal = unpaired.post("/agents/bank/x").answer().await.problem(401, "signature_invalid");
    assert!(refusal["detail"].to_string().contains("signing.pairs of demo/planner"), "{refusal}");
    let borrower = paired(mesh.sidecar("other"), "demo/bank", KEY).start().await;
    borrower.post("/agents/bank/x").answer().await.problem(401, "signature_invalid");
    assert_eq!(bank.count(), 3);

    for (sidecar, status) in [(&at_planner, "ok"), (&other, "ok"), (&unpaired, "fail")] {
        assert_eq!(keys_finding(sidecar).await["status"], status);
    }
    assert!(!format!("{} {}", at_bank.process.logs(), at_bank.status().await).contains(KEY));
}

#[tokio::test]
async fn a_pair_begins_from_the_meshs_key_and_rotates_with_no_failed_call() {
    let (mesh, agent) = tokio::join!(Mesh::start(), Agent::echo());
    let start = |id, peer| paired(mesh.sidecar(id).agent(agent.port), peer, SIGNING_KEY).start();
    let (a, b) = tokio::join!(start("a", "demo/b"), start("b", "demo/a"));
    let loads = [a.post("/agents/b/x"), b.post("/agents/a/x")].map(Load::start);
    for (old, new) in [(SIGNING_KEY, KEY), (KEY, NEXT)] {
        for step in [&[old, new][..], &[new, old], &[new]] {
            let ids = Vec::from_iter(step.iter().map(|key| id(key))).join(",");
            for (sidecar, shown) in [(&a, "signing_keys:demo/b"), (&b, "signing_keys:demo/a")] {
                write_file(sidecar.path("pair.key"), step.join("\n"));
                let is_taken = async || sidecar.status().await["fingerprints"][shown] == ids;
                eventually("the keys are in use", is_taken).await;
                loads[0].more(8).await;
            }
        }
    }
    write_file(a.path("pair.key"), "\n");
    let is_reported = async || a.status().await["problems"].to_string().contains("pairs.demo/b");
    eventually("the empty file is reported", is_reported).await;
    for load in loads {
        load.more(8).await;
        load.finish().await;
    }
    assert!(is_signed_with(&agent, NEXT));
}

#[tokio::test]
async fn a_faulty_pair_is_named_and_its_key_is_not_repeated() {
    let mesh = Mesh::start().await;
    for (pairs, fault) in [
        (json!({"planner": {"key_file": "signing.key"}}), "is not an agent name"),
        (json!({"demo/*": {"key_file": "signing.key"}}), "is not a DNS label"),
        (json!({"demo/b": {}}), "exactly one of key_env and key_file"),
        (json!({"demo/b": {"key_file": "none.key"}}), "none.key (no such file)"),
        (json!({"demo/b": {"key_file": "empty.key"}}), "holds no key"),
        (json!({"demo/b": {"key_env": KEY}}), "no variable of that name"),
        (json!({"demo/b": {"key": KEY}}), "use key_env or key_file"),
        (json!({"demo/b": KEY}), "a section with the keys"),
    ] {
        let plan = mesh.sidecar("a").file("empty.key", "");
        let sidecar = plan.settings(json!({"signing": {"pairs": pairs}})).spawn();
        assert!(!sidecar.process.exited().await.success());
        let said = sidecar.process.logs();
        assert!(
            said.contains(fault) && said.contains("signing.pairs") && !said.contains(KEY),
            "{said}"
        );
    }
}
