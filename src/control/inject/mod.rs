//! Puts a pod in the mesh: a pure function from a pod to a patch, shared by the webhook and
//! `reach inject`.
//!
//! Pods are read as plain JSON and the patch is written by hand, never by comparing typed pods,
//! so that fields newer than this program survive.

mod annotations;
mod manifests;
mod patch;
mod pod;
mod resources;
mod sidecar;
mod template;
#[cfg(test)]
mod tests;

use json_patch::Patch;
use serde_json::{Value, json};

use self::{
    annotations::Choices,
    patch::Additions,
    pod::{EXPOSED, INJECT, ISSUER_ROOTS, items, tcp_ports},
};
pub use self::{
    manifests::inject_manifests,
    template::{SidecarArgs, Template},
};
use crate::protocol::{AgentName, CONTAINER, INJECTED, excerpt};

/// What an agent keeps for its own shutdown after the longest drain: Kubernetes's usual period.
const SHUTDOWN_SECONDS: u64 = 30;

pub enum Decision {
    Inject {
        patch: Patch,
        warnings: Vec<String>,
    },
    /// Admitted as it is.
    Skip {
        warning: Option<String>,
    },
    Refuse {
        reason: String,
    },
}

/// Decides for a pod that has opted in, by a label of its own or else of its namespace.
pub fn decide(pod: &Value, template: &Template) -> Decision {
    try_decide(pod, template).unwrap_or_else(|reason| Decision::Refuse { reason })
}

fn try_decide(pod: &Value, template: &Template) -> Result<Decision, String> {
    let label = opt_in(pod, "labels")?;
    if label == Some(false) || opt_in(pod, "annotations")? == Some(false) {
        return Ok(Decision::Skip { warning: None });
    }
    if has_sidecar(pod) {
        return Ok(Decision::Inject { patch: finish_offline_pod(pod, template), warnings: vec![] });
    }
    let account = service_account(pod);
    if account == "default" {
        let reason = "an agent is named by its ServiceAccount and cannot use \"default\": \
                      create one and set serviceAccountName";
        return match label {
            Some(_) => Err(reason.to_owned()),
            None => Ok(Decision::Skip { warning: Some(format!("no sidecar was added: {reason}")) }),
        };
    }
    AgentName::check_id(account)
        .map_err(|why| format!("the ServiceAccount's name is the agent's id, and {why}"))?;
    let choices = Choices::read(pod, template)?;
    check_fit(pod, &choices)?;
    Ok(Decision::Inject {
        patch: patch(pod, template, &choices),
        warnings: warnings(pod, &choices),
    })
}

pub fn service_account(pod: &Value) -> &str {
    ["serviceAccountName", "serviceAccount"]
        .into_iter()
        .find_map(|field| pod["spec"][field].as_str().filter(|name| !name.is_empty()))
        .unwrap_or("default")
}

pub fn shared_account_warning(account: &str, other_workload: &str) -> String {
    format!(
        "{other_workload} also uses the ServiceAccount {account}, so both are one agent and share \
         its calls: give each its own"
    )
}

fn opt_in(pod: &Value, place: &str) -> Result<Option<bool>, String> {
    match &pod["metadata"][place][INJECT] {
        Value::Null => Ok(None),
        value if value == "enabled" => Ok(Some(true)),
        value if value == "disabled" => Ok(Some(false)),
        value => Err(format!(
            "{INJECT} is {}: write enabled or disabled",
            excerpt(value.as_str().unwrap_or(&value.to_string()))
        )),
    }
}

fn has_sidecar(pod: &Value) -> bool {
    let named = |list: &str, name: &str| items(&pod["spec"][list]).any(|item| item["name"] == name);
    named("initContainers", CONTAINER) && named("volumes", sidecar::IDENTITY_VOLUME)
}

/// `reach inject` may not have known the roots. Any other pod with a sidecar needs nothing more.
fn finish_offline_pod(pod: &Value, template: &Template) -> Patch {
    let mut additions = Additions::to(pod);
    if pod["metadata"]["annotations"][ISSUER_ROOTS].is_null() {
        let roots = template.roots.iter().map(|roots| (ISSUER_ROOTS, json!(roots)));
        additions.set("/metadata/annotations", roots.collect());
    }
    additions.into_patch()
}

/// Refuses a pod that the sidecar cannot share.
fn check_fit(pod: &Value, choices: &Choices) -> Result<(), String> {
    let spec = &pod["spec"];
    if spec["hostNetwork"] == true {
        return Err(format!(
            "hostNetwork would lend this agent's identity to everything on the node: \
             remove hostNetwork, or label the pod {INJECT}: disabled"
        ));
    }
    if spec["os"]["name"] == "windows" {
        return Err(format!("the sidecar needs Linux: label this pod {INJECT}: disabled"));
    }
    let containers = || items(&spec["initContainers"]).chain(items(&spec["containers"]));
    if containers().any(|container| container["name"] == CONTAINER) {
        return Err(format!("the sidecar is named {CONTAINER}: rename your container"));
    }
    let mounts = containers().flat_map(|container| items(&container["volumeMounts"]));
    for volume in mounts.chain(items(&spec["volumes"])) {
        if let Some(name) = sidecar::VOLUMES.into_iter().find(|name| volume["name"] == *name) {
            return Err(format!("the volume {name} is the sidecar's alone: use another name"));
        }
    }
    let declared = containers().flat_map(tcp_ports).map(|(_, port)| port);
    let listen = &choices.settings.listen;
    let ours = [("local", listen.local), ("mesh", listen.mesh), ("admin", listen.admin)];
    for port in declared.chain(choices.settings.agent.port) {
        if let Some((listener, _)) = ours.iter().find(|(_, address)| address.port() == port) {
            return Err(format!(
                "port {port} clashes with the sidecar's {listener} port: use another, or move the \
                 sidecar's with the annotation {}listen.{listener}",
                annotations::SETTING
            ));
        }
    }
    if listen.admin.ip().is_loopback() || listen.mesh.ip().is_loopback() {
        return Err("the kubelet and peers cannot reach loopback: \
                    put listen.admin and listen.mesh on 0.0.0.0 or [::]"
            .to_owned());
    }
    Ok(())
}

fn warnings(pod: &Value, choices: &Choices) -> Vec<String> {
    let mut warnings = Vec::new();
    if choices.settings.agent.port.is_none() && !choices.only_calls {
        warnings.push(
            "the pod has no port, so it can call but not be called: \
             set agent-reach.io/port to a port, or to none"
                .to_owned(),
        );
    }
    if pod["spec"]["shareProcessNamespace"] == true || pod["spec"]["hostPID"] == true {
        warnings.push(
            "with a shared process namespace the agent may read the sidecar's token and keys"
                .to_owned(),
        );
    }
    warnings
}

fn patch(pod: &Value, template: &Template, choices: &Choices) -> Patch {
    let spec = &pod["spec"];
    let mut additions = Additions::to(pod);
    if !pod["metadata"].is_object() {
        additions.add("/metadata", json!({}));
    }
    let mut labels = vec![(INJECTED, json!("true"))];
    labels.extend(choices.exposed.then(|| (EXPOSED, json!("true"))));
    // Without the roots, the pod must pass through the webhook, which adds them.
    labels.extend(template.roots.is_none().then(|| (INJECT, json!("enabled"))));
    additions.set("/metadata/labels", labels);
    let roots = template.roots.iter().map(|roots| (ISSUER_ROOTS, json!(roots)));
    additions.set("/metadata/annotations", roots.collect());

    let url = json!({"name": "AGENT_REACH_URL", "value": format!("http://{}", choices.settings.listen.local)});
    let wait_for_drain =
        json!({"httpGet": {"path": "/drained", "port": choices.settings.listen.admin.port()}});
    for list in ["initContainers", "containers"] {
        for (index, container) in items(&spec[list]).enumerate() {
            let at = format!("/spec/{list}/{index}");
            // First, so that the container's own variables can refer to it.
            if !items(&container["env"]).any(|variable| variable["name"] == url["name"]) {
                additions.prepend(&format!("{at}/env"), url.clone());
            }
            // The kubelet drains the sidecar and signals the agent at once, unless this holds it.
            if list == "containers" && container["lifecycle"]["preStop"].is_null() {
                additions
                    .set(&format!("{at}/lifecycle"), vec![("preStop", wait_for_drain.clone())]);
            }
        }
    }
    // First, so that init containers can call agents. Last in the patch, as it shifts the indexes.
    additions.prepend("/spec/initContainers", sidecar::container(template, choices));
    additions.append("/spec/volumes", sidecar::volumes(choices));
    let secrets = template.sidecar.image_pull_secrets.iter().map(|name| json!({"name": name}));
    let missing = |secret: &Value| !items(&spec["imagePullSecrets"]).any(|has| has == secret);
    additions.append("/spec/imagePullSecrets", secrets.filter(missing).collect());

    let drain = choices.settings.drain;
    let needed =
        drain.grace.saturating_add(drain.timeout).as_secs().saturating_add(SHUTDOWN_SECONDS);
    if spec["terminationGracePeriodSeconds"].as_u64().is_none_or(|seconds| seconds < needed) {
        additions.add("/spec/terminationGracePeriodSeconds", json!(needed));
    }
    additions.into_patch()
}
