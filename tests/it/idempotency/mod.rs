//! Keys that a profile declares, for clients that send no message id.

mod resends;
mod unknown;

use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::support::*;

async fn declaring(idempotency: Value) -> Replicas {
    let capabilities = json!([{"name": "all", "path": "/*"}, {"name": "look", "effect": "read"}, {"name": "ship"}]);
    let profile = json!({"idempotency": idempotency, "capabilities": capabilities});
    Replicas::with(|worker| worker.profile(profile.clone())).await
}

fn post(caller: &Sidecar, path: &str, body: Value) -> RequestBuilder {
    caller.post(&format!("/agents/worker{path}")).json(&body)
}

/// Which execution the answer comes from.
async fn run_of(request: RequestBuilder) -> Value {
    request.answer().await.ok().json()["run"].take()
}

#[tokio::test]
async fn pointers_decide_whatever_ids_the_caller_sends() {
    let rig = declaring(json!({"key": ["/order/id"]})).await;
    let order = |id: u8, amount: u8| json!({"order": {"id": id}, "amount": amount});
    let pay = |body| post(&rig.caller, "/pay", body);
    assert_eq!(run_of(pay(order(1, 90))).await, 1);
    assert_eq!(run_of(pay(order(1, 90)).header("agent-reach-intent", "execute")).await, 1);
    assert_eq!(run_of(pay(order(1, 90)).header("idempotency-key", "m")).await, 1);
    assert_eq!(run_of(rig.caller.get("/v1/calls/worker/m")).await, 1);
    assert_eq!(run_of(pay(order(2, 90)).header("idempotency-key", "m")).await, 2);
    assert_eq!(run_of(pay(order(2, 90))).await, 2);
    assert_eq!(run_of(post(&rig.caller, "/ship", order(1, 90))).await, 3);
    assert_eq!(run_of(rig.caller.post("/capabilities/ship").json(&order(1, 90))).await, 3);

    pay(order(1, 12)).answer().await.problem(409, "message_id_reused");
    for (name, value) in [("authorization", "Bearer other"), ("cookie", "user=other")] {
        pay(order(1, 90)).header(name, value).answer().await.problem(409, "already_executed");
    }
    let missing = pay(json!({"order": {}})).answer().await.problem(400, "idempotency_key_required");
    assert!(missing["detail"].as_str().unwrap().contains("/order/id"), "{missing}");
    assert_eq!(rig.agent.count(), 3);

    // Reads and safe methods have no side effect to guard.
    assert_eq!(run_of(post(&rig.caller, "/look", json!({}))).await, 4);
    assert_eq!(run_of(rig.caller.get("/agents/worker/pay")).await, 5);
}

#[tokio::test]
async fn arguments_include_the_target_and_are_forgotten_after_within() {
    let rig = declaring(json!({"key": "arguments"})).await;
    for (path, amount, run) in
        [("/a?x=1&y=2", 1, 1), ("/a?y=2&x=1", 1, 1), ("/a", 1, 2), ("/b", 1, 3), ("/b", 2, 4)]
    {
        assert_eq!(run_of(post(&rig.caller, path, json!({"amount": amount}))).await, run, "{path}");
    }
    let brief = json!({"idempotency": {"key": "arguments", "within": "1s"}});
    let _brief = rig.mesh.sidecar("brief").agent(rig.agent.port).profile(brief).start().await;
    let again = || run_of(rig.caller.post("/agents/brief/a"));
    assert_eq!(again().await, 5);
    eventually("the key is forgotten", async || again().await == 6).await;
}

#[tokio::test]
async fn another_callers_duplicate_hears_that_it_ran_and_never_the_answer() {
    let rig = declaring(json!({"key": ["/id"], "scope": "agent"})).await;
    let other = rig.mesh.sidecar("other").start().await;
    let pay = |caller| post(caller, "/pay", json!({"id": 1}));
    assert_eq!(run_of(pay(&rig.caller)).await, 1);
    pay(&other).header("idempotency-key", "m").answer().await.problem(409, "already_executed");
    other.get("/v1/calls/worker/m").answer().await.problem(404, "not_found");
    assert_eq!((run_of(pay(&rig.caller)).await, rig.agent.count()), (json!(1), 1));
}

#[tokio::test]
async fn a_header_can_be_required_or_ignored_and_an_answer_can_free_its_key() {
    let rig = declaring(json!({"key": "header", "retry_on": [503], "keep_answer": "0s"})).await;
    post(&rig.caller, "/pay", json!({})).answer().await.problem(400, "idempotency_key_required");
    for _ in 0..2 {
        assert_eq!(rig.send("/status/503", "busy").answer().await.status, 503);
    }
    assert_eq!(rig.send("/status/500", "broken").answer().await.status, 500);
    rig.send("/status/500", "broken").answer().await.problem(409, "already_executed");
    assert_eq!(rig.agent.count(), 3);

    let tickets = rig.mesh.sidecar("tickets").store(&rig.redis).agent(rig.agent.port);
    let _tickets = tickets.profile(json!({"idempotency": {"key": "none"}})).start().await;
    for run in [4, 5] {
        assert_eq!(
            run_of(rig.caller.post("/agents/tickets/next").header("idempotency-key", "m")).await,
            run
        );
    }
    // Told of a store, an older caller would resend a write whose answer was lost.
    let listed = rig.caller.get("/v1/agents/tickets").answer().await.ok().json();
    assert_eq!(listed["instances"][0]["store_id"], Value::Null);
}

#[tokio::test]
async fn an_async_duplicate_with_another_id_polls_its_own_for_the_first_answer() {
    let rig = declaring(json!({"key": "arguments"})).await;
    let mut places = Vec::new();
    for id in ["a", "b"] {
        let accepted = rig.send("/hold", id).header("prefer", "respond-async").answer().await;
        assert_eq!(accepted.status, 202);
        places.push(accepted.header("location").unwrap().to_owned());
    }
    rig.agent.release();
    for place in places {
        eventually("the result is there", async || run_of(rig.caller.get(&place)).await == 1).await;
    }
    assert_eq!(rig.agent.count(), 1);
}

#[tokio::test]
async fn among_equal_agents_a_key_always_meets_the_same_one() {
    let (mesh, agent) = tokio::join!(Mesh::start(), Scripted::start());
    let profile = json!({"capabilities": [{"name": "pay", "idempotency": {"key": ["/id"]}}, {"name": "ship"}, {"name": "ask", "protocol": "a2a"}]});
    let bank = |name| mesh.sidecar(name).agent(agent.port).profile(profile.clone()).start();
    let equals =
        json!({"routing": {"equals": {"pay": ["demo/*"], "ship": ["demo/*"], "ask": ["demo/*"]}}});
    let (_north, _south, caller) =
        tokio::join!(bank("north"), bank("south"), mesh.sidecar("caller").settings(equals).start());
    for id in (1..=8).cycle().take(32) {
        assert_eq!(run_of(caller.post("/capabilities/pay").json(&json!({"id": id}))).await, id);
    }
    for id in 9..=16 {
        for key in [format!("{id}"), format!("\"{id}\"")] {
            assert_eq!(
                run_of(caller.post("/capabilities/ship").header("idempotency-key", key)).await,
                id
            );
        }
    }
    let message = json!({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": {"messageId": "m"}}});
    for _ in 0..16 {
        assert_eq!(run_of(caller.post("/capabilities/ask").json(&message)).await, 17);
    }
    assert_eq!(agent.count(), 17);
}

#[tokio::test]
async fn a_key_that_is_declared_later_or_on_a_wider_path_still_holds() {
    let rig = Replicas::start().await;
    let pay =
        || rig.send("/pay", "m").header("agent-reach-intent", "execute").json(&json!({"id": 1}));
    assert_eq!(run_of(pay()).await, 1);
    let profile = json!({"capabilities": [
        {"name": "all", "path": "/*", "idempotency": {"key": ["/id"]}}, {"name": "look", "effect": "read"},
    ]});
    for worker in &rig.workers {
        worker.request(http::Method::PUT, "/v1/profile").json(&profile).answer().await.ok();
    }
    assert_eq!(run_of(pay()).await, 1);
    pay().json(&json!({"id": 2})).answer().await.problem(409, "message_id_reused");
    for _ in 0..2 {
        assert_eq!(run_of(post(&rig.caller, "/LOOK", json!({"id": 3}))).await, 2);
    }
    for (amount, intent, run) in [(1, "validate", 3), (2, "validate", 4), (2, "execute", 5)] {
        let call = post(&rig.caller, "/pay", json!({"id": 4, "amount": amount}));
        assert_eq!(run_of(call.header("agent-reach-intent", intent)).await, run);
    }
}

#[tokio::test]
async fn check_and_doctor_name_bad_pointers_and_writes_with_no_key() {
    let folder = tempfile::tempdir().unwrap();
    let check = async |text: &str| {
        let file = write_file(folder.path().join("profile.yaml"), text);
        reach(&["check", "--kind", "profile", file.to_str().unwrap()]).await
    };
    for (rules, named) in [
        ("key: [order_id]", "order_id"),
        ("key: [/a~b]", "/a~b"),
        ("retry_on: [soon]", "soon"),
        ("within: 0s", "within"),
    ] {
        let complaint = check(&format!("idempotency: {{{rules}}}")).await.failed();
        assert!(complaint.contains(named), "{complaint}");
    }
    let profile = json!({"capabilities": [
        {"name": "pay", "idempotency": {"key": "Arguments"}}, {"name": "ship"}, {"name": "look", "effect": "read"},
    ]});
    assert!(check(&profile.to_string()).await.stderr.contains("have no key: ship:"));

    let (mesh, agent) = tokio::join!(Mesh::start(), Agent::echo());
    let worker = mesh.sidecar("worker").agent(agent.port).profile(profile).start().await;
    let report = worker.get("/v1/doctor").answer().await.ok().text();
    assert!(report.contains("have no key: ship\""), "{report}");
}
