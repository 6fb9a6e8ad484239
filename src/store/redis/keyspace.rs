//! Every agent's keys, as an administrator sees them: to back them up, or copy them to another Redis.
//!
//! Values travel as their items and not by `DUMP`, whose format an older or another maker's server
//! may refuse.

use std::time::Duration;

use anyhow::{Context, ensure};
use redis::{FromRedisValue, Pipeline};

use super::{
    cluster::{self, Nodes},
    dial::{Dialer, Link},
    locator::Finder,
    topology::{Layout, Node, Topology},
};
use crate::{
    config::{RedisLogin, StoreSettings},
    protocol::now_ms,
    store::millis,
};

const PREFIX: &str = "agent-reach:{";

/// Keys in one exchange. Each may be a whole kept answer.
pub const KEYS_PAGE: usize = 64;
const EXCHANGE: Duration = Duration::from_secs(10);

const READ: &str = "local key, items = KEYS[1], {}
local kind = redis.call('TYPE', key).ok
if kind == 'string' then items = {redis.call('GET', key)}
elseif kind == 'list' then items = redis.call('LRANGE', key, 0, -1)
elseif kind == 'zset' then items = redis.call('ZRANGE', key, 0, -1, 'WITHSCORES')
elseif kind ~= 'none' then return redis.error_reply(key .. ' is a ' .. kind) end
return {kind, redis.call('PTTL', key), items}";

const WRITE: &str = "local key, replace, kind, life = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
if redis.call('EXISTS', key) == 1 then
  if replace == '0' then return 0 end
  redis.call('DEL', key)
end
if kind == 'string' then redis.call('SET', key, ARGV[4])
elseif kind == 'list' then for i = 4, #ARGV do redis.call('RPUSH', key, ARGV[i]) end
elseif kind == 'zset' then for i = 4, #ARGV, 2 do redis.call('ZADD', key, ARGV[i + 1], ARGV[i]) end
else return 0 end
if life ~= '0' then redis.call('PEXPIRE', key, life) end
return 1";

pub struct Keyspace {
    dialer: Dialer,
    /// `None` if this is no cluster.
    layout: Option<Layout>,
    primaries: Vec<Primary>,
}

struct Primary {
    first_slot: u16,
    topology: Topology,
    /// Never opened again, since the changes in between would go unreported.
    link: Link,
}

/// How far a scan has come.
#[derive(Default)]
pub struct Scan {
    primary: usize,
    cursor: u64,
}

pub struct StoredKey {
    pub key: String,
    /// Redis's name for its type, which is `none` if it does not exist.
    pub kind: String,
    pub expires_ms: Option<u64>,
    pub items: Vec<Vec<u8>>,
}

impl StoredKey {
    pub fn absent(key: String) -> Self {
        Self { key, kind: "none".to_owned(), expires_ms: None, items: Vec::new() }
    }

    pub fn exists(&self) -> bool {
        self.kind != "none"
    }
}

impl Keyspace {
    pub async fn open(settings: &StoreSettings, admin: RedisLogin) -> anyhow::Result<Self> {
        let dialer = Dialer::new(settings, Some(admin))?;
        dialer.discover().await?;
        let layout = match dialer.uses_cluster() {
            true => Some(Nodes::default().layout(&dialer).await?),
            false => None,
        };
        let slots = |layout: &Layout| layout.0.iter().filter_map(Node::first_slot).collect();
        let mut primaries = Vec::new();
        for first_slot in layout.as_ref().map_or(vec![0], slots) {
            let topology = Finder::default().ask(&dialer, first_slot, true, EXCHANGE).await?;
            let link = tokio::time::timeout(EXCHANGE, dialer.server(&topology.primary)).await;
            let link = link.with_context(|| format!("{} did not answer", topology.primary))??;
            primaries.push(Primary { first_slot, topology, link });
        }
        Ok(Self { dialer, layout, primaries })
    }

    /// The next keys, which may be none. `None` at the end.
    pub async fn scan(&mut self, scan: &mut Scan) -> anyhow::Result<Option<Vec<String>>> {
        let Some(primary) = self.primaries.get_mut(scan.primary) else { return Ok(None) };
        let mut ask = redis::pipe();
        ask.cmd("SCAN").arg((scan.cursor, "MATCH", format!("{PREFIX}*"), "COUNT", KEYS_PAGE));
        let ((cursor, keys),): ((u64, Vec<String>),) = exchange(&mut primary.link, &ask).await?;
        scan.cursor = cursor;
        scan.primary += usize::from(cursor == 0);
        Ok(Some(keys))
    }

    /// In any order.
    pub async fn read(&mut self, keys: &[String]) -> anyhow::Result<Vec<StoredKey>> {
        let mut found = Vec::new();
        for (at, keys) in self.by_primary(keys, |key| key)? {
            let mut ask = redis::pipe();
            for key in &keys {
                ask.cmd("EVAL").arg((READ, 1, key));
            }
            let values: Vec<(String, i64, Vec<Vec<u8>>)> =
                exchange(&mut self.primaries[at].link, &ask).await?;
            found.extend(keys.into_iter().zip(values).map(|(key, (kind, life, items))| {
                let expires_ms = u64::try_from(life).ok().map(|life| now_ms() + life);
                StoredKey { key: key.clone(), kind, expires_ms, items }
            }));
        }
        Ok(found)
    }

    /// Counts the keys that it made. Without `replace`, one that exists is left as it is.
    pub async fn write(&mut self, keys: &[StoredKey], replace: bool) -> anyhow::Result<u64> {
        let mut written = 0;
        for (at, keys) in self.by_primary(keys, |stored| &stored.key)? {
            let mut ask = redis::pipe();
            for StoredKey { key, kind, expires_ms, items } in keys {
                ensure!(key.starts_with(PREFIX), "a key does not begin with {PREFIX}");
                let life = expires_ms.map(|at| at.saturating_sub(now_ms()));
                let kind = if life == Some(0) { "none" } else { kind };
                ask.cmd("EVAL").arg((WRITE, 1, key, u8::from(replace), kind, life.unwrap_or(0)));
                for item in items {
                    ask.arg(item);
                }
            }
            let made: Vec<u64> = exchange(&mut self.primaries[at].link, &ask).await?;
            written += made.iter().sum::<u64>();
        }
        Ok(written)
    }

    /// Fails unless each primary still is one, and its replicas have all that was written here.
    pub async fn confirm(&mut self) -> anyhow::Result<()> {
        for Primary { first_slot, topology, link } in &mut self.primaries {
            let now = Finder::default().ask(&self.dialer, *first_slot, true, EXCHANGE).await?;
            ensure!(now.primary == topology.primary, "{} is no longer primary", topology.primary);
            if now.acks > 0 {
                let mut ask = redis::pipe();
                ask.cmd("WAIT").arg((now.acks, millis(EXCHANGE / 2)));
                let (acks,): (u32,) = exchange(link, &ask).await?;
                ensure!(acks >= now.acks, "{acks} of {} replicas have the keys", now.acks);
            }
        }
        Ok(())
    }

    /// Has Redis report each key that changes from now on.
    pub async fn track(&mut self) -> anyhow::Result<()> {
        let mut ask = redis::pipe();
        ask.cmd("CLIENT").arg(("TRACKING", "ON", "BCAST", "PREFIX", PREFIX));
        for primary in &mut self.primaries {
            exchange::<()>(&mut primary.link, &ask).await?;
        }
        Ok(())
    }

    /// The keys that have changed since this was last asked.
    pub async fn changed(&mut self) -> anyhow::Result<Vec<String>> {
        let mut keys = Vec::new();
        for Primary { link, .. } in &mut self.primaries {
            // Redis reports at the end of each turn of its loop, so by the second answer it has.
            for _ in 0..2 {
                exchange::<()>(link, redis::pipe().cmd("PING")).await?;
            }
            keys.extend(link.take_changed().context("Redis was flushed")?);
        }
        Ok(keys)
    }

    /// Takes every right from the users whose names begin so, on their open connections too.
    pub async fn shut_out(&mut self, users: &str) -> anyhow::Result<()> {
        // Replicas first: they take no writes, so nobody waits for this part.
        for replica in self.primaries.iter().flat_map(|primary| &primary.topology.replicas) {
            let shut = async { shut_out(&mut self.dialer.server(replica).await?, users).await };
            // One that is away matters only if it is promoted, which `confirm` finds.
            let _ = tokio::time::timeout(self.dialer.settings.timeout, shut).await;
        }
        for primary in &mut self.primaries {
            shut_out(&mut primary.link, users).await?;
        }
        Ok(())
    }

    fn by_primary<'a, T>(
        &self,
        items: &'a [T],
        key: impl Fn(&T) -> &str,
    ) -> anyhow::Result<Vec<(usize, Vec<&'a T>)>> {
        let mut groups = vec![Vec::new(); self.primaries.len()];
        for item in items {
            let first = self.layout.as_ref().map_or(Some(0), |layout| {
                layout.primary(cluster::slot(key(item))).and_then(Node::first_slot)
            });
            let at = self.primaries.iter().position(|primary| Some(primary.first_slot) == first);
            groups[at.context("a slot of the Redis Cluster has no primary")?].push(item);
        }
        Ok(groups.into_iter().enumerate().filter(|(_, group)| !group.is_empty()).collect())
    }
}

async fn shut_out(link: &mut Link, prefix: &str) -> anyhow::Result<()> {
    let (users,): (Vec<String>,) = exchange(link, redis::pipe().cmd("ACL").arg("USERS")).await?;
    let mut ask = redis::pipe();
    ask.cmd("PING");
    for user in users.iter().filter(|user| user.starts_with(prefix)) {
        ask.cmd("ACL").arg(("SETUSER", user, "off", "-@all"));
    }
    exchange(link, &ask).await
}

async fn exchange<T: FromRedisValue>(link: &mut Link, ask: &Pipeline) -> anyhow::Result<T> {
    let answer = tokio::time::timeout(EXCHANGE, ask.query_async(&mut link.connection)).await;
    let answer = answer.with_context(|| format!("Redis at {} did not answer", link.address))?;
    answer.map_err(|error| anyhow::anyhow!("Redis at {}: {error}", link.address))
}
