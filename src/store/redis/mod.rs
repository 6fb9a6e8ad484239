//! The store that replicas share: Redis, named directly, found through Sentinel, or a cluster.

mod acl;
mod advice;
mod cluster;
mod dial;
mod locator;
mod multiplexer;
mod script;
mod sentinel;
mod shards;
mod topology;

use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

pub use self::{
    acl::{Rights, grant, users},
    shards::Shards,
};
use self::{
    dial::Dialer,
    multiplexer::{Job, Multiplexer},
};
use super::{
    Review, StoreError,
    batch::{Backend, Batch, Replies},
};
use crate::config::{RedisLogin, StoreSettings};

/// Batches that may wait for one connection: as many as there can be open calls by default.
const QUEUE: usize = 10_000;

pub struct Redis {
    dialer: Arc<Dialer>,
    /// In a cluster, batches go to whichever node serves this slot.
    slot: u16,
    /// The plain multiplexer and the durable one, each started by its first batch.
    multiplexers: [OnceLock<mpsc::Sender<Job>>; 2],
}

impl Redis {
    /// For the keys that begin with `prefix`.
    pub fn new(
        settings: &StoreSettings,
        login: Option<RedisLogin>,
        prefix: &str,
    ) -> anyhow::Result<Self> {
        Ok(Self::at(Arc::new(Dialer::new(settings, login)?), cluster::slot(prefix)))
    }

    fn at(dialer: Arc<Dialer>, slot: u16) -> Self {
        Self { dialer, slot, multiplexers: Default::default() }
    }
}

impl Backend for Redis {
    fn run(&self, batch: Arc<Batch>) -> BoxFuture<'_, Result<Replies, StoreError>> {
        Box::pin(async move {
            let multiplexer = self.multiplexers[usize::from(batch.durable)].get_or_init(|| {
                let (sender, jobs) = mpsc::channel(QUEUE);
                tokio::spawn(
                    Multiplexer::new(self.dialer.clone(), self.slot, batch.durable).serve(jobs),
                );
                sender
            });
            let (reply, replied) = oneshot::channel();
            let queued = multiplexer.try_send(Job { batch, reply, queued: Instant::now() });
            queued.map_err(|_| StoreError::unsent("too many calls are waiting for Redis"))?;
            replied.await.map_err(|_| StoreError::in_doubt("the sidecar is stopping"))?
        })
    }

    fn id(&self) -> Option<String> {
        let mut names: Vec<String> = (self.dialer.named.iter())
            .map(|server| format!("{}/{}", server.addr(), server.redis_settings().db()))
            .collect();
        names.sort();
        let digest = super::digest(&[&names.join(","), &self.dialer.settings.sentinel.name]);
        Some(digest[..16].to_owned())
    }

    fn review(&self) -> BoxFuture<'_, Result<Review, StoreError>> {
        Box::pin(async {
            let found = advice::review(&self.dialer, self.slot).await;
            found.map_err(|error| StoreError::unsent(format!("{error:#}")))
        })
    }
}
