//! Watches Redis for what could let a keyed call run twice: settings under which it may forget an
//! idempotency record, and data that it has in fact lost. It also reports how full Redis is.

use std::{sync::Arc, time::Duration};

use tokio::{
    runtime::Handle,
    time::{Instant, sleep},
};

use super::Sidecar;
use crate::{
    config::OnLoss,
    protocol::AgentName,
    registry::{MARKS, Registry},
    store::{Quota, Store},
    telemetry::Metrics,
};

/// Settings change rarely, but a failover brings another server's.
const REVIEW_EVERY: Duration = Duration::from_secs(300);
const REVIEW_AGAIN_IF_AWAY: Duration = Duration::from_secs(10);

/// A loss is noticed this soon with no keyed call, and any older backup fails every replica's guard.
const LOOK_EVERY: Duration = Duration::from_secs(5);

/// How often a mark is left in etcd while keyed calls come, and while none does.
const MARK_EVERY: Duration = Duration::from_secs(60);
const IDLE_MARK_EVERY: Duration = Duration::from_secs(24 * 3600);

impl Sidecar {
    pub(super) fn watch_store(&self, registry: &Registry, data: &Handle) {
        let Some(id) = self.store.id().filter(|_| self.settings.store.names_redis()) else {
            return;
        };
        let (store, metrics) = (&self.store, &self.metrics);
        tokio::spawn(review(store.clone(), metrics.clone()));
        tokio::spawn(report_losses(store.clone(), metrics.clone(), self.settings.store.on_loss));
        // The connection that it opens also serves calls.
        data.spawn(look(store.clone(), metrics.clone()));
        let (registry, agent) = (registry.clone(), self.outbound.name.clone());
        tokio::spawn(Witness { store: store.clone(), id, registry, agent }.run());
    }
}

async fn review(store: Store, metrics: Arc<Metrics>) {
    let help = "Settings of Redis that weaken at-most-once delivery; the log names them.";
    let mut known = Vec::new();
    loop {
        // That the store is away is logged by whatever needs it.
        let Ok(found) = store.review().await.map(|review| review.weaknesses) else {
            sleep(REVIEW_AGAIN_IF_AWAY).await;
            continue;
        };
        metrics.gauge("reach_store_weaknesses", help, &[]).set(found.len() as f64);
        for weakness in found.iter().filter(|weakness| !known.contains(*weakness)) {
            tracing::warn!("at-most-once delivery is weakened: {weakness}");
        }
        known = found;
        sleep(REVIEW_EVERY).await;
    }
}

async fn look(store: Store, metrics: Arc<Metrics>) {
    loop {
        // The store logs its own absence.
        let _ = store.look_for_loss().await;
        if let Ok(usage) = store.usage().await {
            let help = "The share of Redis's maxmemory that is in use, by all agents.";
            metrics.gauge("reach_store_memory_ratio", help, &[]).set(usage.ratio().unwrap_or(0.));
            let help = "What this agent's kept answers take in Redis.";
            metrics.gauge("reach_store_answer_bytes", help, &[]).set(usage.answers as f64);
            let help = "About what this agent takes in Redis in all.";
            metrics.gauge("reach_store_held_bytes", help, &[]).set(usage.held() as f64);
            for quota in Quota::ALL {
                let help = "How near this agent is to its quota. At 1, new ones are refused.";
                let gauge =
                    metrics.gauge("reach_store_quota_ratio", help, &[("of", quota.as_str())]);
                gauge.set(usage.quota_ratio(quota));
            }
        }
        sleep(LOOK_EVERY).await;
    }
}

async fn report_losses(store: Store, metrics: Arc<Metrics>, on_loss: OnLoss) {
    let help = "1 from when Redis is found to have lost this agent's data until that is accepted.";
    let (mut standing, mut reported) = (store.standing(), None);
    loop {
        let lost_at = standing.borrow_and_update().lost_at;
        match lost_at {
            _ if lost_at == reported => {}
            Some(at) => tracing::error!(
                noticed_at = %humantime::format_rfc3339_seconds(at),
                "Redis has lost data, so {}: see to the callers, then run `reach accept-loss`",
                on_loss.consequence()
            ),
            None => tracing::info!("Redis's loss of data is accepted"),
        }
        metrics.gauge("reach_store_lost", help, &[]).set(f64::from(lost_at.is_some()));
        reported = lost_at;
        if standing.changed().await.is_err() {
            return;
        }
    }
}

/// Carries marks between the store and etcd, which outlives both Redis's data and this process.
struct Witness {
    store: Store,
    id: String,
    registry: Registry,
    agent: AgentName,
}

impl Witness {
    async fn run(self) {
        self.recall().await;
        let mut standing = self.store.standing();
        // The epoch and the number of keyed calls at the last mark, and when that was left.
        let mut left: Option<(u64, u64, Instant)> = None;
        loop {
            let calls = self.store.keyed_calls();
            if let Some(mark) = self.store.mark()
                && left.is_none_or(|(epoch, calls_then, at)| {
                    let every = if calls == calls_then { IDLE_MARK_EVERY } else { MARK_EVERY };
                    epoch != mark.epoch || at.elapsed() >= every
                })
                && self.registry.leave_mark(&self.agent, &self.id, mark.encode()).await.is_ok()
            {
                left = Some((mark.epoch, calls, Instant::now()));
            }
            let _ = tokio::time::timeout(LOOK_EVERY, standing.changed()).await;
        }
    }

    /// Returns once the mark has been read, since until then it must not be replaced.
    async fn recall(&self) {
        let mut warned = false;
        loop {
            // The registry logs its own absence.
            let Ok(found) = self.registry.remembered(&self.agent, &self.id).await else {
                sleep(LOOK_EVERY / 5).await;
                continue;
            };
            if !warned || !found.denied {
                self.store.recall(found.mark.as_deref(), &found.epochs);
            }
            if !found.denied {
                return;
            }
            if !std::mem::replace(&mut warned, true) {
                tracing::warn!(
                    "a loss of Redis's data is noticed only if a replica outlives it: let this etcd user read and write {MARKS}{}/",
                    self.agent
                );
            }
            sleep(MARK_EVERY).await;
        }
    }
}
