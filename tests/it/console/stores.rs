//! Stores that use TLS, passwords and Sentinel.

use tempfile::TempDir;

use super::*;

#[tokio::test]
async fn it_reads_over_tls_and_follows_a_failover() {
    let (dir, ca) = (TempDir::new().unwrap(), Ca::generate());
    ca.localhost("stores").write(dir.path());
    let [cert, key, roots] =
        ["tls.crt", "tls.key", "ca.crt"].map(|name| dir.path().join(name).display().to_string());
    let etcd =
        Etcd::cluster(1, &[&format!("--cert-file={cert}"), &format!("--key-file={key}")]).await;
    let [primary, replica, sentinel] = [(); 3].map(|()| free_port());
    let serve = async |port: u16, own: String, flags: &[&str]| {
        let config = format!(
            "bind 127.0.0.1\nport 0\ntls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\n\
             tls-ca-cert-file {roots}\ntls-replication yes\nrequirepass for-redis\n{own}\n"
        );
        let file = write_file(dir.path().join(format!("{port}.conf")), config);
        let mut server = command("redis-server", &[file.to_str().unwrap()]);
        server.current_dir(&dir).args(flags);
        let process = Process::spawn(&format!("redis {port}"), server);
        process.wait_for_port(port).await;
        process
    };
    let first = serve(primary, "repl-diskless-sync-delay 0".into(), &[]).await;
    let second =
        serve(replica, format!("masterauth for-redis\nreplicaof 127.0.0.1 {primary}"), &[]).await;
    second.wait_for_log("Finished with success").await;
    let monitor = format!(
        "sentinel monitor mymaster 127.0.0.1 {primary} 1\nsentinel auth-pass mymaster for-redis\n\
         sentinel down-after-milliseconds mymaster 2000"
    );
    let watcher = serve(sentinel, monitor, &["--sentinel"]).await;
    watcher.wait_for_log("+slave").await;

    let password = write_file(dir.path().join("password"), "for-redis");
    let stores = json!({
        "registry": {"etcd": etcd.urls(), "tls": {"roots": roots}},
        "store": {
            "sentinel": {"urls": [format!("rediss://127.0.0.1:{sentinel}")], "password_file": password},
            "password_file": password, "tls": {"roots": roots, "cert": cert, "key": key}, "edge_interval": "200ms",
        },
    });
    let (mesh, agent) = (Mesh::on(etcd), Agent::echo().await);
    let plan = |id| mesh.sidecar(id).settings(stores.clone());
    let (_worker, caller) =
        tokio::join!(plan("worker").agent(agent.port).start(), plan("caller").start());
    let config = write_file(dir.path().join("stores.yaml"), stores.to_string());
    let console = Console::start(&["--config", config.to_str().unwrap()]).await;
    let call = async || {
        let answer = caller.get("/agents/worker/x").answer().await.ok();
        answer.header("agent-reach-trace-id").unwrap().to_owned()
    };
    console.shows_tree(&call().await, &["demo/worker 200"]).await;

    first.kill();
    watcher.wait_for_log("+switch-master").await;
    let before = agent.count() as u64;
    eventually("new calls are counted at the new primary", async || {
        call().await;
        let mesh = console.get("/api/mesh").answer().await.ok().json();
        mesh["problems"] == json!([]) && mesh["total"]["calls"].as_u64() > Some(before)
    })
    .await;
    console.browse("incidents.calm", "demo/worker").await;
}
