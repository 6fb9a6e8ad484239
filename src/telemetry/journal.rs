//! The records of single calls, from which the console draws one request's tree. They wait here for
//! the next report. Once a kind has had its share of that, a call of that kind costs three loads.

use std::{
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::{Duration, UNIX_EPOCH},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::edges::cut;
use crate::protocol::{
    Problem,
    lineage::{CallId, Lineage},
};

/// A call that lasts this long is recorded while it is open, so its end must be recorded too.
pub const SLOW: Duration = Duration::from_secs(1);

/// Records in one report, for each [`Kind`].
const SHARES: [usize; 3] = [250, 1000, 100];

/// Calls that have had a child are remembered in this many places, chosen by their ids.
const PARENTS: usize = 512;

/// What one side knows of a call. The console joins the records of one call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallRecord {
    /// The called sidecar gives it, so the caller's record has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// The id of the chain's first call, if that is another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chain: Option<String>,
    pub context: String,
    pub trace: String,
    pub message: String,
    pub from: String,
    /// Empty if no agent was found for a capability.
    pub to: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    /// The capability, or else the method and the path.
    pub what: String,
    /// In Unix microseconds.
    pub started_us: u64,
    pub took_us: u64,
    /// `None` while the call is open.
    pub status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

/// Each has its own share, so that a flood of one hides none of the others.
#[derive(Clone, Copy)]
enum Kind {
    Failed,
    /// It has a parent or a child, or is slow.
    Notable,
    Lone,
}

#[derive(Default)]
pub struct Records {
    pub notable: Vec<CallRecord>,
    /// Quick calls that went well and are in no chain.
    pub lone: Vec<CallRecord>,
}

pub struct Journal {
    /// What is left of each share. There is none until the first [`Self::take`].
    room: [AtomicUsize; 3],
    records: Mutex<Records>,
    /// Failed and notable calls for which there was no room.
    missed: AtomicU64,
    parents: Box<[AtomicU64; PARENTS]>,
}

impl CallRecord {
    /// Of a call that began that long ago, and is open.
    pub fn new(id: Option<CallId>, lineage: Option<&Lineage>, took: Duration) -> Self {
        let started = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(took);
        Self {
            id: id.map(|id| id.to_string()),
            parent: lineage.map(|lineage| lineage.parent.to_string()),
            chain: lineage.map(|lineage| lineage.chain.to_string()),
            started_us: started.as_micros() as u64,
            took_us: took.as_micros() as u64,
            ..Self::default()
        }
    }

    pub fn what(method: &http::Method, path: &str) -> String {
        cut(&[method.as_str(), " ", cut(path)].concat()).to_owned()
    }

    pub fn ended(self, status: u16, problem: Option<&Problem>) -> Self {
        let code = problem.map(|problem| problem.code.as_str().to_owned());
        let detail = problem.map(|problem| cut(&problem.detail).to_owned());
        Self { status: Some(status), code, detail, ..self }
    }
}

impl Journal {
    pub(super) fn new() -> Self {
        let (room, records, missed) = Default::default();
        Self { room, records, missed, parents: Box::new([const { AtomicU64::new(0) }; PARENTS]) }
    }

    pub fn note_parent(&self, id: CallId) {
        self.parents[id.0 as usize % PARENTS].store(id.0, Relaxed);
    }

    pub fn is_parent(&self, id: CallId) -> bool {
        self.parents[id.0 as usize % PARENTS].load(Relaxed) == id.0
    }

    /// `make` is called only if there is room.
    pub fn add(&self, failed: bool, is_notable: bool, make: impl FnOnce() -> CallRecord) {
        let kind = match (failed, is_notable) {
            (true, _) => Kind::Failed,
            (false, true) => Kind::Notable,
            (false, false) => Kind::Lone,
        };
        let room = &self.room[kind as usize];
        let fits = room.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        match (kind, fits.then(make)) {
            (Kind::Lone, Some(record)) => self.records.lock().lone.push(record),
            (Kind::Lone, None) => {}
            (_, Some(record)) => self.records.lock().notable.push(record),
            (_, None) => drop(self.missed.fetch_add(1, Relaxed)),
        }
    }

    /// The records since this was last called, and how many that matter are missing.
    pub fn take(&self) -> (Records, u64) {
        let records = std::mem::take(&mut *self.records.lock());
        self.room.iter().zip(SHARES).for_each(|(room, share)| room.store(share, Relaxed));
        (records, self.missed.swap(0, Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_kind_leaves_room_for_the_others() {
        let journal = Journal::new();
        journal.add(false, false, || unreachable!("nobody takes the records"));
        journal.take();
        for (failed, is_notable, calls) in
            [(false, false, 5000), (true, true, 300), (false, true, 7)]
        {
            (0..calls).for_each(|_| journal.add(failed, is_notable, CallRecord::default));
        }
        let (records, missed) = journal.take();
        assert_eq!((records.lone.len(), records.notable.len(), missed), (100, 257, 50));
    }
}
