//! Making an agent's Redis user, which can touch that agent's keys and nothing else, and the
//! console's, which can only read.

use std::collections::HashSet;

use anyhow::Context;
use aws_lc_rs::digest;
use futures_util::future::join_all;
use redis::{Cmd, ConnectionAddr, FromRedisValue};

use super::{dial::Dialer, locator::Finder};
use crate::{
    config::{RedisLogin, StoreSettings},
    protocol::AgentName,
    store::{
        format::{EDGE_KEYS, REPLAY_KEYS, USAGE_KEYS},
        key_prefix,
    },
};

/// All that a sidecar sends, and all that `batch.lua` calls. Nothing here lists keys.
const COMMANDS: &str = "eval evalsha wait info ping select get set del exists incr pexpire rpush \
    ltrim lrange zadd zcard zrem zrangebyscore zremrangebyrank";

/// The same for an observer. Redis applies a user's rights within a script too.
const READING: &str = "eval evalsha ping select info get lrange zcard zrangebyscore zrevrange scan";

/// What either needs in a cluster. Another Redis may not know the command, and would refuse the user.
const IN_CLUSTER: &str = "cluster|nodes";

#[derive(Clone, Copy)]
pub enum Rights<'a> {
    Agent(&'a AgentName),
    /// To read every agent's edge counts, usage and replay records, but no idempotency record or answer.
    Observer,
}

/// Creates or updates the user, logging in as `admin` if given, else as the settings say.
pub async fn grant(
    settings: &StoreSettings,
    admin: Option<RedisLogin>,
    rights: Rights<'_>,
    user: &str,
    passwords: &[String],
) -> anyhow::Result<()> {
    let mut command = redis::cmd("ACL");
    command.arg(("SETUSER", user, "reset", "resetchannels", "on"));
    for password in passwords {
        let hash = digest::digest(&digest::SHA256, password.as_bytes());
        command.arg(format!("#{}", hex::encode(hash)));
    }
    let commands = match rights {
        Rights::Agent(agent) => {
            command.arg(format!("~{}*", key_prefix(agent)));
            COMMANDS
        }
        Rights::Observer => {
            command.arg(
                [EDGE_KEYS, REPLAY_KEYS, USAGE_KEYS].map(|keys| format!("~{keys}")).as_slice(),
            );
            READING
        }
    };
    let made = async {
        let dialer = Dialer::new(settings, admin)?;
        dialer.discover().await?;
        for name in commands.split_whitespace().chain(dialer.uses_cluster().then_some(IN_CLUSTER)) {
            command.arg(format!("+{name}"));
        }
        on_each_server::<()>(&dialer, &command).await
    };
    made.await.map(drop).with_context(|| format!("cannot make the Redis user {user}"))
}

/// The users that every reachable server has. A server that restarts may have lost its own.
pub async fn users(
    settings: &StoreSettings,
    admin: Option<RedisLogin>,
) -> anyhow::Result<HashSet<String>> {
    let dialer = Dialer::new(settings, admin)?;
    dialer.discover().await?;
    let lists: Vec<HashSet<String>> =
        on_each_server(&dialer, redis::cmd("ACL").arg("USERS")).await?;
    Ok(lists.into_iter().reduce(|common, list| &common & &list).unwrap_or_default())
}

/// Redis does not replicate its users, so every replica and node is asked. One that is away is
/// passed over, unless it is the only primary.
async fn on_each_server<T: FromRedisValue>(
    dialer: &Dialer,
    command: &Cmd,
) -> anyhow::Result<Vec<T>> {
    let patience = dialer.settings.timeout;
    let ask = |server: ConnectionAddr| async move {
        let reply = tokio::time::timeout(patience, async {
            let mut link = dialer.server(&server).await?;
            anyhow::Ok(command.query_async::<T>(&mut link.connection).await?)
        });
        reply.await.with_context(|| format!("Redis at {server} did not answer"))?
    };
    if dialer.uses_cluster() {
        let answers = join_all(dialer.nodes().into_iter().map(ask)).await;
        let none = answers.iter().all(Result::is_err);
        return answers.into_iter().filter(|answer| none || answer.is_ok()).collect();
    }
    let topology = Finder::default().ask(dialer, 0, true, patience).await?;
    let replicas = join_all(topology.replicas.into_iter().map(ask));
    let (primary, replicas) = tokio::join!(ask(topology.primary), replicas);
    Ok(std::iter::once(primary?).chain(replicas.into_iter().flatten()).collect())
}
