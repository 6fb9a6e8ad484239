//! Chooses where an identity comes from, by the settings.

use std::sync::Arc;

use anyhow::bail;

use super::{Identity, files, issued};
use crate::config::Settings;

impl Identity {
    /// Loads the identity and keeps it fresh. An issuer that is away is waited for.
    pub async fn start(settings: &Settings) -> anyhow::Result<Arc<Self>> {
        let name = settings.agent.name()?;
        let (identity, signing) = (&settings.identity, &settings.signing);
        let started = match (&identity.files, &identity.issuer) {
            (Some(paths), None) => {
                let keys = files::signing_keys(signing)?;
                files::start(paths, name, &identity.trust_domain, keys)?
            }
            (None, Some(issuer)) => {
                let named = signing.key_env.is_some() || signing.key_file.is_some();
                let keys = named.then(|| files::signing_keys(signing)).transpose()?;
                issued::start(issuer, name, &identity.trust_domain, keys).await?
            }
            (None, None) => bail!(
                "the sidecar has no identity: set identity.files or identity.issuer, or try `reach dev`, which needs neither"
            ),
            (Some(_), Some(_)) => {
                bail!("identity.files and identity.issuer are both set: keep one")
            }
        };
        if let Some(path) = &signing.key_file {
            files::follow_keys(&started, path)?;
        }
        files::follow_pairs(&started, &signing.pairs)?;
        Ok(started)
    }
}
