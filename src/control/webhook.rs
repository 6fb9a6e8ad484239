//! Answers the API server's admission reviews: the pure decision, and around it the two things
//! that need the cluster.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    api::{Api, DynamicObject, ListParams, ObjectMeta},
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview, Operation},
};
use serde_json::Value;
use tokio::time::timeout;

use super::{
    inject::{self, Decision, Template},
    installation::Installation,
};
use crate::{
    protocol::{AgentName, INJECTED},
    telemetry::Metrics,
};

/// Well inside the 10 s that the API server waits for us, so a slow look-up refuses no pod.
const LOOK_UP_TIME: Duration = Duration::from_secs(4);
/// Pods of one ServiceAccount that are compared with a new one. It is only for a warning.
const PODS_COMPARED: u32 = 100;

pub struct Webhook {
    pub client: kube::Client,
    pub template: Template,
    pub installation: Arc<Installation>,
    pub metrics: Arc<Metrics>,
}

impl Webhook {
    /// Takes and returns an AdmissionReview as JSON. Fails only if `body` is not one.
    pub async fn review(&self, body: &[u8]) -> anyhow::Result<Vec<u8>> {
        let review: AdmissionReview<DynamicObject> = serde_json::from_slice(body)?;
        let request: AdmissionRequest<DynamicObject> = review.try_into()?;
        Ok(serde_json::to_vec(&self.answer(&request).await?.into_review())?)
    }

    async fn answer(
        &self,
        request: &AdmissionRequest<DynamicObject>,
    ) -> anyhow::Result<AdmissionResponse> {
        let mut response = AdmissionResponse::from(request);
        let creates_pod = request.operation == Operation::Create && request.kind.kind == "Pod";
        let Some(object) = request.object.as_ref().filter(|_| creates_pod) else {
            return Ok(response);
        };
        let pod = serde_json::to_value(object)?;
        let namespace = request.namespace.as_deref().unwrap_or("default");
        // It goes into the path of our own requests, and anybody may have sent this review.
        AgentName::check_namespace(namespace).map_err(anyhow::Error::msg)?;
        let workload = workload(&object.metadata);
        let decision = inject::decide(&pod, &self.template);
        let result = match decision {
            Decision::Inject { .. } => "injected",
            Decision::Skip { .. } => "skipped",
            Decision::Refuse { .. } => "refused",
        };
        let (help, labels) = ("Pods that the webhook was asked about.", [("result", result)]);
        self.metrics.counter("reach_control_admissions_total", help, &labels).increment(1);
        let warnings = match decision {
            Decision::Refuse { reason } => {
                tracing::warn!(namespace, workload, reason, "refused a pod");
                response.result.code = 400;
                return Ok(response.deny(reason));
            }
            Decision::Skip { warning } => warning.into_iter().collect(),
            Decision::Inject { patch, mut warnings } => {
                if !patch.is_empty() {
                    response = response.with_patch(patch)?;
                }
                let (shared, unprotected) = tokio::join!(
                    self.shared_account(&pod, namespace, &workload),
                    self.protect(namespace, request.dry_run),
                );
                warnings.extend(shared.into_iter().chain(unprotected));
                warnings
            }
        };
        // A controller that creates a pod shows nobody its warnings.
        for warning in &warnings {
            tracing::warn!(namespace, workload, warning, "admitted a pod with a warning");
        }
        response.warnings = Some(warnings);
        Ok(response)
    }

    async fn shared_account(&self, pod: &Value, namespace: &str, ours: &str) -> Option<String> {
        let account = inject::service_account(pod);
        let query = ListParams::default()
            .labels(INJECTED)
            .fields(&format!(
                "spec.serviceAccountName={account},status.phase!=Succeeded,status.phase!=Failed"
            ))
            .limit(PODS_COMPARED);
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let found = timeout(LOOK_UP_TIME, pods.list_metadata(&query)).await.ok()?;
        let found = found.inspect_err(|error| tracing::warn!(%error, "cannot list pods")).ok()?;
        let live = found.iter().filter(|other| other.metadata.deletion_timestamp.is_none());
        let other = live.map(|other| workload(&other.metadata)).find(|other| other != ours)?;
        Some(inject::shared_account_warning(account, &other))
    }

    async fn protect(&self, namespace: &str, dry_run: bool) -> Option<String> {
        if dry_run {
            return None;
        }
        let copied = timeout(LOOK_UP_TIME, self.installation.copy_network_policy(namespace)).await;
        let error = copied.map_err(anyhow::Error::from).flatten().err()?;
        Some(format!("the agent's own port may be open, for want of a NetworkPolicy: {error:#}"))
    }
}

/// What a pod belongs to, the same across a Deployment's revisions and a CronJob's runs.
fn workload(pod: &ObjectMeta) -> String {
    let owner = pod.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    let Some(owner) = owner else {
        let name = pod.generate_name.as_ref().or(pod.name.as_ref());
        return format!("Pod {}", name.map_or("", String::as_str));
    };
    let hash = pod.labels.as_ref().and_then(|labels| labels.get("pod-template-hash"));
    // A CronJob names each Job after the minute that it was due, counted from 1970.
    let is_minute = |text: &str| text.len() >= 8 && text.bytes().all(|byte| byte.is_ascii_digit());
    match (owner.kind.as_str(), owner.name.rsplit_once('-')) {
        ("ReplicaSet", Some((name, end))) if hash.is_some_and(|hash| hash == end) => {
            format!("Deployment {name}")
        }
        ("Job", Some((name, end))) if is_minute(end) => format!("CronJob {name}"),
        (kind, _) => format!("{kind} {}", owner.name),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn revisions_and_runs_are_one_workload() {
        let owned_by = |kind: &str, name: &str| {
            let owner = json!({"apiVersion": "", "uid": "", "controller": true, "kind": kind, "name": name});
            let pod = json!({"labels": {"pod-template-hash": "5d9f"}, "ownerReferences": [owner]});
            workload(&serde_json::from_value(pod).unwrap())
        };
        assert_eq!(owned_by("ReplicaSet", "plan-b-5d9f"), "Deployment plan-b");
        assert_eq!(owned_by("ReplicaSet", "plan-b"), "ReplicaSet plan-b");
        assert_eq!(owned_by("Job", "report-29971234"), "CronJob report");
        assert_eq!(owned_by("Job", "report-2"), "Job report-2");
        assert_eq!(owned_by("StatefulSet", "stock"), "StatefulSet stock");
    }
}
