//! What the mesh gives every sidecar, before a pod's own annotations.

use std::collections::BTreeMap;

use crate::{config::StoreAddress, control::services};

pub const IDENTITY_FOLDER: &str = "/var/run/agent-reach";

#[derive(Clone, clap::Args)]
pub struct SidecarArgs {
    /// The sidecar's image.
    #[arg(long, default_value = concat!("agent-reach:", env!("CARGO_PKG_VERSION")))]
    pub image: String,
    /// When the kubelet pulls that image.
    #[arg(long, value_name = "POLICY", default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"])]
    pub image_pull_policy: String,
    /// A Secret, in each pod's own namespace, to pull it with. May be repeated.
    #[arg(long = "image-pull-secret", value_name = "NAME")]
    pub image_pull_secrets: Vec<String>,
    /// A default for an annotation, which a pod may override. May be repeated.
    #[arg(long = "annotation", value_name = "KEY=VALUE", value_parser = key_and_value)]
    pub annotations: Vec<(String, String)>,
}

/// What all sidecars of one mesh have in common.
pub struct Template {
    pub sidecar: SidecarArgs,
    /// Where `reach control` runs.
    pub mesh_namespace: String,
    pub trust_domain: String,
    pub etcd: Vec<String>,
    pub redis: Option<StoreAddress>,
    /// The issuer's roots, as PEM. The webhook always knows them.
    pub roots: Option<String>,
}

impl Template {
    pub(super) fn variables(&self) -> BTreeMap<String, String> {
        let issuer = services::host(services::CONTROL, &self.mesh_namespace);
        [
            ("REACH_IDENTITY_TRUST_DOMAIN", self.trust_domain.clone()),
            ("REACH_IDENTITY_ISSUER_URL", format!("https://{issuer}")),
            ("REACH_IDENTITY_ISSUER_TOKEN_FILE", format!("{IDENTITY_FOLDER}/token")),
            ("REACH_IDENTITY_ISSUER_ROOTS", format!("{IDENTITY_FOLDER}/roots.crt")),
            ("REACH_REGISTRY_ETCD", self.etcd.join(",")),
        ]
        .into_iter()
        .chain(self.redis.iter().flat_map(|redis| match redis.sentinel_name() {
            Some(name) => vec![
                ("REACH_STORE_SENTINEL_URLS", redis.to_string()),
                ("REACH_STORE_SENTINEL_NAME", name.to_owned()),
            ],
            None => vec![("REACH_STORE_REDIS", redis.to_string())],
        }))
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
    }
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}
