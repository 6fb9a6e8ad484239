//! The store that replicas share: Redis, named directly or found through Sentinel.

mod acl;
mod advice;
mod dial;
mod locator;
mod multiplexer;
mod script;
mod sentinel;

use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

pub use self::acl::{Rights, grant, users};
use self::{
    dial::Dialer,
    multiplexer::{Job, Multiplexer},
};
use super::{
    StoreError,
    batch::{Backend, Batch, Replies},
};
use crate::config::{RedisLogin, StoreSettings};

/// Batches that may wait for one connection: as many as there can be open calls by default.
const QUEUE: usize = 10_000;

pub struct Redis {
    dialer: Arc<Dialer>,
    /// The plain multiplexer and the durable one, each started by its first batch.
    multiplexers: [OnceLock<mpsc::Sender<Job>>; 2],
}

impl Redis {
    pub fn new(settings: &StoreSettings, login: Option<RedisLogin>) -> anyhow::Result<Self> {
        Ok(Self {
            dialer: Arc::new(Dialer::new(settings, login)?),
            multiplexers: Default::default(),
        })
    }
}

impl Backend for Redis {
    fn run(&self, batch: Arc<Batch>) -> BoxFuture<'_, Result<Replies, StoreError>> {
        Box::pin(async move {
            let multiplexer = self.multiplexers[usize::from(batch.durable)].get_or_init(|| {
                let (sender, jobs) = mpsc::channel(QUEUE);
                tokio::spawn(Multiplexer::new(self.dialer.clone(), batch.durable).serve(jobs));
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

    fn weaknesses(&self) -> BoxFuture<'_, Result<Vec<String>, StoreError>> {
        Box::pin(async {
            let found = advice::weaknesses(&self.dialer).await;
            found.map_err(|error| StoreError::unsent(format!("{error:#}")))
        })
    }
}
