//! Asking the Sentinels which server is the primary, and how many replicas could replace it.
//!
//! A write is safe once every replica that could be promoted has it. The primary cannot say how
//! many those are: one that is cut off sees none, just as another is being promoted.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, bail};
use futures_util::future::join_all;
use redis::{ConnectionAddr, ConnectionInfo};

use super::{
    dial::{Dialer, Link},
    topology::Topology,
};

/// The connections to the Sentinels, kept from one question to the next.
#[derive(Default)]
pub struct Sentinels(Vec<Option<Link>>);

/// What one Sentinel believes.
#[derive(Clone, Debug)]
struct Report {
    primary: Server,
    epoch: u64,
    replicas: Vec<Server>,
}

#[derive(Clone, Debug)]
struct Server {
    address: ConnectionAddr,
    /// Silent; or, of a replica, not following the primary.
    down: bool,
    /// It has answered since the last failover. The primary that failed has not.
    seen: bool,
}

impl Sentinels {
    /// Asks all of them at once, and goes by those that answer within `patience`.
    pub async fn ask(&mut self, dialer: &Dialer, patience: Duration) -> anyhow::Result<Topology> {
        self.0.resize_with(dialer.named.len(), || None);
        let questions = self.0.iter_mut().zip(&dialer.named).map(|(link, sentinel)| async move {
            let report = tokio::time::timeout(patience, report(dialer, sentinel, link)).await;
            let report = report.context("no answer").flatten();
            report.with_context(|| format!("Sentinel at {}", sentinel.addr()))
        });
        let (mut reports, mut failures) = (Vec::new(), Vec::new());
        for answer in join_all(questions).await {
            match answer {
                Ok(report) => reports.push(report),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        let Some(topology) = agree(&reports, dialer.named.len()) else {
            bail!("no Sentinel names a primary: {}", failures.join("; "));
        };
        Ok(Topology { acks: dialer.settings.replicas.unwrap_or(topology.acks), ..topology })
    }
}

async fn report(
    dialer: &Dialer,
    sentinel: &ConnectionInfo,
    kept: &mut Option<Link>,
) -> anyhow::Result<Report> {
    type Fields = HashMap<String, String>;
    let mut link = match kept.take().filter(Link::is_open) {
        Some(link) => link,
        None => dialer.sentinel(sentinel).await?,
    };
    let name = &dialer.settings.sentinel.name;
    let mut questions = redis::pipe();
    questions.cmd("SENTINEL").arg("MASTER").arg(name).cmd("SENTINEL").arg("REPLICAS").arg(name);
    let (primary, replicas): (Fields, Vec<Fields>) = questions
        .query_async(&mut link.connection)
        .await
        .map_err(|error| anyhow::anyhow!("asked for store.sentinel.name {name:?}: {error}"))?;
    *kept = Some(link);

    let server = |fields: &Fields| {
        Some(Server {
            address: dialer.address(fields.get("ip")?, fields.get("port")?.parse().ok()?),
            down: fields.get("flags")?.split(',').any(|flag| flag == "s_down"),
            seen: !fields.get("runid")?.is_empty(),
        })
    };
    // A primary that was replaced is listed as a replica long before it is made one. Until then it
    // can acknowledge nothing, and Sentinel ranks it behind every replica that can.
    let replica = |fields: &Fields| {
        let says =
            |name: &str, value: &str| fields.get(name).is_none_or(|said: &String| said == value);
        let follows = says("role-reported", "slave") && says("master-link-status", "ok");
        server(fields).map(|server| Server { down: server.down || !follows, ..server })
    };
    let read = || {
        // While a failover is under way the epoch is already the new one, and the address is not.
        let settled = !primary.get("flags")?.contains("failover_in_progress");
        let epoch: u64 = primary.get("config-epoch")?.parse().ok()?;
        Some(Report {
            primary: server(&primary)?,
            epoch: 2 * epoch + u64::from(settled),
            replicas: replicas.iter().map(replica).collect::<Option<_>>()?,
        })
    };
    read().context("its answer lacks a field")
}

/// Goes by the latest failover. A replica is left out of the count only if a majority of the
/// Sentinels answered and all of those find it down while they find the primary up.
fn agree(reports: &[Report], asked: usize) -> Option<Topology> {
    let latest = reports.iter().max_by_key(|report| report.epoch)?;
    let primary = &latest.primary.address;
    let current: Vec<&Report> = reports.iter().filter(|r| r.primary.address == *primary).collect();
    let trusted = 2 * current.len() > asked && current.iter().all(|report| !report.primary.down);
    let listed = || current.iter().flat_map(|report| &report.replicas);

    let mut replicas: Vec<ConnectionAddr> = Vec::new();
    for replica in listed() {
        if !replicas.contains(&replica.address) {
            replicas.push(replica.address.clone());
        }
    }
    let counts = |address: &&ConnectionAddr| {
        !trusted || listed().any(|replica| replica.address == **address && !replica.down)
    };
    let acks = replicas.iter().filter(counts).count();
    // A replica that is down may come back and be promoted, unless another one is ahead of it.
    let least = usize::from(listed().any(|replica| replica.seen));
    let acks = u32::try_from(acks.max(least)).unwrap_or(u32::MAX);
    Some(Topology { primary: primary.clone(), replicas, acks })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Servers are ports: negative when down, and past 100 when not seen since the failover.
    fn report(epoch: u64, primary: i16, replicas: &[i16]) -> Report {
        let server = |port: &i16| Server {
            address: ConnectionAddr::Tcp("redis".into(), port.unsigned_abs()),
            down: *port < 0,
            seen: port.abs() < 100,
        };
        Report { primary: server(&primary), epoch, replicas: replicas.iter().map(server).collect() }
    }

    fn acks(reports: &[Report]) -> u32 {
        agree(reports, 3).unwrap().acks
    }

    #[test]
    fn a_replica_counts_until_a_majority_finds_it_down() {
        let (up, down) = (report(1, 1, &[2, 3]), report(1, 1, &[2, -3]));
        assert_eq!(acks(&[up.clone(), up.clone(), up.clone()]), 2);
        assert_eq!(acks(&[down.clone(), down.clone(), up]), 2);
        assert_eq!(acks(std::slice::from_ref(&down)), 2);
        assert_eq!(acks(&[down.clone(), down]), 1);
    }

    #[test]
    fn a_primary_that_may_be_replaced_needs_every_replica() {
        assert_eq!(acks(&[report(1, -1, &[-2, 3]), report(1, -1, &[-2, 3])]), 2);
    }

    #[test]
    fn a_primary_serves_alone_only_if_it_never_had_a_replica() {
        assert_eq!(acks(&[report(1, 1, &[-2]), report(1, 1, &[-2])]), 1);
        assert_eq!(acks(&[report(2, 2, &[-101]), report(2, 2, &[-101])]), 0);
    }

    #[test]
    fn the_latest_failover_wins_over_a_stale_majority() {
        let reports = [report(1, 1, &[2]), report(2, 2, &[1]), report(1, 1, &[2])];
        assert_eq!(agree(&reports, 3).unwrap().primary.to_string(), "redis:2");
    }
}
