//! The logins to the stores, as the issuer last gave them. The console asks for these alone: they
//! can only read, and come with neither a certificate for the mesh nor a signing key.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::{sync::watch, time::sleep};

use super::{
    grant::{GrantStatus, LoginSenders},
    issued::{Client, pause, renewal_time},
};
use crate::config::{EtcdLogin, IssuerSettings, RedisLogin};

#[derive(Default)]
pub struct Logins {
    pub etcd: Option<watch::Receiver<EtcdLogin>>,
    pub redis: Option<watch::Receiver<RedisLogin>>,
}

impl Logins {
    /// Waits for the issuer, and then keeps the logins fresh and their accounts in being.
    pub async fn start(settings: &IssuerSettings) -> anyhow::Result<Self> {
        let client = Client::new(settings)?;
        let (mut grant, key) = client.wait_for_grant().await;
        let senders = LoginSenders::new(grant.take_logins(&key.serialize_pem()));
        let (etcd, redis) = senders.subscribe();
        tokio::spawn(async move {
            loop {
                until_due(&client, &grant.standing).await;
                let key;
                (grant, key) = client.wait_for_grant().await;
                senders.send(grant.take_logins(&key.serialize_pem()));
            }
        });
        Ok(Self { etcd, redis })
    }
}

/// Asking for changes is also what tells the issuer that the accounts are still in use.
async fn until_due(client: &Client, standing: &GrantStatus) {
    let (now, expires) = (SystemTime::now(), UNIX_EPOCH + Duration::from_secs(standing.expires));
    let left = renewal_time(now, expires, fastrand::f64()).duration_since(now).unwrap_or_default();
    let changed = async { while matches!(client.changed(standing).await, Ok(false)) {} };
    let _ = tokio::time::timeout(left, changed).await;
    sleep(pause(1)).await;
}
