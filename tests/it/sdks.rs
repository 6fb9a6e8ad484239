//! Every stock client of MCP and of A2A against every stock server, each at its defaults.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

fn arguments<'a>(script: &'a str, urls: &'a [String]) -> Vec<&'a str> {
    std::iter::once(script).chain(urls.iter().map(String::as_str)).collect()
}

#[tokio::test]
async fn every_mcp_client_works_with_every_server_and_goes_on_after_a_refusal() {
    let (mesh, first, second, script, replica) = tokio::join!(
        Mesh::start(),
        PythonAgent::start_mcp1("tests/agents/mcp1_agent.py", &[]),
        PythonAgent::start("tests/agents/mcp_agent.py", &[]),
        NodeAgent::start("tests/agents/mcp_agent.js", &[]),
        NodeAgent::start("tests/agents/mcp_agent.js", &[]),
    );
    let servers = [("first", first.port), ("second", second.port), ("script", script.port)];
    let guarded = servers.map(|(name, port)| {
        let profile = json!({"capabilities": [{"name": "wipe", "required_claims": ["admin"]}]});
        mesh.sidecar(name)
            .agent(port)
            .settings(json!({"agent": {"mcp_path": "/mcp"}}))
            .profile(profile)
    });
    let older = [script.port, replica.port].map(|port| mesh.sidecar("older").agent(port));
    let _servers = join_all(guarded.into_iter().chain(older).map(SidecarPlan::start)).await;
    let caller = mesh.sidecar("caller").start().await;

    let urls = ["first/mcp", "second/mcp", "script/mcp", "older/sse"];
    let urls = urls.map(|path| caller.url(&format!("/agents/{path}")));
    let in_python = arguments("tests/agents/mcp_any_client.py", &urls);
    let in_script = arguments("tests/agents/mcp_any_client.js", &urls);
    for client in [python_mcp1(&in_python), python(&in_python), node(&in_script)] {
        run(client).await.ok();
    }
}

#[tokio::test]
async fn every_a2a_client_works_with_every_server_also_under_a_path() {
    const SCRIPT: &str = "tests/agents/a2a_express_agent.js";
    let (mesh, in_python, in_script, mounted, replica) = tokio::join!(
        Mesh::start(),
        PythonAgent::start("tests/agents/a2a_agent.py", &[]),
        NodeAgent::start(SCRIPT, &[]),
        NodeAgent::start(SCRIPT, &[("MOUNT", "/a2a/keeper")]),
        NodeAgent::start(SCRIPT, &[("MOUNT", "/a2a/keeper")]),
    );
    let redis = Redis::start().await;
    let servers = [
        ("python", in_python.port),
        ("script", in_script.port),
        ("shop", mounted.port),
        ("shop", replica.port),
    ];
    let _servers =
        join_all(servers.map(|(name, port)| mesh.sidecar(name).agent(port).store(&redis).start()))
            .await;
    let caller = mesh.sidecar("caller").start().await;

    let urls = ["python/", "script/", "shop/a2a/keeper/"]
        .map(|path| caller.url(&format!("/agents/{path}")));
    run(python(&arguments("tests/agents/a2a_any_client.py", &urls))).await.ok();
    run(node(&arguments("tests/agents/a2a_any_client.js", &urls))).await.ok();

    // What the JavaScript client asks for if the base URL has no slash at its end.
    let nameless = caller.get("/agents/.well-known/agent-card.json").answer().await;
    assert!(nameless.problem(400, "bad_request")["detail"].to_string().contains("slash"));
}
