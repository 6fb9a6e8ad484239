//! Moves the mesh to another etcd. Sidecars register again by themselves; the records are copied
//! only so that a caller that has moved still finds an agent that has not.

use std::collections::HashMap;

use anyhow::ensure;
use etcd_client::{Client, PutOptions};

use super::{Operator, copy_accounts, reach, registry_keys::RegistryKeys};
use crate::control::{
    moves::{Move, Place},
    sidecars::Sidecars,
};

/// The least life of a copied lease: time for its owner to hear of the move and write its own.
const LEAST_SECONDS: i64 = 60;

impl Operator {
    /// Without `copy`, the etcd in use is not asked for anything.
    pub async fn move_etcd(
        &self,
        to: Place,
        copy: bool,
        sidecars: &Sidecars,
        say: impl Fn(&str),
    ) -> anyhow::Result<()> {
        let secrets = &self.finder.secrets;
        say("1/3 check: every sidecar can follow a move, and the new etcd takes its login");
        let trust = sidecars.follow(secrets).await?.0.trust;
        let from = self.finder.in_use(&trust).await?.etcd;
        let target = self.finder.etcd(to.clone(), &trust).await?;
        reach(&target).await?;
        if from.place.address != to.address {
            if copy {
                copy_accounts(&from, &target).await?;
                let keys = copy_keys(from.connect().await?, target.connect().await?).await?;
                say(&format!("2/3 copy: {keys} keys"));
            }
            let switched = secrets.update(|now| {
                ensure!(now.moves.etcd == trust.moves.etcd, "somebody else has moved etcd");
                let last = now.moves.etcd.take();
                now.moves.etcd = Some(Move::after(last, &from.place.address, to.clone()));
                Ok(())
            });
            switched.await?;
        }
        say(&format!("3/3 switch: etcd is at {}", to.address));
        let count = sidecars.follow(secrets).await?.1;
        say(&format!("done: confirmed by {count} of {count} sidecars"));
        Ok(())
    }
}

async fn copy_keys(mut from: Client, mut to: Client) -> anyhow::Result<usize> {
    let (mut keys, mut count) = (RegistryKeys::new(), 0);
    // Lease 0 is none.
    let mut leases = HashMap::from([(0, 0)]);
    while let Some(page) = keys.page(&from).await? {
        for entry in page {
            let lease = match leases.get(&entry.lease()) {
                Some(lease) => *lease,
                None => {
                    let left = from.lease_time_to_live(entry.lease(), None).await?.ttl();
                    to.lease_grant(left.max(LEAST_SECONDS), None).await?.id()
                }
            };
            leases.insert(entry.lease(), lease);
            to.put(entry.key(), entry.value(), Some(PutOptions::new().with_lease(lease))).await?;
            count += 1;
        }
    }
    Ok(count)
}
