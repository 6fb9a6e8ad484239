//! The names that we put on a pod, and reading a pod that is plain JSON.

use serde_json::Value;

/// The label that opts a pod or a namespace in, or a pod out.
pub const INJECT: &str = "agent-reach.io/inject";
/// The label that leaves a pod's own ports open.
pub const EXPOSED: &str = "agent-reach.io/exposed";
/// The annotation that carries the issuer's roots, so that no namespace needs a ConfigMap of ours.
pub const ISSUER_ROOTS: &str = "agent-reach.io/issuer-roots";

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A container's TCP ports, each with its name.
pub fn tcp_ports(container: &Value) -> impl Iterator<Item = (Option<&str>, u16)> {
    items(&container["ports"])
        .filter(|port| port["protocol"].as_str().is_none_or(|protocol| protocol == "TCP"))
        .filter_map(|port| {
            Some((port["name"].as_str(), port["containerPort"].as_u64()?.try_into().ok()?))
        })
}
