//! Moving the stores.

use super::*;

#[tokio::test]
async fn both_stores_move_under_keyed_calls_and_none_fails_or_runs_twice() {
    let cluster = Cluster::start().await;
    let (old, new) = tokio::join!(Own::start(&cluster, "old"), Own::start(&cluster, "new"));
    let control = cluster.control(&old.flags()).await;
    let payer = Payer::start(&cluster, &control, old.settings()).await;

    let move_to =
        |to: &str, more: &[&str]| old.stores(&cluster, &[&["move", "redis", to], more].concat());
    let alias = format!("redis://localhost:{}", old.redis.port);
    let itself = run(move_to(&alias, &["--secret=old-redis", "--overwrite"])).await.failed();
    assert!(itself.contains("by another name"), "{itself}");
    ask::<()>(new.redis.port, ":new", "SET agent-reach:{a/b}:left 1").await.unwrap();
    let occupied = run(move_to(&new.redis.url(), &["--secret=new-redis"])).await.failed();
    assert!(occupied.contains("add --overwrite"), "{occupied}");

    let redis = move_to(&new.redis.url(), &["--secret=new-redis", "--overwrite"]);
    assert!(payer.during(redis).await.ok().contains("confirmed by 2 of 2"));
    assert_eq!(ask(new.redis.port, ":new", "EXISTS agent-reach:{a/b}:left").await, Some(0));
    let etcd = old.stores(&cluster, &["move", "etcd", &new.etcd.urls()[0], "--secret=new-etcd"]);
    payer.during(etcd).await.ok();
    old.redis.process.kill();
    old.etcd.members[0].process.kill();
    payer.assert_each_ran_once().await;
    assert_eq!(payer.worker.metrics().await.sum("reach_store_lost", &[]), 0.);

    // A pod that is made later names the new stores. It is found, and shares the records.
    let later = cluster.control(&new.flags()).await;
    let plan = cluster.sidecar("worker", &later).settings(new.settings());
    let _second = plan.agent(payer.agent.port).start().await;
    let mut etcd = new.etcd_as("new").await;
    let all = Some(etcd_client::GetOptions::new().with_prefix());
    let records = etcd.get("/agent-reach/registry/demo/worker/", all).await.unwrap();
    let id = |json| serde_json::from_slice::<Value>(json).unwrap()["store_id"].to_string();
    let ids: Vec<_> = records.kvs().iter().map(|record| id(record.value())).collect();
    assert!(ids.len() == 2 && ids[0] == ids[1] && ids[0] != "null", "{ids:?}");
    payer.worker.process.kill();
    payer.assert_each_ran_once().await;
}

/// A mesh on the old stores, with new ones to move to.
struct Moving {
    payer: Payer,
    _control: Control,
    old: Own,
    new: Own,
    cluster: Cluster,
}

impl Moving {
    async fn start() -> Self {
        let cluster = Cluster::start().await;
        let (old, new) = tokio::join!(Own::start(&cluster, "old"), Own::start(&cluster, "new"));
        let control = cluster.control(&old.flags()).await;
        let payer = Payer::start(&cluster, &control, old.settings()).await;
        Self { payer, _control: control, old, new, cluster }
    }

    fn command(&self, store: &str, flags: &[&str]) -> Command {
        let to =
            if store == "etcd" { self.new.etcd.urls().remove(0) } else { self.new.redis.url() };
        let secret = format!("--secret=new-{store}");
        self.old.stores(&self.cluster, &[&["move", store, &to, &secret], flags].concat())
    }

    /// Whether no move holds the lock, or keeps the agents out.
    fn is_free(&self) -> bool {
        let trust = self.cluster.api.entry("agent-reach-identity", "identity.json");
        let moves = serde_json::from_str::<Value>(&trust).unwrap()["moves"].take();
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        moves["lock"]["until"].as_u64() <= Some(now) && moves["redis_closed_until"].is_null()
    }

    async fn until(&self, step: &str, command: Command) -> Process {
        let mover = Process::spawn("move", command);
        mover.wait_until(step, async || mover.stdout().contains(step)).await;
        mover
    }
}

#[tokio::test]
async fn one_move_runs_at_a_time_and_one_that_wakes_without_its_lock_sets_nothing_back() {
    let mesh = Moving::start().await;
    let redis = || mesh.command("redis", &["--overwrite"]);
    let first = mesh.until("2/3 copy", redis()).await;
    first.signal(Signal::STOP);
    let size = async || ask::<u32>(mesh.new.redis.port, ":new", "DBSIZE").await.unwrap();
    let copied = size().await;
    let others = tokio::join!(run(redis()), run(mesh.command("etcd", &[])));
    for refusal in [others.0.failed(), others.1.failed()] {
        assert!(refusal.contains("another move is under way"), "{refusal}");
    }
    assert!(copied > 0 && size().await == copied);

    // The first has yet to copy this change.
    let set = "SET agent-reach:{a/b}:text";
    ask::<()>(mesh.old.redis.port, ":old", &format!("{set} old")).await.unwrap();
    eventually("its lock runs out", async || mesh.is_free()).await;
    run(redis()).await.ok();
    ask::<()>(mesh.new.redis.port, ":new", &format!("{set} new")).await.unwrap();
    mesh.payer.pay().await;
    first.signal(Signal::CONT);
    assert!(!first.exited().await.success() && first.logs().contains("has lost its lock"));
    let text = ask::<String>(mesh.new.redis.port, ":new", "GET agent-reach:{a/b}:text").await;
    assert_eq!(text.unwrap(), "new");
    mesh.payer.assert_each_ran_once().await;
}

#[tokio::test]
async fn a_switch_that_arrives_after_the_agents_are_back_is_refused() {
    let mesh = Moving::start().await;
    let stall = mesh.cluster.api.switch.lock().await;
    let mover = mesh.until("2/3 copy", mesh.command("redis", &[])).await;
    let is_shut_out = async || {
        let users = ask::<Vec<String>>(mesh.old.redis.port, ":old", "ACL LIST").await.unwrap();
        users.iter().any(|user| user.contains("demo/worker off"))
    };
    eventually("the agents are shut out", is_shut_out).await;
    eventually("they are let back in", async || !is_shut_out().await).await;
    mesh.payer.pay().await;
    drop(stall);
    assert!(!mover.exited().await.success() && mover.logs().contains("came too late"));
    eventually("it has left nothing closed", async || mesh.is_free()).await;
    run(mesh.command("redis", &["--overwrite"])).await.ok();
    mesh.payer.assert_each_ran_once().await;
}

#[tokio::test]
async fn a_move_of_etcd_takes_the_latest_restrictions_along() {
    let mesh = Moving::start().await;
    let (mut old, mut new) = (mesh.old.etcd_as("old").await, mesh.new.etcd_as("new").await);
    let key = |caller: &str| format!("/agent-reach/store/a/b/restrictions/c/{caller}");
    let put = async |etcd: &mut etcd_client::Client, caller: &str, value: &str| {
        let lease = etcd.lease_grant(900, None).await.unwrap().id();
        let leased = etcd_client::PutOptions::new().with_lease(lease);
        etcd.put(key(caller), value, Some(leased)).await.unwrap();
    };
    put(&mut new, "left-over", "old").await;
    for caller in ["early", "lifted", "newer"] {
        put(&mut old, caller, "old").await;
    }
    // So that the move cannot end before these writes.
    let mover = mesh.until("3/3 switch", mesh.command("etcd", &[])).await;
    mover.signal(Signal::STOP);
    old.delete(key("lifted"), None).await.unwrap();
    put(&mut old, "late", "old").await;
    put(&mut old, "newer", "old").await;
    put(&mut new, "newer", "new").await;
    mover.signal(Signal::CONT);
    assert!(mover.exited().await.success());

    let all = new.get(key(""), Some(etcd_client::GetOptions::new().with_prefix())).await.unwrap();
    let pair = |it: &etcd_client::KeyValue| (it.key().to_vec(), it.value().to_vec());
    let wanted = [("early", "old"), ("late", "old"), ("newer", "new")];
    let wanted = wanted.map(|(caller, value)| (key(caller).into_bytes(), Vec::from(value)));
    assert_eq!(Vec::from_iter(all.kvs().iter().map(pair)), wanted);
}

#[tokio::test]
async fn stores_that_are_lost_are_abandoned_and_the_loss_is_noticed() {
    let mesh = Moving::start().await;
    mesh.old.redis.process.kill();
    mesh.old.etcd.members[0].process.kill();
    for store in ["redis", "etcd"] {
        let said = run(mesh.command(store, &["--abandon"])).await.ok();
        assert!(said.contains("confirmed by 2 of 2") && !said.contains("2/3 copy"), "{said}");
    }
    let mut etcd = mesh.new.etcd_as("new").await;
    eventually("the worker registers again", async || {
        let all = Some(etcd_client::GetOptions::new().with_prefix());
        etcd.get("/agent-reach/registry/demo/worker/", all).await.unwrap().count() == 1
    })
    .await;
    eventually("keyed calls run", async || mesh.payer.send(1).await.status == 200).await;
    assert_eq!(mesh.payer.worker.metrics().await.sum("reach_store_lost", &[]), 1.);
}

#[tokio::test]
async fn a_move_that_dies_halfway_lets_the_agents_back_in() {
    let cluster = Cluster::start().await;
    let own = Own::start(&cluster, "own").await;
    let control = cluster.control(&own.flags()).await;
    let payer = Payer::start(&cluster, &control, own.settings()).await;

    let stored = cluster.api.entry("agent-reach-identity", "identity.json");
    let mut trust: Value = serde_json::from_str(&stored).unwrap();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    trust["moves"]["redis_closed_until"] = (now + 5).into();
    ask::<()>(own.redis.port, ":own", "ACL SETUSER agent-reach:demo/worker off -@all")
        .await
        .unwrap();
    cluster.api.put_secret("agent-reach-identity", json!({"identity.json": trust.to_string()}));
    eventually("keyed calls run", async || payer.send(1).await.status == 200).await;
    assert_eq!(payer.agent.count(), 2);
}
