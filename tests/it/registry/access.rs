//! An etcd that asks for TLS, a client certificate or a password.

use etcd_client::{ConnectOptions, Permission};

use super::*;

const PASSWORD: &str = "correct horse";
const TOKEN_LIFE: Duration = Duration::from_secs(1);

/// Its user `reach` may read the registry, and write the keys of `demo`. Also gives root's client.
async fn mesh_with_users() -> (Mesh, Client) {
    let token_life = format!("--auth-token-ttl={}", TOKEN_LIFE.as_secs());
    let mesh = Mesh::on(Etcd::cluster(1, &["--bcrypt-cost=4", &token_life]).await);
    let mut etcd = mesh.etcd.client().await;
    for name in ["root", "reach"] {
        etcd.user_add(name, PASSWORD, None).await.unwrap();
        etcd.role_add(name).await.unwrap();
        etcd.user_grant_role(name, name).await.unwrap();
    }
    for permission in [Permission::read(PREFIX), Permission::write(format!("{PREFIX}demo/"))] {
        etcd.role_grant_permission("reach", permission.with_prefix()).await.unwrap();
    }
    etcd.auth_enable().await.unwrap();
    let root = ConnectOptions::new().with_user("root", PASSWORD).with_auto_token_refresh(true);
    let root = Client::connect(mesh.etcd.urls(), Some(root)).await.unwrap();
    (mesh, root)
}

fn with_password(plan: SidecarPlan, password: &str) -> SidecarPlan {
    plan.settings(json!({"registry": {"user": "reach", "password_file": "password"}}))
        .file("password", format!("\u{feff}{password}\r\n"))
}

#[tokio::test]
async fn an_expired_token_is_replaced() {
    let ((mesh, mut root), agent) = (mesh_with_users().await, Agent::echo().await);
    let [worker, other] = ["worker", "other"]
        .map(|name| with_password(mesh.sidecar(name), PASSWORD).agent(agent.port).spawn());
    let by_variable = json!({"registry": {"user": "reach", "password_env": "SECRET"}});
    let caller = mesh.sidecar("caller").settings(by_variable).env("SECRET", PASSWORD).start().await;
    reaches(&caller, "worker", &worker).await;
    let record = registered(&root, &other).await;

    // Using a token prolongs it, so the witness is left alone before each look.
    let witness = ConnectOptions::new().with_user("reach", PASSWORD);
    let mut witness = Client::connect(mesh.etcd.urls(), Some(witness)).await.unwrap();
    eventually("tokens expire", async || {
        tokio::time::sleep(3 * TOKEN_LIFE).await;
        witness.get(PREFIX, None).await.is_err()
    })
    .await;

    root.delete(record.key(), None).await.unwrap();
    registered(&root, &other).await;
    caller.get("/agents/other/work").answer().await.ok();
    for name in ["worker", "other"] {
        let newcomer = with_password(mesh.sidecar(name), PASSWORD).agent(agent.port).start().await;
        reaches(&caller, name, &newcomer).await;
    }
}

#[tokio::test]
async fn a_user_that_may_not_write_health_keys_puts_its_health_in_its_record() {
    let ((mesh, root), agent) = (mesh_with_users().await, Agent::echo().await);
    let worker = with_password(mesh.sidecar("worker"), PASSWORD).agent(agent.port).start().await;
    let caller = with_password(mesh.sidecar("caller"), PASSWORD).start().await;
    agent.page("/health", 200, json!({"backlog": 99}));
    eventually("the caller sees it degraded", async || {
        caller.get("/v1/agents/worker").answer().await.json()["instances"][0]["state"] == "degraded"
    })
    .await;
    assert!(entry_under(HEALTH, &root, &worker).await.is_none());
    worker.process.wait_for_log("let this etcd user write /agent-reach/health/demo/worker/").await;
    caller.process.wait_for_log("let this etcd user read /agent-reach/health/").await;
}

#[tokio::test]
async fn a_user_that_may_not_read_or_write_stops_is_told_what_to_grant() {
    let ((mesh, _), agent) = (mesh_with_users().await, Agent::echo().await);
    let worker = with_password(mesh.sidecar("worker"), PASSWORD).agent(agent.port).start().await;
    worker.process.wait_for_log("let this etcd user read /agent-reach/stops/").await;
    let (context, config) = ("3f2b8c1e-5a47-4d09-9b6e-0c8d7e41a2f5", worker.path("reach.yaml"));
    let stop = ["stop", context, "--config", config.to_str().unwrap(), "--operator"];
    let (own, operators) = (reach(&stop[..4]).await.one_line(4), reach(&stop).await.one_line(4));
    assert!(own.contains("write /agent-reach/stops/demo/worker/"), "{own}");
    assert!(operators.trim_end().ends_with("write /agent-reach/stops/"), "{operators}");
}

#[tokio::test]
async fn a_refused_login_names_the_remedy_and_is_tried_again() {
    let ((mesh, root), agent) = (mesh_with_users().await, Agent::echo().await);
    let wrong = with_password(mesh.sidecar("worker"), "wrong horse").agent(agent.port).spawn();
    let nameless = mesh.sidecar("worker").agent(agent.port).spawn();
    let foreign = with_password(mesh.sidecar("prod/worker"), PASSWORD).agent(agent.port).spawn();
    wrong.process.wait_for_log("check registry.user and its password").await;
    nameless.process.wait_for_log("set registry.user").await;
    foreign.process.wait_for_log("permission denied; grant this etcd user").await;

    write_file(wrong.path("password"), PASSWORD);
    registered(&root, &wrong).await;
    assert!(!wrong.process.logs().contains("horse"));
}

#[tokio::test]
async fn tls_is_verified_and_a_new_client_certificate_is_used() {
    let (folder, ca, foreign) = (tempfile::tempdir().unwrap(), Ca::generate(), Ca::generate());
    ca.localhost("etcd").write(folder.path());
    let flags = [("cert", "tls.crt"), ("key", "tls.key"), ("trusted-ca", "ca.crt")]
        .map(|(flag, file)| format!("--{flag}-file={}", folder.path().join(file).display()));
    let flags = [&flags[0], &flags[1], &flags[2], "--client-cert-auth"];
    let (mut mesh, agent) = (Mesh::on(Etcd::cluster(1, &flags).await), Agent::echo().await);
    let tls = json!({"roots": "etcd/ca.crt", "cert": "etcd/tls.crt", "key": "etcd/tls.key"});
    let spawn = |name, leaf: Leaf| {
        let plan = mesh.sidecar(name).agent(agent.port).settings(json!({"registry": {"tls": tls}}));
        leaf.write(&plan.dir().join("etcd"));
        plan.spawn()
    };
    let worker = spawn("worker", ca.localhost("reach"));
    let caller = spawn("caller", ca.localhost("reach"));
    let doubter = spawn("doubter", Leaf { roots: foreign.root.clone(), ..ca.localhost("reach") });
    caller.ready().await;
    reaches(&caller, "worker", &worker).await;
    doubter.process.wait_for_log("check registry.tls.roots").await;

    // etcd moves to another CA, and the sidecars' files follow.
    foreign.localhost("etcd").write(folder.path());
    mesh.etcd.members[0].restart().await;
    doubter.process.wait_for_log("registry.tls.cert").await;
    for sidecar in [&caller, &doubter] {
        foreign.localhost("reach").write(&sidecar.path("etcd"));
    }
    reaches(&caller, "doubter", &doubter).await;
}
