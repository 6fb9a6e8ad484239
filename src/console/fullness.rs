//! Says how full Redis is, and who fills it.

use std::{cmp::Reverse, time::Duration};

use bytesize::ByteSize;
use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::history::AT_ONCE;
use crate::{
    protocol::AgentName,
    store::{Observer, Usage},
};

/// It changes slowly, and takes a request for each agent.
const FRESH_FOR: Duration = Duration::from_secs(5);
const NAMED: usize = 3;

#[derive(Default)]
pub struct Fullness {
    /// Those that hold most come first.
    agents: Vec<(AgentName, Usage)>,
    read_at: Option<Instant>,
}

impl Fullness {
    /// What the console's login may not read is left out.
    pub async fn catch_up(&mut self, store: &Observer, agents: Vec<AgentName>) {
        if self.read_at.is_some_and(|at| at.elapsed() < FRESH_FOR) {
            return;
        }
        let ask = |name| async move { store.usage(&name).await.ok().map(|usage| (name, usage)) };
        let read: Vec<_> = stream::iter(agents).map(ask).buffer_unordered(AT_ONCE).collect().await;
        self.agents = read.into_iter().flatten().collect();
        self.agents.sort_by_key(|(_, usage)| Reverse(usage.held()));
        self.read_at = Some(Instant::now());
    }

    /// Of a cluster, it tells of the fullest node.
    pub fn line(&self) -> Option<String> {
        let usages = self.agents.iter().map(|(_, usage)| usage);
        let fullest =
            usages.max_by(|a, b| a.ratio().unwrap_or(0.).total_cmp(&b.ratio().unwrap_or(0.)))?;
        let (used, limit) = (ByteSize(fullest.used), ByteSize(fullest.limit?));
        let holders = self.agents.iter().filter(|(_, usage)| usage.held() > 0).take(NAMED);
        let holders: String =
            holders.map(|(name, usage)| format!(" {name} has {usage}.")).collect();
        Some(format!("The store holds {used} of {limit}.{holders}"))
    }

    pub fn problems(&self) -> Vec<String> {
        let full = self.agents.iter().any(|(_, usage)| usage.is_nearly_full()).then(|| {
            "Redis is nearly full, and refuses keyed calls when it is: raise its maxmemory."
                .to_owned()
        });
        let near_quota = self.agents.iter().filter_map(|(name, usage)| {
            let quota = usage.near_quota()?;
            let (what, remedy) = (quota.as_str(), quota.remedy());
            Some(format!("{name} has nearly all the {what} that it may keep: {remedy}."))
        });
        full.into_iter().chain(near_quota.take(NAMED)).collect()
    }
}
