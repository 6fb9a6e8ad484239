//! Calls in the middle of a rollout, when callers and replicas of both releases run at once.

use futures_util::future::join_all;

use super::*;

const BOTH: [Release; 2] = [Last, Current];

async fn callers(site: &Site) -> Vec<Sidecar> {
    join_all(BOTH.map(|release| site.sidecar("caller", release).start())).await
}

async fn calls_and_calls_back(from: Release, to: Release) {
    let (site, listener) = tokio::join!(Site::start(), Agent::echo());
    let _worker = site.worker(to).start().await;
    let caller = site.sidecar("caller", from).agent(listener.port).start().await;
    for path in ["/agents/worker/work/x?a=1", "/capabilities/work/x?a=1"] {
        let answer = caller.post(path).header("x-own", "kept").body("hello").answer().await.ok();
        let calls = site.agent.calls();
        let call = &calls[usize::try_from(answer.json()["run"].as_u64().unwrap()).unwrap()];
        assert_eq!((&call.uri.to_string()[..], &call.body[..]), ("/work/x?a=1", &b"hello"[..]));
        assert_eq!(call.header("x-own"), Some("kept"));
        assert_eq!(call.header("agent-reach-from"), Some("demo/caller"));
    }
    let refusal = caller.get("/agents/worker/closed").answer().await;
    assert_eq!(refusal.problem(404, "capability_not_found")["delivered"], "no");

    let job = caller.post("/agents/worker/work/job").header("prefer", "respond-async");
    let accepted = job.header("agent-reach-callback", "/done").answer().await.ok();
    eventually("the callback arrives", async || listener.count() > 0).await;
    let polled = caller.get(accepted.header("location").unwrap()).answer().await;
    assert_eq!(polled.ok().json(), listener.last_call().json());
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn the_last_release_calls_this_build() {
    calls_and_calls_back(Last, Current).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn this_build_calls_the_last_release() {
    calls_and_calls_back(Current, Last).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn the_last_release_leaves_a_drained_instance_alone_until_it_is_put_back() {
    let site = Site::start().await;
    let (drained, _other) =
        tokio::join!(site.worker(Current).start(), site.worker(Current).start());
    let caller = site.sidecar("caller", Last).start().await;
    let reaches_it = async || {
        let answer = caller.post("/agents/worker/work/x").answer().await.ok();
        answer.header("agent-reach-instance") == Some(&*drained.instance)
    };
    eventually("it is called", reaches_it).await;
    reach(&["drain", "--url", &drained.url("")]).await.ok();
    for _ in 0..50 {
        assert!(!reaches_it().await);
    }
    reach(&["drain", "--undo", "--url", &drained.url("")]).await.ok();
    eventually("it is called again", reaches_it).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn a_session_keeps_its_count_and_its_replica_between_callers_of_both_releases() {
    let site = Site::start().await;
    let _workers = join_all(BOTH.map(|release| site.worker(release).start())).await;
    let callers = callers(&site).await;
    for session in 0..8 {
        let mut instances = Vec::new();
        for turn in 1..=4 {
            let call = callers[(session + turn) % 2].post("/agents/worker/work/talk");
            let answer = call.header("agent-reach-session-id", session).answer().await.ok();
            assert_eq!(answer.header("agent-reach-turn"), Some(&*turn.to_string()));
            instances.push(answer.header("agent-reach-instance").unwrap().to_owned());
        }
        instances.dedup();
        assert_eq!(instances.len(), 1, "{instances:?}");
    }
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn mcp_clients_and_their_sessions_work_across_releases() {
    let site = Site::start().await;
    let replica = async |release| {
        let agent = PythonAgent::start("tests/agents/mcp_agent.py", &[]).await;
        let settings = json!({"agent": {"mcp_path": "/mcp"}});
        let plan = site.sidecar("tools", release).agent(agent.port);
        (agent, plan.settings(settings).start().await)
    };
    let _replicas = join_all(BOTH.map(replica)).await;
    let callers = callers(&site).await;
    let rpc = |caller: &Sidecar, method: &str, params: Value| {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let accepted = "application/json, text/event-stream";
        caller.post("/agents/tools/mcp").header("accept", accepted).json(&request)
    };
    let client = json!({"name": "test", "version": "1"});
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
    for (caller, other) in [(&callers[0], &callers[1]), (&callers[1], &callers[0])] {
        let url = caller.url("/agents/tools/mcp");
        // One slow answer can keep a whole run's calls away from a replica.
        eventually("the client has met both releases", async || {
            run(python(&["tests/agents/mcp_upgrade_client.py", &url])).await.ok().trim() == "2"
        })
        .await;

        let mut owners = std::collections::BTreeSet::new();
        eventually("each replica has held a session", async || {
            let opened = rpc(caller, "initialize", hello.clone()).answer().await.ok();
            let [session, owner] =
                ["mcp-session-id", "agent-reach-instance"].map(|name| opened.header(name).unwrap());
            let ping = rpc(other, "ping", json!({})).header("mcp-session-id", session);
            assert_eq!(ping.answer().await.ok().header("agent-reach-instance"), Some(owner));
            owners.insert(owner.to_owned());
            owners.len() == 2
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn a2a_follow_ups_find_their_replica_across_releases() {
    let site = Site::start().await;
    let replica = async |release| {
        let agent = PythonAgent::start("tests/agents/a2a_agent.py", &[]).await;
        let sidecar = site.sidecar("asker", release).agent(agent.port).start().await;
        (agent, sidecar)
    };
    let _replicas = join_all(BOTH.map(replica)).await;
    let callers = callers(&site).await;
    let [last, current] = [0, 1].map(|at| callers[at].url("/agents/asker"));
    for (first, other) in [(&last, &current), (&current, &last)] {
        let owners = run(python(&["tests/agents/a2a_client.py", first, other])).await.ok();
        assert_eq!(owners.trim(), "2", "the client did not meet both releases");
    }
}
