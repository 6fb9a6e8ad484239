//! A2A agents with no profile, called by a2a-sdk's client and by hand.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

const CARD: &str = "/.well-known/agent-card.json";

fn message(rpc_id: Value, message: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": rpc_id, "method": "SendMessage", "params": {"message": message}})
}

async fn replicas(mesh: &Mesh, count: usize, settings: Value) -> Vec<(PythonAgent, Sidecar)> {
    let replica = async |_| {
        let agent = PythonAgent::start("tests/agents/a2a_agent.py", &[]).await;
        let sidecar = mesh.sidecar("asker").agent(agent.port).settings(settings.clone());
        (agent, sidecar.start().await)
    };
    join_all((0..count).map(replica)).await
}

/// 120 follow-ups, in both versions and bindings, streamed and not, from two replicas of a caller.
async fn follow_ups_reach_their_replica(settings: Value) {
    let mesh = Mesh::start().await;
    let _replicas = replicas(&mesh, 3, settings).await;
    let callers = [mesh.sidecar("caller").start().await, mesh.sidecar("caller").start().await];
    let [first, other] = callers.each_ref().map(|caller| caller.url("/agents/asker"));
    let owners = run(python(&["tests/agents/a2a_client.py", &first, &other])).await.ok();
    assert_ne!(owners.trim(), "1", "one replica made every task, which proves nothing");
}

#[tokio::test]
async fn follow_ups_find_their_replica_through_a_shared_store() {
    let redis = Redis::start().await;
    follow_ups_reach_their_replica(json!({"store": {"redis": redis.url()}})).await;
}

#[tokio::test]
async fn follow_ups_find_their_replica_with_no_store() {
    follow_ups_reach_their_replica(json!({})).await;
}

#[tokio::test]
async fn a_card_is_a_profile_and_a_message_runs_once() {
    let mesh = Mesh::start().await;
    let _replicas = replicas(&mesh, 1, json!({})).await;
    let caller = mesh.sidecar("caller").start().await;
    let listed = caller.get("/v1/agents/asker").answer().await.ok().text();
    assert!(listed.contains(r#""name":"a2a""#) && listed.contains("Asks back"), "{listed}");
    caller.get("/agents/asker/admin").answer().await.problem(404, "capability_not_found");

    let send = async |rpc_id: Value, id: &str, text: &str| {
        let content = json!({"messageId": id, "role": "ROLE_USER", "parts": [{"text": text}]});
        let request = caller.post("/agents/asker").header("a2a-version", "1.0");
        request.json(&message(rpc_id, content)).answer().await
    };
    let first = send(json!(1), "m-1", "hi").await.ok();
    assert_eq!(first.header("agent-reach-message-id"), Some("m-1"));
    let again = send(json!("a longer id"), "m-1", "hi").await.ok();
    assert_eq!(again.header("agent-reach-replayed"), Some("true"));
    assert_eq!(again.json()["id"], "a longer id");
    assert_eq!(again.json()["result"], first.json()["result"]);
    send(json!(3), "m-1", "other").await.problem(409, "message_id_reused");
    assert!(send(json!(4), "m-2", "hi").await.ok().text().contains("demo/caller 2"));

    let content = json!({"messageId": "m-3", "role": "ROLE_USER", "parts": [{"text": "hi"}]});
    let mut streamed = message(json!(5), content);
    streamed["method"] = "SendStreamingMessage".into();
    let stream =
        || caller.post("/agents/asker").header("a2a-version", "1.0").json(&streamed).answer();
    assert!(stream().await.ok().text().contains("demo/caller 3"));
    let again = stream().await.ok();
    assert!(
        again.header("agent-reach-replayed").is_some() && again.text().contains("demo/caller 3")
    );
}

#[tokio::test]
async fn a_follow_up_goes_to_another_replica_once_its_own_is_gone() {
    let mesh = Mesh::start().await;
    let task =
        json!({"jsonrpc": "2.0", "id": 1, "result": {"kind": "task", "id": "t", "status": {}}});
    let agent = Agent::start(move |_| std::future::ready(reply_json(200, task.clone()))).await;
    agent.page(CARD, 200, json!({"name": "Asker", "url": "http://0.0.0.0:1/rpc"}));
    let replicas =
        join_all([(); 2].map(|()| mesh.sidecar("asker").agent(agent.port).start())).await;
    let caller = mesh.sidecar("caller").start().await;
    let send = async |content| {
        let answer = caller.post("/agents/asker/rpc").json(&message(json!(1), content)).answer();
        answer.await.ok().header("agent-reach-instance").unwrap().to_owned()
    };
    let owner = send(json!({"messageId": "1"})).await;
    assert_eq!(send(json!({"messageId": "2", "taskId": "t"})).await, owner);
    replicas.iter().find(|replica| replica.instance == owner).unwrap().process.kill();
    assert_ne!(send(json!({"messageId": "3", "taskId": "t"})).await, owner);
}

#[tokio::test]
async fn a_card_leads_back_the_way_it_was_asked_for_and_a_bad_one_fails_alone() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    let card = |base: &str| {
        json!({"protocolVersion": "0.3.0", "url": format!("{base}/rpc"), "iconUrl": "http://0.0.0.0/i",
            "additionalInterfaces": [{"transport": "HTTP+JSON", "url": format!("{base}/rest")}]})
    };
    agent.page(CARD, 200, card("http://0.0.0.0:9999"));
    let _asker = mesh.sidecar("asker").agent(agent.port).start().await;
    let caller = mesh.sidecar("caller").start().await;
    let by_route = || caller.get(&format!("/agents/asker.demo{CARD}")).answer();
    assert_eq!(by_route().await.ok().json(), card(&caller.url("/agents/asker.demo")));
    let by_host = caller.get(CARD).header("host", "asker.reach").answer().await;
    assert_eq!(by_host.ok().json(), card("http://asker.reach"));

    agent.page(CARD, 200, r#"{"supportedInterfaces": "http://0.0.0.0"}"#);
    let problem = by_route().await.problem(502, "agent_failed");
    assert!(problem["detail"].as_str().unwrap().contains("supportedInterfaces"), "{problem}");
    assert_eq!(caller.post("/agents/asker/rpc").body("{").answer().await.ok().text(), "{");
}

#[tokio::test]
async fn a_profile_that_lists_the_endpoint_keeps_de_duplication() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    agent.page(CARD, 200, json!({"name": "Asker", "url": "http://0.0.0.0:1/rpc"}));
    let profile = json!({"capabilities": [{"name": "chat", "path": "/rpc"}]});
    let _asker = mesh.sidecar("asker").agent(agent.port).profile(profile).start().await;
    let caller = mesh.sidecar("caller").start().await;
    for id in [1, 2] {
        let request = message(json!(id), json!({"messageId": "m"}));
        let answer = caller.post("/agents/asker/rpc").json(&request).answer().await;
        assert_eq!(answer.ok().json(), request);
    }
    assert_eq!(agent.count(), 1);
}

#[tokio::test]
async fn a_malformed_card_at_start_is_reported_and_a_mended_one_is_picked_up() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    agent.page(CARD, 200, json!({"name": "Asker", "skills": []}));
    let asker = mesh.sidecar("asker").agent(agent.port).start().await;
    asker.process.wait_for_log("names no endpoint").await;
    agent.page(CARD, 200, json!({"name": "Asker", "url": "http://0.0.0.0:1/rpc"}));
    let is_closed = async || asker.get("/agents/asker/admin").answer().await.status == 404;
    eventually("the card closes the other paths", is_closed).await;
}
