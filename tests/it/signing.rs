//! What the mesh port refuses. The test plays a peer, with a signer of its own.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use aws_lc_rs::{digest, hmac};
use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use serde_json::json;

use crate::support::*;

const SIGNED: [&str; 9] = [
    "intent",
    "context-id",
    "message-id",
    "from",
    "to",
    "capability",
    "session-id",
    "claims",
    "body-hash",
];

#[derive(Clone)]
pub struct Message {
    key: &'static str,
    age: i64,
    body: &'static str,
    headers: BTreeMap<&'static str, String>,
}

fn sha256(text: &str) -> String {
    hex::encode(digest::digest(&digest::SHA256, text.as_bytes()))
}

fn signature(key: &str, time: i64, line: &str, header: impl Fn(&str) -> Option<String>) -> String {
    let values = SIGNED.map(|name| header(name).unwrap_or_default()).join("\n");
    let text = format!("agent-reach/1.3\n{time}\n{line}\n{values}");
    let mac = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), text.as_bytes());
    format!("t={time},kid={},v1={}", &sha256(key)[..8], hex::encode(mac))
}

impl Message {
    pub fn sound() -> Self {
        let headers = [
            ("context-id", "3f2b8c1e-5a47-4d09-9b6e-0c8d7e41a2f5".to_owned()),
            ("message-id", "auto_1".to_owned()),
            ("from", "demo/caller".to_owned()),
            ("to", "demo/worker".to_owned()),
            ("body-hash", sha256("hello")),
        ];
        Self { key: SIGNING_KEY, age: 0, body: "hello", headers: headers.into() }
    }

    pub fn with(mut self, name: &'static str, value: &str) -> Self {
        self.headers.insert(name, value.to_owned());
        self
    }

    pub fn signed(self) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        let signature =
            signature(self.key, now - self.age, "POST\n/x", |name| self.headers.get(name).cloned());
        self.with("signature", &signature)
    }

    pub fn to(&self, worker: &Sidecar, peer: &reqwest::Client) -> reqwest::RequestBuilder {
        let request = peer.post(format!("https://{}/x", worker.mesh)).body(self.body);
        self.headers.iter().fold(request, |request, (name, value)| {
            request.header(format!("agent-reach-{name}"), value)
        })
    }
}

/// The test's own sidecar is the server here, and it is the client's certificate that is on trial.
#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::Error::General("the mesh speaks TLS 1.3 alone".into()))
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        rustls::crypto::aws_lc_rs::default_provider()
            .signature_verification_algorithms
            .supported_schemes()
    }
}

pub fn peer(leaf: Option<&Leaf>, alpn: &str) -> reqwest::Client {
    let config = ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ))
    .with_safe_default_protocol_versions()
    .unwrap()
    .dangerous()
    .with_custom_certificate_verifier(Arc::new(AnyServer));
    let mut config = match leaf {
        Some(leaf) => {
            let chain =
                CertificateDer::pem_slice_iter(leaf.cert.as_bytes()).map(Result::unwrap).collect();
            config
                .with_client_auth_cert(
                    chain,
                    PrivateKeyDer::from_pem_slice(leaf.key.as_bytes()).unwrap(),
                )
                .unwrap()
        }
        None => config.with_no_client_auth(),
    };
    config.alpn_protocols = vec![alpn.into()];
    client_builder().no_proxy().tls_backend_preconfigured(config).build().unwrap()
}

#[tokio::test]
async fn a_call_that_fails_any_check_never_reaches_the_agent() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    let worker = mesh.sidecar("worker").agent(agent.port).start().await;
    let sound = Message::sound;
    for (sent, alpn) in ["h2", "http/1.1"].into_iter().enumerate() {
        let caller = peer(Some(&mesh.ca.leaf("demo/caller")), alpn);
        for (message, cause) in [
            (sound(), "no Agent-Reach-Signature"),
            (sound().with("signature", "v1=abc"), "malformed"),
            (Message { key: "another-key", ..sound() }.signed(), "unknown key"),
            (Message { body: "HELLO", ..sound() }.signed(), "Body-Hash"),
            (Message { age: 400, ..sound() }.signed(), "clock"),
            (Message { age: -400, ..sound() }.signed(), "clock"),
            (sound().with("from", "demo/admin").signed(), "certificate is that of demo/caller"),
            (sound().with("to", "demo/other").signed(), "this agent is demo/worker"),
            (sound().signed().with("intent", "execute"), "does not match"),
        ] {
            let answer = message.to(&worker, &caller).answer().await;
            let detail = answer.problem(401, "signature_invalid")["detail"].to_string();
            assert!(detail.contains(cause) && !detail.contains(SIGNING_KEY), "{detail}");
        }
        let twice = sound().signed().to(&worker, &caller).header("agent-reach-from", "demo/admin");
        twice.answer().await.problem(400, "bad_request");

        let stranger = peer(Some(&mesh.ca.leaf("other/caller")), alpn);
        let refused =
            sound().with("from", "other/caller").signed().to(&worker, &stranger).answer().await;
        assert!(refused.problem(403, "forbidden")["detail"].to_string().contains("policy.allow"));
        for leaf in
            [Some(&Ca::generate().leaf("demo/caller")), Some(&mesh.ca.localhost("caller")), None]
        {
            assert!(sound().signed().to(&worker, &peer(leaf, alpn)).try_answer().await.is_err());
        }

        assert_eq!(agent.count(), sent);
        let forged = sound()
            .with("session-state", "forged")
            .signed()
            .to(&worker, &caller)
            .header("x-agent-reach-from", "demo/admin");
        assert_eq!(forged.answer().await.ok().text(), "hello");
        assert_eq!(agent.last_call().header("x-agent-reach-from"), None);
        assert_eq!(agent.last_call().header("agent-reach-session-state"), None);
    }
    assert!(!worker.process.logs().contains(SIGNING_KEY));
}

#[tokio::test]
async fn the_agent_can_verify_the_signature_that_it_is_given() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    let profile = json!({"capabilities": [{"name": "x", "intents": ["plan"]}, {"name": "y"}]});
    let worker = mesh.sidecar("worker").agent(agent.port).profile(profile);
    let (worker, caller) = tokio::join!(worker.start(), mesh.sidecar("caller").start());
    caller.post("/agents/worker/x").body("hello").answer().await.ok();
    // A caller that names the wrong capability is corrected.
    let mistaken = Message::sound().with("capability", "y").with("intent", "plan").signed();
    mistaken.to(&worker, &peer(Some(&mesh.ca.leaf("demo/caller")), "h2")).answer().await.ok();

    assert_eq!(agent.count(), 2);
    for call in agent.calls() {
        let header = |name: &str| call.header(&format!("agent-reach-{name}")).map(str::to_owned);
        let given = header("signature").unwrap();
        let time = given[2..given.find(',').unwrap()].parse().unwrap();
        assert_eq!(given, signature(SIGNING_KEY, time, "POST\n/x", header));
        assert_eq!(
            ["capability", "intent", "body-hash"].map(|name| header(name).unwrap()),
            ["x", "plan", &sha256("hello")]
        );
    }
}

#[tokio::test]
async fn a_sidecar_with_the_wrong_key_or_authority_tells_its_agent_why() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    let mut foreign = Ca::generate().leaf("demo/caller");
    foreign.roots += &mesh.ca.root;
    let (_worker, wrong_key, foreign) = tokio::join!(
        mesh.sidecar("worker").agent(agent.port).start(),
        mesh.sidecar("caller")
            .file("signing.key", "another-key-that-is-long-enough-to-use")
            .start(),
        mesh.sidecar("caller").leaf(&foreign).start(),
    );
    assert_eq!(
        wrong_key.post("/agents/worker/x").answer().await.problem(401, "signature_invalid")["delivered"],
        "no"
    );
    let problem = foreign.post("/agents/worker/x").answer().await.problem(503, "unavailable");
    assert_eq!(problem["delivered"], "no");
    assert!(problem["detail"].to_string().contains("alert"), "{problem}");
    assert_eq!(agent.count(), 0);
}
