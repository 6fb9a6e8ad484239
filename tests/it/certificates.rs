//! Certificates, roots and signing keys from files: live replacement, expiry and bad versions.

use std::{
    fs,
    os::unix::fs::symlink,
    path::Path,
    time::{Duration, SystemTime},
};

use aws_lc_rs::digest::{SHA256, digest};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::json;

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

/// Long enough for a loaded machine to reload a file and make a call before it is over.
const BRIEF: Duration = Duration::from_secs(10);

const CALL: &str = "/agents/worker/x";

/// A caller and a worker that have a pooled connection.
struct Pair {
    mesh: Mesh,
    agent: Agent,
    caller: Sidecar,
    worker: Sidecar,
}

impl Pair {
    async fn start() -> Self {
        let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
        let worker = mesh.sidecar("worker").agent(agent.port).start().await;
        let caller = mesh.sidecar("caller").start().await;
        caller.post(CALL).answer().await.ok();
        Self { mesh, agent, caller, worker }
    }

    fn both(&self) -> [(&Sidecar, &str); 2] {
        [(&self.caller, "demo/caller"), (&self.worker, "demo/worker")]
    }

    async fn assert_refused(&self) {
        let before = self.agent.count();
        let problem = self.caller.post(CALL).answer().await.problem(503, "unavailable");
        assert_eq!(problem["delivered"], "no");
        assert_eq!(self.agent.count(), before);
    }
}

/// What a sidecar shows for these certificates.
pub fn fingerprints(pems: &[&str]) -> String {
    let one = |pem: &&str| {
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        hex::encode(&digest(&SHA256, &der).as_ref()[..8])
    };
    let mut all: Vec<String> = pems.iter().map(one).collect();
    all.sort();
    all.join(",")
}

async fn shown(sidecar: &Sidecar, part: &str) -> String {
    sidecar.status().await["fingerprints"][part].as_str().unwrap().to_owned()
}

pub async fn shows(sidecar: &Sidecar, part: &str, wanted: &str) {
    let what = format!("{} shows the {part} {wanted}", sidecar.instance);
    eventually(&what, async || shown(sidecar, part).await == wanted).await;
}

async fn give_leaf(sidecar: &Sidecar, leaf: &Leaf) {
    write_file(sidecar.path("tls.key"), &leaf.key);
    write_file(sidecar.path("tls.crt"), &leaf.cert);
    shows(sidecar, "certificate", &fingerprints(&[&leaf.cert])).await;
}

async fn give_roots(sidecar: &Sidecar, roots: &[&str]) {
    write_file(sidecar.path("ca.crt"), roots.concat());
    shows(sidecar, "roots", &fingerprints(roots)).await;
}

async fn until(time: SystemTime) {
    eventually("the time has come", async || SystemTime::now() > time).await;
}

fn kubelet_swap(volume: &Path, version: usize, leaf: &Leaf) {
    leaf.write(&volume.join(format!("..{version}")));
    symlink(format!("..{version}"), volume.join("..data_tmp")).unwrap();
    fs::rename(volume.join("..data_tmp"), volume.join("..data")).unwrap();
    match version.checked_sub(1) {
        Some(last) => fs::remove_dir_all(volume.join(format!("..{last}"))).unwrap(),
        None => ["tls.crt", "tls.key", "ca.crt"]
            .iter()
            .for_each(|name| symlink(format!("..data/{name}"), volume.join(name)).unwrap()),
    }
}

/// Each version has a root of its own, and the other sidecar trusts only that one: so a call
/// proves which certificate was on the wire.
#[tokio::test]
async fn each_kubelet_swap_takes_effect_as_client_and_as_server() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    let files = json!({"cert": "tls/tls.crt", "key": "tls/tls.key", "roots": "tls/ca.crt"});
    let plan = mesh.sidecar("swapped").agent(agent.port);
    kubelet_swap(&plan.dir().join("tls"), 0, &mesh.ca.leaf("demo/swapped"));
    let swapped = plan.settings(json!({"identity": {"files": files}})).start().await;
    let other = mesh.sidecar("other").agent(agent.port).start().await;

    for version in 1..=3 {
        let ca = Ca::generate();
        let leaf = Leaf { roots: mesh.ca.root.clone() + &ca.root, ..ca.leaf("demo/swapped") };
        kubelet_swap(&swapped.path("tls"), version, &leaf);
        shows(&swapped, "certificate", &fingerprints(&[&leaf.cert])).await;
        give_roots(&other, &[&ca.root]).await;
        swapped.post("/agents/other/x").answer().await.ok();
        other.post("/agents/swapped/x").answer().await.ok();
    }
}

#[tokio::test]
async fn peers_that_renew_in_time_outlive_their_old_certificates_unnoticed() {
    let pair = Pair::start().await;
    let validity = valid_for(BRIEF);
    for (sidecar, name) in pair.both() {
        give_leaf(sidecar, &pair.mesh.ca.leaf_valid(name, validity.clone())).await;
    }
    let load = Load::start(pair.caller.post(CALL));
    load.more(4).await;
    for (sidecar, name) in pair.both() {
        give_leaf(sidecar, &pair.mesh.ca.leaf(name)).await;
    }
    until(validity.end + Duration::from_secs(1)).await;
    load.more(20).await;
    load.finish().await;
}

#[tokio::test]
async fn a_pooled_connection_takes_no_call_once_either_certificate_has_expired() {
    let expire = async |side: usize| {
        let pair = Pair::start().await;
        let ((sidecar, name), validity) = (pair.both()[side], valid_for(BRIEF));
        give_leaf(sidecar, &pair.mesh.ca.leaf_valid(name, validity.clone())).await;
        pair.caller.post(CALL).answer().await.ok();
        until(validity.end + Duration::from_secs(1)).await;
        pair.assert_refused().await;

        give_leaf(sidecar, &pair.mesh.ca.leaf(name)).await;
        pair.caller.post(CALL).answer().await.ok();
    };
    tokio::join!(expire(0), expire(1));
}

#[tokio::test]
async fn roots_rotate_under_load_and_the_old_roots_leaves_are_then_refused() {
    let pair = Pair::start().await;
    let (old, new) = (&pair.mesh.ca, Ca::generate());
    let straggler = pair.mesh.sidecar("straggler").start().await;
    give_roots(&straggler, &[&old.root, &new.root]).await;

    let load = Load::start(pair.caller.post(CALL));
    for (sidecar, _) in pair.both() {
        give_roots(sidecar, &[&old.root, &new.root]).await;
        load.more(8).await;
    }
    for (sidecar, name) in pair.both() {
        give_leaf(sidecar, &new.leaf(name)).await;
        load.more(8).await;
    }
    straggler.post(CALL).answer().await.ok();
    for (sidecar, _) in pair.both() {
        give_roots(sidecar, &[&new.root]).await;
        load.more(8).await;
    }
    load.finish().await;

    Pair { caller: straggler, ..pair }.assert_refused().await;
}

#[tokio::test]
async fn an_open_stream_outlives_the_loss_of_its_root_but_new_calls_do_not() {
    let (mesh, (streams, mut opened)) = (Mesh::start().await, tokio::sync::mpsc::channel(4));
    let agent = Agent::start(move |_| {
        let (events, reply) = reply_stream("text/event-stream");
        streams.try_send(events).unwrap();
        async { reply }
    });
    let agent = agent.await;
    let worker = mesh.sidecar("worker").agent(agent.port).start().await;
    let caller = mesh.sidecar("caller").start().await;
    let stream = caller.post(CALL).send().await.unwrap();

    give_roots(&caller, &[&Ca::generate().root]).await;
    let pair = Pair { mesh, agent, caller, worker };
    pair.assert_refused().await;
    let events = opened.recv().await.unwrap();
    events.send(http_body::Frame::data("the end".into())).await.unwrap();
    drop(events);
    assert_eq!(stream.text().await.unwrap(), "the end");
}

#[tokio::test]
async fn a_certificate_from_the_future_waits_for_its_time() {
    let pair = Pair::start().await;
    let old = shown(&pair.worker, "certificate").await;
    let from = SystemTime::now() + BRIEF;
    let leaf = pair.mesh.ca.leaf_valid("demo/worker", from..from + HOUR);
    leaf.write(&pair.worker.path(""));
    pair.worker.process.wait_for_log("is not valid until").await;
    assert_eq!(shown(&pair.worker, "certificate").await, old);

    // A new caller has no connection yet, so it meets whichever certificate is being served.
    let newcomer = pair.mesh.sidecar("newcomer").start().await;
    let load = Load::start(newcomer.post(CALL));
    shows(&pair.worker, "certificate", &fingerprints(&[&leaf.cert])).await;
    assert!(SystemTime::now() > from - Duration::from_secs(1));
    load.more(8).await;
    load.finish().await;
}

#[tokio::test]
async fn the_expiry_metric_follows_the_shortest_life_in_the_chain() {
    let mesh = Mesh::start().await;
    let issuer = mesh.ca.intermediate(valid_for(HOUR));
    let leaf = issuer.leaf_valid("demo/caller", valid_for(90 * 24 * HOUR));
    let metrics = mesh.sidecar("caller").leaf(&leaf).start().await.metrics().await;
    let left = Duration::from_secs_f64(metrics.sum("reach_certificate_expiry_seconds", &[]));
    assert!((HOUR - 2 * PATIENCE..=HOUR).contains(&left), "{left:?}");
}

#[tokio::test]
async fn a_bad_version_is_reported_and_the_last_good_one_stays() {
    let Pair { mesh, agent: _agent, caller: _, worker } = Pair::start().await;
    let before = worker.status().await["fingerprints"].clone();
    let next = mesh.ca.leaf("demo/worker");
    let versions = [
        ("tls.crt", &*next.cert, "the private key is not the certificate's"),
        ("tls.crt", &next.cert[..200], "cut short"),
        ("tls.crt", &mesh.ca.leaf("demo/other").cert, "that of demo/other, not of demo/worker"),
        ("tls.crt", &Ca::generate().leaf("demo/worker").cert, "does not chain to a trusted"),
        ("signing.key", "\r\n", "holds no key"),
        ("ca.crt", "", "no certificate found"),
    ];
    for (file, text, reason) in versions {
        write_file(worker.path(file), text);
        eventually(reason, async || worker.status().await.to_string().contains(reason)).await;
        assert_eq!(worker.status().await["fingerprints"], before);
    }
    mesh.sidecar("newcomer").start().await.post(CALL).answer().await.ok();

    // As an editor on Windows would save it.
    let saved = |pem: &str| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
    write_file(worker.path("ca.crt"), saved(&next.roots));
    write_file(worker.path("tls.key"), saved(&next.key));
    write_file(worker.path("tls.crt"), saved(&next.cert));
    shows(&worker, "certificate", &fingerprints(&[&next.cert])).await;
}

#[tokio::test]
async fn an_unusable_identity_stops_start_up_and_names_the_remedy() {
    let mesh = Mesh::start().await;
    let plan = || mesh.sidecar("worker");
    let past = SystemTime::now() - 2 * HOUR;
    let plans = [
        (plan().leaf(&mesh.ca.leaf("demo/other")), "that of demo/other, not of demo/worker"),
        (plan().leaf(&mesh.ca.leaf_valid("demo/worker", past..past + HOUR)), "expired at"),
        (plan().file("tls.key", mesh.ca.leaf("demo/worker").key), "two that belong together"),
        (plan().file("tls.key", "a secret"), "no private key found"),
        (plan().file("ca.crt", Ca::generate().root), "add its root to the roots"),
        (plan().settings(json!({"identity": {"trust_domain": "x.org"}})), "identity.trust_domain"),
        (plan().settings(json!({"signing": null})), "AGENT_REACH_KEY holds no signing key"),
    ];
    for (plan, reason) in plans {
        let sidecar = plan.spawn();
        assert!(!sidecar.process.exited().await.success());
        let logs = sidecar.process.logs();
        assert!(logs.contains(reason) && !logs.contains("a secret"), "{logs}");
    }
}

#[tokio::test]
async fn signing_keys_rotate_under_load_and_the_old_key_is_then_refused() {
    let pair = Pair::start().await;
    let id = |key: &str| hex::encode(&digest(&SHA256, key.as_bytes()).as_ref()[..4]);
    let load = Load::start(pair.caller.post(CALL));
    for keys in [&[SIGNING_KEY, "new"][..], &["new", SIGNING_KEY], &["new"]] {
        for (sidecar, _) in pair.both() {
            write_file(sidecar.path("signing.key"), keys.join("\n"));
            let ids: Vec<_> = keys.iter().map(|key| id(key)).collect();
            shows(sidecar, "signing_keys", &ids.join(",")).await;
            load.more(12).await;
        }
    }
    load.finish().await;

    let straggler = pair.mesh.sidecar("straggler").start().await;
    let problem = straggler.post(CALL).answer().await.problem(401, "signature_invalid");
    assert!(problem["detail"].as_str().unwrap().contains(&id(SIGNING_KEY)));
}
