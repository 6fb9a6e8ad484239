//! `reach console`: what real sidecars tell it, who may look, and its page in a real Chromium.

mod access;
mod incidents;
mod large;
mod relays;
mod requests;
mod stores;

use std::time::Duration;

use redis::AsyncCommands;
use relays::Relays;
use serde_json::{Value, json};

use crate::support::*;

/// Would run a script, or show an image, if it were ever taken for markup.
const MARKUP: &str = "<img src=x onerror=alert(1)></b>";

/// `demo/caller`, which only calls, and `demo/worker`, on a real etcd and Redis.
pub struct Shop {
    pub caller: Sidecar,
    pub worker: Sidecar,
    mesh: Mesh,
    redis: Redis,
    agent: Agent,
}

pub struct Console {
    process: Process,
    url: String,
}

impl Shop {
    pub async fn start() -> Self {
        let (mesh, redis) = tokio::join!(Mesh::start(), Redis::start());
        let agent = Agent::start(async |call: Call| match call.uri.path() {
            "/broken" => reply(500, "no"),
            "/sorry" => reply_json(200, json!({"text": "I'm sorry, but I cannot."})),
            _ => reply_json(200, json!({"said": MARKUP})),
        })
        .await;
        agent.page("/health", 200, json!({"gc_pause_ms": 2500}));
        let profile = json!({"display_name": MARKUP, "version": MARKUP, "capabilities": [
            {"name": "quote", "description": MARKUP},
            {"name": "broken"},
            {"name": "sorry", "output_format": {"type": "object", "title": MARKUP}},
            {"name": "strict", "input_schema": {"type": "object", "required": [MARKUP]}},
        ]});
        let settings = json!({
            "store": {"redis": redis.url(), "edge_interval": "200ms"},
            "replay": {"payloads": true},
        });
        let plan = |id| mesh.sidecar(id).settings(settings.clone());
        let worker = plan("worker").agent(agent.port).profile(profile).start();
        let (worker, caller) = tokio::join!(worker, plan("caller").start());
        Self { caller, worker, mesh, redis, agent }
    }

    /// Three turns of a session, the last failing and the second suspicious; a refusal; and a call
    /// to nobody.
    pub async fn call_in_every_way(&self) {
        for (path, status) in [("quote", 200), ("sorry", 200), ("broken", 500)] {
            let turn = self.caller.post(&format!("/agents/worker/{path}?note=hush"));
            let turn = turn.header("agent-reach-session-id", "order-1").header("x-note", MARKUP);
            let turn = turn.bearer_auth("hush").json(&json!({"ask": MARKUP, "id": u64::MAX}));
            assert_eq!(turn.answer().await.status, status);
        }
        self.caller
            .post("/agents/worker/strict")
            .body("{}")
            .answer()
            .await
            .problem(422, "schema_violation");
        self.caller.get("/agents/gone/x").answer().await.problem(404, "agent_not_found");
    }
}

impl Console {
    async fn start(args: &[&str]) -> Self {
        let (port, mut reach) = (free_port(), reach_command(&["console"]));
        reach.args(args).arg(format!("--listen=127.0.0.1:{port}"));
        let process = Process::spawn("console", reach);
        process.wait_for_port(port).await;
        Self { process, url: format!("http://127.0.0.1:{port}") }
    }

    async fn of(etcd: &Etcd, redis: &Redis) -> Self {
        Self::start(&["--etcd", &etcd.urls().join(","), "--redis", &redis.url()]).await
    }

    fn get(&self, path: &str) -> reqwest::RequestBuilder {
        client().get(format!("{}{path}", self.url))
    }

    async fn mesh_when(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        mesh_when(&self.url, what, holds).await
    }

    async fn browse(&self, case: &str, text: &str) {
        browse(&self.url, case, text).await;
    }
}

/// Runs `case`, which is a file of `tests/browser` and a function in it, such as `console.markup`.
async fn browse(url: &str, case: &str, text: &str) {
    let (file, case) = case.split_once('.').unwrap();
    run(python(&[&format!("tests/browser/{file}.py"), case, url, text])).await.ok();
}

/// Makes Redis about that many percent full.
async fn fill(redis: &Redis, percent: u64) {
    let mut store = redis.connection().await;
    let () = store.setrange("filler", 32 << 20, "x").await.unwrap();
    let info: redis::InfoDict = redis::cmd("INFO").query_async(&mut store).await.unwrap();
    let limit = info.get::<u64>("used_memory").unwrap() * 100 / percent;
    redis::cmd("CONFIG").arg(("SET", "maxmemory", limit)).exec_async(&mut store).await.unwrap();
}

/// What the console at `url` says of the mesh, once that holds.
pub async fn mesh_when(url: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let ask = async || client().get(format!("{url}/api/mesh")).try_answer().await.ok();
    eventually_some(what, async || Some(ask().await?.ok().json()).filter(&holds)).await
}

fn edge<'m>(mesh: &'m Value, to: &str) -> &'m Value {
    let mut edges = mesh["edges"].as_array().unwrap().iter();
    edges.find(|edge| edge["to"] == to).unwrap_or(&Value::Null)
}

#[tokio::test]
async fn real_calls_are_counted_explained_and_shown_as_text() {
    let shop = Shop::start().await;
    let console =
        Console::start(&["--config", shop.worker.path("reach.yaml").to_str().unwrap()]).await;
    shop.call_in_every_way().await;
    let counted = |mesh: &Value| mesh["total"]["calls"] == 5 && mesh["total"]["suspicious"] == 1;
    let mesh = console.mesh_when("every call is counted", counted).await;
    assert_eq!(mesh["problems"], json!([]));

    let counts = |to| {
        ["calls", "failed", "refused", "suspicious"]
            .map(|key| edge(&mesh, to)[key].as_u64().unwrap())
    };
    assert_eq!((counts("demo/worker"), counts("demo/gone")), ([4, 1, 1, 1], [1, 1, 0, 0]));
    let worker = edge(&mesh, "demo/worker");
    assert_eq!(worker["from"], "demo/caller");
    assert!(worker["p95_ms"].as_f64().unwrap() > 0. && worker["rate"].as_f64().unwrap() > 0.);
    let (broken, strict) = (&worker["causes"][0], &worker["causes"][1]);
    assert_eq!((&broken["status"], &broken["path"]), (&json!(500), &json!("/broken")));
    assert_eq!(broken["instance"], shop.worker.instance);
    assert_eq!(strict["code"], "schema_violation");
    assert_eq!(mesh["suspicions"][0]["session_id"], "order-1");
    assert!(!mesh.to_string().contains("hush"));

    console.browse("console.markup", MARKUP).await;
}

#[tokio::test]
async fn an_outage_is_named_and_what_was_known_stays() {
    let mut shop = Shop::start().await;
    let console = Console::of(&shop.mesh.etcd, &shop.redis).await;
    let call = async |shop: &Shop| shop.caller.get("/agents/worker/quote").answer().await.ok();
    call(&shop).await;
    console.mesh_when("the call is counted", |mesh| mesh["total"]["calls"] == 1).await;

    shop.redis.process.kill();
    let names =
        |store: &'static str| move |mesh: &Value| mesh["problems"].to_string().contains(store);
    assert_eq!(console.mesh_when("Redis is missed", names("the store")).await["total"]["calls"], 1);
    call(&shop).await;
    console.get("/api/sessions").answer().await.problem(503, "store_unavailable");
    shop.redis.restart().await;
    console.mesh_when("Redis is back", |mesh| mesh["problems"] == json!([])).await;

    shop.agent.page("/health", 503, "");
    let says_why = |mesh: &Value| mesh["agents"].to_string().contains("answers 503");
    console.mesh_when("the instance's state has its reason", says_why).await;
    shop.mesh.etcd.members[0].process.kill();
    assert!(says_why(&console.mesh_when("etcd is missed", names("the registry")).await));
    assert!(console.process.is_running());
}

#[tokio::test]
async fn counts_are_one_write_for_many_calls_and_are_sent_at_exit() {
    let (mesh, redis, agent) = tokio::join!(Mesh::start(), Redis::start(), Agent::echo());
    let _worker = mesh.sidecar("worker").agent(agent.port).start().await;
    let mut store = redis.connection().await;
    for (id, interval) in [("silent", "0s"), ("job", "30s")] {
        let settings = json!({"store": {"redis": redis.url(), "edge_interval": interval}});
        let caller = mesh.sidecar(id).settings(settings).start().await;
        for _ in 0..20 {
            caller.get("/agents/worker/x").answer().await.ok();
        }
        caller.process.signal(Signal::TERM);
        caller.process.exited().await;
    }
    let keys: Vec<String> = redis::cmd("KEYS").arg("*").query_async(&mut store).await.unwrap();
    assert!(keys.len() == 1 && keys[0].starts_with("agent-reach:{demo/job}:edges:"), "{keys:?}");
    let (reports, life): (Vec<String>, i64) =
        redis::pipe().lrange(&keys[0], 0, -1).ttl(&keys[0]).query_async(&mut store).await.unwrap();
    assert!(reports.len() == 1 && life > 0);
    let report: Value = serde_json::from_str(&reports[0]).unwrap();
    assert_eq!(
        (&report["format"], &report["traffic"]["edges"]["demo/worker"]["calls"]),
        (&json!(1), &json!(20))
    );
}
