//! The last minutes of every agent's reports, added up by period. Each reading fetches only the
//! periods that may have grown since the one before.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::time::Instant;

use crate::{
    protocol::{AgentName, now_ms},
    registry::Record,
    store::{Observer, Report},
    telemetry::{Edge, Open, Suspicion},
};

pub const KEPT_SECONDS: u64 = 300;
/// Requests that wait for the store together.
pub const AT_ONCE: usize = 32;

/// Steps of the search for callers in one reading, and the pause after a whole search.
const SCAN_STEPS: usize = 25;
const SCAN_PAUSE: Duration = Duration::from_secs(2);

/// How long after its time a report may still come.
const LATENESS_MS: u64 = 5000;

/// Reports are written by agents' own sidecars, so what they can make the console hold is bounded.
const MOST_AGENTS: usize = 5000;
const MOST_PEERS: usize = 300;
const MOST_SUSPICIONS: usize = 10;

#[derive(Default)]
pub struct History {
    /// Every agent that is registered or has reported lately.
    pub agents: BTreeMap<AgentName, Periods>,
    cursor: u64,
    scanned: Option<Instant>,
}

#[derive(Default)]
pub struct Periods {
    pub tallies: BTreeMap<u64, Tally>,
    /// The period in which these were last fetched.
    fetched: u64,
    /// When the agent was last found, in either store.
    found_ms: u64,
    /// When it was last known to have an instance.
    pub registered_ms: Option<u64>,
}

/// The reports of one agent's replicas in one period.
#[derive(Default)]
pub struct Tally {
    /// When the first of them began to count.
    pub since_ms: u64,
    pub edges: BTreeMap<AgentName, Edge>,
    pub suspicious: BTreeMap<AgentName, u64>,
    pub suspicions: Vec<ReportedSuspicion>,
    pub unrouted: Edge,
    pub deferred: BTreeMap<AgentName, Edge>,
    pub unrecorded: u64,
    /// By instance: its long-open calls, and until when that holds if it reports no more of them.
    pub open: BTreeMap<String, (BTreeMap<AgentName, Open>, u64)>,
    /// When an instance last left.
    left_ms: Option<u64>,
}

#[derive(Serialize)]
pub struct ReportedSuspicion {
    /// When it was reported.
    pub at_ms: u64,
    instance: String,
    #[serde(flatten)]
    suspicion: Suspicion,
}

impl History {
    /// Also forgets the agents that have long been found nowhere.
    pub fn note_registered(&mut self, records: &[Record]) {
        let now = now_ms();
        let is_recent = |at_ms: &u64| now.saturating_sub(*at_ms) <= KEPT_SECONDS * 1000;
        self.agents.retain(|_, known| {
            known.registered_ms.take_if(|at_ms| !is_recent(at_ms));
            is_recent(&known.found_ms)
        });
        let name = |record: &Record| AgentName::new(&record.namespace, &record.agent_id).ok();
        for name in records.iter().filter_map(name) {
            if let Some(known) = self.found(name) {
                known.registered_ms = Some(now);
            }
        }
    }

    fn found(&mut self, name: AgentName) -> Option<&mut Periods> {
        let known = within_bound(&mut self.agents, name, MOST_AGENTS)?;
        known.found_ms = now_ms();
        Some(known)
    }

    /// What could be read is kept, even if some of it could not.
    pub async fn catch_up(&mut self, store: &Observer) -> anyhow::Result<()> {
        let now = now_ms() / Report::PERIOD_MS;
        let oldest = now - KEPT_SECONDS * 1000 / Report::PERIOD_MS;
        for known in self.agents.values_mut() {
            known.tallies.retain(|period, _| *period >= oldest);
        }
        for name in self.search(store).await? {
            self.found(name);
        }

        // One period to each side, for sidecars whose clocks are behind or ahead.
        let from = |periods: &Periods| periods.fetched.saturating_sub(1).clamp(oldest, now);
        let due: Vec<_> =
            self.agents.iter().map(|(name, known)| (name.clone(), from(known))).collect();
        let ask = |(name, from)| async move { (store.reports(&name, from..=now + 1).await, name) };
        let (mut answers, mut outcome) =
            (stream::iter(due).map(ask).buffer_unordered(AT_ONCE), Ok(()));
        while let Some((answer, name)) = answers.next().await {
            match answer {
                Ok(lists) => self.agents.entry(name).or_default().replace(lists, now),
                Err(error) => outcome = Err(error.into()),
            }
        }
        outcome
    }

    /// Goes on with the search for agents that have reported.
    async fn search(&mut self, store: &Observer) -> anyhow::Result<BTreeSet<AgentName>> {
        let mut found = BTreeSet::new();
        for _ in 0..SCAN_STEPS {
            if self.scanned.is_some_and(|at| at.elapsed() < SCAN_PAUSE) {
                break;
            }
            let (cursor, names) = store.reporters(self.cursor).await?;
            found.extend(names);
            (self.cursor, self.scanned) = (cursor, (cursor == 0).then(Instant::now));
        }
        Ok(found)
    }
}

impl Periods {
    pub fn replace(&mut self, lists: Vec<(u64, Vec<Report>)>, now: u64) {
        let lists = lists.into_iter().filter(|(_, reports)| !reports.is_empty());
        self.tallies.extend(lists.map(|(period, reports)| (period, Tally::of(reports))));
        self.fetched = now;
        let left_ms = self.tallies.values().filter_map(|tally| tally.left_ms).max();
        self.registered_ms = self.registered_ms.max(left_ms);
    }
}

impl Tally {
    fn of(reports: Vec<Report>) -> Self {
        let since_ms = reports.iter().map(|report| report.since_ms).min().unwrap_or_default();
        let mut tally = Self { since_ms, ..Self::default() };
        for Report { instance, since_ms, until_ms, traffic, leaves } in reports {
            for (sums, edges) in
                [(&mut tally.edges, traffic.edges), (&mut tally.deferred, traffic.deferred)]
            {
                for (peer, mut edge) in edges {
                    for cause in edge.causes.iter_mut().filter(|cause| cause.last_seen_ms == 0) {
                        cause.last_seen_ms = until_ms;
                    }
                    if let Some(sum) = within_bound(sums, peer, MOST_PEERS) {
                        sum.add(&edge);
                    }
                }
            }
            for (caller, count) in traffic.suspicious {
                if let Some(sum) = within_bound(&mut tally.suspicious, caller, MOST_PEERS) {
                    *sum = sum.saturating_add(count);
                }
            }
            tally.unrouted.add(&traffic.unrouted);
            tally.unrecorded = tally.unrecorded.saturating_add(traffic.unrecorded);
            tally.left_ms = tally.left_ms.max(leaves.then_some(until_ms));
            if !traffic.open.is_empty()
                && let Some(open) = within_bound(&mut tally.open, instance.clone(), MOST_PEERS)
            {
                let next_ms = until_ms.saturating_add(until_ms.saturating_sub(since_ms));
                let calls = traffic.open.into_iter().take(MOST_PEERS).collect();
                *open = (calls, next_ms.saturating_add(LATENESS_MS));
            }
            let seen = |suspicion| ReportedSuspicion {
                at_ms: until_ms,
                instance: instance.clone(),
                suspicion,
            };
            tally.suspicions.extend(traffic.suspicions.into_iter().map(seen));
            tally.suspicions.drain(..tally.suspicions.len().saturating_sub(MOST_SUSPICIONS));
        }
        tally
    }
}

fn within_bound<K: Ord, V: Default>(
    map: &mut BTreeMap<K, V>,
    key: K,
    most: usize,
) -> Option<&mut V> {
    (map.len() < most || map.contains_key(&key)).then(|| map.entry(key).or_default())
}
