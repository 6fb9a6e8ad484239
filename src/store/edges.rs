//! The counts that sidecars leave for the console. Each goes under its writer's own prefix, in a
//! list for the ten seconds in which it was written, so that a reader fetches only what is new.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Store, StoreError,
    batch::{Batch, Op},
    encode, millis,
};
use crate::{
    protocol::now_ms,
    telemetry::{Records, Traffic},
};

/// The console's longest window, and a little more.
const LIFE: Duration = Duration::from_secs(330);
/// In one list: those of a thousand replicas at the default interval.
const MOST_REPORTS: usize = 2000;

/// One sidecar's traffic between two moments, in Unix milliseconds.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub instance: String,
    pub since_ms: u64,
    pub until_ms: u64,
    pub traffic: Traffic,
    /// It is the last of an instance that took calls.
    #[serde(default)]
    pub leaves: bool,
}

impl Report {
    /// The time that one list covers. Lists are numbered from the Unix epoch.
    pub const PERIOD_MS: u64 = 10_000;

    /// Of the time that has just passed.
    pub fn new(instance: &str, over: Duration, traffic: Traffic) -> Self {
        let until_ms = now_ms();
        let since_ms = until_ms.saturating_sub(millis(over));
        Self { instance: instance.to_owned(), since_ms, until_ms, traffic, leaves: false }
    }
}

impl Store {
    /// One write, if there is anything to tell, and one try: a count that is late is of no use.
    pub async fn report(&self, report: Report, records: Records) -> Result<(), StoreError> {
        let mut batch = Batch::default();
        if report.leaves || !report.traffic.is_empty() {
            let key = self.key("edges", &(report.until_ms / Report::PERIOD_MS).to_string());
            batch.add(key, Op::Push { item: encode(&report), keep: MOST_REPORTS, life: LIFE });
        }
        self.keep_calls(&mut batch, &records);
        drop(records);
        if !batch.steps.is_empty() {
            self.run(batch).await?;
        }
        Ok(())
    }
}
