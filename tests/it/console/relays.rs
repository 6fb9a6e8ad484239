//! A mesh whose agents do what a call's path tells them to.

use std::future::pending;

use super::*;

/// `demo/caller`, which only calls, and the agents that were asked for.
pub struct Relays {
    pub caller: Sidecar,
    pub sidecars: Vec<Sidecar>,
    pub console: Console,
    pub mesh: Mesh,
    pub redis: Redis,
    _agents: Vec<Agent>,
}

impl Relays {
    pub async fn start(names: &[&str]) -> Self {
        let (mesh, redis) = tokio::join!(Mesh::start(), Redis::start());
        let store = json!({"redis": redis.url(), "edge_interval": "200ms"});
        let settings = json!({"store": store, "replay": {"payloads": true}});
        let plan = |name| mesh.sidecar(name).settings(settings.clone());
        let (mut sidecars, mut agents) = (Vec::new(), Vec::new());
        for name in names {
            let local = format!("127.0.0.1:{}", free_port());
            let plan = plan(name).settings(json!({"listen": {"local": local}}));
            agents.push(Agent::start(move |call| obey(call, local.clone())).await);
            sidecars.push(plan.agent(agents.last().unwrap().port).spawn());
        }
        let caller = plan("caller").start().await;
        for sidecar in &sidecars {
            sidecar.ready().await;
        }
        let console = Console::of(&mesh.etcd, &redis).await;
        Self { caller, sidecars, console, mesh, redis, _agents: agents }
    }
}

/// `/agents/…` and `/capabilities/…` are called in turn, after any agent in `x-first`, and with the
/// header that `x-copy` names. `/hang` never answers, `/late` fails after a while, and `/403/…`
/// answers so. Any other path is echoed.
async fn obey(call: Call, sidecar: String) -> Reply {
    let onward = async |path: &str| {
        let copied = call.header("x-copy").unwrap_or(HANDLE);
        let request = client().post(format!("http://{sidecar}{path}")).header("x-copy", copied);
        request.header(copied, call.header(copied).unwrap()).answer().await.status
    };
    if let Some(first) = call.header("x-first") {
        onward(&format!("/agents/{first}/levels")).await;
    }
    match call.uri.path().split('/').nth(1).unwrap() {
        "agents" | "capabilities" => {
            reply(if onward(call.uri.path()).await < 400 { 200 } else { 500 }, "")
        }
        "hang" => pending().await,
        "late" => {
            tokio::time::sleep(Duration::from_millis(200)).await;
            reply(500, "")
        }
        word => reply(word.parse().unwrap_or(200), call.body.clone()),
    }
}
