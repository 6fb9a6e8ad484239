//! Asking the nodes of a Redis Cluster which of them serves a slot, and how many replicas could
//! replace it. Nobody has to say that `store.redis` names a cluster: the server does.

use std::{ops::RangeInclusive, time::Duration};

use anyhow::{Context, bail};
use futures_util::future::join_all;
use redis::{ConnectionAddr, Value};

use super::{
    dial::{Dialer, Link},
    locator::Topology,
};

const SLOTS: u16 = 16384;

/// How many nodes, picked at random, are asked for a second opinion.
const OTHERS: usize = 2;

/// What one node believes of them all.
#[derive(Clone, Debug)]
pub struct Layout(pub Vec<Node>);

#[derive(Clone, Debug)]
pub struct Node {
    id: String,
    pub address: ConnectionAddr,
    /// This is the node that was asked.
    myself: bool,
    /// A majority of the primaries found it silent. One node's suspicion does not count.
    pub failed: bool,
    /// The id of its primary, if it is a replica.
    follows: Option<String>,
    /// Of two nodes that say they serve a slot, the one with the higher epoch does.
    epoch: u64,
    slots: Vec<RangeInclusive<u16>>,
}

/// The connections to the nodes, kept from one question to the next.
#[derive(Default)]
pub struct Nodes {
    links: Vec<Link>,
    /// The node that served the slot at the last answer.
    primary: Option<ConnectionAddr>,
}

/// Learns from a new connection to the named server whether that is a node of a cluster. If the
/// login may not list the nodes, the server is used as if it were alone.
pub async fn discover(dialer: &Dialer, link: &mut Link) -> anyhow::Result<()> {
    // Any user may say HELLO.
    let hello = link.connection.send_packed_command(redis::cmd("HELLO").arg(3)).await?;
    let text = |value: &Value| redis::from_redis_value_ref::<String>(value).unwrap_or_default();
    let mut fields = hello.as_map_iter().into_iter().flatten();
    link.in_cluster = fields.any(|(name, value)| text(name) == "mode" && text(value) == "cluster");
    if link.in_cluster {
        match list(dialer, link).await {
            Ok(layout) => dialer.remember(&layout),
            Err(error) if error.code() == Some("NOPERM") => {}
            Err(error) => bail!("Redis at {}: {error}", link.address),
        }
    }
    Ok(())
}

async fn list(dialer: &Dialer, link: &mut Link) -> redis::RedisResult<Layout> {
    let text: String = redis::cmd("CLUSTER").arg("NODES").query_async(&mut link.connection).await?;
    let mut layout = Layout::parse(&text, dialer);
    // A node that is alone may not know its own address.
    if let [only] = &mut layout.0[..] {
        only.address = link.address.clone();
    }
    Ok(layout)
}

impl Nodes {
    /// The slot's own primary is enough to ask, unless there is `doubt` that it still is that.
    pub async fn ask(
        &mut self,
        dialer: &Dialer,
        slot: u16,
        doubt: bool,
        patience: Duration,
    ) -> anyhow::Result<Topology> {
        let layouts = self.layouts(dialer, doubt, patience).await?;
        let topology = agree(&layouts, slot).with_context(|| {
            format!(
                "no node of the Redis Cluster serves slot {slot}: run redis-cli --cluster check"
            )
        })?;
        self.primary = Some(topology.primary.clone());
        Ok(Topology { acks: dialer.settings.replicas.unwrap_or(topology.acks), ..topology })
    }

    /// The layout of the node that has heard of the latest change.
    pub async fn layout(&mut self, dialer: &Dialer) -> anyhow::Result<Layout> {
        let layouts = self.layouts(dialer, true, dialer.settings.timeout / 2).await?;
        let latest = |layout: &Layout| layout.0.iter().map(|node| node.epoch).max();
        layouts.into_iter().max_by_key(latest).context("no node answered")
    }

    async fn layouts(
        &mut self,
        dialer: &Dialer,
        doubt: bool,
        patience: Duration,
    ) -> anyhow::Result<Vec<Layout>> {
        let mut asked = Vec::from_iter(self.primary.take());
        if doubt || asked.is_empty() {
            // The name that was given may lead to a live node when all the known ones have moved.
            let mut others = fastrand::choose_multiple(dialer.nodes(), OTHERS);
            others.push(dialer.named[0].addr().clone());
            for other in others {
                if !asked.contains(&other) {
                    asked.push(other);
                }
            }
        } else {
            self.links.retain(|link| asked.contains(&link.address));
        }
        let questions = asked.into_iter().map(|address| {
            let kept = self
                .links
                .extract_if(.., |link| link.address == address)
                .next()
                .filter(Link::is_open);
            async move {
                let question = async {
                    let mut link = match kept {
                        Some(link) => link,
                        None => dialer.server(&address).await?,
                    };
                    anyhow::Ok((list(dialer, &mut link).await?, link))
                };
                let answer = tokio::time::timeout(patience, question).await;
                answer.context("no answer").flatten().with_context(|| address.to_string())
            }
        });
        let (mut layouts, mut failures) = (Vec::new(), Vec::new());
        for answer in join_all(questions).await {
            match answer {
                Ok((layout, link)) => {
                    layouts.push(layout);
                    self.links.push(link);
                }
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        let Some(fullest) = layouts.iter().max_by_key(|layout| layout.0.len()) else {
            bail!("no node of the Redis Cluster answers: {}", failures.join("; "));
        };
        dialer.remember(fullest);
        let known = dialer.nodes();
        self.links.retain(|link| known.contains(&link.address));
        Ok(layouts)
    }
}

/// Goes by the latest change of the slot's primary, and if it can by that primary itself, which is
/// the first to know its replicas. One that is cut off suspects them, but goes on counting them.
fn agree(layouts: &[Layout], slot: u16) -> Option<Topology> {
    let opinions = layouts.iter().filter_map(|layout| Some((layout, layout.primary(slot)?)));
    let (layout, primary) = opinions.max_by_key(|(_, primary)| (primary.epoch, primary.myself))?;
    let replicas = || layout.0.iter().filter(|node| node.follows.as_ref() == Some(&primary.id));
    // A replica that has failed may come back and be promoted, unless another one is ahead of it.
    let acks = replicas().filter(|replica| !replica.failed).count().max(replicas().count().min(1));
    Some(Topology {
        primary: primary.address.clone(),
        replicas: replicas().map(|replica| replica.address.clone()).collect(),
        acks: u32::try_from(acks).unwrap_or(u32::MAX),
    })
}

impl Layout {
    /// Reads the answer to `CLUSTER NODES`. `CLUSTER SLOTS` would leave some replicas out.
    fn parse(text: &str, dialer: &Dialer) -> Self {
        Self(text.lines().filter_map(|line| Node::parse(line, dialer)).collect())
    }

    pub fn primary(&self, slot: u16) -> Option<&Node> {
        self.0.iter().find(|node| node.slots.iter().any(|slots| slots.contains(&slot)))
    }
}

impl Node {
    /// `id ip:port@bus[,hostname] flags primary ping pong epoch link slots...`
    fn parse(line: &str, dialer: &Dialer) -> Option<Self> {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let [id, address, flags, follows, _, _, epoch, _, slots @ ..] = &fields[..] else {
            return None;
        };
        let has = |flag| flags.split(',').any(|each| each == flag);
        let (endpoint, rest) = address.split_once('@')?;
        let (ip, port) = endpoint.rsplit_once(':')?;
        // A certificate is likelier to hold a node's name than its address.
        let name = rest.split(',').nth(1).filter(|name| !name.is_empty() && dialer.uses_tls());
        // A slot that is on its way is listed again, in brackets, and that entry is no number.
        let range = |slots: &&str| {
            let (first, last) = slots.split_once('-').unwrap_or((slots, slots));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        let node = Self {
            id: (*id).to_owned(),
            address: dialer.address(name.unwrap_or(ip), port.parse().ok()?),
            myself: has("myself"),
            failed: has("fail"),
            follows: has("slave").then(|| (*follows).to_owned()),
            epoch: epoch.parse().ok()?,
            slots: slots.iter().filter_map(range).collect(),
        };
        (!has("handshake")).then_some(node)
    }

    /// `None` unless it is a live primary that serves some.
    pub fn first_slot(&self) -> Option<u16> {
        self.slots.first().filter(|_| !self.failed).map(|slots| *slots.start())
    }
}

/// The slot of a key that has a hash tag, as all of ours do: the CRC-16/XMODEM of that tag.
pub fn slot(key: &str) -> u16 {
    let tag = key.split(['{', '}']).nth(1).unwrap_or(key);
    let shift = |crc: u16, _| if crc & 0x8000 == 0 { crc << 1 } else { (crc << 1) ^ 0x1021 };
    tag.bytes().fold(0, |crc, byte| (0..8).fold(crc ^ (u16::from(byte) << 8), shift)) % SLOTS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::StoreSettings;

    fn layout(scheme: &str, text: &str) -> Layout {
        let redis = Some(format!("{scheme}://seed:1"));
        let dialer = Dialer::new(&StoreSettings { redis, ..Default::default() }, None).unwrap();
        Layout::parse(text, &dialer)
    }

    /// Node `a`, with these flags on its replicas.
    fn acks(replicas: &[&str]) -> u32 {
        let line = |flags| format!("r 10.0.0.2:2@3 slave{flags} a 0 0 1 connected\n");
        let text: String = replicas.iter().map(line).collect();
        let text = text + "a 10.0.0.1:1@2 myself,master - 0 0 1 connected 0-16383";
        agree(&[layout("redis", &text)], 7).unwrap().acks
    }

    #[test]
    fn a_slot_is_that_of_the_hash_tag() {
        // The check value in the cluster's specification.
        assert_eq!(slot("agent-reach:{123456789}:claim:{1}"), 0x31c3);
    }

    #[test]
    fn a_replica_counts_until_a_majority_finds_it_failed_and_the_last_one_even_then() {
        assert_eq!(acks(&["", ",fail?", ",nofailover"]), 3);
        assert_eq!(acks(&["", ",fail"]), 1);
        assert_eq!(acks(&[",fail", ",fail"]), 1);
        assert_eq!(acks(&[]), 0);
    }

    #[test]
    fn the_latest_failover_wins_over_a_primary_that_has_not_heard_of_it() {
        let stale = layout("redis", "a 10.0.0.1:1@2 myself,master - 0 0 1 connected 0-9");
        let fresh = layout("redis", "b 10.0.0.2:1@2 master - 0 0 2 connected 0-9");
        let layouts = [fresh, stale];
        assert_eq!(agree(&layouts, 9).unwrap().primary.to_string(), "10.0.0.2:1");
        assert_eq!(agree(&layouts, 10), None);
    }

    #[test]
    fn a_slot_on_its_way_is_still_its_sources_and_names_are_for_tls() {
        let text = "b ::2:7@8,b.redis,shard-id=1 myself,master - 0 0 2 connected 9 [5-<-a]\n\
                    a ::1:7@8,,shard-id=2 master - 0 0 1 connected 0-4 5 [5->-b]\n\
                    c ::3:7@8 handshake - 0 0 0 connected\nrubbish";
        let at = |scheme, slot| layout(scheme, text).primary(slot).unwrap().address.to_string();
        assert_eq!([at("redis", 5), at("redis", 9)], ["::1:7", "::2:7"]);
        assert_eq!([at("rediss", 5), at("rediss", 9)], ["::1:7", "b.redis:7"]);
        assert_eq!(layout("redis", text).0.len(), 2);
    }
}
