//! Asking the nodes of a Redis Cluster which of them serves a slot, and how many replicas could
//! replace it. Nobody has to say that `store.redis` names a cluster: the server does.

use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::future::join_all;
use redis::ConnectionAddr;

use super::{
    dial::{Dialer, Link},
    topology::{Layout, Topology},
};

const SLOTS: u16 = 16384;

/// How many nodes, picked at random, are asked for a second opinion.
const OTHERS: usize = 2;

/// The connections to the nodes, kept from one question to the next.
#[derive(Default)]
pub struct Nodes {
    links: Vec<Link>,
    /// The node that served the slot at the last answer.
    primary: Option<ConnectionAddr>,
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
                    anyhow::Ok((dialer.layout(&mut link).await?, link))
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

/// The slot of a key that has a hash tag, as all of ours do: the CRC-16/XMODEM of that tag.
pub fn slot(key: &str) -> u16 {
    let tag = key.split(['{', '}']).nth(1).unwrap_or(key);
    let shift = |crc: u16, _| if crc & 0x8000 == 0 { crc << 1 } else { (crc << 1) ^ 0x1021 };
    tag.bytes().fold(0, |crc, byte| (0..8).fold(crc ^ (u16::from(byte) << 8), shift)) % SLOTS
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(scheme: &str, text: &str) -> Layout {
        Layout::parse(text, scheme == "rediss")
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
