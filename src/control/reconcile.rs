//! What no admission sees: a namespace that has lost its NetworkPolicy, sidecars that an upgrade
//! left behind, and a store's pod that a rollback cannot replace.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Pod};
use kube::api::{Api, DeleteParams, ListParams, Preconditions, ResourceExt};
use tokio::time::{sleep, timeout};

use super::{
    installation::Installation,
    services::{ETCD, REDIS},
    sidecars::each_pod,
};
use crate::{
    protocol::{CONTAINER, INJECTED},
    telemetry::Metrics,
};

/// Each survey lists every pod that has a sidecar.
const SURVEY_EVERY: Duration = Duration::from_secs(60);
const STORES_EVERY: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(5);
const LONGEST_PASS: Duration = Duration::from_secs(120);

pub struct Reconciler {
    pub client: kube::Client,
    pub namespace: String,
    /// That of new sidecars.
    pub image: String,
    pub installation: Arc<Installation>,
    pub metrics: Arc<Metrics>,
}

impl Reconciler {
    pub async fn run(self) {
        tokio::join!(
            repeat("survey the sidecars", SURVEY_EVERY, || self.survey()),
            repeat("look at the stores' pods", STORES_EVERY, || self.replace_stuck_stores()),
        );
    }

    async fn survey(&self) -> anyhow::Result<()> {
        let (mut namespaces, mut all, mut outdated) = (BTreeSet::new(), 0_u32, 0_u32);
        each_pod(&self.client, ListParams::default().labels(INJECTED), |pod| {
            namespaces.extend(pod.namespace());
            let mut containers = pod.spec.iter().flat_map(|spec| &spec.init_containers).flatten();
            let image = containers.find(|it| it.name == CONTAINER).and_then(|it| it.image.as_ref());
            all += 1;
            outdated += u32::from(image.is_some_and(|it| release(it) != release(&self.image)));
        })
        .await?;
        let set = |name, help, count: u32| self.metrics.gauge(name, help, &[]).set(count);
        set("reach_control_sidecars", "Pods that have a sidecar.", all);
        let help = "Those whose sidecar is not of the image that new pods get.";
        set("reach_control_outdated_sidecars", help, outdated);

        let (mut failures, mut last) = (0, Ok(()));
        for namespace in namespaces {
            if let Err(error) = self.installation.copy_network_policy(&namespace).await {
                failures += 1;
                last = Err(error.context(format!("the NetworkPolicy of {namespace}")));
            }
        }
        let help = "Namespaces with sidecars whose NetworkPolicy could not be set.";
        set("reach_control_unprotected_namespaces", help, failures);
        last
    }

    /// A StatefulSet replaces a pod only once it is ready, so one that bad values keep from starting
    /// would outlast their rollback. The highly available sets have no such rule.
    async fn replace_stuck_stores(&self) -> anyhow::Result<()> {
        let sets = Api::<StatefulSet>::namespaced(self.client.clone(), &self.namespace);
        let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
        for store in [ETCD, REDIS] {
            let name = format!("{store}-0");
            // The pod first: read second, it could be of a newer revision than the set.
            let Some(pod) = pods.get_opt(&name).await? else { continue };
            if sets.get_opt(store).await?.is_some_and(|set| is_stuck(&pod, &set)) {
                tracing::warn!(pod = name, "replacing a pod that is stuck on an old revision");
                let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
                pods.delete(&name, &DeleteParams { preconditions, ..Default::default() }).await?;
            }
        }
        Ok(())
    }
}

async fn repeat<F>(what: &str, every: Duration, pass: impl Fn() -> F)
where
    F: Future<Output = anyhow::Result<()>>,
{
    let mut pause = RETRY;
    loop {
        match timeout(LONGEST_PASS, pass()).await.context("the API server is too slow").flatten() {
            Ok(()) => {
                pause = RETRY;
                sleep(every).await;
            }
            Err(error) => {
                tracing::warn!(error = format!("{error:#}"), "cannot {what}");
                sleep(pause).await;
                pause = SURVEY_EVERY.min(2 * pause);
            }
        }
    }
}

/// An image's name without its registry, which another webhook may have changed to a mirror.
fn release(image: &str) -> &str {
    image.rsplit('/').next().unwrap_or(image)
}

fn is_stuck(pod: &Pod, set: &StatefulSet) -> bool {
    let status = set.status.as_ref().filter(|it| it.observed_generation == set.metadata.generation);
    let wanted = status.and_then(|status| status.update_revision.as_ref());
    let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
    wanted.is_some_and(|wanted| pod.labels().get("controller-revision-hash") != Some(wanted))
        && !conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
        && pod.metadata.deletion_timestamp.is_none()
}
