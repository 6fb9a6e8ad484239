//! Calls go around paused, busy and failing replicas, and a write still runs once.

use std::collections::HashSet;

use futures_util::future::join_all;
use http_body::Frame;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::support::*;

/// Probes so rare that only the calls themselves can find a replica out.
fn unaware() -> Value {
    json!({"agent": {"health": {"interval": "10m"}}})
}

/// Replicas of `worker`, each with an agent of its own, and two callers.
struct Fleet {
    workers: Vec<Sidecar>,
    callers: [Sidecar; 2],
    mesh: Mesh,
}

impl Fleet {
    async fn start(ports: &[u16], adjust: impl Fn(usize, SidecarPlan) -> SidecarPlan) -> Self {
        let mesh = Mesh::start().await;
        let plan = |port: &u16| mesh.sidecar("worker").agent(*port).settings(unaware());
        let plans = ports.iter().map(plan).enumerate();
        let workers = join_all(plans.map(|(n, plan)| adjust(n, plan).start())).await;
        let callers = tokio::join!(mesh.sidecar("caller").start(), mesh.sidecar("caller").start());
        Self { workers, callers: callers.into(), mesh }
    }

    fn post(&self, path: &str) -> RequestBuilder {
        self.callers[0].post(&format!("/agents/worker/{path}"))
    }

    async fn sum(&self, metric: &str, labels: &[(&str, &str)]) -> f64 {
        let all = join_all(self.workers.iter().chain(&self.callers).map(Sidecar::metrics)).await;
        all.iter().map(|metrics| metrics.sum(metric, labels)).sum()
    }

    async fn has_waiting(&self, calls: f64) {
        let waiting = async || (self.sum("reach_calls_waiting", &[]).await - calls).abs() < 0.01;
        eventually(&format!("{calls} calls wait"), waiting).await;
    }

    /// The position of the replica that gave this answer.
    fn replica_of(&self, answer: &Answer) -> usize {
        let instance = answer.header("agent-reach-instance");
        self.workers.iter().position(|worker| instance == Some(&worker.instance)).unwrap()
    }
}

fn with_profile(profile: Value) -> impl Fn(usize, SidecarPlan) -> SidecarPlan {
    move |_, plan| plan.profile(profile.clone())
}

fn slots(max: u32, queue: u32) -> Value {
    json!({"concurrency": {"max": max, "queue": queue}})
}

/// Stops the agent for longer than its last answer counts as a sign of life.
async fn pause(agent: &PythonAgent) {
    agent.process.signal(Signal::STOP);
    tokio::time::sleep(POLL).await;
}

#[tokio::test]
async fn a_paused_replica_hands_writes_back_with_their_keys_free_and_nothing_logged() {
    let (paused, sound, redis) = tokio::join!(
        PythonAgent::start("tests/agents/keep_alive_agent.py", &[]),
        Agent::echo(),
        Redis::start()
    );
    let fleet = Fleet::start(&[paused.port, sound.port], |_, plan| plan.store(&redis)).await;
    pause(&paused).await;
    let mut sent = 0;
    eventually("some have been handed back", async || {
        sent += 1;
        let answer = fleet.post("pay").header("idempotency-key", sent).answer().await.ok();
        assert_eq!((fleet.replica_of(&answer), answer.header("agent-reach-replayed")), (1, None));
        fleet.sum("reach_calls_handed_back_total", &[("reason", "paused")]).await >= 3.
    })
    .await;
    assert_eq!(sound.count(), sent);
    assert!(sound.last_call().header("agent-reach-hand-back").is_none());
    assert_eq!(fleet.sum("reach_errors_total", &[]).await, 0.);

    paused.process.signal(Signal::CONT);
    let served = async || Some(fleet.post("pay").answer().await.ok());
    let first = async || served().await.filter(|answer| fleet.replica_of(answer) == 0);
    assert_eq!(eventually_some("it serves again", first).await.text(), "1");
    assert!(!paused.process.logs().contains("WARNING"), "{}", paused.process.logs());
}

#[tokio::test]
async fn a_call_that_every_replica_hands_back_is_delivered_all_the_same() {
    let agent = PythonAgent::start("tests/agents/keep_alive_agent.py", &[]).await;
    let fleet = Fleet::start(&[agent.port; 2], |_, plan| plan).await;
    pause(&agent).await;
    let call = tokio::spawn(fleet.post("pay").answer());
    let handed_back = async || fleet.sum("reach_calls_handed_back_total", &[]).await;
    eventually("both have had it twice", async || handed_back().await == 4.).await;
    agent.process.signal(Signal::CONT);
    assert_eq!(call.await.unwrap().ok().text(), "1");
    assert_eq!(handed_back().await, 4.);
}

async fn pausing_agents(env: &[(&str, &str)]) -> [PythonAgent; 2] {
    let start = || PythonAgent::start("tests/agents/pausing.py", env);
    tokio::join!(start(), start()).into()
}

fn runs(agents: &[PythonAgent]) -> usize {
    agents.iter().map(|agent| agent.process.stdout().lines().count()).sum()
}

fn reads_and_writes() -> Value {
    json!({"capabilities": [{"name": "look", "effect": "read"}, {"name": "pay"}]})
}

#[tokio::test]
async fn only_a_read_with_no_key_is_also_sent_elsewhere_when_its_replica_stalls() {
    let agents = pausing_agents(&[]).await;
    let (ports, folder) = ([agents[0].port, agents[1].port], tempfile::TempDir::new().unwrap());
    let fleet = Fleet::start(&ports, with_profile(reads_and_writes())).await;
    let stopping = |path, name| {
        fleet.post(path).body(json!({"stop_unless": folder.path().join(name)}).to_string())
    };
    let wake = || agents.iter().for_each(|agent| agent.process.signal(Signal::CONT));
    stopping("look", "a").answer().await.ok();
    assert_eq!(fleet.sum("reach_second_sends_total", &[]).await, 1.);
    eventually("both ran it", async || runs(&agents) == 2).await;

    for call in [stopping("pay", "b"), stopping("look", "c").header("idempotency-key", "1")] {
        wake();
        call.header("agent-reach-timeout-ms", 2000).answer().await.problem(504, "timeout");
    }
    assert_eq!(runs(&agents), 4);
}

#[tokio::test]
async fn one_thread_agents_that_are_busy_with_long_reads_are_not_flooded() {
    let agents = pausing_agents(&[("ONE_THREAD", "1")]).await;
    let ports = [agents[0].port, agents[1].port];
    let fleet = Fleet::start(&ports, with_profile(reads_and_writes())).await;
    for _ in 0..7 {
        fleet.post("look").body(r#"{"seconds": 0.7}"#).answer().await.ok();
    }
    // Each replica's sidecar learns from one wasted second send.
    assert!((7..=9).contains(&runs(&agents)), "{}", runs(&agents));
}

#[tokio::test]
async fn a_waiting_call_takes_the_first_slot_to_come_free_at_any_replica_oldest_first() {
    let agents: [Scripted; 2] = tokio::join!(Scripted::start(), Scripted::start()).into();
    let fleet = Fleet::start(&[agents[0].port, agents[1].port], with_profile(slots(1, 2))).await;
    let send = |n: usize| {
        let call = fleet.callers[n % 2].post(&format!("/agents/worker/hold?{n}"));
        tokio::spawn(call.header("idempotency-key", n).answer())
    };
    let mut calls = vec![send(0), send(1)];
    tokio::join!(agents[0].has_had(1), agents[1].has_had(1));
    for n in 2..6 {
        calls.push(send(n));
        fleet.has_waiting(n as f64 - 1.).await;
    }
    let refused = send(6).await.unwrap();
    assert_eq!(refused.problem(503, "overloaded")["delivered"], "no");
    assert!(refused.header("retry-after").is_some());
    calls.remove(3).abort();
    fleet.has_waiting(3.).await;

    for (had, next) in [(2, "2"), (3, "4"), (4, "5")] {
        agents[1].release();
        agents[1].has_had(had).await;
        assert_eq!(agents[1].last_call().uri.query(), Some(next));
    }
    // Neither the refusal nor the caller's leaving has used up a key.
    calls.extend([send(6), send(3)]);
    fleet.has_waiting(2.).await;
    (0..3).for_each(|_| agents.iter().for_each(Scripted::release));
    for call in calls {
        assert_eq!(call.await.unwrap().ok().header("agent-reach-replayed"), None);
    }
    assert_eq!(agents[0].count() + agents[1].count(), 7);
}

#[tokio::test]
async fn a_call_leaves_the_queue_before_its_time_is_up_and_a_duplicate_holds_no_slot() {
    let agent = Scripted::start().await;
    let fleet = Fleet::start(&[agent.port], with_profile(slots(2, 16))).await;
    let keyed = || tokio::spawn(fleet.post("hold").header("idempotency-key", "1").answer());
    let first = keyed();
    agent.has_had(1).await;
    let duplicate = keyed();
    let open = async || fleet.workers[0].status().await["open_calls"]["inbound"] == 2;
    eventually("the duplicate is there", open).await;
    let second = tokio::spawn(fleet.post("hold").answer());
    agent.has_had(2).await;

    let late = fleet.post("x").header("agent-reach-timeout-ms", 3000).answer().await;
    assert_eq!(late.problem(503, "overloaded")["delivered"], "no");
    fleet.callers[0].get("/agents/worker/health").answer().await.ok();
    (0..2).for_each(|_| agent.release());
    for call in [first, duplicate, second] {
        call.await.unwrap().ok();
    }
    assert_eq!(agent.count(), 2);
}

#[tokio::test]
async fn a_resend_gets_its_answer_while_every_slot_is_taken() {
    let agent = Scripted::start().await;
    let fleet = Fleet::start(&[agent.port], with_profile(slots(1, 0))).await;
    let keyed = || fleet.post("x").header("idempotency-key", "1").answer();
    keyed().await.ok();
    let _held = tokio::spawn(fleet.post("hold").answer());
    agent.has_had(2).await;
    assert!(keyed().await.ok().header("agent-reach-replayed").is_some());
    fleet.post("x").answer().await.problem(503, "overloaded");
}

#[tokio::test]
async fn a_listener_holds_no_slot_and_its_events_arrive_as_they_were_sent() {
    const EVENT: &str = "event: endpoint\ndata: {\"name\":\"db/1\"}\n\n";
    let agent = Agent::start(async |call: Call| {
        if call.uri.path() != "/feed" {
            return reply(200, "done");
        }
        let (events, stream) = reply_stream("text/event-stream");
        tokio::spawn(async move {
            events.send(Frame::data(EVENT.into())).await.unwrap();
            events.closed().await;
        });
        stream
    })
    .await;
    let fleet = Fleet::start(&[agent.port], with_profile(slots(1, 0))).await;

    let mut feed = fleet.callers[0].get("/agents/worker/feed").send().await.unwrap();
    let mut heard = Vec::new();
    while !heard.ends_with(b"\n\n") {
        heard.extend(feed.chunk().await.unwrap().unwrap());
    }
    assert_eq!(String::from_utf8(heard).unwrap(), EVENT);
    assert_eq!(fleet.post("x").answer().await.ok().text(), "done");
}

#[tokio::test]
async fn bad_arguments_to_a_tool_eject_no_replica() {
    let agent = Agent::start(async |call: Call| {
        let call: Value = serde_json::from_slice(&call.body).unwrap_or_default();
        let listing = json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                             "tools": [{"name": "count", "inputSchema": {"type": "object"}}]});
        let (member, value) = match call["method"] == "tools/call" {
            true => ("error", json!({"code": -32602, "message": "bad arguments"})),
            false => ("result", listing),
        };
        reply_json(200, json!({"jsonrpc": "2.0", "id": call["id"], member: value}))
    })
    .await;
    let mcp = |_, plan: SidecarPlan| plan.env("REACH_AGENT_MCP_PATH", "/mcp");
    let fleet = Fleet::start(&[agent.port; 2], mcp).await;
    for _ in 0..12 {
        let call = fleet.callers[0].post("/capabilities/count").json(&json!({}));
        call.answer().await.problem(502, "agent_failed");
    }
    let listed = fleet.callers[0].get("/v1/agents/worker").answer().await.json();
    assert!([0, 1].iter().all(|n| listed["instances"][n]["ejected"].is_null()), "{listed}");
}

#[tokio::test]
async fn calls_that_wait_at_a_draining_replica_go_to_one_that_joins_later() {
    let (busy, fresh) = tokio::join!(Scripted::start(), Agent::echo());
    let fleet = Fleet::start(&[busy.port; 2], with_profile(slots(1, 16))).await;
    let _held = [(); 2].map(|()| tokio::spawn(fleet.post("hold").answer()));
    busy.has_had(2).await;
    let waiting = tokio::spawn(fleet.post("x").answer());
    fleet.has_waiting(1.).await;
    fleet.workers[0].post("/v1/drain").answer().await.ok();
    let joined = fleet.mesh.sidecar("worker").agent(fresh.port).profile(slots(1, 16)).start().await;
    assert_eq!(waiting.await.unwrap().ok().header("agent-reach-instance"), Some(&*joined.instance));
}

#[tokio::test]
async fn a_replica_that_keeps_failing_is_ejected_for_all_callers_until_a_trial_succeeds() {
    let (good, bad) = tokio::join!(Agent::echo(), Agent::echo());
    bad.page("/x", 500, "");
    let fleet = Fleet::start(&[good.port, bad.port], |_, plan| plan).await;
    let mut failed = 0;
    eventually("three calls have failed", async || {
        failed += usize::from(fleet.post("x").answer().await.status == 500);
        failed == 3
    })
    .await;
    let other = &fleet.callers[1];
    eventually("a caller that never called it shows why it is out", async || {
        let table = reach(&["agents", "--url", &other.url("")]).await.ok();
        let row = table.lines().find(|row| row.contains(&fleet.workers[1].instance)).unwrap();
        row.contains(" ejected ") && row.ends_with("its calls fail with 500")
    })
    .await;

    bad.page("/x", 200, "");
    let returned = async || fleet.replica_of(&other.post("/agents/worker/x").answer().await) == 1;
    eventually("it has passed its trial", returned).await;
    eventually("it is listed as before", async || {
        other.get("/v1/agents/worker").answer().await.json()["instances"][1]["ejected"].is_null()
    })
    .await;
}

#[tokio::test]
async fn a_replica_that_answers_429_at_once_loses_its_share() {
    let (good, limited) = tokio::join!(Agent::echo(), Agent::start(|_| async { reply(429, "") }));
    let fleet = Fleet::start(&[good.port, limited.port], |_, plan| plan).await;
    for _ in 0..60 {
        fleet.post("x").answer().await;
    }
    assert!((3..10).contains(&limited.count()), "{}", limited.count());
    eventually("the catalogue says so", async || {
        fleet.post("x").answer().await;
        let listed = fleet.callers[0].get("/v1/agents/worker").answer().await.json();
        listed["instances"][1]["ejected"] == "it refuses calls with 429"
    })
    .await;
}

#[tokio::test]
async fn resends_of_lost_reads_stop_when_the_budget_is_spent() {
    let agent = Agent::start(|_| async { hang_up() }).await;
    let fleet = Fleet::start(&[agent.port], with_profile(reads_and_writes())).await;
    let started = std::time::Instant::now();
    for answer in join_all((0..300).map(|_| fleet.post("look").answer())).await {
        answer.problem(502, "agent_failed");
    }
    let allowed = 100 + 300 / 5 + 10 * (started.elapsed().as_secs() as usize + 1);
    assert!((400..=300 + allowed).contains(&agent.count()), "{}", agent.count());
    assert!(fleet.sum("reach_retries_denied_total", &[]).await > 0.);
}

#[tokio::test]
async fn canaries_together_get_their_share_of_calls_and_of_sessions_which_stay() {
    let agent = Agent::echo().await;
    let canary =
        |n, plan: SidecarPlan| plan.env("REACH_AGENT_CANARY", if n < 2 { "10" } else { "" });
    let fleet = Fleet::start(&[agent.port; 3], canary).await;
    let (mut calls, mut sessions) = (0, 0);
    for n in 0..200 {
        calls += usize::from(fleet.replica_of(&fleet.post("x").answer().await.ok()) < 2);
        let turns = fleet.callers.iter().map(|caller| {
            caller.post("/agents/worker/x").header("agent-reach-session-id", format!("s{n}"))
        });
        let answers = join_all(turns.map(Ask::answer)).await;
        let places: HashSet<_> = answers.iter().map(|answer| fleet.replica_of(answer)).collect();
        assert_eq!(places.len(), 1);
        sessions += usize::from(!places.contains(&2));
    }
    assert!((3..50).contains(&calls) && (3..50).contains(&sessions), "{calls}, {sessions}");
}

#[tokio::test]
async fn a_session_stays_through_a_modest_backlog_and_leaves_a_large_one() {
    let agents: [Agent; 2] = tokio::join!(Agent::echo(), Agent::echo()).into();
    let quick = json!({"agent": {"health": {"interval": "100ms", "stall_after": "30s"}}});
    let ports = [agents[0].port, agents[1].port];
    let fleet = Fleet::start(&ports, |_, plan| plan.settings(quick.clone())).await;
    let turn = async || {
        fleet.replica_of(&fleet.post("x").header("agent-reach-session-id", "s").answer().await.ok())
    };
    let home = turn().await;
    agents[home].page("/health", 200, json!({"backlog": 40}));
    eventually("the caller sees it degraded", async || {
        let listed = fleet.callers[0].get("/v1/agents/worker").answer().await.json();
        listed["instances"][home]["state"] == "degraded"
    })
    .await;
    assert_eq!(turn().await, home);
    agents[home].page("/health", 200, json!({"backlog": 65}));
    eventually("the session moves", async || turn().await != home).await;
}
