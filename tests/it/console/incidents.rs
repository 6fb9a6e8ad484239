//! What the page says when things go wrong. The checks are in `tests/browser/incidents.py`.

use tokio_util::task::AbortOnDropHandle;

use super::*;

const SESSION: &str = "agent-reach-session-id";

#[tokio::test]
async fn an_agent_that_hangs_deep_in_a_chain_is_named() {
    let Relays { caller, console, .. } = &Relays::start(&["front", "middle", "back"]).await;
    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    let call = caller.post("/agents/front/agents/middle/agents/back/hang").timeout(PATIENCE * 2);
    let call =
        AbortOnDropHandle::new(tokio::spawn(call.header("agent-reach-trace-id", trace).send()));
    console.shows_tree(trace, &["demo/front null", " demo/middle null", "  demo/back null"]).await;
    console.browse("incidents.hangs", "1 call unanswered").await;

    drop(call);
    console.shows_tree(trace, &["demo/front 499", " demo/middle 499", "  demo/back 499!"]).await;
    console.browse("incidents.hangs", "499 the caller gave up waiting").await;
}

#[tokio::test]
async fn a_mesh_that_is_frozen_stopped_or_full_draws_a_warning() {
    let Relays { sidecars, console, redis, mesh, .. } = &Relays::start(&["quits", "freezes"]).await;
    let pids = json!({
        "console": console.process.pid(), "redis": redis.process.pid(), "etcd": mesh.etcd.members[0].process.pid(),
    });
    console.browse("incidents.frozen", &pids.to_string()).await;

    sidecars[1].process.signal(Signal::STOP);
    sidecars[0].process.signal(Signal::TERM);
    sidecars[0].process.exited().await;
    fill(redis, 95).await;
    eventually("the lease runs out", async || mesh.etcd.records("").await.is_empty()).await;
    console.browse("incidents.gone", "").await;

    // An instance that stopped says so itself, to a console that never saw it run.
    let left = |mesh: &Value| mesh["agents"][0]["registered_ms"].is_u64();
    let later = Console::of(&mesh.etcd, redis).await;
    assert_eq!(later.mesh_when("it is missed", left).await["agents"][0]["name"], "demo/quits");
}

#[tokio::test]
async fn calls_that_find_nobody_or_fail_after_their_202_are_shown() {
    let Relays { caller, console, .. } = &Relays::start(&["worker"]).await;
    caller.post("/capabilities/translate").answer().await.problem(404, "capability_not_found");
    let accepted =
        caller.post("/agents/worker/late").header("prefer", "respond-async").answer().await;
    assert_eq!(accepted.status, 202);
    console
        .shows_tree(accepted.header("agent-reach-trace-id").unwrap(), &["demo/worker 500!"])
        .await;
    console.browse("incidents.unseen", "").await;
}

#[tokio::test]
async fn two_refusals_deep_in_a_chain_are_told_apart_and_pointed_at() {
    let Relays { caller, console, sidecars, .. } =
        &Relays::start(&["front", "middle", "back"]).await;
    let call = async |path| {
        let path = format!("/agents/front/agents/middle/agents/back/403/{path}");
        assert_eq!(caller.post(&path).answer().await.status, 500);
    };
    call("refund").await;
    call("export").await;
    let settings = std::fs::read_to_string(sidecars[2].path("reach.yaml")).unwrap();
    for policy in ["{allow: [demo/nobody]}", "{deny: [demo/middle]}"] {
        write_file(sidecars[2].path("reach.yaml"), format!("{settings}policy: {policy}\n"));
        let word = format!("policy.{}", &policy[1..5]);
        eventually("the policy refuses", async || {
            call("refund").await;
            console.get("/api/mesh").answer().await.text().contains(&word)
        })
        .await;
    }
    console.browse("incidents.refused", "").await;
}

#[tokio::test]
async fn the_address_and_each_link_name_the_right_session() {
    let shop = Shop::start().await;
    let console = Console::of(&shop.mesh.etcd, &shop.redis).await;
    let other = shop.mesh.sidecar("other").start().await;
    // The other caller's is the later, which a search by the id alone would open.
    for (from, path, id) in
        [(&shop.caller, "sorry", "same"), (&other, "quote", "same"), (&other, "quote", "first")]
    {
        from.post(&format!("/agents/worker/{path}")).header(SESSION, id).answer().await.ok();
    }
    console.browse("incidents.sessions", &shop.caller.url("/agents/worker/quote")).await;
}

#[tokio::test]
async fn under_reach_dev_tokens_in_urls_and_passwords_in_payloads_are_masked() {
    let agent = Agent::start(async |call: Call| {
        reply(201, call.body).with_header("location", "https://app.example/done#access_token=hush")
    })
    .await;
    let (folder, local, console) = (tempfile::TempDir::new().unwrap(), free_port(), free_port());
    let agents = json!([{"id": "you", "local": local}, {"id": "login", "port": agent.port}]);
    let file = write_file(
        folder.path().join("mesh.yaml"),
        json!({"console": console, "agents": agents}).to_string(),
    );
    let _dev = Dev::start(reach_command(&["dev", file.to_str().unwrap()]), "Ready").await;
    let turn =
        client().post(format!("http://127.0.0.1:{local}/agents/login/in")).header(SESSION, "new");
    let turn = turn.header("referer", "https://app.example/?page=2&api_key=hush");
    let answer = turn.json(&json!({"user": {"password": "hush"}, "max_tokens": 77})).answer().await;
    assert!(answer.text().contains("hush"));
    browse(&format!("http://127.0.0.1:{console}"), "incidents.masked", "").await;
}

#[tokio::test]
async fn it_can_be_read_on_a_phone_and_used_by_keyboard() {
    let long = "quarterly-revenue-reconciliation-and-forecasting-agent-for-emea";
    let Relays { caller, console, .. } = &Relays::start(&[long, "alpha", "omega"]).await;
    let turn = caller.post(&format!("/agents/{long}/500")).header(SESSION, "new");
    // As Python's `json.dumps` writes it.
    let answer = turn
        .body(r#"{"city": "Z\u00fcrich \u6771\u4eac \ud83d\ude00", "path": "c:\\u0041"}"#)
        .answer()
        .await;
    let given = json!({"name": long, "sidecar": caller.url(""), "trace": answer.header("agent-reach-trace-id")});
    console.browse("incidents.readable", &given.to_string()).await;
}
