//! A Redis as the console reads it: every agent's keys, which in a cluster lie on every primary.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::{
    sync::{Mutex, watch},
    time::Instant,
};

use super::{
    Redis,
    cluster::{self, Nodes},
    dial::Dialer,
    dialers::Dialers,
    topology::{Layout, Node},
};
use crate::{
    config::{RedisLogin, StoreSettings},
    store::{
        StoreError,
        batch::{Backend, Batch, Op, Replies, Reply},
    },
};

/// How long a slot that has moved can go unread.
const REFRESH: Duration = Duration::from_secs(2);

/// A scan's cursor has the primary's first slot above this many bits. Redis's own cursor grows with
/// its tables, and stays far below.
const CURSOR_BITS: u32 = 50;

pub struct Shards {
    /// All there is, unless this is a cluster.
    whole: Redis,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// The one that the rest was learned with.
    dialer: Option<Arc<Dialer>>,
    nodes: Nodes,
    /// `None` if this is no cluster.
    layout: Option<Layout>,
    asked: Option<Instant>,
    /// Each primary, by its first slot.
    primaries: BTreeMap<u16, Arc<Redis>>,
}

impl Shards {
    pub fn new(
        settings: &StoreSettings,
        login: Option<watch::Receiver<RedisLogin>>,
    ) -> anyhow::Result<Self> {
        Ok(Self { whole: Redis::at(Dialers::new(settings, login)?, 0), known: Mutex::default() })
    }

    async fn route(&self, batch: Arc<Batch>) -> Result<Replies, StoreError> {
        let mut known = self.known.lock().await;
        let refreshed = known.refresh(&self.whole.dialers).await;
        refreshed.map_err(|error| StoreError::unsent(format!("{error:#}")))?;
        let (Some(layout), Some((key, op))) = (&known.layout, batch.steps.first()) else {
            drop(known);
            return self.whole.run(batch).await;
        };
        if let Op::Scan { cursor, effort } = *op {
            let from = u16::try_from(cursor >> CURSOR_BITS).unwrap_or_default();
            let primaries = known.primaries.range(from..).map(|(_, primary)| primary.clone());
            let primaries: Vec<_> = primaries.take(2).collect();
            drop(known);
            return scan(&primaries, key, cursor, effort).await;
        }
        let first = layout.primary(cluster::slot(key)).and_then(Node::first_slot);
        let primary = first.and_then(|first| known.primaries.get(&first)).cloned();
        drop(known);
        primary.ok_or_else(unserved)?.run(batch).await
    }
}

impl Known {
    /// While no node answers, the last layout stands.
    async fn refresh(&mut self, dialers: &Arc<Dialers>) -> anyhow::Result<()> {
        let dialer = &dialers.latest();
        if !self.dialer.as_ref().is_some_and(|known| Arc::ptr_eq(known, dialer)) {
            *self = Self { dialer: Some(dialer.clone()), ..Self::default() };
        }
        if self.asked.is_none() {
            dialer.discover().await?;
        }
        let is_due = self.layout.is_none() || self.asked.is_none_or(|at| at.elapsed() > REFRESH);
        if !is_due {
            return Ok(());
        }
        if dialer.uses_cluster() {
            let layout = self.nodes.layout(dialer).await;
            let layout = layout.or_else(|error| self.layout.take().ok_or(error))?;
            let mut before = std::mem::take(&mut self.primaries);
            for slot in layout.0.iter().filter_map(Node::first_slot) {
                let new = || Arc::new(Redis::at(dialers.clone(), slot));
                self.primaries.insert(slot, before.remove(&slot).unwrap_or_else(new));
            }
            self.layout = Some(layout);
        }
        self.asked = Some(Instant::now());
        Ok(())
    }
}

/// One step of a scan of the first primary. At its end, the cursor leads on to the second.
async fn scan(
    primaries: &[Arc<Redis>],
    pattern: &str,
    cursor: u64,
    effort: usize,
) -> Result<Replies, StoreError> {
    let start = |primary: &Arc<Redis>| u64::from(primary.slot) << CURSOR_BITS;
    let mut found = Vec::new();
    let next = match primaries.first() {
        None => 0,
        Some(primary) => {
            let mut batch = Batch::default();
            let cursor = cursor.saturating_sub(start(primary));
            let step = batch.add(pattern, Op::Scan { cursor, effort });
            let replies = primary.run(Arc::new(batch)).await?;
            let mut items = replies.list(step).iter().cloned();
            let within = items.next().and_then(|item| str::from_utf8(&item).ok()?.parse().ok());
            found.extend(items);
            match within.unwrap_or(0_u64) {
                0 => primaries.get(1).map_or(0, start),
                within => start(primary) | within,
            }
        }
    };
    found.insert(0, next.to_string().into());
    Ok(Replies(vec![Reply::List(found)]))
}

fn unserved() -> StoreError {
    StoreError::unsent("no node of the Redis Cluster serves an agent's slot")
}

impl Backend for Shards {
    fn run(&self, batch: Arc<Batch>) -> BoxFuture<'_, Result<Replies, StoreError>> {
        Box::pin(self.route(batch))
    }

    fn id(&self) -> Option<String> {
        self.whole.id()
    }
}
