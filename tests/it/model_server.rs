//! The profile in `examples/model-server`, under the stock `openai` client.

use std::sync::Arc;

use http_body::Frame;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::support::*;

/// A streamed completion sends its second word only once `gate` has a permit.
async fn complete(call: Call, gate: Arc<Semaphore>) -> Reply {
    if call.uri == "/v1/models" {
        return reply_json(200, json!({"object": "list", "data": [{"id": "tiny"}]}));
    }
    if call.json()["stream"] != true {
        return reply_json(200, json!({"choices": [{"message": {"content": "Hello."}}]}));
    }
    let (frames, reply) = reply_stream("text/event-stream");
    let word = |word| format!("data: {}\n\n", json!({"choices": [{"delta": {"content": word}}]}));
    tokio::spawn(async move {
        frames.send(Frame::data(word("a").into())).await.unwrap();
        gate.acquire().await.unwrap().forget();
        frames.send(Frame::data((word("b") + "data: [DONE]\n\n").into())).await.unwrap();
    });
    reply
}

#[tokio::test]
async fn completions_get_a_long_time_out_and_share_the_slots() {
    let example = |name| std::fs::read(repo(&format!("examples/model-server/{name}"))).unwrap();
    let gate = Arc::new(Semaphore::new(0));
    let shared = gate.clone();
    let agent = Agent::start(move |call| complete(call, shared.clone())).await;
    agent.page("/metrics", 200, "vllm:num_requests_waiting{model_name=\"tiny\"} 0.0");
    let file: Value = serde_yaml::from_slice(&example("mesh.yaml")).unwrap();
    let settings = json!({"profile": "profile.yaml", "health": file["agents"][1]["health"]});
    let mesh = Mesh::start().await;
    let plan = mesh.sidecar("model").agent(agent.port).settings(json!({"agent": settings}));
    let plan = plan.file("profile.yaml", example("profile.yaml"));
    let (model, caller) = tokio::join!(plan.start(), mesh.sidecar("you").start());

    let mut ask = python(&["examples/model-server/ask.py"]);
    ask.env("AGENT_REACH_URL", caller.url(""));
    assert_eq!(run(ask).await.ok(), "Hello.\n");
    let allowed: u32 = agent.last_call().header("agent-reach-timeout-ms").unwrap().parse().unwrap();
    assert!(allowed > 600_000, "the client itself waits 10 minutes, and the mesh {allowed} ms");

    let base = caller.url("/agents/model/v1");
    let streams = Process::spawn("openai", python(&["tests/agents/openai_client.py", &base, "11"]));
    let waiting = async || model.metrics().await.sum("reach_calls_waiting", &[]);
    eventually("eight run and three wait", async || waiting().await == 3. && agent.count() == 10)
        .await;
    caller.get("/agents/model/v1/models").answer().await.ok();
    gate.add_permits(11);
    assert!(streams.exited().await.success());
    assert_eq!(streams.stdout().split_whitespace().collect::<Vec<_>>(), ["ab"; 11]);
    assert_eq!(agent.count(), 14);

    agent.page("/metrics", 200, "vllm:num_requests_waiting{model_name=\"tiny\"} 20.0");
    eventually("its own queue is backlog", async || model.status().await["state"] == "degraded")
        .await;
}
