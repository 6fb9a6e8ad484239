//! Where the sidecar's certificate and signing keys come from.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::protocol::AgentName;

/// Where the signing key is read from, unless another place is named.
pub const DEFAULT_KEY_ENV: &str = "AGENT_REACH_KEY";

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct IdentitySettings {
    pub trust_domain: String,
    /// PEM files, reloaded when they change. Give these or `issuer`.
    pub files: Option<IdentityFiles>,
    /// `reach control`, which also hands out the signing keys and the stores' credentials.
    pub issuer: Option<IssuerSettings>,
}

impl Default for IdentitySettings {
    fn default() -> Self {
        Self { trust_domain: "cluster.local".to_owned(), files: None, issuer: None }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct IdentityFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub roots: PathBuf,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct IssuerSettings {
    pub url: String,
    /// The pod's projected ServiceAccount token.
    pub token_file: PathBuf,
    /// The roots that the issuer's own certificate is checked against.
    pub roots: PathBuf,
}

/// Names where the keys are, never the keys themselves.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SigningSettings {
    /// The variable that holds the keys, one a line. Default: `AGENT_REACH_KEY`.
    pub key_env: Option<String>,
    /// A file of keys, one a line, reloaded when it changes.
    pub key_file: Option<PathBuf>,
    /// Peers, as `<namespace>/<id>`, with which other keys are used in both directions.
    pub pairs: BTreeMap<AgentName, PairKeys>,
}

/// Give one of the two.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PairKeys {
    /// The variable that holds the pair's keys, one a line.
    pub key_env: Option<String>,
    /// A file of them, reloaded when it changes.
    pub key_file: Option<PathBuf>,
}
