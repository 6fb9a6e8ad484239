//! What a sidecar and the issuer say to each other, as JSON. Both ignore unknown fields, and the
//! types that hold secrets have no `Debug`.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::Roots;
use crate::{
    config::{EtcdLogin, RedisLogin},
    protocol::{AgentName, signature::KeyRing},
};

/// Takes a [`GrantRequest`] and the pod's token as a bearer, and answers with a [`Grant`].
pub const IDENTITY_PATH: &str = "/v1/identity";

/// Takes a [`GrantStatus`]. Answers 200 as soon as a new grant is due, or else 204 within [`HOLD`].
pub const CHANGES_PATH: &str = "/v1/changes";

/// Under the 30 s after which many proxies and load balancers drop a silent request.
pub const HOLD: Duration = Duration::from_secs(25);

#[derive(Serialize, Deserialize)]
pub struct GrantRequest {
    /// PEM. Who the requester is comes from its token alone.
    pub public_key: String,
}

#[derive(Serialize, Deserialize)]
pub struct Grant {
    /// PEM, leaf first. For the console, this and the signing keys are empty.
    pub certificate: String,
    pub roots: String,
    /// The first signs.
    pub signing_keys: Vec<String>,
    /// Unix seconds.
    pub signing_key_created: u64,
    pub etcd: Option<StoreGrant>,
    pub redis: Option<StoreGrant>,
    pub standing: GrantStatus,
}

impl Grant {
    /// `key` is the requester's private key, as PEM.
    pub(super) fn take_logins(&mut self, key: &str) -> (Option<EtcdLogin>, Option<RedisLogin>) {
        let etcd = self.etcd.take().map(|store| EtcdLogin {
            roots: store.roots,
            certificate: store.certificate.map(|chain| (chain, key.to_owned())),
            user: store.password.map(|password| (store.user, password)),
        });
        let redis = self.redis.take().and_then(|store| {
            Some(RedisLogin { user: store.user, password: store.password?, roots: store.roots })
        });
        (etcd, redis)
    }
}

/// How to log in to a store: by `certificate`, which is for the requester's key, or by `password`.
#[derive(Serialize, Deserialize)]
pub struct StoreGrant {
    pub roots: Option<String>,
    pub user: String,
    pub password: Option<String>,
    pub certificate: Option<String>,
}

/// What a sidecar holds. With it the sidecar waits for changes at no cost to the API server.
#[derive(Clone, Serialize, Deserialize)]
pub struct GrantStatus {
    pub agent: AgentName,
    pub revision: u64,
    /// Unix seconds.
    pub expires: u64,
    /// A MAC which shows that `agent` has a grant until then. It keeps the agent's accounts in being, no more.
    pub ticket: String,
}

/// What a sidecar reports in `/status` when it holds these, and so what a rotation waits for.
pub fn fingerprints(roots: &Roots, issuer: &str, keys: &KeyRing) -> BTreeMap<String, String> {
    BTreeMap::from([
        ("roots".to_owned(), roots.fingerprints()),
        ("issuer".to_owned(), issuer.to_owned()),
        ("signing_keys".to_owned(), keys.ids().join(",")),
    ])
}
