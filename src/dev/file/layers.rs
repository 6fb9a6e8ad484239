//! A sidecar's settings are layers, of which the later wins: what suits a laptop, the file's
//! `settings`, the agent's short keys, and the agent's `settings`.

use serde_json::{Value, json};

use super::{ANY_PORT, Entry, MeshFile};
use crate::config::{self, Document, Settings};

/// Settings that could have no effect here, so that writing one is a mistake.
const FIXED: [(&[&str], &str); 3] = [
    (&["identity", "signing", "registry", "store"], "reach dev keeps this in memory: remove it"),
    (&["listen"], "reach dev chooses these ports: remove it, or give the agent `local`"),
    (
        &["agent.id", "agent.namespace", "agent.instance", "agent.port"],
        "follows from the agent's own id, namespace and port: write those instead",
    ),
];

/// Settings of the process, which all its sidecars share.
const PROCESS_WIDE: [&str; 3] = ["log.level", "log.format", "workers"];

impl MeshFile {
    /// Reports the settings that have no effect where they stand, and leaves them out.
    pub(super) fn remove_misplaced(&mut self, document: &mut Document) {
        let own =
            [(&["gateway"][..], "would make every agent a gateway: move it to one's settings")];
        remove(&mut self.settings, FIXED.iter().chain(&own), &[], document);
        let shared = [(&PROCESS_WIDE[..], "is one for all agents: move it to the file's settings")];
        for (index, entry) in self.agents.iter_mut().enumerate() {
            let place = ["agents", &index.to_string()];
            remove(&mut entry.settings, FIXED.iter().chain(&shared), &place, document);
        }
    }

    /// Merges an agent's layers, checks them as a sidecar would, and blames the layer at fault.
    pub(super) fn resolve(&self, index: usize, document: &mut Document) -> Settings {
        let entry = &self.agents[index];
        let mut tree = json!({
            "agent": {"namespace": self.namespace},
            "listen": {"local": ANY_PORT, "mesh": ANY_PORT, "admin": ANY_PORT},
            "log": {"level": "warn", "format": "text", "audit": false},
            "replay": {"payloads": true},
            "store": {"edge_interval": "1s"},
        });
        if let Some((issuer, given)) = self.issuer.as_ref().zip(entry.settings.get("gateway")) {
            tree["gateway"] = issuer.defaults(given);
            tree["gateway"]["listen"] = json!(ANY_PORT);
        }
        let short = entry.short_keys();
        for layer in [&self.settings, &short, &entry.settings] {
            overlay(&mut tree, layer);
        }
        let (settings, faults) = config::embedded_settings(tree, &self.folder);
        let index = index.to_string();
        for (setting, remedy) in faults.errors() {
            let keys = setting.iter().map(String::as_str);
            let sets = |layer: &Value, depth: usize| {
                let pointer: String = keys.clone().take(depth).flat_map(|key| ["/", key]).collect();
                layer.pointer(&pointer).is_some_and(|value| !value.is_null())
            };
            // The layer that has most of the path, and of those the last.
            let depth = |layer| (1..=setting.len()).take_while(|&depth| sets(layer, depth)).count();
            let (shared, beside, own) =
                (depth(&self.settings), depth(&short), depth(&entry.settings));
            let path: Vec<_> = if own >= beside.max(shared).max(1) {
                ["agents", &index, "settings"].into_iter().chain(keys).collect()
            } else if shared > beside {
                ["settings"].into_iter().chain(keys).collect()
            } else {
                let keys = keys.skip_while(|key| *key == "agent");
                let keys = keys.map(|key| if key == "instance" { "id" } else { key });
                ["agents", &index].into_iter().chain(keys).collect()
            };
            let is_unnamed = entry.id.is_empty() && path.ends_with(&["id"]);
            document.error(&path, if is_unnamed { "is required: name the agent" } else { remedy });
        }
        settings.unwrap_or_default()
    }
}

impl Entry {
    fn short_keys(&self) -> Value {
        let Self { id, namespace, port, grpc_port, profile, mcp_path, health, .. } = self;
        json!({
            "agent": {
                "id": id, "namespace": namespace, "instance": format!("{id}-0"), "port": port,
                "grpc_port": grpc_port, "profile": profile, "mcp_path": mcp_path, "health": health,
            },
            "policy": self.policy,
            "context": self.context,
        })
    }
}

/// Sections merge, and any other value replaces the last. A null is no value.
fn overlay(tree: &mut Value, layer: &Value) {
    match (tree, layer) {
        (_, Value::Null) => {}
        (Value::Object(section), Value::Object(given)) => {
            for (key, value) in given.iter().filter(|(_, value)| !value.is_null()) {
                overlay(section.entry(key).or_insert(Value::Null), value);
            }
        }
        (tree, value) => *tree = value.clone(),
    }
}

/// Takes these dotted keys out of the `settings` at `place`, and reports each with its remedy.
fn remove<'r>(
    settings: &mut Value,
    refused: impl Iterator<Item = &'r (&'r [&'r str], &'r str)>,
    place: &[&str],
    document: &mut Document,
) {
    for (names, remedy) in refused {
        for name in *names {
            let pointer = format!("/{}", name.replace('.', "/"));
            if settings.pointer_mut(&pointer).map(Value::take).is_some() {
                let path = place.iter().copied().chain(["settings"]).chain(name.split('.'));
                document.error(&path.collect::<Vec<_>>(), *remedy);
            }
        }
    }
}
