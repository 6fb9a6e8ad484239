//! Changing the stores' passwords.

use super::*;

#[tokio::test]
async fn agents_passwords_are_rotated_under_keyed_calls_and_the_old_ones_end() {
    let cluster = Cluster::start().await;
    let own = Own::start(&cluster, "own").await;
    let mut control = cluster.control(&own.flags()).await;
    let idle = cluster.grant(&control, "demo/idle").await.0;
    // So that it wants no account for that agent.
    control.process.respawn();
    cluster.serves(&control).await;
    let payer = Payer::start(&cluster, &control, own.settings()).await;
    let works = async |grant: &Value| {
        let user = text(&grant["redis"]["user"]).replace(':', "%3A").replace('/', "%2F");
        let login = format!("{user}:{}", text(&grant["redis"]["password"]));
        let etcd = etcd_client::ConnectOptions::new()
            .with_user(text(&grant["etcd"]["user"]), text(&grant["etcd"]["password"]));
        let etcd = etcd_client::Client::connect(own.etcd.urls(), Some(etcd)).await;
        [ask::<()>(own.redis.port, &login, "PING").await.is_some(), etcd.is_ok()]
    };
    let before = cluster.grant(&control, "demo/worker").await.0;
    assert_eq!([works(&before).await, works(&idle).await], [[true; 2]; 2]);

    payer.during(cluster.reach(&["rotate", "passwords"])).await.ok();
    for old in [&before, &idle] {
        eventually("the old ones are refused", async || works(old).await == [false; 2]).await;
    }
    ask::<u32>(own.redis.port, ":own", "CLIENT KILL USER agent-reach:demo/worker").await.unwrap();
    payer.pay().await;
    payer.assert_each_ran_once().await;
}

#[tokio::test]
async fn sentinels_with_a_password_work_and_changed_passwords_are_picked_up() {
    let cluster = Cluster::start().await;
    let (own, port, metrics) = (Own::start(&cluster, "own").await, free_port(), free_port());
    let config = format!(
        "bind 127.0.0.1\nport {port}\nrequirepass boss\nuser ask on >first +sentinel|master +sentinel|replicas\n\
         sentinel monitor mymaster 127.0.0.1 {} 1\nsentinel auth-pass mymaster own\n",
        own.redis.port
    );
    let file = write_file(cluster.dir.path().join("sentinel.conf"), config);
    let server = command("redis-server", &[file.to_str().unwrap(), "--sentinel"]);
    let sentinel = Process::spawn("sentinel", server);
    sentinel.wait_for_port(port).await;
    let put = |admin: &str, ask: &str| {
        let login =
            json!({"password": admin, "sentinel-username": "ask", "sentinel-password": ask});
        cluster.api.put_secret("own-redis", login);
    };

    let url = format!("redis://127.0.0.1:{port}");
    let named = format!("--redis-sentinel={url}");
    let flags = [&own.flags()[..2], &[&named, "--redis-secret=own-redis"]].concat();
    let check = async || run(cluster.reach(&[&["stores"], &flags[..], &["check"]].concat())).await;
    let listen = format!("--metrics-listen=127.0.0.1:{metrics}");
    let control = cluster.control(&[&flags[..], &[&listen]].concat()).await;
    let refusal = check().await.failed();
    assert!(refusal.contains("cannot use Redis") && refusal.contains("Sentinel"), "{refusal}");
    put("own", "first");
    check().await.ok();
    let settings =
        json!({"registry": {"etcd": own.etcd.urls()}, "store": {"sentinel": {"urls": [url]}}});
    let payer = Payer::start(&cluster, &control, settings).await;

    let page = async || {
        let answer = client().get(format!("http://127.0.0.1:{metrics}/metrics")).answer().await;
        Metrics(answer.ok().text().to_owned())
    };
    let up = async || page().await.values("reach_control_store_up", &[("store", "redis")]);
    ask::<()>(port, ":boss", "ACL SETUSER ask resetpass >second").await.unwrap();
    ask::<()>(own.redis.port, ":own", "CONFIG SET requirepass next").await.unwrap();
    eventually("the refusal is reported", async || up().await == [0.]).await;
    check().await.failed();
    put("next", "second");
    eventually("it logs in again", async || up().await == [1.]).await;

    ask::<u32>(own.redis.port, ":next", "ACL DELUSER agent-reach:demo/worker").await.unwrap();
    ask::<u32>(port, ":boss", "CLIENT KILL USER ask").await.unwrap();
    // Only a sidecar keeps its connection to a Sentinel.
    eventually("the sidecar asks with the new password", async || {
        payer.pay().await;
        let clients = ask::<String>(port, ":boss", "CLIENT LIST").await.unwrap();
        let is_new = |line: &str| line.contains(" age=0 ") || line.contains(" age=1 ");
        clients.lines().any(|line| line.contains(" user=ask ") && !is_new(line))
    })
    .await;
    payer.assert_each_ran_once().await;

    let rules = std::fs::read_to_string(repo("k8s/monitoring/rules.yaml")).unwrap();
    eventually("the pods are surveyed", async || page().await.0.contains("unprotected")).await;
    let page = page().await.0;
    for word in rules.split(|c: char| !c.is_alphanumeric() && c != '_') {
        assert!(!word.starts_with("reach_control_") || page.contains(word), "{word} in {page}");
    }
}
