//! A message runs once, whoever resends it and whatever is lost on the way.

use futures_util::future::join_all;
use http_body::Frame;
use serde_json::json;

use crate::support::*;

const CONTEXT: &str = "7c9e6679-7425-40de-944b-e07fc1f90ae7";

#[tokio::test]
async fn duplicates_on_any_replica_wait_for_the_first_and_get_its_answer() {
    let rig = Replicas::start().await;
    let sends: Vec<_> = (0..8).map(|_| tokio::spawn(rig.send("/hold", "m").answer())).collect();
    eventually("all are open, on both replicas", async || {
        let open = join_all(rig.workers.iter().map(Sidecar::status)).await;
        let open = open.iter().map(|status| status["open_calls"]["inbound"].as_u64().unwrap());
        open.sum::<u64>() == 8
    })
    .await;
    rig.agent.release();
    let answers: Vec<_> =
        join_all(sends).await.into_iter().map(|sent| sent.unwrap().ok()).collect();
    assert!(answers.iter().all(|answer| answer.json()["run"] == 1));
    assert_eq!(answers.iter().filter_map(|a| a.header("agent-reach-replayed")).count(), 7);

    let alias = rig.caller.post("/agents/worker/hold").header("idempotency-key", "m");
    assert_eq!(alias.answer().await.ok().json()["run"], 1);
    let changes = [
        rig.send("/hold", "m").body("other"),
        rig.send("/hold?other", "m"),
        rig.send("/hold", "m").header("agent-reach-intent", "plan"),
    ];
    for changed in changes {
        assert_eq!(changed.answer().await.problem(409, "message_id_reused")["delivered"], "no");
    }
    assert_eq!(rig.agent.count(), 1);

    let other = rig.mesh.sidecar("other").start().await;
    other.get("/v1/calls/worker/m").answer().await.problem(404, "not_found");
    let own = other.post("/agents/worker/x").header("agent-reach-message-id", "m");
    assert_eq!(own.answer().await.ok().json()["run"], 2);
}

#[tokio::test]
async fn only_a_refusal_frees_a_key() {
    let rig = Replicas::start().await;
    let twice = async |path| {
        let before = rig.agent.count();
        let answers = [rig.send(path, path).answer().await, rig.send(path, path).answer().await];
        (answers, rig.agent.count() - before)
    };
    let ([_, refused], runs) = twice("/status/422").await;
    assert_eq!((refused.status, runs), (422, 2));
    let ([first, failed], runs) = twice("/status/500").await;
    assert_eq!((failed.status, &failed.body, runs), (500, &first.body, 1));

    let ([first, second], runs) = twice("/reset").await;
    assert_eq!(first.problem(502, "agent_failed")["delivered"], "unknown");
    assert_eq!(
        (&second.problem(409, "outcome_unknown")["delivered"], runs),
        (&json!("unknown"), 1)
    );

    let ([first, second], runs) = twice("/large").await;
    assert!(first.ok().body.len() >= 5);
    assert_eq!((&second.problem(409, "already_executed")["delivered"], runs), (&json!("yes"), 1));
    rig.agent.release();
    let ([first, second], runs) = twice("/events").await;
    assert_eq!((first.ok().text(), second.ok().text(), runs), ("[1,2]".into(), "[1,2]".into(), 1));

    let late = rig.send("/hold", "late").header("agent-reach-timeout-ms", 2000).answer().await;
    assert_eq!(late.problem(504, "timeout")["delivered"], "unknown");
    rig.send("/hold", "late").answer().await.problem(409, "outcome_unknown");
}

#[tokio::test]
async fn a_keyed_call_runs_on_when_its_caller_leaves() {
    let rig = Replicas::start().await;
    let caller_has_left = async || {
        let left = async || rig.caller.status().await["open_calls"]["outbound"] == 0;
        eventually("the caller has left", left).await;
    };
    let before_the_head = tokio::spawn(rig.send("/hold", "a").answer());
    rig.agent.has_had(1).await;
    before_the_head.abort();
    caller_has_left().await;
    rig.agent.release();
    assert_eq!(rig.send("/hold", "a").answer().await.ok().json()["run"], 1);

    // The first part comes while the agent still holds back the second.
    let mut mid_body = rig.send("/chunks", "b").send().await.unwrap();
    assert_eq!(mid_body.chunk().await.unwrap().unwrap(), "[1,");
    drop(mid_body);
    caller_has_left().await;
    rig.agent.release();
    assert_eq!(rig.send("/chunks", "b").answer().await.ok().text(), "[1,2]");
    assert_eq!(rig.agent.count(), 2);

    let mut stream = rig.send("/events", "c").send().await.unwrap();
    assert_eq!(stream.chunk().await.unwrap().unwrap(), "[1,");
    drop(stream);
    for worker in &rig.workers {
        let ended = async || worker.status().await["open_calls"]["inbound"] == 0;
        eventually("the stream is cancelled", ended).await;
    }
}

#[tokio::test]
async fn answers_in_memory_share_one_budget_and_none_runs_again_for_lack_of_it() {
    const SIZE: usize = 700 << 10;
    let endless = async |call: Call| {
        if call.uri.path() != "/endless" {
            return reply(200, vec![b'x'; SIZE]);
        }
        let (frames, reply) = reply_stream("text/plain");
        tokio::spawn(async move {
            frames.send(Frame::data(vec![b'x'; SIZE].into())).await.ok();
            frames.closed().await;
        });
        reply
    };
    let (mesh, agent) = tokio::join!(Mesh::start(), Agent::start(endless));
    let limits = json!({"limits": {"buffered_body": "1MiB", "buffered_total": "3MiB"}});
    let _worker = mesh.sidecar("worker").agent(agent.port).settings(limits).start().await;
    let caller = mesh.sidecar("caller").start().await;
    let send = |path: &str, id: &str| {
        caller.post(&format!("/agents/worker/{path}")).header("agent-reach-message-id", id)
    };
    send("whole", "kept").answer().await.ok();

    let mut holders = Vec::new();
    for id in ["a", "b"] {
        let (mut holder, mut read) = (send("endless", id).send().await.unwrap(), 0);
        while read < SIZE {
            read += holder.chunk().await.unwrap().unwrap().len();
        }
        holders.push(holder);
    }
    assert_eq!(
        send("whole", "kept").answer().await.problem(503, "unavailable")["delivered"],
        "yes"
    );
    assert_eq!(send("whole", "passed").answer().await.ok().body.len(), SIZE);
    send("whole", "passed").answer().await.problem(409, "already_executed");

    drop(holders);
    let replays = async || send("whole", "kept").answer().await.body.len() == SIZE;
    eventually("there is room again", replays).await;
    assert_eq!(agent.count(), 4);
}

#[tokio::test]
async fn a_lost_execute_is_resent_only_where_it_meets_its_record() {
    let (mesh, redis, agent) = tokio::join!(Mesh::start(), Redis::start(), Scripted::start());
    let caller = mesh.sidecar("caller").start().await;
    for (name, shared) in [("shared", true), ("alone", false)] {
        let port = free_port();
        let relay = Relay::to(port).await;
        let listen = json!({"mesh": format!("127.0.0.1:{port}"), "advertise": relay.address()});
        let plan = mesh.sidecar(name).agent(agent.port).settings(json!({"listen": listen}));
        let _first = if shared { plan.store(&redis) } else { plan }.start().await;
        let before = agent.count();
        let call = caller.post(&format!("/agents/{name}/hold"));
        let call = tokio::spawn(call.header("agent-reach-intent", "execute").answer());
        agent.has_had(before + 1).await;

        // Untried, and so preferred; but it would not find the record.
        let stranger = mesh.sidecar(name).agent(agent.port).start().await;
        let catalogue = async || caller.get(&format!("/v1/agents/{name}")).answer().await.text();
        eventually("it is known", async || catalogue().await.contains(&stranger.instance)).await;
        relay.cut();
        relay.restore();
        agent.release();
        let answer = call.await.unwrap();
        if shared {
            assert_eq!(answer.ok().header("agent-reach-replayed"), Some("true"));
        } else {
            assert_eq!(answer.problem(502, "agent_failed")["delivered"], "unknown");
        }
        assert_eq!(agent.count(), before + 1);
    }
}

#[tokio::test]
async fn a_call_that_outlasts_the_drain_is_unknown_at_once_and_never_runs_again() {
    let hasty = json!({"drain": {"grace": "1ms", "timeout": "200ms"}});
    let rig = Replicas::with(|worker| worker.settings(hasty.clone())).await;
    let long = rig.send("/hold", "m").header("agent-reach-timeout-ms", 900_000);
    let first = tokio::spawn(long.answer());
    rig.agent.has_had(1).await;
    rig.busy_worker().await.process.signal(Signal::TERM);
    assert_eq!(first.await.unwrap().json()["delivered"], "unknown");
    rig.send("/hold", "m").answer().await.problem(409, "outcome_unknown");
    assert_eq!(rig.agent.count(), 1);
}

#[tokio::test]
async fn execute_once_and_exclusive_hold_across_replicas() {
    let profile = json!({"capabilities": [
        {"name": "pay", "execute_once": true},
        {"name": "hold", "exclusive": true},
        {"name": "look"},
    ]});
    let rig = Replicas::with(|worker| worker.profile(profile.clone())).await;
    let call = |name: &str| rig.caller.post(&format!("/agents/worker/{name}"));
    let within = |name| call(name).header("agent-reach-context-id", CONTEXT);
    let execute = |name| within(name).header("agent-reach-intent", "execute").answer();
    for name in ["pay", "look", "look"] {
        execute(name).await.ok();
    }
    for _ in 0..6 {
        assert_eq!(execute("pay").await.problem(409, "already_executed")["delivered"], "no");
    }
    call("pay").header("agent-reach-intent", "execute").answer().await.ok();

    let holder = tokio::spawn(within("hold").answer());
    rig.agent.has_had(5).await;
    for name in ["hold", "look"] {
        let locked = within(name).answer().await;
        locked.problem(409, "context_locked");
        assert_eq!(locked.header("retry-after"), Some("1"));
    }
    call("look").answer().await.ok();
    rig.agent.release();
    holder.await.unwrap().ok();
    within("look").answer().await.ok();
    assert_eq!(rig.agent.last_call().header("agent-reach-check-lock"), None);
}

#[tokio::test]
async fn an_execute_needs_a_plan_that_any_replica_has_sent_or_received() {
    let rules = json!({"context": {"plan_before_execute": true}});
    let rig = Replicas::with(|worker| worker.settings(rules.clone())).await;
    let _tool = rig.mesh.sidecar("tool").agent(rig.agent.port).start().await;
    let call = |from: &Sidecar, to: &str, intent, context: &str| {
        let request = from.post(&format!("/agents/{to}/x")).header("agent-reach-intent", intent);
        request.header("agent-reach-context-id", context).answer()
    };
    let received = CONTEXT.replace('7', "5");
    for (planner, to, context) in
        [(&rig.workers[1], "tool", CONTEXT), (&rig.caller, "worker", &received)]
    {
        call(&rig.workers[0], "tool", "execute", context).await.problem(409, "plan_required");
        call(planner, to, "plan", context).await.ok();
        call(&rig.workers[0], "tool", "execute", &context.to_uppercase()).await.ok();
    }
}
