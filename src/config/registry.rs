//! How the sidecar reaches etcd.

use std::{path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Moved, StoreAddress};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RegistrySettings {
    /// The members' client URLs.
    pub etcd: Vec<String>,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub lease_ttl: Duration,
    pub tls: RegistryTls,
    pub user: Option<String>,
    /// The variable that holds the user's password.
    pub password_env: Option<String>,
    pub password_file: Option<PathBuf>,
}

impl Default for RegistrySettings {
    fn default() -> Self {
        Self {
            etcd: vec!["http://127.0.0.1:2379".to_owned()],
            lease_ttl: Duration::from_secs(15),
            tls: RegistryTls::default(),
            user: None,
            password_env: None,
            password_file: None,
        }
    }
}

impl RegistrySettings {
    pub fn at(&self, address: &StoreAddress) -> Self {
        Self { etcd: address.urls().to_vec(), ..self.clone() }
    }

    /// With the members to which `login` says that this etcd has moved.
    pub fn following(&self, login: &EtcdLogin) -> Self {
        let named = StoreAddress::new(self.etcd.clone(), None);
        let moved = login.moved.as_ref().filter(|moved| moved.covers(&named));
        moved.map_or_else(|| self.clone(), |moved| self.at(&moved.to))
    }
}

/// PEM files for `https` members, read again for each new connection.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RegistryTls {
    pub roots: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

/// Credentials for etcd that are held in memory, as the issuer gives them. Each part that is present
/// replaces its counterpart in [`RegistrySettings`]. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct EtcdLogin {
    /// PEM: the roots that the members' certificates chain to.
    pub roots: Option<String>,
    /// PEM: a client certificate's chain, and its private key.
    pub certificate: Option<(String, String)>,
    /// A user's name and password.
    pub user: Option<(String, String)>,
    pub moved: Option<Moved>,
}
