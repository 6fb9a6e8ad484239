//! The issuer in `reach control`, with real sidecars, etcd and Redis.

mod api_server;
mod grants;
mod rotation;
mod stores;
mod upgrade;
mod upkeep;

use std::process::Command;

use api_server::{ApiServer, token};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PublicKeyData,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const CALL: &str = "/agents/worker/x";

/// What a cluster would supply. The mesh's etcd has no logins; tests of the stores bring their own.
struct Cluster {
    api: ApiServer,
    mesh: Mesh,
    dir: TempDir,
}

/// One replica of `reach control`.
struct Control {
    process: Process,
    port: u16,
}

impl Cluster {
    async fn start() -> Self {
        let (api, dir) = (ApiServer::start().await, TempDir::new().unwrap());
        write_file(dir.path().join("kubeconfig"), api.kubeconfig());
        Self { api, mesh: Mesh::start().await, dir }
    }

    /// `reach ARGS`, with the stand-in as the only cluster that it can find.
    fn reach(&self, args: &[&str]) -> Command {
        let mut reach = reach_command(args);
        reach.env("KUBECONFIG", self.dir.path().join("kubeconfig"));
        reach.env_remove("KUBERNETES_SERVICE_HOST");
        reach
    }

    fn spawn_control(&self, flags: &[&str]) -> Control {
        self.spawn_control_of(Release::Current, flags)
    }

    fn spawn_control_of(&self, release: Release, flags: &[&str]) -> Control {
        let port = free_port();
        let listen = format!("--listen=127.0.0.1:{port}");
        let mut control = self.reach(&["control", "--image=reach", &listen]);
        control.args(flags).env("REACH_CONTROL_NAMESPACE", api_server::NAMESPACE);
        control.env("REACH_CONTROL_ETCD", self.mesh.etcd.urls().join(","));
        Control { process: Process::spawn("control", release.runs(control)), port }
    }

    async fn control(&self, flags: &[&str]) -> Control {
        let control = self.spawn_control(flags);
        self.serves(&control).await;
        control
    }

    async fn serves(&self, control: &Control) {
        control.process.wait_for_port(control.port).await;
    }

    fn services_roots(&self) -> String {
        self.api.entry("agent-reach-services", "ca.crt")
    }

    /// A sidecar in `demo` that has nothing but a token.
    fn sidecar(&self, id: &str, control: &Control) -> SidecarPlan {
        let url = format!("https://127.0.0.1:{}", control.port);
        let issuer = json!({"url": url, "token_file": "token", "roots": "issuer.crt"});
        self.mesh
            .sidecar(id)
            .file("token", token(&format!("demo/{id}"), "agent-reach") + "\n")
            .file("issuer.crt", self.services_roots())
            .settings(json!({"identity": {"files": null, "issuer": issuer}, "signing": null}))
    }

    fn post(&self, control: &Control, path: &str) -> reqwest::RequestBuilder {
        let roots = reqwest::Certificate::from_pem(self.services_roots().as_bytes()).unwrap();
        let client = client_builder().tls_certs_only([roots]).no_proxy().build().unwrap();
        client.post(format!("https://127.0.0.1:{}{path}", control.port))
    }

    /// What a sidecar of `agent` is given, and the private key that goes with it.
    async fn grant(&self, control: &Control, agent: &str) -> (Value, String) {
        let key = KeyPair::generate().unwrap();
        let request = self.post(control, "/v1/identity").bearer_auth(token(agent, "agent-reach"));
        let answer = request.json(&json!({"public_key": key.public_key_pem()})).answer().await;
        (answer.ok().json(), key.serialize_pem())
    }

    /// Stores an intermediate CA under a new root, as cert-manager would, and gives the root.
    fn put_ca(&self, secret: &str) -> String {
        let params = |key: &KeyPair| {
            let mut params = CertificateParams::default();
            params.distinguished_name.push(DnType::CommonName, hex::encode(&key.der_bytes()[..8]));
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params
        };
        let [root_key, key] = [(); 2].map(|()| KeyPair::generate().unwrap());
        let root = CertifiedIssuer::self_signed(params(&root_key), root_key).unwrap();
        let certificate = params(&key).signed_by(&key, &root).unwrap().pem();
        let entries =
            json!({"tls.crt": certificate, "tls.key": key.serialize_pem(), "ca.crt": root.pem()});
        self.api.put_secret(secret, entries);
        root.pem()
    }
}

async fn fingerprints(sidecar: &Sidecar) -> Value {
    sidecar.status().await["fingerprints"].clone()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
