//! The console's side of the issuer. It is given logins that can only read the stores, and neither
//! a certificate for the mesh nor a signing key.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::{sync::watch, time::sleep};

use super::{
    grant::GrantStatus,
    issued::{Client, pause, renewal_time},
};
use crate::config::{EtcdLogin, IssuerSettings, RedisLogin};

#[derive(Default)]
pub struct Logins {
    pub etcd: Option<watch::Receiver<EtcdLogin>>,
    pub redis: Option<RedisLogin>,
}

impl Logins {
    /// Waits for the issuer, and then keeps the logins fresh and their accounts in being.
    pub async fn start(settings: &IssuerSettings) -> anyhow::Result<Self> {
        let client = Client::new(settings)?;
        let (mut grant, key) = client.wait_for_grant().await;
        let (etcd, redis) = grant.take_logins(&key.serialize_pem());
        let etcd = etcd.map(watch::Sender::new);
        let logins = Self { etcd: etcd.as_ref().map(watch::Sender::subscribe), redis };
        tokio::spawn(async move {
            loop {
                until_due(&client, &grant.standing).await;
                let key;
                (grant, key) = client.wait_for_grant().await;
                let (login, _) = grant.take_logins(&key.serialize_pem());
                if let Some((etcd, login)) = etcd.as_ref().zip(login) {
                    etcd.send_if_modified(|last| std::mem::replace(last, login) != *last);
                }
            }
        });
        Ok(logins)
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
