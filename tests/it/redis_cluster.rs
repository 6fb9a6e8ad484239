//! Keyed calls on a real Redis Cluster, while a slot moves and a primary dies.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    sync::Arc,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{console::mesh_when, support::*};

/// Callers that each send one keyed call after another.
const SENDERS: usize = 4;

/// Two replicas of `demo/worker`, which would refuse keyed calls if they noticed a loss.
struct Bank {
    caller: Sidecar,
    workers: [Sidecar; 2],
    /// How often each call has run, by its path.
    runs: Arc<Mutex<BTreeMap<String, u32>>>,
    _agent: Agent,
}

impl Bank {
    async fn start(mesh: &Mesh, url: &str) -> Self {
        let runs = Arc::<Mutex<BTreeMap<String, u32>>>::default();
        let ledger = runs.clone();
        let agent = Agent::start(move |call: Call| {
            *ledger.lock().entry(call.uri.path().to_owned()).or_default() += 1;
            async { reply(200, "paid") }
        });
        let agent = agent.await;
        let store = json!({"store": {"redis": url, "on_loss": "refuse"}});
        let worker = || mesh.sidecar("worker").agent(agent.port).settings(store.clone()).start();
        let (first, second, caller) =
            tokio::join!(worker(), worker(), mesh.sidecar("caller").start());
        Self { caller, workers: [first, second], runs, _agent: agent }
    }

    async fn send(&self, id: &str) -> Answer {
        let call = self.caller.post(&format!("/agents/worker/{id}")).header("idempotency-key", id);
        call.header("agent-reach-timeout-ms", 3000).answer().await
    }

    /// Resends until the call is answered. Only an outcome that the store never got ends otherwise.
    async fn pay(&self, id: &str) -> bool {
        let ended = |answer: &Answer| answer.status == 200 || answer.status == 409;
        let answer = async || Some(self.send(id).await).filter(ended);
        eventually_some("the call is answered", answer).await.status == 200
    }
}

#[tokio::test]
async fn no_keyed_call_runs_twice_through_a_slot_migration_and_a_failover() {
    let (mesh, cluster) = tokio::join!(Mesh::start(), RedisCluster::start(true, None));
    let (slot, source) = cluster.home("demo/worker").await;
    let (target, bystander) = ((source + 1) % 3, (source + 2) % 3);
    // The only node that the sidecars are told of does not serve them at first, and later dies.
    let bank = Bank::start(&mesh, &cluster.urls[target]).await;

    let (ended, stop) = (RefCell::new(Vec::new()), Cell::new(false));
    let sender = async |sender: usize| {
        for number in (0..).take_while(|_| !stop.get()) {
            let id = format!("pay-{sender}-{number}");
            tokio::join!(bank.pay(&id), bank.pay(&id));
            bank.pay(&format!("pay-{sender}-{}", number / 2)).await;
            ended.borrow_mut().push(id);
        }
    };
    let more_calls_end = async || {
        let goal = ended.borrow().len() + 5 * SENDERS;
        eventually("keyed calls are answered", async || ended.borrow().len() >= goal).await;
    };
    let faults = async {
        more_calls_end().await;
        let (from, to) = (cluster.id(source).await, cluster.id(target).await);
        cluster.run(target, &format!("CLUSTER SETSLOT {slot} IMPORTING {from}")).await;
        cluster.run(source, &format!("CLUSTER SETSLOT {slot} MIGRATING {to}")).await;
        let move_keys = async |count: usize| {
            let list = format!("CLUSTER GETKEYSINSLOT {slot} {count}");
            let keys: Vec<String> = cluster.ask(source, &list).await;
            let port = cluster.nodes[target].port;
            let migrate = format!("MIGRATE 127.0.0.1 {port}  0 60000 KEYS {}", keys.join(" "));
            cluster.run(source, &migrate).await;
        };
        // With its keys on two nodes, neither can say that a call is new.
        move_keys(20).await;
        let refused = bank.send("during").await;
        let never = !bank.runs.lock().contains_key("/during");
        assert!(refused.status >= 503 && never, "{refused:?}");
        move_keys(1_000_000).await;
        for node in [target, source, bystander] {
            cluster.run(node, &format!("CLUSTER SETSLOT {slot} NODE {to}")).await;
        }
        assert!(bank.pay("during").await);
        more_calls_end().await;

        cluster.nodes[target].process.kill();
        let role = async || cluster.ask::<String>(target + 3, "INFO replication").await;
        eventually("the replica is promoted", async || role().await.contains("role:master")).await;
        more_calls_end().await;
        stop.set(true);
    };
    tokio::join!(join_all((0..SENDERS).map(sender)), faults);

    for id in ended.take() {
        let replayed = async || bank.send(&id).await.header("agent-reach-replayed").is_some();
        eventually("every call's answer is kept", replayed).await;
    }
    let runs = bank.runs.lock().clone();
    assert!(runs.len() >= 15 * SENDERS && runs.values().all(|runs| *runs == 1), "{runs:?}");
    println!("{} keyed calls ran, each once", runs.len());
    for worker in &bank.workers {
        assert_eq!(worker.metrics().await.values("reach_store_lost", &[]), [0.]);
    }
}

#[tokio::test]
async fn a_call_waits_for_the_replica_of_its_slot() {
    let (mesh, cluster) = tokio::join!(Mesh::start(), RedisCluster::start(true, None));
    let (_, home) = cluster.home("demo/worker").await;
    let bank = Bank::start(&mesh, &cluster.urls[0]).await;
    assert!(bank.pay("before").await);
    let replica = &cluster.nodes[home + 3].process;
    replica.signal(Signal::STOP);
    let refused = bank.send("during").await;
    assert!(refused.status >= 503 && bank.runs.lock().len() == 1, "{refused:?}");
    replica.signal(Signal::CONT);
    eventually("the same id runs", async || bank.send("during").await.status == 200).await;
    assert_eq!(bank.runs.lock()["/during"], 1);
}

#[tokio::test]
async fn the_console_reads_every_primary_and_doctor_tries_the_login_on_every_node() {
    let (mesh, cluster, agent) =
        tokio::join!(Mesh::start(), RedisCluster::start(false, None), Agent::echo());
    let mut callers = BTreeMap::new();
    for name in (0..20).map(|number| format!("demo/caller-{number}")) {
        callers.insert(cluster.home(&name).await.1, name);
    }
    assert_eq!(callers.len(), 3);
    let store = json!({"store": {"redis": cluster.urls[0], "edge_interval": "200ms"}});
    let plan = |name: &str| mesh.sidecar(name).settings(store.clone());
    let _worker = plan("worker").agent(agent.port).start().await;
    let callers = join_all(callers.values().map(|name| plan(name).start())).await;
    for caller in &callers {
        caller.post("/agents/worker/x").answer().await.ok();
    }
    let (etcd, listen) = (mesh.etcd.urls().join(","), format!("127.0.0.1:{}", free_port()));
    let flags = ["console", "--etcd", &etcd, "--redis", &cluster.urls[1], "--listen", &listen];
    let _console = Process::spawn("console", reach_command(&flags));
    let sees_all = |mesh: &Value| mesh["total"]["calls"] == 3 && mesh["problems"] == json!([]);
    mesh_when(&format!("http://{listen}"), "it finds every caller", sees_all).await;

    // First a login that may not list the nodes, then one that a node lacks.
    let (_, home) = cluster.home("demo/own").await;
    cluster.run(home, "ACL SETUSER own on >secret ~* +@all -cluster").await;
    let login = json!({"redis": cluster.urls[home], "user": "own", "password_file": "password"});
    let own = mesh.sidecar("own").agent(agent.port).file("password", "secret");
    let own = own.settings(json!({"store": login})).start().await;
    own.post("/agents/own/x").header("idempotency-key", "m").answer().await.ok();
    let examine = async || reach(&["doctor", "--url", &own.url("")]).await.stdout;
    let said = examine().await;
    assert!(said.contains("WARN  store") && said.contains("may not run CLUSTER NODES"), "{said}");
    cluster.run(home, "ACL SETUSER own +cluster|nodes").await;
    let (said, lacking) = (examine().await, cluster.nodes[(home + 1) % 3].port);
    assert!(said.contains(&format!("cannot connect to Redis at 127.0.0.1:{lacking}")), "{said}");
}

/// Redis would start a script whose keys all exist, and break it off between a delete and a write.
#[tokio::test]
async fn an_outcome_that_comes_while_the_slot_moves_leaves_the_record_whole() {
    let (mesh, cluster, agent) =
        tokio::join!(Mesh::start(), RedisCluster::start(false, None), Scripted::start());
    let (slot, home) = cluster.home("demo/worker").await;
    let store = json!({"store": {"redis": cluster.urls[0]}});
    let worker = mesh.sidecar("worker").agent(agent.port).settings(store).start().await;
    let send = || worker.post("/agents/worker/hold/reset").header("idempotency-key", "m").answer();
    let begin_to_move = async {
        agent.has_had(1).await;
        let to = cluster.id((home + 1) % 3).await;
        cluster.run(home, &format!("CLUSTER SETSLOT {slot} MIGRATING {to}")).await;
        agent.release();
    };
    tokio::join!(send(), begin_to_move);
    assert_eq!(cluster.ask::<Vec<String>>(home, "KEYS *:claim:*").await.len(), 1);
    cluster.run(home, &format!("CLUSTER SETSLOT {slot} STABLE")).await;
    send().await.problem(409, "outcome_unknown");
    assert_eq!(agent.count(), 1);
}
