//! Moving, restoring and changing the passwords of real stores, under keyed calls.

mod moves;
mod passwords;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;

/// An etcd and a Redis of the user's, whose logins are in the Secrets `NAME-etcd` and `NAME-redis`.
struct Own {
    etcd: Etcd,
    redis: Redis,
    flags: Vec<String>,
}

impl Own {
    async fn start(cluster: &Cluster, name: &str) -> Self {
        let etcd = Etcd::cluster(1, &["--bcrypt-cost=4"]).await;
        let mut admin = etcd.client().await;
        admin.user_add("root", name, None).await.unwrap();
        admin.user_grant_role("root", "root").await.unwrap();
        admin.auth_enable().await.unwrap();
        let redis = Redis::with(&["--requirepass", name]).await;
        for (store, user) in [("etcd", "root"), ("redis", "default")] {
            let login = json!({"username": user, "password": name});
            cluster.api.put_secret(&format!("{name}-{store}"), login);
        }
        let flags = vec![
            format!("--etcd={}", etcd.urls()[0]),
            format!("--etcd-secret={name}-etcd"),
            format!("--redis={}", redis.url()),
            format!("--redis-secret={name}-redis"),
        ];
        Self { etcd, redis, flags }
    }

    fn flags(&self) -> Vec<&str> {
        self.flags.iter().map(String::as_str).collect()
    }

    fn settings(&self) -> Value {
        json!({"registry": {"etcd": self.etcd.urls()}, "store": {"redis": self.redis.url()}})
    }

    async fn etcd_as(&self, password: &str) -> etcd_client::Client {
        let login = etcd_client::ConnectOptions::new().with_user("root", password);
        etcd_client::Client::connect(self.etcd.urls(), Some(login)).await.unwrap()
    }

    fn stores(&self, cluster: &Cluster, args: &[&str]) -> Command {
        cluster.reach(&[&["stores"], &self.flags()[..], args].concat())
    }
}

async fn ask<T: redis::FromRedisValue>(port: u16, login: &str, words: &str) -> Option<T> {
    let client = redis::Client::open(format!("redis://{login}@127.0.0.1:{port}")).unwrap();
    let patient = redis::AsyncConnectionConfig::new()
        .set_connection_timeout(Some(PATIENCE))
        .set_response_timeout(Some(PATIENCE));
    let mut connection =
        client.get_multiplexed_async_connection_with_config(&patient).await.ok()?;
    let mut command = redis::Cmd::new();
    command.arg(words.split(' ').collect::<Vec<_>>()).query_async(&mut connection).await.ok()
}

/// A worker, and a caller that counts its keys.
struct Payer {
    agent: Agent,
    worker: Sidecar,
    caller: Sidecar,
    keys: AtomicUsize,
}

impl Payer {
    async fn start(cluster: &Cluster, control: &Control, settings: Value) -> Self {
        let agent = Agent::echo().await;
        let plan = |id| cluster.sidecar(id, control).settings(settings.clone());
        let (worker, caller) =
            (plan("worker").agent(agent.port).start().await, plan("caller").start().await);
        cluster.api.add_pods(&[&worker, &caller]);
        let payer = Self { agent, worker, caller, keys: 0.into() };
        payer.pay().await;
        payer
    }

    async fn send(&self, key: usize) -> Answer {
        self.caller.post(CALL).header("idempotency-key", key).answer().await
    }

    async fn pay(&self) {
        self.send(self.keys.fetch_add(1, Relaxed)).await.ok();
    }

    /// No call may fail meanwhile.
    async fn during(&self, command: Command) -> Outcome {
        let (done, outcome) = (tokio::sync::SetOnce::new(), run(command));
        let lane = async || {
            while !done.initialized() {
                self.pay().await;
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        };
        let _ = tokio::join!(lane(), lane(), async { done.set(outcome.await).is_ok() });
        done.into_inner().unwrap()
    }

    async fn assert_each_ran_once(&self) {
        let keys = self.keys.load(Relaxed);
        for key in 0..keys {
            eventually("its answer is kept", async || self.send(key).await.status == 200).await;
        }
        assert_eq!(self.agent.count(), keys);
    }
}

#[tokio::test]
async fn a_restore_brings_back_what_was_lost_and_sets_nothing_back() {
    let cluster = Cluster::start().await;
    let own = Own::start(&cluster, "own").await;
    let control = cluster.control(&own.flags()).await;
    let payer = Payer::start(&cluster, &control, own.settings()).await;
    let redis = async |words| ask::<redis::Value>(own.redis.port, ":own", words).await.unwrap();
    redis("SET agent-reach:{a/b}:text old").await;
    redis("RPUSH agent-reach:{a/b}:list x y x").await;
    redis("ZADD agent-reach:{a/b}:ranks 1.5 x 1798520000123 y").await;
    redis("PEXPIRE agent-reach:{a/b}:ranks 900000").await;
    let contents = async || {
        let list = redis("LRANGE agent-reach:{a/b}:list 0 -1").await;
        (list, redis("ZRANGE agent-reach:{a/b}:ranks 0 -1 WITHSCORES").await)
    };
    let before = contents().await;
    let (worker, caller) = (payer.worker.url(""), payer.caller.url(""));
    reach(&["restrict", "worker", "demo/other", "--deny", "--for=10m", "--url", &worker])
        .await
        .ok();
    reach(&["stop", "3f2b8c1e-5a47-4d09-9b6e-0c8d7e41a2f5", "--url", &caller]).await.ok();
    let mut etcd = own.etcd_as("own").await;
    let stops = "/agent-reach/stops/";
    let leased = [("/agent-reach/store/demo/worker/restrictions/", 606), (stops, 3600)];
    let backup = run(own.stores(&cluster, &["backup"])).await.ok();

    for (prefix, _) in leased {
        etcd.delete(prefix, Some(etcd_client::DeleteOptions::new().with_prefix())).await.unwrap();
    }
    redis("FLUSHALL").await;
    redis("SET agent-reach:{a/b}:text new").await;
    let restore = async |backup: &str| {
        let file = write_file(cluster.dir.path().join("backup"), backup);
        let reach = own.stores(&cluster, &["restore"]);
        let mut shell = command("sh", &["-c", "exec \"$@\" < \"$0\""]);
        shell.arg(file).arg(reach.get_program()).args(reach.get_args());
        shell.env("KUBECONFIG", cluster.dir.path().join("kubeconfig"));
        shell.env_remove("KUBERNETES_SERVICE_HOST");
        run(shell).await
    };
    assert!(restore("{}").await.failed().contains("line 1 is not that of a backup"));
    let (cut, _) = backup.trim_end().rsplit_once('\n').unwrap();
    assert!(restore(cut).await.failed().contains("not whole"));
    restore(&backup).await.ok();

    let all = Some(etcd_client::GetOptions::new().with_prefix());
    for (prefix, life) in leased {
        let lease = etcd.get(prefix, all.clone()).await.unwrap().kvs()[0].lease();
        let left = etcd.lease_time_to_live(lease, None).await.unwrap().ttl();
        assert!((life / 2..=life).contains(&left), "{prefix} {left}");
    }
    let listed = async || reach(&["restrict", "worker", "--url", &worker]).await.ok();
    eventually("the restriction holds", async || listed().await.contains("demo/other")).await;
    let expired = json!({"etcd": {"key": format!("{stops}over"), "value": "", "expires_ms": 1}});
    let said = restore(&format!("{{\"format\":1}}\n{expired}\n{{\"end\":1}}\n")).await.ok();
    assert!(said.contains("added 0 of 1"), "{said}");
    assert_eq!(contents().await, before);
    assert_eq!(redis("GET agent-reach:{a/b}:text").await, redis::Value::BulkString(b"new".into()));
    let life = redis("PTTL agent-reach:{a/b}:ranks").await;
    assert!(matches!(life, redis::Value::Int(1..=900_000)), "{life:?}");
    payer.assert_each_ran_once().await;
}

#[tokio::test]
async fn the_gate_opens_only_to_an_etcd_that_refuses_strangers() {
    let (etcd, port) = (Etcd::start().await, free_port());
    let member = &etcd.members[0];
    member.process.signal(Signal::STOP);
    let flags = [("listen", port), ("to", member.port), ("plain", member.port)];
    let mut gate = reach_command(&["stores", "gate"]);
    gate.args(flags.map(|(flag, port)| format!("--{flag}=127.0.0.1:{port}")));
    let gate = Process::spawn("gate", gate);
    assert!(tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_err());
    member.process.signal(Signal::CONT);
    gate.wait_for_port(port).await;
    let through = etcd_client::Client::connect([format!("http://127.0.0.1:{port}")], None).await;
    let refusal = through.unwrap().put("/x", "y", None).await.unwrap_err().to_string();
    assert!(refusal.contains("user name is empty"), "{refusal}");
}

#[tokio::test]
async fn the_trust_domain_cannot_change() {
    let cluster = Cluster::start().await;
    let _first = cluster.control(&[]).await;
    let second = cluster.spawn_control(&["--trust-domain=other.example"]);
    assert!(!second.process.exited().await.success());
    assert!(second.process.logs().contains("trust domain is cluster.local and cannot change"));
}
