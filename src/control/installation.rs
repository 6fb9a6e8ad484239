//! Finishes what the chart cannot: it knows neither the webhook's roots nor the namespaces that
//! will hold agents.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, networking::v1::NetworkPolicy},
};
use kube::{
    Resource, ResourceExt,
    api::{Api, DeleteParams, ObjectMeta, Patch, PatchParams},
};
use serde_json::json;
use tokio::time::{sleep, timeout};

/// The chart's MutatingWebhookConfiguration.
const WEBHOOKS: &str = "agent-reach";
/// The chart's NetworkPolicy for pods with a sidecar.
const AGENTS_POLICY: &str = "agent-reach-agents";
const FIELD_MANAGER: &str = "reach-control";

/// A tool that replaces the chart's objects whole also wipes the roots. Pods wait this long then.
const RECHECK: Duration = Duration::from_secs(10);
/// Helm creates the webhooks just after our pods.
const RETRY: Duration = Duration::from_secs(1);

pub struct Installation {
    client: kube::Client,
    namespace: String,
    trusted: AtomicBool,
}

impl Installation {
    /// Has the API server trust `roots` for the webhook, and from then on keeps it so.
    pub fn start(client: kube::Client, namespace: String, roots: &str) -> Arc<Self> {
        let installation = Arc::new(Self { client, namespace, trusted: AtomicBool::new(false) });
        tokio::spawn(installation.clone().publish_roots(ByteString(roots.into())));
        installation
    }

    /// Whether the API server has been given the roots.
    pub fn is_trusted(&self) -> bool {
        self.trusted.load(Ordering::Relaxed)
    }

    /// Gives `namespace` the chart's policy, or takes it away if the chart has none. The copy goes
    /// with the chart.
    pub async fn copy_network_policy(&self, namespace: &str) -> anyhow::Result<()> {
        if namespace == self.namespace {
            return Ok(());
        }
        let policies = |namespace| Api::<NetworkPolicy>::namespaced(self.client.clone(), namespace);
        let Some(original) = policies(&self.namespace).get_opt(AGENTS_POLICY).await? else {
            let copy = policies(namespace).get_opt(AGENTS_POLICY).await?;
            // One that a user made has no such owner.
            if copy.is_some_and(|copy| copy.owner_references().iter().any(|it| it.name == WEBHOOKS))
            {
                policies(namespace).delete(AGENTS_POLICY, &DeleteParams::default()).await?;
            }
            return Ok(());
        };
        let owner = self.webhooks().get_metadata(WEBHOOKS).await?.owner_ref(&());
        let metadata = ObjectMeta {
            name: Some(AGENTS_POLICY.to_owned()),
            owner_references: Some(owner.into_iter().collect()),
            ..ObjectMeta::default()
        };
        let copy = Patch::Apply(NetworkPolicy { metadata, spec: original.spec });
        let params = PatchParams::apply(FIELD_MANAGER).force();
        policies(namespace).patch(AGENTS_POLICY, &params, &copy).await?;
        Ok(())
    }

    async fn publish_roots(self: Arc<Self>, roots: ByteString) {
        loop {
            let written = timeout(RECHECK, self.write_roots(&roots)).await;
            match written.context("the API server is too slow").flatten() {
                Ok(()) => self.trusted.store(true, Ordering::Relaxed),
                Err(error) => {
                    tracing::warn!(
                        error = format!("{error:#}"),
                        "cannot publish the webhook's roots"
                    );
                }
            }
            sleep(if self.is_trusted() { RECHECK } else { RETRY }).await;
        }
    }

    async fn write_roots(&self, roots: &ByteString) -> anyhow::Result<()> {
        let found = self.webhooks().get(WEBHOOKS).await;
        let found = found.with_context(|| format!("cannot read the webhooks {WEBHOOKS}"))?;
        let stale: Vec<_> = (found.webhooks.iter().flatten())
            .filter(|webhook| webhook.client_config.ca_bundle.as_ref() != Some(roots))
            .map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": roots}}))
            .collect();
        if !stale.is_empty() {
            let params =
                PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..Default::default() };
            let patch = Patch::Strategic(json!({"webhooks": stale}));
            self.webhooks().patch(WEBHOOKS, &params, &patch).await?;
        }
        Ok(())
    }

    fn webhooks(&self) -> Api<MutatingWebhookConfiguration> {
        Api::all(self.client.clone())
    }
}
