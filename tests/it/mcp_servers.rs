//! MCP servers whose tools, sessions and questions are not those of the simplest one.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures_util::future::join_all;
use http_body::Frame;
use serde_json::{Value, json};

use crate::support::*;

/// A server that knows only the handshake. `result` is given each request's method and `params`.
async fn server(result: impl Fn(&str, &Value) -> Value + Send + Sync + 'static) -> Agent {
    Agent::start(move |call| std::future::ready(answer(&call, &result))).await
}

fn answer(call: &Call, result: impl Fn(&str, &Value) -> Value) -> Reply {
    let request: Value = serde_json::from_slice(&call.body).unwrap_or_default();
    let result = result(request["method"].as_str().unwrap_or_default(), &request["params"]);
    reply_json(200, json!({"jsonrpc": "2.0", "id": request["id"], "result": result}))
}

fn listing(names: &[&str]) -> Value {
    json!({"tools": names.iter().map(|name| json!({"name": name})).collect::<Vec<_>>()})
}

fn tools(mesh: &Mesh, agent: &Agent) -> SidecarPlan {
    mesh.sidecar("tools").agent(agent.port).settings(json!({"agent": {"mcp_path": "/mcp"}}))
}

fn request(caller: &Sidecar, method: &str, params: Value) -> reqwest::RequestBuilder {
    let request =
        caller.post("/agents/tools/mcp").header("accept", "application/json, text/event-stream");
    request.json(&json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}))
}

async fn refusal(caller: &Sidecar, tool: &str) -> Option<String> {
    let answer = request(caller, "tools/call", json!({"name": tool})).answer().await.ok();
    answer.header("agent-reach-error").map(str::to_owned)
}

/// How many requests with this method the agent has had.
fn count(agent: &Agent, method: &str) -> usize {
    let quoted = format!("\"{method}\"");
    agent
        .calls()
        .iter()
        .filter(|call| String::from_utf8_lossy(&call.body).contains(&quoted))
        .count()
}

#[tokio::test]
async fn an_unlisted_tool_is_a_write_that_needs_the_endpoints_claims_and_passes_rego() {
    let (mesh, agent) = (Mesh::start().await, server(|_, _| listing(&["count"])).await);
    let rego = r#"package agent_reach
        allow if { input.capability.name != "wipe"; input.caller.id != "reader" }
        allow if input.capability.effect == "read""#;
    let policy = json!({"policy": {"rego": "policy.rego", "roles": {"staff": ["demo/caller", "demo/reader"]}}});
    let profile = json!({"capabilities": [{"name": "mcp", "effect": "read", "required_claims": ["staff"]},
        {"name": "purge", "required_claims": ["admin"]}]});
    let _tools = tools(&mesh, &agent)
        .file("policy.rego", rego)
        .settings(policy)
        .profile(profile)
        .start()
        .await;
    let callers =
        join_all(["caller", "reader", "guest"].map(|name| mesh.sidecar(name).start())).await;
    for (caller, tool, code) in [
        (0, "confirm", None),
        (1, "confirm", Some("forbidden")),
        (2, "confirm", Some("forbidden")),
        (0, "wipe", Some("forbidden")),
        (0, "Count ", Some("capability_not_found")),
        (0, "purge", Some("capability_not_found")),
    ] {
        assert_eq!(refusal(&callers[caller], tool).await.as_deref(), code, "{caller} {tool}");
    }
    assert_eq!(count(&agent, "tools/call"), 1);
}

#[tokio::test]
async fn a_read_only_caller_sees_and_calls_only_reads_and_its_refusal_is_counted() {
    let all = json!([{"name": "count", "annotations": {"readOnlyHint": true}}, {"name": "wipe"}]);
    let listed = all.clone();
    let (mesh, agent) = (Mesh::start().await, server(move |_, _| json!({"tools": listed})).await);
    let rego = repo("config/policy/read-only");
    let policy = json!({"policy": {"rego": rego, "roles": {"read-only": ["demo/reader"]}}});
    let tools = tools(&mesh, &agent).settings(policy).start().await;
    let (reader, writer) =
        tokio::join!(mesh.sidecar("reader").start(), mesh.sidecar("writer").start());

    assert!(request(&reader, "initialize", json!({})).answer().await.json()["result"].is_object());
    for (caller, seen) in [(&reader, json!([all[0]])), (&writer, all.clone())] {
        assert_eq!(
            request(caller, "tools/list", json!({})).answer().await.json()["result"]["tools"],
            seen
        );
    }
    assert_eq!(refusal(&reader, "count").await, None);
    let refused = request(&reader, "tools/call", json!({"name": "wipe"})).answer().await;
    refused.rpc_error("forbidden");
    assert_eq!(refused.json()["error"]["data"]["delivered"], "no");
    for sidecar in [&reader, &tools] {
        let metrics = sidecar.metrics().await;
        assert_eq!(metrics.sum("reach_errors_total", &[("code", "forbidden")]), 1.);
        assert_eq!(metrics.sum("reach_calls_total", &[("class", "4xx")]), 1.);
    }
    let is_audited =
        async || tools.process.stdout().contains(r#""decision":"refused","status":403"#);
    eventually("the refusal is audited", is_audited).await;
}

#[tokio::test]
async fn a_list_whose_cursor_repeats_is_read_once_and_a_name_may_be_in_any_script() {
    let agent = server(
        |_, params| json!({"tools": [{"name": "查询"}], "nextCursor": "1", "ran": params["name"]}),
    );
    let (mesh, agent) = tokio::join!(Mesh::start(), agent);
    let tools = tools(&mesh, &agent).start().await;
    assert_eq!(
        tools.post("/capabilities/查询").json(&json!({})).answer().await.ok().json()["ran"],
        "查询"
    );
    assert!(count(&agent, "tools/list") < 10);
}

/// Each handshake opens a session. With `has_room`, it does not end the one before.
async fn with_sessions(has_room: bool) -> Agent {
    let opened = AtomicUsize::new(0);
    Agent::start(move |call| {
        let session = match call.header("mcp-session-id") {
            Some(id) => id.parse().ok().filter(|id| has_room || *id == opened.load(SeqCst)),
            None => {
                (call.json()["method"] == "initialize").then(|| opened.fetch_add(1, SeqCst) + 1)
            }
        };
        std::future::ready(match session {
            Some(id) => answer(&call, |_, _| listing(&["count"]))
                .with_header("mcp-session-id", &id.to_string()),
            None => reply(404, ""),
        })
    })
    .await
}

#[tokio::test]
async fn listing_tools_neither_piles_up_sessions_nor_takes_a_callers() {
    let try_with = async |has_room| {
        let (mesh, agent) = tokio::join!(Mesh::start(), with_sessions(has_room));
        let tools = tools(&mesh, &agent).start().await;
        let opened = request(&tools, "initialize", json!({})).answer().await.ok();
        let listings = count(&agent, "tools/list");
        eventually("the sidecar lists again", async || count(&agent, "tools/list") > listings)
            .await;
        // Each round asks for this after the tools, so it shows that the round is over.
        agent.page("/.well-known/agent-reach", 200, json!({"supported_intents": ["plan"]}));
        let is_read =
            async || tools.get("/v1/agents/tools").answer().await.text().contains("/plan");
        eventually("the round ends", is_read).await;

        let call = request(&tools, "tools/call", json!({"name": "count"}));
        call.header("mcp-session-id", opened.header("mcp-session-id").unwrap()).answer().await.ok();
        assert_eq!(count(&agent, "initialize"), 2);
    };
    join_all([true, false].map(try_with)).await;
}

#[tokio::test]
async fn a_follow_up_with_no_session_goes_to_the_replica_that_made_it() {
    let made = AtomicUsize::new(0);
    let agent = server(move |method, params| {
        let id = made.fetch_add(1, SeqCst).to_string();
        match method {
            "tools/call" if params["task"].is_object() => json!({"task": {"taskId": id}}),
            "tools/call" => json!({"resultType": "input_required", "requestState": id}),
            _ => listing(&["report"]),
        }
    });
    let (mesh, agent) = tokio::join!(Mesh::start(), agent);
    let _replicas = join_all([(); 3].map(|()| tools(&mesh, &agent).start())).await;
    let caller = mesh.sidecar("caller").start().await;
    let ask = async |method, params| {
        let answer = request(&caller, method, params).answer().await.ok();
        (answer.header("agent-reach-instance").unwrap().to_owned(), answer.json()["result"].take())
    };
    for _ in 0..10 {
        let (owner, made) = ask("tools/call", json!({"name": "report", "task": {}})).await;
        assert_eq!(ask("tasks/get", made["task"].clone()).await.0, owner);
        let (owner, made) = ask("tools/call", json!({"name": "report"})).await;
        let again = json!({"name": "report", "requestState": made["requestState"]});
        assert_eq!(ask("tools/call", again).await.0, owner);
    }
}

#[tokio::test]
async fn a_servers_questions_during_a_call_with_bare_arguments_are_answered() {
    let stream = Arc::new(parking_lot::Mutex::new(None));
    let agent = Agent::start(move |call| {
        let message: Value = serde_json::from_slice(&call.body).unwrap_or_default();
        let (next, reply) = match message["id"].as_str() {
            Some("first") => {
                (json!({"id": "second", "method": "elicitation/create"}), reply(202, ""))
            }
            Some(_) => {
                (json!({"id": 1, "result": {"refused": message["error"]["code"]}}), reply(202, ""))
            }
            None if message["method"] == "tools/call" => {
                let (events, reply) = reply_stream("text/event-stream");
                *stream.lock() = Some(events);
                (json!({"id": "first", "method": "ping"}), reply)
            }
            None => return std::future::ready(answer(&call, |_, _| listing(&["ask"]))),
        };
        stream
            .lock()
            .as_ref()
            .unwrap()
            .try_send(Frame::data(format!("data: {next}\n\n").into()))
            .unwrap();
        std::future::ready(reply)
    });
    let (mesh, agent) = tokio::join!(Mesh::start(), agent);
    let tools = tools(&mesh, &agent).start().await;
    assert_eq!(
        tools.post("/capabilities/ask").answer().await.ok().json(),
        json!({"refused": -32601})
    );
    let pong = json!({"jsonrpc": "2.0", "id": "first", "result": {}});
    assert!(
        agent
            .calls()
            .iter()
            .any(|call| serde_json::from_slice(&call.body).ok() == Some(pong.clone()))
    );
}

#[tokio::test]
async fn a_tools_errors_are_counted_under_its_name() {
    let agent = server(
        |_, params| json!({"tools": [{"name": "good"}, {"name": "bad"}], "isError": params["name"] != "good"}),
    );
    let (mesh, agent) = tokio::join!(Mesh::start(), agent);
    let tools = tools(&mesh, &agent).start().await;
    for tool in ["good", "bad", "unlisted"] {
        assert_eq!(refusal(&tools, tool).await, None);
    }
    tools.post("/capabilities/bad").answer().await.ok();
    let metrics = tools.metrics().await;
    let errors = ["good", "bad", "other"]
        .map(|tool| metrics.sum("reach_tool_errors_total", &[("tool", tool)]));
    assert_eq!(errors, [0., 2., 1.]);
}
