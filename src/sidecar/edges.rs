//! Sends the console's counts and call records to the store in batches, so that no call waits for that.
//!
//! It runs on the data runtime, since the connection that it may open there also serves calls.

use std::sync::Arc;

use tokio::{
    runtime::Handle,
    time::{Instant, sleep},
};

use super::Sidecar;
use crate::store::Report;

impl Sidecar {
    /// Starts nothing where no console could read the store. A sidecar with no traffic writes
    /// nothing, and so opens no connection.
    pub(super) fn report_edges(self: &Arc<Self>, data: &Handle) {
        if self.store.id().is_some() && !self.settings.store.edge_interval.is_zero() {
            // The journal takes no records until it is first emptied.
            self.metrics.journal.take();
            // Among the ports, so that a stopping sidecar waits a moment for its last report.
            self.ports.spawn_on(self.clone().report_until_stopped(), data);
        }
    }

    async fn report_until_stopped(self: Arc<Self>) {
        let (mut since, mut stopping) = (Instant::now(), false);
        while !stopping {
            let pause = sleep(self.settings.store.edge_interval);
            stopping = self.stop.run_until_cancelled(pause).await.is_none();
            let over = std::mem::replace(&mut since, Instant::now()).elapsed();
            if let Some(serving) = &self.serving {
                serving.inbound.report_open(over);
            }
            let mut report =
                Report::new(&self.settings.agent.instance, over, self.metrics.take_traffic());
            let records;
            (records, report.traffic.unrecorded) = self.metrics.journal.take();
            report.leaves = stopping && self.serving.is_some();
            // The store logs its own absence.
            let _ = self.store.report(report, records).await;
        }
    }
}
