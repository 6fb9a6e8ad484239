//! `reach doctor --kube`: what the pods show, and the findings of some of their sidecars.

use std::collections::HashSet;

use futures_util::{StreamExt, stream};
use serde::Serialize;

use super::{Cluster, Failure, cluster::Pod};
use crate::doctor::{Finding, Report, Status};

/// Each lists the whole registry and visits its peers.
const EXAMINED: usize = 12;
const AT_ONCE: usize = 4;

#[derive(Serialize)]
pub struct ClusterReport {
    pub ok: bool,
    pub checks: Vec<Finding>,
    pub sidecars: Vec<Report>,
}

impl Cluster {
    /// Examines those of `pods` that are not ready, and then `each` other, or one in each namespace.
    pub async fn examine(&self, pods: &[Pod], each: bool) -> Result<ClusterReport, Failure> {
        let control = self.control().await?;
        let mut checks = vec![running(&control), ready(pods), outdated(pods, control.first())];
        let mut seen = HashSet::new();
        let chosen = pods.iter().rev().filter(|pod| pod.is_running);
        let chosen = chosen.filter(|pod| !pod.is_ready || each || seen.insert(&pod.namespace));
        let ask = |pod| async move {
            let report =
                async { self.connect(std::slice::from_ref(pod)).await?.examination().await };
            (pod, report.await)
        };
        let (mut answers, mut sidecars) =
            (stream::iter(chosen.take(EXAMINED)).map(ask).buffered(AT_ONCE), Vec::new());
        while let Some((pod, answer)) = answers.next().await {
            match answer {
                Ok(report) => sidecars.push(report),
                Err(why) => checks.push(Finding::fail(
                    "sidecar",
                    why.message,
                    format!("see `kubectl -n {} logs {} -c agent-reach`", pod.namespace, pod.name),
                )),
            }
        }
        let ok =
            checks.iter().all(|it| it.status != Status::Fail) && sidecars.iter().all(|it| it.ok);
        Ok(ClusterReport { ok, checks, sidecars })
    }
}

fn running(control: &[Pod]) -> Finding {
    match control.iter().filter(|pod| pod.is_ready).count() {
        0 => Finding::fail(
            "control",
            "no pod of `reach control` is ready, so new pods get no sidecar and certificates run out",
            "install the chart, or see the log of deployment/agent-reach-control",
        ),
        ready => Finding::ok("control", format!("{ready} of {} pods are ready", control.len())),
    }
}

fn ready(pods: &[Pod]) -> Finding {
    let unready = Vec::from_iter(pods.iter().filter(|pod| !pod.is_ready).map(Pod::to_string));
    if unready.is_empty() {
        return Finding::ok("pods", format!("{0} of {0} sidecars are ready", pods.len()));
    }
    let remedy = "see their findings below; for one that does not run, `kubectl describe pod`";
    Finding::warn("pods", format!("not ready: {}", unready.join(", ")), remedy)
}

fn outdated(pods: &[Pod], control: Option<&Pod>) -> Finding {
    let Some(Pod { image, .. }) = control else {
        return Finding::skip("outdated", "it needs a pod of `reach control`");
    };
    let old = pods.iter().filter(|pod| pod.image != *image);
    let old = Vec::from_iter(old.map(|pod| format!("{pod} ({})", pod.image)));
    if old.is_empty() {
        return Finding::ok("outdated", format!("every sidecar runs {image}"));
    }
    let remedy = "restart their workloads with `kubectl rollout restart`";
    Finding::warn(
        "outdated",
        format!("new sidecars run {image}, but not {}", old.join(", ")),
        remedy,
    )
}
