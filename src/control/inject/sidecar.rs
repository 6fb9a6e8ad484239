//! The container and the volumes that a pod gains.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    annotations::Choices,
    pod::ISSUER_ROOTS,
    template::{IDENTITY_FOLDER, Template},
};
use crate::{control::issuer::AUDIENCE, protocol::CONTAINER};

pub const IDENTITY_VOLUME: &str = "agent-reach-identity";
const PROFILE_VOLUME: &str = "agent-reach-profile";
const POLICY_VOLUME: &str = "agent-reach-policy";
pub const VOLUMES: [&str; 3] = [IDENTITY_VOLUME, PROFILE_VOLUME, POLICY_VOLUME];

const PROFILE_FOLDER: &str = "/etc/agent-reach/profile";
const POLICY_FOLDER: &str = "/etc/agent-reach/policy";

pub fn container(template: &Template, choices: &Choices) -> Value {
    let listen = &choices.settings.listen;
    let probe = |path: &str, period: u32, failures: u32| {
        json!({
            "httpGet": {"path": path, "port": listen.admin.port()},
            "periodSeconds": period,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        })
    };
    let mounts: Vec<_> = [
        (IDENTITY_VOLUME, IDENTITY_FOLDER, true),
        (PROFILE_VOLUME, PROFILE_FOLDER, choices.profile.is_some()),
        (POLICY_VOLUME, POLICY_FOLDER, choices.policy.is_some()),
    ]
    .into_iter()
    .filter(|(.., wanted)| *wanted)
    .map(|(name, path, _)| json!({"name": name, "mountPath": path, "readOnly": true}))
    .collect();
    let mut container = json!({
        "name": CONTAINER,
        "image": template.sidecar.image,
        "imagePullPolicy": template.sidecar.image_pull_policy,
        "args": ["sidecar"],
        "restartPolicy": "Always",
        "env": environment(choices),
        "ports": [
            {"name": "reach-mesh", "containerPort": listen.mesh.port()},
            {"name": "reach-admin", "containerPort": listen.admin.port()},
        ],
        "resources": choices.resources,
        "securityContext": {
            "runAsNonRoot": true,
            "readOnlyRootFilesystem": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        // The agent starts only after this probe, so it must not ask about the agent. It is patient
        // because a restart would not bring back an issuer that is away.
        "startupProbe": probe("/livez", 1, 600),
        "livenessProbe": probe("/livez", 10, 6),
        "readinessProbe": probe("/readyz", 2, 3),
        "lifecycle": {"preStop": {"exec": {"command": ["reach", "drain"]}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    });
    if let Some(user) = choices.user {
        container["securityContext"]["runAsUser"] = user.into();
        container["securityContext"]["runAsGroup"] = user.into();
    }
    container
}

pub fn volumes(choices: &Choices) -> Vec<Value> {
    let roots = json!({"fieldPath": format!("metadata.annotations['{ISSUER_ROOTS}']")});
    let identity = json!({"name": IDENTITY_VOLUME, "projected": {"sources": [
        {"serviceAccountToken": {"audience": AUDIENCE, "expirationSeconds": 3600, "path": "token"}},
        {"downwardAPI": {"items": [{"path": "roots.crt", "fieldRef": roots}]}},
    ]}});
    let profile = choices.profile.iter().map(|(name, key)| {
        let items = json!([{"key": key, "path": "profile.yaml"}]);
        json!({"name": PROFILE_VOLUME, "configMap": {"name": name, "items": items}})
    });
    let policy = choices
        .policy
        .iter()
        .map(|name| json!({"name": POLICY_VOLUME, "configMap": {"name": name}}));
    [identity].into_iter().chain(profile).chain(policy).collect()
}

fn environment(choices: &Choices) -> Vec<Value> {
    let from_pod = [
        ("POD_IP", "status.podIP"),
        ("REACH_AGENT_ID", "spec.serviceAccountName"),
        ("REACH_AGENT_NAMESPACE", "metadata.namespace"),
        ("REACH_AGENT_INSTANCE", "metadata.name"),
    ]
    .map(|(name, field)| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}));

    let mut variables = BTreeMap::new();
    let mesh = choices.settings.listen.mesh;
    let host = if mesh.is_ipv6() { "[$(POD_IP)]" } else { "$(POD_IP)" };
    variables.insert("REACH_LISTEN_ADVERTISE", format!("{host}:{}", mesh.port()));
    if choices.profile.is_some() {
        variables.insert("REACH_AGENT_PROFILE", format!("{PROFILE_FOLDER}/profile.yaml"));
    }
    if choices.policy.is_some() {
        variables.insert("REACH_POLICY_REGO", POLICY_FOLDER.to_owned());
    }
    // The kubelet expands $(NAME), and reads $$ as one $.
    let chosen = choices.variables.iter();
    variables.extend(chosen.map(|(name, value)| (name.as_str(), value.replace('$', "$$"))));

    let plain = variables.into_iter().map(|(name, value)| json!({"name": name, "value": value}));
    from_pod.into_iter().chain(plain).collect()
}
