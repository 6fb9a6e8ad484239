//! Finds the mesh's live sidecars, and waits until each reports a change of the mesh's Secret.
//!
//! They are found as pods, not in the registry, which lacks those that only call or are not yet
//! healthy. The issuer reads the Secret anew for each grant, so a sidecar that starts after a change
//! already has it.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, bail, ensure};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Pod, Volume};
use kube::api::{Api, ListParams, ResourceExt};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    issuer::{AUDIENCE, CONSOLE},
    secrets::{Held, SecretStore},
    trust::Trust,
};
use crate::{config::ListenSettings, protocol::excerpt, transport::remote};

/// The name of the container port that serves `/status`, where it is not the default one.
const ADMIN_PORT: &str = "reach-admin";

/// All must agree twice, this far apart: a pod that has just started may be missing from the first
/// list, and calls signed before the step must have arrived.
const SETTLE: Duration = Duration::from_secs(2);

/// Each look lists the cluster's pods, so looks grow rarer while somebody lags.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LAST_PAUSE: Duration = Duration::from_secs(8);

const ANSWER: Duration = Duration::from_secs(5);
const ASKED_AT_ONCE: usize = 64;
const PAGE: u32 = 500;
/// Far above any `/status`. A pod is somebody else's program, and may answer without end.
const LARGEST_STATUS: usize = 1 << 20;
const LAGGARDS_NAMED: usize = 20;

pub struct Sidecars {
    pub client: kube::Client,
    /// The mesh's own.
    pub namespace: String,
    /// For each wait.
    pub timeout: Duration,
    /// Pods not to wait for, as `namespace/name`.
    pub skip: Vec<String>,
}

/// What a sidecar's `/status` must say, by JSON pointer.
pub(super) type Wanted = Vec<(String, Value)>;

impl Sidecars {
    /// Waits until all hold the latest logins. One that is too old to follow them never does.
    pub(super) async fn follow(&self, secrets: &SecretStore) -> anyhow::Result<(Held, usize)> {
        let wanted = |trust: &Trust| Ok(vec![("/grant_revision".into(), trust.revision.into())]);
        self.agreement(secrets, wanted).await
    }

    /// Waits for a version of the Secret that all sidecars hold, and counts them.
    pub(super) async fn agreement(
        &self,
        secrets: &SecretStore,
        wanted: impl Fn(&Trust) -> anyhow::Result<Wanted>,
    ) -> anyhow::Result<(Held, usize)> {
        let http = reqwest::Client::builder().tls_certs_only([]).no_proxy().timeout(ANSWER);
        let http = http.redirect(reqwest::redirect::Policy::none()).build()?;
        let started = Instant::now();
        let (mut agreed, mut pause) = (None, FIRST_PAUSE);
        loop {
            let held = secrets.read().await?;
            let wanted = wanted(&held.trust)?;
            let sidecars = self.live().await?;
            let lag = async |(pod, admin): &(String, SocketAddr)| {
                let error = confirm(&http, *admin, &wanted).await.err()?;
                Some(format!("  {pod}: {error:#}"))
            };
            let answers = stream::iter(&sidecars).map(lag).buffered(ASKED_AT_ONCE);
            let laggards: Vec<String> = answers.filter_map(async |lag| lag).collect().await;

            if laggards.is_empty() {
                if agreed.replace(held.trust.revision) == Some(held.trust.revision) {
                    return Ok((held, sidecars.len()));
                }
                sleep(SETTLE).await;
                continue;
            }
            ensure!(
                started.elapsed() < self.timeout,
                "{} of {} sidecars have not confirmed this step:\n{}\nCalls go on working. Mend or delete these pods, or leave them behind with --skip; then run the command again to resume.",
                laggards.len(),
                sidecars.len(),
                laggards[..laggards.len().min(LAGGARDS_NAMED)].join("\n"),
            );
            sleep(pause).await;
            (agreed, pause) = (None, LAST_PAUSE.min(pause + FIRST_PAUSE));
        }
    }

    async fn live(&self) -> anyhow::Result<Vec<(String, SocketAddr)>> {
        let mut found = Vec::new();
        each_pod(&self.client, ListParams::default(), |pod| {
            let name = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
            let admin = live_sidecar(pod, &self.namespace).filter(|_| !self.skip.contains(&name));
            found.extend(admin.map(|admin| (name, admin)));
        })
        .await?;
        Ok(found)
    }
}

/// Visits the cluster's unfinished pods that match, a page at a time.
pub(super) async fn each_pod(
    client: &kube::Client,
    query: ListParams,
    mut visit: impl FnMut(&Pod),
) -> anyhow::Result<()> {
    let pods = Api::<Pod>::all(client.clone());
    let mut query = query.fields("status.phase!=Succeeded,status.phase!=Failed").limit(PAGE);
    loop {
        let page = pods.list(&query).await.context("cannot list the cluster's pods")?;
        page.items.iter().for_each(&mut visit);
        query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if query.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// The admin address of the running container that mounts a token for the issuer, if there is one.
fn live_sidecar(pod: &Pod, mesh_namespace: &str) -> Option<SocketAddr> {
    let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
    // The console has such a token too, but is given nothing that rotates.
    let account = (pod.metadata.namespace.as_deref(), spec.service_account_name.as_deref());
    if account == (Some(mesh_namespace), Some(CONSOLE)) {
        return None;
    }
    let is_token = |volume: &&Volume| {
        let sources = volume.projected.iter().flat_map(|volume| volume.sources.iter().flatten());
        let mut tokens = sources.filter_map(|source| source.service_account_token.as_ref());
        tokens.any(|token| token.audience.as_deref() == Some(AUDIENCE))
    };
    let token = spec.volumes.iter().flatten().find(is_token)?;
    let mut containers = spec.init_containers.iter().flatten().chain(&spec.containers);
    let sidecar = containers.find(|container| {
        container.volume_mounts.iter().flatten().any(|mount| mount.name == token.name)
    })?;
    let statuses = status.init_container_statuses.iter().chain(&status.container_statuses);
    let state = statuses.flatten().find(|status| status.name == sidecar.name)?.state.as_ref()?;
    state.running.as_ref()?;
    let named =
        sidecar.ports.iter().flatten().find(|port| port.name.as_deref() == Some(ADMIN_PORT));
    let port = named.and_then(|port| u16::try_from(port.container_port).ok());
    let port = port.unwrap_or(ListenSettings::default().admin.port());
    Some(SocketAddr::new(status.pod_ip.as_ref()?.parse().ok()?, port))
}

async fn confirm(http: &reqwest::Client, admin: SocketAddr, wanted: &Wanted) -> anyhow::Result<()> {
    let response = http.get(format!("http://{admin}/status")).send().await?.error_for_status()?;
    let body = remote::read(response, LARGEST_STATUS).await.context("its /status")?;
    let status: Value = serde_json::from_slice(&body).context("its /status")?;
    for (pointer, wanted) in wanted {
        let name = pointer.rsplit('/').next().unwrap_or_default();
        match status.pointer(pointer) {
            Some(held) if held == wanted => {}
            Some(Value::String(held)) => bail!("reports {name} {}, not {wanted}", excerpt(held)),
            Some(held) => bail!("reports {name} {}, not {wanted}", excerpt(&held.to_string())),
            None => bail!("reports no {name}: its sidecar is outdated, so restart the pod"),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_running_holder_of_our_token_is_a_live_sidecar() {
        let found = |namespace: &str, audience: &str, state: &str| {
            let token = json!({"serviceAccountToken": {"audience": audience, "path": "token"}});
            let status = json!({"name": "reach", "state": {state: {}}});
            let pod = json!({
                "metadata": {"namespace": namespace},
                "spec": {
                    "serviceAccountName": CONSOLE,
                    "volumes": [{"name": "t", "projected": {"sources": [token]}}],
                    "initContainers": [{"name": "reach", "volumeMounts": [{"name": "t"}]}],
                    "containers": [{"name": "agent"}],
                },
                // A pod is still pending while its init containers call through the sidecar.
                "status": {"phase": "Pending", "podIP": "fd00::7", "initContainerStatuses": [status]},
            });
            live_sidecar(&serde_json::from_value(pod).unwrap(), "mesh")
                .map(|admin| admin.to_string())
        };
        assert_eq!(found("demo", AUDIENCE, "running").unwrap(), "[fd00::7]:8913");
        assert_eq!(found("demo", AUDIENCE, "waiting"), None);
        assert_eq!(found("demo", "vault", "running"), None);
        assert_eq!(found("mesh", AUDIENCE, "running"), None);
    }
}
