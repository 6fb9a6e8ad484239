//! The examples as their readers run them, and the Python client as pip installs it.

use std::process::Command;

use aws_lc_rs::hmac;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// `python ARGS`, with the client installed into the folder that is returned.
async fn with_client(args: &[&str]) -> (Command, TempDir) {
    let folder = TempDir::new().unwrap();
    let mut pip =
        python(&["-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]);
    pip.arg("--target").arg(folder.path()).arg("./clients/python");
    run(pip).await.ok();
    let mut python = python(args);
    python.env("PYTHONPATH", folder.path());
    (python, folder)
}

/// What `program` prints when it runs beside the example's mesh. Each example asks what the agent
/// offers and then calls it, and the agent's sidecar must have seen both.
async fn output(example: &str, mut program: Command) -> String {
    let file = repo(&format!("examples/{example}/mesh.yaml"));
    let mut mesh = reach_command(&["dev", file.to_str().unwrap()]);
    let path = [repo(".cache/venv/bin"), "/bin".into()];
    mesh.env("PATH", std::env::join_paths(path).unwrap());
    let dev = Dev::start(mesh, "/v1/agents").await;
    let printed = dev.0.stdout();
    let url = printed.rsplit_once("curl ").unwrap().1.split_once("/v1/agents").unwrap().0;
    program.env("AGENT_REACH_URL", url);
    let output = run(program).await.ok();
    let mut admins = printed.split_whitespace().filter_map(|word| word.strip_suffix("/status"));
    let scrape = client().get(format!("{}/metrics", admins.nth(1).unwrap())).answer().await;
    let served = [("direction", "inbound"), ("peer", "demo/you"), ("class", "2xx")];
    let metrics = Metrics(scrape.ok().text());
    assert!(metrics.sum("reach_calls_total", &served) >= 2., "{metrics:?}");
    output
}

#[tokio::test]
async fn the_a2a_example_greets() {
    let printed = output("a2a", python(&["examples/a2a/a2a_client.py"])).await;
    assert_eq!(printed, "Hello, mesh!\n");
}

#[tokio::test]
async fn the_mcp_example_allows_one_tool_and_denies_the_other() {
    let printed = output("mcp", python(&["examples/mcp/mcp_client.py"])).await;
    assert!(printed.starts_with("count {'result': 120}\ndiscard forbidden"), "{printed}");
    assert!(printed.contains("stock.manager"), "{printed}");
}

#[tokio::test]
async fn the_langchain_tool_calls_a_remote_agent() {
    let (client, _installed) = with_client(&["examples/langchain/remote_tool.py"]).await;
    assert_eq!(output("langchain", client).await, "find out how to restock; restock\n");
}

#[tokio::test]
async fn the_python_client_checks_intents_raises_typed_errors_and_signs_only_with_a_key() {
    let agent = Agent::start(|call| async move {
        match call.uri.path() {
            "/validate" => reply(422, "no goal"),
            _ => reply(200, call.body),
        }
    })
    .await;
    let document = json!({"protocol": "agent-reach", "version": "1.3",
        "supported_intents": ["plan", "execute", "validate"], "endpoints": {"plan": "/v2/plan"}});
    agent.page("/.well-known/agent-reach", 200, document);
    let pair = Pair::around(agent.port).await;
    let (through, direct) =
        (pair.caller.url("/agents/worker"), format!("http://127.0.0.1:{}", agent.port));
    let (client, _installed) =
        with_client(&["tests/agents/reach_client.py", &through, &direct, "key"]).await;
    run(client).await.ok();

    let [plan, execute, validate, unsigned, signed] = &agent.calls()[..] else {
        panic!("{:?}", agent.calls())
    };
    for call in [plan, execute, validate] {
        assert_eq!(call.header("agent-reach-from"), Some("demo/caller"));
    }
    assert_eq!(unsigned.header("agent-reach-signature"), None);
    let (time, rest) =
        signed.header("agent-reach-signature").unwrap()[2..].split_once(',').unwrap();
    let [context, hash] = ["context-id", "body-hash"]
        .map(|name| signed.header(&format!("agent-reach-{name}")).unwrap());
    let text =
        format!("agent-reach/1.3\n{time}\nPOST\n/v2/plan\nplan\n{context}\n\n\n\n\n\n\n{hash}");
    let mac = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"key"), text.as_bytes());
    assert!(rest.ends_with(&format!(",v1={}", hex::encode(mac))), "{rest}");
}

#[tokio::test]
async fn the_python_client_continues_the_call_being_served() {
    let (middle, agent) = tokio::join!(Agent::echo(), Agent::echo());
    let document =
        json!({"protocol": "agent-reach", "version": "1.3", "supported_intents": ["plan"]});
    agent.page("/.well-known/agent-reach", 200, document);
    let pair = Pair::around(agent.port).await;
    let sidecar = pair.mesh.sidecar("middle").agent(middle.port).start().await;
    pair.caller
        .post("/agents/middle/x")
        .header("agent-reach-intent", "delegate")
        .answer()
        .await
        .ok();
    let served = middle.last_call();
    let headers =
        served.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap()));
    let (url, headers) = (sidecar.url("/agents/worker"), Value::from_iter(headers).to_string());
    let (client, _installed) = with_client(&["tests/agents/reach_chain.py", &url, &headers]).await;
    run(client).await.ok();

    let [within, after] = &agent.calls()[..] else { panic!("{:?}", agent.calls()) };
    assert_eq!([within.subject(), after.subject()], [served.subject(), Value::Null]);
    assert_eq!(within.header("agent-reach-context-id"), served.header("agent-reach-context-id"));
}

#[tokio::test]
async fn a_tool_three_hops_away_decides_by_the_users_claims_and_the_arguments() {
    let mut mesh = reach_command(&["dev", repo("examples/refunds/mesh.yaml").to_str().unwrap()]);
    mesh.env("PATH", std::env::join_paths([repo(".cache/venv/bin"), "/bin".into()]).unwrap());
    let dev = Dev::start(mesh, "/v1/agents").await;
    let printed = dev.0.stdout();
    let refund = async |user: &str, amount: u32| {
        let line = printed.lines().find(|line| line.contains(&format!("/{user}.jwt"))).unwrap();
        let curl = format!("{}'refund?amount={amount}'", line.split_once("Gateway: ").unwrap().1);
        run(command("sh", &["-c", &curl])).await.ok()
    };
    let (small, large, managers) =
        tokio::join!(refund("bob", 500), refund("bob", 900), refund("alice", 900));
    let chain = "demo/gateway, demo/orchestrator, demo/specialist";
    assert!(small.contains(&format!("refunded 500 for bob, asked by {chain}")), "{small}");
    assert!(large.contains("forbidden") && large.contains("is for a manager"), "{large}");
    assert!(managers.contains("refunded 900 for alice"), "{managers}");
}
