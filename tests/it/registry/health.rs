//! What the probes see is published, and moves the traffic.

use super::*;

const ONE_THREAD: &str = "tests/agents/one_thread.py";

/// Quick probes, and no stall on a busy machine.
fn quick_probes() -> Value {
    json!({"agent": {"health": {"interval": "100ms", "stall_after": "30s"}}})
}

/// Two replicas of `worker`, of which the first is watched by the test, and a caller.
struct Replicas {
    subject: Sidecar,
    steady: Sidecar,
    caller: Sidecar,
    etcd: Client,
    _rest: (Agent, Mesh),
}

impl Replicas {
    async fn start(port: u16, settings: Value) -> Self {
        let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
        let subject = mesh.sidecar("worker").agent(port).settings(settings).spawn();
        let steady = mesh.sidecar("worker").agent(agent.port).settings(quick_probes()).spawn();
        let caller = mesh.sidecar("caller").start().await;
        reaches(&caller, "worker", &subject).await;
        reaches(&caller, "worker", &steady).await;
        Self { subject, steady, caller, etcd: mesh.etcd.client().await, _rest: (agent, mesh) }
    }

    async fn loses_its_traffic(&self, state: &str, weight: u32) -> KeyValue {
        let entry = publishes(&self.etcd, &self.subject, state, weight).await;
        reaches_only(&self.caller, &self.steady).await;
        entry
    }

    async fn gets_it_back(&self) -> KeyValue {
        let entry = publishes(&self.etcd, &self.subject, "ready", 100).await;
        reaches(&self.caller, "worker", &self.subject).await;
        entry
    }
}

#[tokio::test]
async fn a_frozen_agent_keeps_its_lease_loses_its_traffic_and_gets_it_back() {
    let agent = PythonAgent::start(ONE_THREAD, &[]).await;
    let lease = Duration::from_secs(8);
    let settings = json!({"registry": {"lease_ttl": format!("{}s", lease.as_secs())}});
    let replicas = Replicas::start(agent.port, settings).await;
    let before = registered(&replicas.etcd, &replicas.subject).await;

    agent.process.signal(Signal::STOP);
    tokio::join!(replicas.loses_its_traffic("degraded", 1), tokio::time::sleep(lease * 5 / 4));
    agent.process.signal(Signal::CONT);
    let after = replicas.gets_it_back().await;
    assert_eq!(
        (after.lease(), after.create_revision()),
        (before.lease(), before.create_revision())
    );
}

#[tokio::test]
async fn a_one_thread_agent_with_a_long_call_is_only_degraded() {
    let (mesh, agent) = (Mesh::start().await, PythonAgent::start(ONE_THREAD, &[]).await);
    let settings = json!({"agent": {"health": {"interval": "50ms"}}});
    let worker = mesh.sidecar("worker").agent(agent.port).settings(settings).start().await;
    let (caller, etcd) = (mesh.sidecar("caller").start().await, mesh.etcd.client().await);
    reaches(&caller, "worker", &worker).await;

    let release = worker.path("release");
    let call = || caller.post("/agents/worker/work").body(release.display().to_string()).answer();
    let long = tokio::spawn(call());
    publishes(&etcd, &worker, "degraded", 1).await;
    // With nothing better, the next call waits its turn, for many more than three probes.
    let next = tokio::spawn(call());
    tokio::time::sleep(Duration::from_secs(1)).await;
    publishes(&etcd, &worker, "degraded", 1).await;
    write_file(&release, "");
    long.await.unwrap().ok();
    next.await.unwrap().ok();
    publishes(&etcd, &worker, "ready", 100).await;
}

#[tokio::test]
async fn errors_backlog_and_pauses_in_the_health_answer_move_the_traffic() {
    let agent = Agent::echo().await;
    let replicas = Replicas::start(agent.port, quick_probes()).await;
    for (status, body, state, weight) in
        [(503, json!({}), "unhealthy", 0), (200, json!({"backlog": 33}), "degraded", 50)]
    {
        agent.page("/health", status, body);
        replicas.loses_its_traffic(state, weight).await;
        agent.page("/health", 200, json!({"backlog": 0, "gc_pause_ms": 2000}));
        replicas.gets_it_back().await;
    }
    agent.page("/health", 200, json!({"gc_pause_ms": 2500}));
    let record = replicas.loses_its_traffic("degraded", 25).await;
    let health = async || entry_under(HEALTH, &replicas.etcd, &replicas.subject).await.unwrap();
    let paused = health().await;
    // Its first write, and one each on entering and leaving `unhealthy`.
    assert_eq!(record.version(), 3);
    assert!(paused.value().len() < 200 && paused.lease() == record.lease());

    // Figures that change no state cause no write.
    for backlog in 1..=5 {
        agent.page("/health", 200, json!({"backlog": backlog}));
        let seen = async || replicas.subject.metrics().await.sum("reach_agent_backlog", &[]);
        eventually("the probe sees it", async || seen().await == f64::from(backlog)).await;
    }
    assert_eq!(registered(&replicas.etcd, &replicas.subject).await.version(), record.version());
    assert_eq!(health().await.version(), paused.version());
}

#[tokio::test]
async fn backlog_and_pauses_in_prometheus_metrics_move_the_traffic() {
    let agent = Agent::echo().await;
    let show = |waiting: u32, pause: u32| {
        let page = format!(
            "vllm:num_requests_waiting{{model_name=\"m\"}} {waiting}.0\n\
             jvm_gc_pause_seconds_count {pause}\n\
             jvm_gc_pause_seconds_sum {pause}\n\
             jvm_gc_pause_seconds_max {pause}\n"
        );
        agent.page("/metrics", 200, page);
    };
    show(0, 0);
    let mut settings = quick_probes();
    settings["agent"]["health"]["metrics_path"] = "/metrics".into();
    settings["agent"]["health"]["backlog_metric"] = "vllm:num_requests_waiting".into();
    let replicas = Replicas::start(agent.port, settings).await;
    show(40, 0);
    replicas.loses_its_traffic("degraded", 50).await;
    show(0, 0);
    replicas.gets_it_back().await;
    show(0, 3);
    replicas.loses_its_traffic("degraded", 25).await;
}

#[tokio::test]
async fn a_long_pause_in_any_runtimes_metrics_is_published() {
    let histogram = &[r#"_bucket{le="2"} 0"#, r#"_bucket{le="+Inf"} 1"#, "_sum 3", "_count 1"][..];
    let runtimes = [
        ("go_gc_duration_seconds", &[r#"{quantile="1"} 3"#, "_sum 3.1", "_count 9"][..]),
        ("jvm_gc_pause_seconds", &["_max 3", "_sum 3.1", "_count 9"]),
        ("jvm_gc_collection_seconds", &[r#"_sum{gc="G1"} 6"#, r#"_count{gc="G1"} 2"#]),
        ("nodejs_gc_duration_seconds", histogram),
        ("dotnet_gc_pause_seconds", histogram),
    ];
    let mesh = Mesh::start().await;
    let etcd = mesh.etcd.client().await;
    let health = json!({"metrics_path": "/metrics", "backlog_metric": "tgi_queue_size"});
    for (metric, lines) in runtimes {
        let agent = Agent::echo().await;
        agent.page("/metrics", 200, "tgi_queue_size 7");
        let plan = mesh.sidecar("worker").agent(agent.port).settings(quick_probes());
        let worker = plan.settings(json!({"agent": {"health": health}})).start().await;
        let is_read = async || worker.status().await["health"]["backlog"] == 7;
        eventually("the first page is read", is_read).await;

        let page: Vec<_> = lines.iter().map(|rest| format!("{metric}{rest}")).collect();
        agent.page("/metrics", 200, page.join("\n"));
        publishes(&etcd, &worker, "degraded", 25).await;
        assert_eq!(worker.status().await["health"]["last_pause_ms"], 3000, "{metric}");
    }
}

/// etcd stands in for a Go agent: it has the usual metrics, and collects garbage on request.
#[tokio::test]
async fn a_real_go_programs_collections_are_seen() {
    let mesh = Mesh::on(Etcd::cluster(1, &["--enable-pprof"]).await);
    let program = &mesh.etcd.members[0];
    let metrics = json!({"agent": {"health": {"metrics_path": "/metrics"}}});
    let sidecar = mesh.sidecar("go").agent(program.port).settings(metrics).start().await;
    eventually("a pause is seen", async || {
        client().get(format!("{}/debug/pprof/heap?gc=1", program.url)).answer().await.ok();
        tokio::time::sleep(Duration::from_millis(200)).await;
        sidecar.status().await["health"]["last_pause_ms"].is_u64()
    })
    .await;
}

#[tokio::test]
async fn an_agent_that_is_away_at_start_up_is_registered_once_it_is_healthy() {
    let (mesh, port) = (Mesh::start().await, free_port());
    let worker = mesh.sidecar("worker").agent(port).settings(quick_probes()).spawn();
    let (caller, etcd) = (mesh.sidecar("caller").start().await, mesh.etcd.client().await);
    worker.process.wait_for_log("cannot connect").await;
    assert!(!worker.is_ready().await);
    caller.get("/agents/worker/work").answer().await.problem(404, "agent_not_found");

    let mut agent = PythonAgent::start_on(port, ONE_THREAD, &[]).await;
    reaches(&caller, "worker", &worker).await;
    agent.process.kill();
    publishes(&etcd, &worker, "unhealthy", 0).await;
    agent.process.respawn();
    reaches(&caller, "worker", &worker).await;
}
