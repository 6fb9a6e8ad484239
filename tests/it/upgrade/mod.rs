//! The last release and this build share a mesh, and each reads what the other stored.
//!
//! Tests that run the last release are ignored, except by `make test-upgrade`. The others read
//! fixtures that it wrote. The Secrets are tested in `issuer::upgrade`.

mod calls;
mod chains;
mod records;
mod registry;
mod resends;

use std::{
    future::ready,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::support::{
    Release::{Current, Last},
    *,
};

/// What stays while sidecars are replaced.
struct Site {
    agent: Agent,
    redis: Redis,
    mesh: Mesh,
}

impl Site {
    async fn start() -> Self {
        let (mesh, redis, agent) = tokio::join!(Mesh::start(), Redis::start(), agent());
        Self { agent, redis, mesh }
    }

    fn sidecar(&self, name: &str, release: Release) -> SidecarPlan {
        let plan = self.mesh.sidecar(name).release(release).store(&self.redis);
        plan.settings(json!({"drain": {"grace": "1ms"}}))
    }

    fn worker(&self, release: Release) -> SidecarPlan {
        let capabilities = json!([{"name": "work", "path": "/work/*"}, {"name": "a2a"}]);
        let plan = self.sidecar("worker", release).agent(self.agent.port);
        plan.profile(json!({"version": "1.10", "capabilities": capabilities}))
            .settings(json!({"agent": {"mcp_path": "/mcp"}}))
    }

    /// The calls that reached the agent through the mesh.
    fn runs(&self) -> usize {
        self.agent.calls().iter().filter(|call| call.header("agent-reach-from").is_some()).count()
    }
}

/// Speaks plain HTTP, MCP and A2A. No two of its answers to calls are the same.
async fn agent() -> Agent {
    let runs = AtomicUsize::new(0);
    let agent = Agent::start(move |call| {
        let run = runs.fetch_add(1, SeqCst);
        let request: Value = serde_json::from_slice(&call.body).unwrap_or_default();
        let rpc = |result| {
            reply_json(200, json!({"jsonrpc": "2.0", "id": request["id"], "result": result}))
        };
        let task = json!({"kind": "task", "id": format!("task-{run}"), "status": {}});
        ready(match (call.uri.path(), request["method"].as_str()) {
            ("/mcp", Some("server/discover")) => reply(400, "no session"),
            ("/mcp", Some("tools/list")) => rpc(json!({"tools": [{"name": "pay"}]})),
            ("/mcp", Some("tools/call")) => {
                rpc(json!({"content": [], "structuredContent": {"run": run}}))
            }
            ("/mcp", _) => rpc(json!({"protocolVersion": "2025-06-18"})),
            ("/rpc", _) => rpc(task),
            ("/rest/v1/message:send", _) => reply_json(200, json!({"task": task})),
            ("/work/text", _) => reply(201, format!("run\n{run}")),
            ("/work/fail", _) => reply_json(500, json!({"run": run})),
            ("/work/reset", _) => hang_up(),
            _ => reply_json(200, json!({"run": run})),
        })
    })
    .await;
    let rest = json!({"transport": "HTTP+JSON", "url": "http://0.0.0.0:1/rest"});
    let card =
        json!({"name": "Worker", "url": "http://0.0.0.0:1/rpc", "additionalInterfaces": [rest]});
    agent.page("/.well-known/agent-card.json", 200, card);
    agent
}

/// Ends sidecars in turn, as a rollout does.
async fn stop(sidecars: impl IntoIterator<Item = Sidecar>) {
    for sidecar in sidecars {
        sidecar.process.signal(Signal::TERM);
        assert!(sidecar.process.exited().await.success());
    }
}
