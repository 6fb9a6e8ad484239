//! The test plays a sidecar in the middle, which has its own workload key and the mesh's signing
//! key. It writes delegation tokens as `docs/protocol.md` describes them.

use std::time::{Duration, SystemTime};

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P384_SHA384_ASN1_SIGNING, EcdsaKeyPair},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use super::*;
use crate::{
    certificates::{fingerprints, shows},
    signing::{Message, peer},
};

const MINUTE: i64 = 60_000;

struct Scene {
    worker: Station,
    client: reqwest::Client,
    gateway: Leaf,
    first: Leaf,
    middle: Leaf,
    mesh: Mesh,
}

impl Scene {
    async fn start() -> Self {
        let mesh = Mesh::start().await;
        let policy = json!({"policy": {"gateways": ["demo/gateway"]}});
        let worker = Station::start(mesh.sidecar("worker").settings(policy)).await;
        let [gateway, first, middle] =
            ["gateway", "first", "middle"].map(|id| mesh.ca.leaf(&format!("demo/{id}")));
        Self { worker, client: peer(Some(&middle), "h2"), gateway, first, middle, mesh }
    }

    fn call(&self) -> RequestBuilder {
        let message = Message::sound().with("from", "demo/middle").signed();
        message.to(&self.worker.sidecar, &self.client)
    }

    fn send(&self, token: &str) -> RequestBuilder {
        self.call().header("agent-reach-delegation-token", token.as_bytes())
    }

    /// A token as it reaches the middle, from the gateway by way of `demo/first`.
    fn received(&self, origin: &str) -> String {
        hop(&hop(origin, &self.gateway, "first"), &self.first, "middle")
    }

    fn passed_on(&self, token: &str) -> String {
        hop(token, &self.middle, "worker")
    }
}

fn claims(tier: &str) -> String {
    BASE64.encode(json!({"iss": "i", "sub": "alice", "tier": tier}).to_string())
}

/// Its times are in milliseconds from now.
fn origin(begun: i64, expires: i64, agent: &str, claims: &str) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    format!("v1 {} {} demo/{agent} {claims}", now + begun, now + expires)
}

fn alice() -> String {
    origin(0, 10 * MINUTE, "gateway", &claims("basic"))
}

fn hop(token: &str, by: &Leaf, to: &str) -> String {
    let certificates = CertificateDer::pem_slice_iter(by.cert.as_bytes());
    let certificates = Vec::from_iter(certificates.map(|der| BASE64.encode(der.unwrap())));
    let signed = format!("{token};demo/{to} {}", certificates.join(","));
    let key = PrivateKeyDer::from_pem_slice(by.key.as_bytes()).unwrap();
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P384_SHA384_ASN1_SIGNING, key.secret_der()).unwrap();
    let message = format!("agent-reach delegation\n{signed}");
    let signature = key.sign(&SystemRandom::new(), message.as_bytes()).unwrap();
    format!("{signed} {}", BASE64.encode(signature))
}

#[tokio::test]
async fn a_sidecar_can_pass_on_only_what_came_to_it_whole_and_in_time() {
    let scene = Scene::start().await;
    let Scene { gateway, first, middle, worker, .. } = &scene;
    let start = alice();
    let received = scene.received(&start);
    let sound = scene.passed_on(&received);
    let call = worker.serve(scene.send(&sound)).await;
    assert_eq!(call.subject(), json!({"iss": "i", "sub": "alice", "tier": "basic"}));
    assert_eq!(call.header("agent-reach-chain"), Some("demo/gateway, demo/first, demo/middle"));

    let parts: Vec<_> = received.split(';').collect();
    let invented = |signer: &Leaf| scene.passed_on(&hop(&alice(), signer, "middle"));
    let posing = Leaf { key: middle.key.clone(), ..gateway.clone() };
    let long_ago = SystemTime::now() - Duration::from_secs(7200);
    let lapsed =
        scene.mesh.ca.leaf_valid("demo/gateway", long_ago..long_ago + Duration::from_secs(60));
    let aged =
        |begun, expires| scene.received(&origin(begun, expires, "gateway", &claims("basic")));
    let longer = origin(0, 50 * MINUTE, "gateway", &claims("basic"));
    let for_another = hop(&hop(&start, gateway, "first"), first, "other");
    for (what, token, cause) in [
        ("an invented subject", invented(middle), "is that of demo/middle"),
        ("the gateway's certificate without its key", invented(&posing), "signature does not"),
        ("a gateway of its own making", invented(&Ca::generate().leaf("demo/gateway")), "root"),
        ("a gateway's expired key", invented(&lapsed), "certificate expired"),
        (
            "another agent as the subject",
            scene.passed_on(&hop(&origin(0, MINUTE, "first", "-"), middle, "middle")),
            "is that of demo/middle",
        ),
        (
            "wider claims",
            scene.passed_on(&received.replace(&claims("basic"), &claims("gold"))),
            "signature does not",
        ),
        (
            "a longer life",
            scene.passed_on(&received.replace(&start, &longer)),
            "signature does not",
        ),
        ("no first hop", scene.passed_on(&[parts[0], parts[2]].join(";")), "is that of demo/first"),
        ("no second hop", scene.passed_on(&parts[..2].join(";")), "is from demo/first"),
        (
            "no second hop, and the first renamed",
            scene.passed_on(&parts[..2].join(";").replace(";demo/first", ";demo/middle")),
            "signature does not",
        ),
        ("no hop of its own", received.clone(), "is from demo/first to demo/middle"),
        ("another's delegation", scene.passed_on(&for_another), "is from demo/other"),
        (
            "another's call",
            hop(&hop(&start, gateway, "first"), first, "worker"),
            "is from demo/first",
        ),
        ("one meant for another callee", hop(&received, middle, "other"), "to demo/other"),
        ("an expired one", scene.passed_on(&aged(-MINUTE, -1)), "has expired"),
        (
            "one past the worker's own limit",
            scene.passed_on(&aged(-61 * MINUTE, MINUTE)),
            "has expired",
        ),
        ("one dated ahead", scene.passed_on(&aged(60 * MINUTE, 61 * MINUTE)), "future"),
    ] {
        let problem = scene.send(&token).answer().await;
        assert_eq!(problem.status, 403, "{what}");
        let problem = problem.problem(403, "delegation_invalid");
        assert!(problem["detail"].to_string().contains(cause), "{what}: {problem}");
    }
    let thief =
        Message::sound().with("from", "demo/thief").with("delegation-token", &sound).signed();
    let client = peer(Some(&scene.mesh.ca.leaf("demo/thief")), "h2");
    thief.to(&worker.sidecar, &client).answer().await.problem(403, "delegation_invalid");
    assert_eq!(worker.agent.count(), 1);
}

#[tokio::test]
async fn a_subject_that_a_sidecar_merely_states_never_reaches_the_agent() {
    let scene = Scene::start().await;
    let own_word = scene.passed_on(&origin(0, MINUTE, "middle", &claims("gold")));
    assert_eq!(scene.worker.serve(scene.send(&own_word)).await.subject(), Value::Null);

    let mut stated = scene.call().header("baggage", format!("{HANDLE}=x"));
    for name in ["on-behalf-of", "chain", "depth", "delegation"] {
        stated = stated.header(format!("agent-reach-{name}"), "7");
    }
    let call = scene.worker.serve(stated).await;
    assert_eq!((call.subject(), depth(&call)), (Value::Null, 1));
    assert_eq!([call.header("agent-reach-chain"), call.header("baggage")], [None; 2]);
    assert_ne!(call.handle(), "7");
}

#[tokio::test]
async fn a_certificate_that_expired_after_it_signed_still_counts() {
    let scene = Scene::start().await;
    let now = SystemTime::now();
    let term = now - Duration::from_secs(600)..now - Duration::from_secs(30);
    let issuer = scene.mesh.ca.intermediate(valid_for(Duration::from_secs(600)));
    let start = origin(-MINUTE, MINUTE, "gateway", &claims("basic"));
    let token = scene.passed_on(&hop(&start, &issuer.leaf_valid("demo/gateway", term), "middle"));
    assert_eq!(scene.worker.serve(scene.send(&token)).await.subject()["sub"], "alice");
}

#[tokio::test]
async fn a_malformed_or_oversized_chain_is_refused_before_any_signature_is_checked() {
    let scene = Scene::start().await;
    let sound = scene.passed_on(&scene.received(&alice()));
    // No signature here is sound, so a check of one would give another code.
    let unsigned = |hops| alice() + &";demo/middle x x".repeat(hops) + ";demo/worker x x";
    for (token, status, code) in [
        (String::new(), 400, "bad_request"),
        (alice(), 400, "bad_request"),
        (sound.replace("v1 ", "v9 "), 400, "bad_request"),
        (sound.replace(&claims("basic"), &BASE64.encode("[".repeat(9000))), 400, "bad_request"),
        (sound.replace(";demo/first", ";é"), 400, "bad_request"),
        (unsigned(40), 508, "chain_limit"),
        (unsigned(2000), 431, "too_large"),
        (sound.clone() + &"A".repeat(100_000), 431, "too_large"),
    ] {
        let problem = scene.send(&token).answer().await.problem(status, code);
        assert!(problem["delivered"] == "no" && problem.to_string().len() < 400, "{problem}");
    }
    let lineage = scene.call().header("agent-reach-lineage", "2 1 1 - ".repeat(1000));
    lineage.answer().await.problem(400, "bad_request");
    assert_eq!(scene.worker.agent.count(), 0);
    scene.send(&sound).answer().await.ok();
}

#[tokio::test]
async fn a_root_that_was_removed_vouches_for_no_later_delegation() {
    let mut scene = Scene::start().await;
    scene.send(&scene.passed_on(&scene.received(&alice()))).answer().await.ok();
    let (new, sidecar) = (Ca::generate(), &scene.worker.sidecar);
    let leaf = new.leaf("demo/worker");
    leaf.write(&sidecar.path(""));
    shows(sidecar, "certificate", &fingerprints(&[&leaf.cert])).await;
    scene.middle = new.leaf("demo/middle");
    scene.client = peer(Some(&scene.middle), "h2");
    let later = origin(1000, MINUTE, "gateway", &claims("basic"));
    let refused = scene.send(&scene.passed_on(&scene.received(&later))).answer().await;
    assert!(refused.problem(403, "delegation_invalid").to_string().contains("root"));
}
