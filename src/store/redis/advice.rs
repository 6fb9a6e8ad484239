//! Finding the settings of a Redis under which it could forget an idempotency record, and saying
//! which of them could not be seen.

use std::collections::HashMap;

use anyhow::Context;
use futures_util::future::join_all;
use redis::{ConnectionAddr, InfoDict};

use super::{cluster::Nodes, dial::Dialer, locator::Finder};
use crate::store::Review;

#[derive(Clone, Debug)]
struct Facts {
    eviction: String,
    append_only: bool,
    /// `None` if this user may not read the configuration.
    fsync: Option<String>,
    replicas: u32,
    in_cluster: bool,
}

/// Of the primary; and in a cluster of every node, since the slot may move to any of them.
pub async fn review(dialer: &Dialer, slot: u16) -> anyhow::Result<Review> {
    dialer.discover().await?;
    let topology = Finder::default().ask(dialer, slot, true, dialer.settings.timeout).await?;
    let primary = facts(dialer, &topology.primary).await?;
    let mut review = Review::default();
    judge(&primary, &mut review);
    judge_failover(primary.replicas, topology.acks, &mut review);
    if dialer.uses_cluster() {
        let nodes = Nodes::default().layout(dialer).await?.0;
        let others = nodes.iter().filter(|node| !node.failed && node.address != topology.primary);
        for found in join_all(others.map(|node| facts(dialer, &node.address))).await {
            match found {
                Ok(facts) => judge(&facts, &mut review),
                Err(error) => review.out_of_reach.push(format!("{error:#}")),
            }
        }
    } else if primary.in_cluster {
        let why = "this login may not run CLUSTER NODES, and so knows only the named node";
        review.out_of_reach.push(why.to_owned());
    } else if primary.replicas > 0 {
        review.unchecked.push("the settings of Redis's replicas".to_owned());
    }
    review.unchecked.push("that Redis's disk outlives its host or pod".to_owned());
    Ok(review)
}

async fn facts(dialer: &Dialer, server: &ConnectionAddr) -> anyhow::Result<Facts> {
    let facts = async {
        let mut connection = dialer.server(server).await?.connection;
        let info: InfoDict = redis::cmd("INFO").query_async(&mut connection).await?;
        let config = redis::cmd("CONFIG").arg("GET").arg("appendfsync").clone();
        let config = config.query_async::<HashMap<String, String>>(&mut connection).await;
        anyhow::Ok(Facts {
            eviction: info.get("maxmemory_policy").unwrap_or_default(),
            append_only: info.get::<u8>("aof_enabled") == Some(1),
            fsync: config.ok().and_then(|mut config| config.remove("appendfsync")),
            replicas: info.get("connected_slaves").unwrap_or(0),
            in_cluster: info.get::<u8>("cluster_enabled") == Some(1),
        })
    };
    let facts = tokio::time::timeout(dialer.settings.timeout, facts).await;
    facts.with_context(|| format!("Redis at {server} did not answer"))?
}

/// What several servers have in common is said once.
fn judge(facts: &Facts, review: &mut Review) {
    let note = |list: &mut Vec<String>, text: String| {
        if !list.contains(&text) {
            list.push(text);
        }
    };
    if facts.eviction != "noeviction" {
        let text = format!(
            "Redis may evict idempotency records, since its maxmemory-policy is {}: set it to noeviction",
            facts.eviction
        );
        note(&mut review.weaknesses, text);
    }
    match facts.fsync.as_deref() {
        _ if !facts.append_only => {
            let text = "Redis forgets idempotency records when it restarts: set appendonly yes";
            note(&mut review.weaknesses, text.to_owned());
        }
        Some("always") => {}
        Some(fsync) => {
            let text = format!(
                "Redis loses its latest idempotency records if its host fails, since appendfsync is {fsync}: set it to always"
            );
            note(&mut review.weaknesses, text);
        }
        None => {
            let text = "that appendfsync is always, since this login may not run CONFIG GET";
            note(&mut review.unchecked, text.to_owned());
        }
    }
}

fn judge_failover(replicas: u32, acks: u32, review: &mut Review) {
    if acks < replicas {
        review.weaknesses.push(format!(
            "a failover may lose idempotency records, since they wait for {acks} of Redis's {replicas} replicas: set store.replicas to {replicas}"
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sound() -> Facts {
        Facts {
            eviction: "noeviction".into(),
            append_only: true,
            fsync: Some("always".into()),
            replicas: 2,
            in_cluster: false,
        }
    }

    /// Of two servers that are alike.
    fn review(facts: &Facts, acks: u32) -> Review {
        let mut review = Review::default();
        judge(facts, &mut review);
        judge(facts, &mut review);
        judge_failover(facts.replicas, acks, &mut review);
        review
    }

    #[test]
    fn each_weakness_names_its_remedy() {
        assert_eq!(review(&sound(), 2).weaknesses, [""; 0]);
        for (facts, acks, remedy) in [
            (Facts { eviction: "volatile-lru".into(), ..sound() }, 2, "to noeviction"),
            (Facts { append_only: false, ..sound() }, 2, "appendonly yes"),
            (Facts { fsync: Some("everysec".into()), ..sound() }, 2, "to always"),
            (sound(), 1, "store.replicas to 2"),
        ] {
            let found = review(&facts, acks).weaknesses;
            assert!(found.len() == 1 && found[0].ends_with(remedy), "{found:?}");
        }
    }

    #[test]
    fn a_setting_that_cannot_be_read_is_not_taken_for_sound() {
        assert_eq!(review(&sound(), 2).unchecked, [""; 0]);
        let unchecked = review(&Facts { fsync: None, ..sound() }, 2).unchecked;
        assert!(unchecked.len() == 1 && unchecked[0].contains("appendfsync"), "{unchecked:?}");
    }
}
