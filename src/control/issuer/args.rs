//! The issuer's share of the flags of `reach control`.

use std::time::Duration;

use crate::{config::StoreAddress, control::moves::Place};

/// Shorter, and sidecars would do little but renew.
const SHORTEST: Duration = Duration::from_secs(5);
/// Nothing revokes a certificate, so its life is how long a stolen key is worth having.
const LONGEST: Duration = Duration::from_secs(90 * 24 * 3600);

#[derive(Clone, clap::Args)]
pub struct IssuerArgs {
    /// The host part of every agent's SPIFFE id
    #[arg(long, env = "REACH_CONTROL_TRUST_DOMAIN", default_value = "cluster.local")]
    #[arg(value_name = "DOMAIN", value_parser = trust_domain)]
    pub trust_domain: String,

    /// A Secret with your own CA (tls.crt, tls.key, optionally ca.crt) [default: make one]
    #[arg(long, env = "REACH_CONTROL_CA_SECRET", value_name = "NAME")]
    pub ca_secret: Option<String>,

    /// How long an agent's certificate is valid. Sidecars renew near half of it
    #[arg(long, env = "REACH_CONTROL_CERTIFICATE_LIFETIME", default_value = "24h")]
    #[arg(value_name = "DURATION", value_parser = lifetime)]
    pub certificate_lifetime: Duration,

    #[command(flatten)]
    pub stores: StoreArgs,
}

#[derive(Clone, Default, clap::Args)]
pub struct StoreArgs {
    /// etcd's client URLs, separated by commas
    #[arg(long, env = "REACH_CONTROL_ETCD", value_name = "URLS", value_delimiter = ',')]
    pub etcd: Vec<String>,

    /// For an external etcd: a Secret with ca.crt, and an administrator's username and password
    /// or tls.crt and tls.key
    #[arg(long, env = "REACH_CONTROL_ETCD_SECRET", value_name = "NAME")]
    pub etcd_secret: Option<String>,

    /// Redis's URL, with no password in it
    #[arg(long, env = "REACH_CONTROL_REDIS", value_name = "URL")]
    pub redis: Option<String>,

    /// In place of --redis: every Sentinel's URL, separated by commas
    #[arg(long, env = "REACH_CONTROL_REDIS_SENTINEL", value_name = "URLS")]
    #[arg(value_delimiter = ',', conflicts_with = "redis")]
    pub redis_sentinel: Vec<String>,

    /// The name under which the Sentinels monitor the primary
    #[arg(long, env = "REACH_CONTROL_REDIS_SENTINEL_NAME", default_value = "mymaster")]
    #[arg(value_name = "NAME")]
    pub redis_sentinel_name: String,

    /// For an external Redis: a Secret with an administrator's password, and optionally username,
    /// ca.crt, sentinel-password and sentinel-username
    #[arg(long, env = "REACH_CONTROL_REDIS_SECRET", value_name = "NAME")]
    pub redis_secret: Option<String>,

    /// Give every sidecar the login in --redis-secret, for a Redis that lacks ACL SETUSER. Any
    /// sidecar can then read every agent's data
    #[arg(long, env = "REACH_CONTROL_REDIS_SHARED_LOGIN", requires = "redis_secret")]
    pub redis_shared_login: bool,
}

impl StoreArgs {
    pub(super) fn etcd(&self) -> anyhow::Result<Place> {
        anyhow::ensure!(
            !self.etcd.is_empty(),
            "name etcd with --etcd, or run this in a pod of `reach control`, with `kubectl exec`"
        );
        let address = StoreAddress::new(self.etcd.clone(), None);
        Ok(Place { address, secret: self.etcd_secret.clone(), shared_login: false })
    }

    pub fn redis(&self) -> Option<Place> {
        let address = match (&self.redis, &self.redis_sentinel[..]) {
            (Some(url), _) => StoreAddress::new(vec![url.clone()], None),
            (None, []) => return None,
            (None, urls) => {
                StoreAddress::new(urls.to_vec(), Some(self.redis_sentinel_name.clone()))
            }
        };
        let (secret, shared_login) = (self.redis_secret.clone(), self.redis_shared_login);
        Some(Place { address, secret, shared_login })
    }
}

fn trust_domain(text: &str) -> Result<String, &'static str> {
    let allowed = |c| matches!(c, 'a'..='z' | '0'..='9' | '.' | '-' | '_');
    let sound = (1..=255).contains(&text.len()) && text.chars().all(allowed);
    sound.then(|| text.to_owned()).ok_or("use lower-case letters, digits, dots and hyphens")
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    let lifetime = humantime::parse_duration(text).ok();
    lifetime.filter(|time| (SHORTEST..=LONGEST).contains(time)).ok_or("give a time from 5s to 90d")
}
