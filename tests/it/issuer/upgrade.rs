//! The CA and the keys outlive an upgrade and a rollback. See also `crate::upgrade`.

use super::*;
use crate::support::Release::{Current, Last};

const SECRETS: [&str; 2] = ["agent-reach-identity", "agent-reach-services"];

impl Cluster {
    async fn control_of(&self, release: Release) -> Control {
        let control = self.spawn_control_of(release, &[]);
        self.serves(&control).await;
        control
    }

    /// What every sidecar must agree on.
    async fn trust(&self, control: &Control) -> Value {
        let (grant, _) = self.grant(control, "demo/worker").await;
        json!({"roots": text(&grant["roots"]), "signing_key": text(&grant["signing_keys"][0])})
    }
}

/// `first` makes the Secrets, `second` joins it and rotates them, and `first` starts from those.
async fn both_serve_one_mesh(first: Release, second: Release) {
    let (cluster, agent) = (Cluster::start().await, Agent::echo().await);
    let mut founder = cluster.control_of(first).await;
    let before = cluster.trust(&founder).await;
    let newcomer = cluster.control_of(second).await;
    assert_eq!(cluster.trust(&newcomer).await, before);

    let worker = cluster.sidecar("worker", &newcomer).release(first).agent(agent.port);
    let worker = worker.start().await;
    let caller = cluster.sidecar("caller", &founder).release(second).start().await;
    cluster.api.add_pods(&[&worker, &caller]);
    let load = Load::start(caller.post(CALL));
    for what in ["root", "key"] {
        run(second.runs(cluster.reach(&["rotate", what]))).await.ok();
    }
    load.more(8).await;
    load.finish().await;

    let after = cluster.trust(&newcomer).await;
    assert!(after["roots"] != before["roots"] && after["signing_key"] != before["signing_key"]);
    drop(newcomer);
    founder.process.respawn();
    cluster.serves(&founder).await;
    assert_eq!(cluster.trust(&founder).await, after);
    let late = cluster.sidecar("late", &founder).release(first).start().await;
    late.post(CALL).answer().await.ok();
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn secrets_that_the_last_release_made_are_shared_and_rotated() {
    both_serve_one_mesh(Last, Current).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn secrets_that_this_build_made_are_shared_and_rotated() {
    both_serve_one_mesh(Current, Last).await;
}

async fn starts_from(capture: Value) {
    let (cluster, agent) = (Cluster::start().await, Agent::echo().await);
    for name in SECRETS {
        cluster.api.put_secret(name, capture[name].clone());
    }
    let control = cluster.control(&[]).await;
    assert_eq!(cluster.trust(&control).await, capture["trust"]);
    assert_eq!(cluster.services_roots(), capture["agent-reach-services"]["ca.crt"]);
    let _worker = cluster.sidecar("worker", &control).agent(agent.port).start().await;
    cluster.sidecar("caller", &control).start().await.post(CALL).answer().await.ok();
}

#[tokio::test]
async fn the_fixture_of_the_secrets_is_read() {
    starts_from(fixture("secrets")).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn a_new_capture_of_the_secrets_is_read() {
    let cluster = Cluster::start().await;
    let trust = cluster.trust(&cluster.control_of(Last).await).await;
    let mut capture =
        json!({"about": "Made for this test. No mesh uses these keys.", "trust": trust});
    for name in SECRETS {
        capture[name] = cluster.api.entries(name);
    }
    save_capture("secrets", &capture);
    starts_from(capture).await;
}
