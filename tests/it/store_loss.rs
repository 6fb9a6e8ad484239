//! A Redis that loses its data, in each way and at each moment, and what is no loss.

use etcd_client::{GetOptions, Permission};
use serde_json::{Value, json};

use crate::{console::mesh_when, support::*};

struct Shop {
    mesh: Mesh,
    redis: Redis,
    agent: Agent,
}

impl Shop {
    async fn start(redis: &[&str]) -> Self {
        let (mesh, redis, agent) = tokio::join!(Mesh::start(), Redis::with(redis), Agent::echo());
        Self { mesh, redis, agent }
    }

    fn worker(&self) -> SidecarPlan {
        self.mesh.sidecar("worker").agent(self.agent.port).store(&self.redis)
    }

    fn strict_worker(&self) -> SidecarPlan {
        self.worker().settings(json!({"store": {"on_loss": "refuse"}}))
    }

    async fn tell_redis(&self, command: &str) {
        redis::cmd(command).exec_async(&mut self.redis.connection().await).await.unwrap();
    }

    async fn etcd_has_a_mark(&self) {
        let (mut etcd, all) = (self.mesh.etcd.client().await, GetOptions::new().with_prefix());
        eventually("a mark is in etcd", async || {
            etcd.get("/agent-reach/store/demo/worker/", Some(all.clone())).await.unwrap().count()
                == 1
        })
        .await;
    }
}

async fn send(from: &Sidecar, id: &str) -> Answer {
    from.post("/agents/worker/x").header("idempotency-key", id).answer().await
}

/// With a time-out, since the caller's sidecar would try for several seconds.
async fn assert_refused(from: &Sidecar, id: &str) {
    let call = || from.post("/agents/worker/x").header("idempotency-key", id);
    let refused = eventually_some("the call is refused for the loss", async || {
        let answer = call().header("agent-reach-timeout-ms", 1000).answer().await;
        assert!(answer.status >= 503, "{answer:?}");
        answer.text().contains("lost data").then_some(answer)
    });
    assert_eq!(refused.await.problem(503, "store_unavailable")["delivered"], "no");
}

async fn reports_loss(sidecar: &Sidecar, lost: bool) {
    let gauge = async || sidecar.metrics().await.values("reach_store_lost", &[]);
    eventually("the gauge follows", async || gauge().await == [f64::from(lost)]).await;
}

async fn doctor(sidecar: &Sidecar) -> String {
    reach(&["doctor", "--config", sidecar.path("reach.yaml").to_str().unwrap()]).await.stdout
}

async fn accept(sidecar: &Sidecar) -> String {
    reach(&["accept-loss", "--url", &sidecar.url("")]).await.ok()
}

#[tokio::test]
async fn after_a_flush_no_keyed_call_runs_until_one_replica_accepts_the_loss() {
    let shop = Shop::start(&[]).await;
    let (first, second, caller) = tokio::join!(
        shop.strict_worker().start(),
        shop.strict_worker().start(),
        shop.mesh.sidecar("caller").start()
    );
    let ids: Vec<String> = (0..16).map(|number| format!("pay-{number}")).collect();
    for id in &ids {
        send(&caller, id).await.ok();
    }
    assert_eq!(accept(&first).await, "there is no loss to accept\n");

    shop.tell_redis("FLUSHALL").await;
    futures_util::future::join_all(ids.iter().map(|id| assert_refused(&caller, id))).await;
    assert_eq!(shop.agent.count(), ids.len());
    caller.post("/agents/worker/x").answer().await.ok();
    for worker in [&first, &second] {
        worker.process.wait_for_log("Redis has lost data").await;
        reports_loss(worker, true).await;
    }
    let said = doctor(&second).await;
    assert!(said.contains("FAIL  store") && said.contains("reach accept-loss"), "{said}");
    let (etcd, listen) = (shop.mesh.etcd.urls().join(","), format!("127.0.0.1:{}", free_port()));
    let flags = ["console", "--etcd", &etcd, "--redis", &shop.redis.url(), "--listen", &listen];
    let (_console, url) =
        (Process::spawn("console", reach_command(&flags)), format!("http://{listen}"));
    let tells = |mesh: &Value| mesh["problems"].to_string().contains("lost data of demo/worker");
    mesh_when(&url, "the console tells of it", tells).await;

    caller.post("/v1/store/accept-loss").answer().await.problem(400, "bad_request");
    assert!(accept(&first).await.starts_with("accepted the loss that was noticed at 20"));
    let is_audited =
        |line: &str| line.contains(r#""accept_loss""#) && line.contains(r#""accepted""#);
    eventually("it is audited", async || first.process.stdout().lines().any(is_audited)).await;
    mesh_when(&url, "the console is calm", |mesh| mesh["problems"] == json!([])).await;
    first.process.kill();
    send(&second, "after").await.ok();
    reports_loss(&second, false).await;

    // An acceptance is for one loss.
    shop.tell_redis("FLUSHALL").await;
    assert_refused(&second, "after").await;
}

#[tokio::test]
async fn by_default_a_restart_without_persistence_is_reported_unasked_and_calls_go_on() {
    let mut shop = Shop::start(&[]).await;
    let worker = shop.worker().start().await;
    send(&worker, "before").await.ok();
    shop.redis.restart().await;
    reports_loss(&worker, true).await;
    worker.process.wait_for_log("may run twice").await;
    send(&worker, "after").await.ok();
    assert_eq!(send(&worker, "after").await.header("agent-reach-replayed"), Some("true"));
    let said = doctor(&worker).await;
    assert!(said.contains("WARN  store") && said.contains("Redis has lost data"), "{said}");
    accept(&worker).await;
    reports_loss(&worker, false).await;
}

#[tokio::test]
async fn a_backup_that_lacks_one_record_is_a_loss() {
    let mut shop = Shop::start(&[]).await;
    let worker = shop.strict_worker().start().await;
    send(&worker, "saved").await.ok();
    shop.tell_redis("SAVE").await;
    send(&worker, "unsaved").await.ok();
    shop.redis.restart().await;
    assert_refused(&worker, "unsaved").await;
    accept(&worker).await;
    assert_eq!(send(&worker, "saved").await.header("agent-reach-replayed"), Some("true"));
    assert_eq!(shop.agent.count(), 2);
}

#[tokio::test]
async fn restarts_are_no_loss_but_one_that_no_sidecar_lived_through_is_found_in_etcd() {
    let mut shop = Shop::start(&["--appendonly", "yes", "--appendfsync", "always"]).await;
    let stop = async |worker: &Sidecar| {
        worker.process.signal(Signal::TERM);
        worker.process.exited().await;
    };
    let plan = |shop: &Shop| shop.strict_worker().settings(json!({"drain": {"grace": "1ms"}}));
    let worker = plan(&shop).start().await;
    send(&worker, "m").await.ok();
    shop.etcd_has_a_mark().await;
    stop(&worker).await;
    shop.redis.restart().await;
    let worker = plan(&shop).start().await;
    assert_eq!(send(&worker, "m").await.ok().header("agent-reach-replayed"), Some("true"));
    let said = doctor(&worker).await;
    assert!(
        said.contains("ok    store") && said.contains("Not checked: that Redis's disk"),
        "{said}"
    );

    stop(&worker).await;
    shop.tell_redis("FLUSHALL").await;
    let worker = plan(&shop).start().await;
    assert_refused(&worker, "m").await;
    // Nor does one more restart pass for an acceptance.
    stop(&worker).await;
    assert!(doctor(&worker).await.contains("Redis has lost data"));
    assert_refused(&plan(&shop).start().await, "m").await;
    assert_eq!(shop.agent.count(), 1);
}

/// Its logins have the rights that were enough before losses were noticed.
#[tokio::test]
async fn a_new_replica_that_may_not_read_marks_learns_of_a_loss_from_a_frozen_ones_record() {
    let (etcd, redis, agent) = tokio::join!(
        Etcd::cluster(1, &["--bcrypt-cost=4"]),
        Redis::with(&["--appendonly", "yes"]),
        Agent::echo()
    );
    let mut admin = etcd.client().await;
    admin.role_add("worker").await.unwrap();
    let registry = Permission::read_write("/agent-reach/registry/").with_prefix();
    admin.role_grant_permission("worker", registry).await.unwrap();
    for user in ["root", "worker"] {
        admin.user_add(user, "secret", None).await.unwrap();
        admin.user_grant_role(user, user).await.unwrap();
    }
    admin.auth_enable().await.unwrap();
    let rights = "SETUSER worker on >secret ~agent-reach:{demo/worker}:* +eval +evalsha +wait +info \
        +ping +select +get +set +del +exists +incr +pexpire +rpush +ltrim +lrange +zadd +zcard +zrem \
        +zrangebyscore +zremrangebyrank";
    let mut grant = redis::cmd("ACL");
    grant.arg(rights.split(' ').collect::<Vec<_>>());
    grant.exec_async(&mut redis.connection().await).await.unwrap();
    let login = etcd_client::ConnectOptions::new().with_user("root", "secret");
    let mut admin = etcd_client::Client::connect(etcd.urls(), Some(login)).await.unwrap();

    let shop = Shop { mesh: Mesh::on(etcd), redis, agent };
    let login = json!({"user": "worker", "password_file": "password"});
    let settings = json!({"registry": login, "store": login});
    let plan = || shop.strict_worker().file("password", "secret").settings(settings.clone());
    let old = plan().settings(json!({"registry": {"lease_ttl": "60s"}})).start().await;
    send(&old, "m").await.ok();
    let said = doctor(&old).await;
    assert!(said.contains("may not run CONFIG GET") && said.contains("may not read"), "{said}");
    eventually("its record names the epoch", async || {
        let key = format!("/agent-reach/registry/demo/worker/{}", old.instance);
        admin.get(key, None).await.unwrap().kvs()[0].value_str().unwrap().contains("store_epoch")
    })
    .await;

    old.process.signal(Signal::STOP);
    shop.tell_redis("FLUSHALL").await;
    let new = plan().start().await;
    new.process.wait_for_log("Redis has lost data").await;
    accept(&new).await;
    // The one that slept through it all does not raise the same loss again.
    old.process.signal(Signal::CONT);
    assert_eq!(accept(&old).await, "there is no loss to accept\n");
}
