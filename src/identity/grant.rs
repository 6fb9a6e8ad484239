//! What a sidecar and the issuer say to each other, as JSON. Both ignore unknown fields, and the
//! types that hold secrets have no `Debug`.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Roots;
use crate::{
    config::{EtcdLogin, Moved, RedisLogin, SentinelLogin},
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
    pub(super) fn take_logins(&mut self, key: &str) -> StoreLogins {
        let etcd = self.etcd.take().map(|store| EtcdLogin {
            roots: store.roots,
            certificate: store.certificate.map(|chain| (chain, key.to_owned())),
            user: store.password.map(|password| (store.user, password)),
            moved: store.moved,
        });
        let redis = self.redis.take().and_then(|store| {
            let StoreGrant { user, password, roots, sentinel, moved, .. } = store;
            Some(RedisLogin { user, password: password?, roots, sentinel, moved })
        });
        (etcd, redis)
    }
}

pub(super) type StoreLogins = (Option<EtcdLogin>, Option<RedisLogin>);

/// Passes each grant's logins on to the connections that use them, if they differ from the last.
pub(super) struct LoginSenders(Option<watch::Sender<EtcdLogin>>, Option<watch::Sender<RedisLogin>>);

impl LoginSenders {
    pub fn new((etcd, redis): StoreLogins) -> Self {
        Self(etcd.map(watch::Sender::new), redis.map(watch::Sender::new))
    }

    pub fn subscribe(
        &self,
    ) -> (Option<watch::Receiver<EtcdLogin>>, Option<watch::Receiver<RedisLogin>>) {
        let Self(etcd, redis) = self;
        (etcd.as_ref().map(watch::Sender::subscribe), redis.as_ref().map(watch::Sender::subscribe))
    }

    pub fn send(&self, (etcd, redis): StoreLogins) {
        fn send<T: PartialEq>(sender: &Option<watch::Sender<T>>, login: Option<T>) {
            if let Some((sender, login)) = sender.as_ref().zip(login) {
                sender.send_if_modified(|last| std::mem::replace(last, login) != *last);
            }
        }
        send(&self.0, etcd);
        send(&self.1, redis);
    }
}

/// How to log in to a store: by `certificate`, which is for the requester's key, or by `password`.
#[derive(Serialize, Deserialize)]
pub struct StoreGrant {
    pub roots: Option<String>,
    pub user: String,
    pub password: Option<String>,
    pub certificate: Option<String>,
    pub sentinel: Option<SentinelLogin>,
    pub moved: Option<Moved>,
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
    /// A MAC of what the grant took from the Secrets of external stores, which have no revision.
    pub logins: Option<String>,
}

/// What a sidecar reports in `/status` when it holds these, and so what a rotation waits for.
pub fn fingerprints(roots: &Roots, issuer: &str, keys: &KeyRing) -> BTreeMap<String, String> {
    BTreeMap::from([
        ("roots".to_owned(), roots.fingerprints()),
        ("issuer".to_owned(), issuer.to_owned()),
        ("signing_keys".to_owned(), keys.ids().join(",")),
    ])
}
