//! What a sidecar tells the console: whom its agent called, how long that took, and why calls
//! failed. A call that goes well adds one to a bucket, and nothing else.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::protocol::{AgentName, Code, Problem, TraceId, now_ms};

/// nginx's status for a caller that left before the answer.
pub const CALLER_LEFT: u16 = 499;

/// Each doubling of time has this many buckets, so a percentile is right to within an eighth.
const STEPS: u32 = 4;
/// Enough for 2^31 microseconds, which is past the longest time-out.
const BUCKETS: usize = 31 * STEPS as usize;

/// Names that nobody has are bounded apart, so that a flood of them hides no real agent.
const MOST_MISSING: usize = 16;
/// Of one edge. Calls with yet another cause are still counted.
const MOST_CAUSES: usize = 12;
/// Of one status and code. Calls with yet another explanation or path count with the last.
const MOST_VARIANTS: usize = 4;
/// Between two reports. The rest are only counted.
const MOST_SUSPICIONS: usize = 4;
const MOST_CALLERS: usize = 256;
/// Room for the cause and the remedy in a sidecar's error.
const LONGEST_TEXT: usize = 500;

/// What happened between two reports.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// This agent's calls, by the agent called.
    pub edges: BTreeMap<AgentName, Edge>,
    /// How many of this agent's answers were suspicious, by their caller.
    pub suspicious: BTreeMap<AgentName, u64>,
    /// The first few of those.
    pub suspicions: Vec<Suspicion>,
    /// Its calls to capabilities, for which no agent could be chosen.
    #[serde(skip_serializing_if = "Edge::is_empty")]
    pub unrouted: Edge,
    /// The async calls to it that went wrong after their 202, by the caller, which counted them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub deferred: BTreeMap<AgentName, Edge>,
    /// The calls that it has long owed an answer at the report's end, by their caller.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub open: BTreeMap<AgentName, Open>,
    /// Calls that failed or were in a chain, and have no record.
    pub unrecorded: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Open {
    pub calls: u64,
    pub oldest_ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Edge {
    pub calls: u64,
    /// Those that count against the success objective.
    pub failed: u64,
    /// Those with any other 4xx status.
    pub refused: u64,
    /// Pairs of a bucket and its calls, in the buckets' order.
    pub latencies: Vec<(u8, u64)>,
    pub causes: Vec<Cause>,
}

/// The calls that went wrong in one way, and an example of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cause {
    pub status: u16,
    /// The sidecar's error code. `None` if the agent itself answered so.
    pub code: Option<String>,
    pub failed: bool,
    pub calls: u64,
    pub detail: Option<String>,
    pub path: String,
    pub instance: Option<String>,
    pub trace_id: String,
    /// In Unix milliseconds. An older sidecar leaves it out.
    pub last_seen_ms: u64,
    /// The caller had been answered with 202.
    pub deferred: bool,
}

/// An answer that was marked as suspicious. It holds no part of the answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Suspicion {
    pub caller: String,
    pub capability: Option<String>,
    pub reasons: String,
    pub message_id: Option<String>,
    pub trace_id: Option<String>,
    pub session_id: Option<String>,
    /// Whose session that is.
    pub scope: Option<String>,
}

/// A call whose status was 400 or above.
pub struct FailedCall<'c> {
    pub peer: Peer<'c>,
    pub status: u16,
    pub problem: Option<&'c Problem>,
    pub path: &'c str,
    pub instance: Option<&'c str>,
    pub trace: Option<TraceId>,
}

/// The other end of a call.
#[derive(Clone, Copy)]
pub enum Peer<'c> {
    Called(&'c AgentName),
    /// Called, and not in the registry.
    Missing(&'c AgentName),
    /// No agent could be chosen for a capability.
    Nobody,
    /// Of an async call.
    Caller(&'c AgentName),
}

impl Traffic {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn record_failure(&mut self, call: &FailedCall) {
        // Until a report is taken, only the edges to missing agents have calls.
        let missing = || self.edges.values().filter(|edge| edge.calls > 0).count();
        let edge = match call.peer {
            Peer::Missing(to) if !self.edges.contains_key(to) && missing() >= MOST_MISSING => None,
            Peer::Called(to) | Peer::Missing(to) => Some(self.edges.entry(to.clone()).or_default()),
            Peer::Nobody => Some(&mut self.unrouted),
            Peer::Caller(caller) => of_caller(&mut self.deferred, caller),
        };
        if let Some(edge) = edge {
            edge.record(call);
        }
    }

    pub(super) fn record_open(&mut self, caller: &AgentName, age: Duration) {
        if let Some(open) = of_caller(&mut self.open, caller) {
            open.add(Open { calls: 1, oldest_ms: age.as_millis() as u64 });
        }
    }

    pub(super) fn record_suspicion(&mut self, caller: &AgentName, suspicion: Suspicion) {
        if let Some(count) = of_caller(&mut self.suspicious, caller) {
            *count += 1;
        }
        if self.suspicions.len() < MOST_SUSPICIONS {
            self.suspicions.push(suspicion);
        }
    }
}

impl Open {
    pub fn add(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.oldest_ms = self.oldest_ms.max(other.oldest_ms);
    }
}

impl Edge {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn record(&mut self, call: &FailedCall) {
        let FailedCall { peer, status, problem, .. } = *call;
        let code = problem.map(|problem| problem.code);
        // These are 4xx, but no fault of the request.
        let failed = status >= CALLER_LEFT
            || matches!(
                (code, peer),
                (Some(Code::AgentNotFound | Code::SignatureInvalid | Code::OutcomeUnknown), _)
                    | (Some(Code::CapabilityNotFound), Peer::Nobody)
            );
        self.calls += u64::from(matches!(peer, Peer::Missing(_) | Peer::Nobody));
        self.failed += u64::from(failed);
        self.refused += u64::from(!failed);
        let (code, deferred) = (code.map(Code::as_str), matches!(peer, Peer::Caller(_)));
        let (detail, path) = (problem.map(|problem| cut(&problem.detail)), cut(call.path));
        let last_seen_ms = now_ms();
        if let Some(cause) = self.cause((status, code, deferred), detail.unwrap_or(path)) {
            (cause.calls, cause.last_seen_ms) = (cause.calls + 1, last_seen_ms);
        } else if self.causes.len() < MOST_CAUSES {
            self.causes.push(Cause {
                status,
                code: code.map(str::to_owned),
                failed,
                calls: 1,
                detail: detail.map(str::to_owned),
                path: path.to_owned(),
                instance: call.instance.map(|instance| cut(instance).to_owned()),
                trace_id: call.trace.map(|trace| trace.to_string()).unwrap_or_default(),
                last_seen_ms,
                deferred,
            });
        }
    }

    /// Adds a later count, and keeps the latest example of each cause. It may come from any sidecar,
    /// so no figure in it can overflow a sum.
    pub fn add(&mut self, later: &Self) {
        self.calls = self.calls.saturating_add(later.calls);
        self.failed = self.failed.saturating_add(later.failed);
        self.refused = self.refused.saturating_add(later.refused);
        for &(bucket, calls) in &later.latencies {
            match self.latencies.binary_search_by_key(&bucket, |(bucket, _)| *bucket) {
                Ok(at) => self.latencies[at].1 = self.latencies[at].1.saturating_add(calls),
                Err(at) => self.latencies.insert(at, (bucket, calls)),
            }
        }
        for new in &later.causes {
            if let Some(cause) = self.cause(new.kind(), new.text()) {
                let calls = cause.calls.saturating_add(new.calls);
                let latest = if new.last_seen_ms >= cause.last_seen_ms { new } else { &*cause };
                *cause = Cause { calls, ..latest.clone() };
            } else if self.causes.len() < MOST_CAUSES {
                self.causes.push(new.clone());
            }
        }
    }

    /// The time within which `share` of the calls had their answer's headers.
    pub fn percentile_ms(&self, share: f64) -> Option<f64> {
        let total: f64 = self.latencies.iter().map(|(_, calls)| *calls as f64).sum();
        let mut seen = 0.;
        let (bucket, _) = self.latencies.iter().find(|(_, calls)| {
            seen += *calls as f64;
            seen >= total * share
        })?;
        let (doubling, step) = (u32::from(*bucket) / STEPS, u32::from(*bucket) % STEPS);
        let middle = 1. + (f64::from(step) + 0.5) / f64::from(STEPS);
        Some(f64::from(doubling).exp2() * middle / 1000.)
    }

    fn cause(&mut self, kind: (u16, Option<&str>, bool), text: &str) -> Option<&mut Cause> {
        let is_full = self.causes.len() >= MOST_CAUSES;
        let (mut variants, mut last) = (0, None);
        for cause in self.causes.iter_mut().filter(|cause| cause.kind() == kind) {
            if wording(cause.text()).eq(wording(text)) {
                return Some(cause);
            }
            (variants, last) = (variants + 1, Some(cause));
        }
        last.filter(|_| is_full || variants >= MOST_VARIANTS)
    }
}

impl Cause {
    fn kind(&self) -> (u16, Option<&str>, bool) {
        (self.status, self.code.as_deref(), self.deferred)
    }

    /// What tells two causes of one kind apart: the sidecar's explanation, or else the path.
    fn text(&self) -> &str {
        self.detail.as_deref().unwrap_or(&self.path)
    }
}

/// Without the words that have a digit, which are ids, times and addresses.
fn wording(text: &str) -> impl Iterator<Item = &str> {
    text.split([' ', '/']).filter(|word| !word.bytes().any(|byte| byte.is_ascii_digit()))
}

fn of_caller<'m, V: Default>(
    map: &'m mut BTreeMap<AgentName, V>,
    caller: &AgentName,
) -> Option<&'m mut V> {
    (map.len() < MOST_CALLERS || map.contains_key(caller))
        .then(|| map.entry(caller.clone()).or_default())
}

/// How long the calls to one agent took, since they were last taken.
pub(super) struct Latencies([AtomicU32; BUCKETS]);

impl Latencies {
    pub fn new() -> Self {
        Self([const { AtomicU32::new(0) }; BUCKETS])
    }

    pub fn record(&self, took: Duration) {
        let micros = took.as_micros().clamp(STEPS.into(), i32::MAX as u128) as u32;
        let doubling = micros.ilog2();
        let step = (micros >> (doubling - STEPS.ilog2())) % STEPS;
        self.0[(doubling * STEPS + step) as usize].fetch_add(1, Relaxed);
    }

    pub fn take(&self) -> Edge {
        let counts = (0..).zip(&self.0).map(|(bucket, n)| (bucket, n.swap(0, Relaxed).into()));
        let latencies: Vec<(u8, u64)> = counts.filter(|(_, calls)| *calls > 0).collect();
        Edge { calls: latencies.iter().map(|(_, calls)| calls).sum(), latencies, ..Edge::default() }
    }
}

pub(super) fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_TEXT)]
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn record(traffic: &mut Traffic, to: &str, exists: bool, status: u16, code: Option<Code>) {
        let problem = code.map(|code| Problem::refusal(code, "語".repeat(LONGEST_TEXT)));
        let (to, problem) = (&to.parse().unwrap(), problem.as_ref());
        let peer = if exists { Peer::Called(to) } else { Peer::Missing(to) };
        let (path, instance, trace) = ("/", None, None);
        traffic.record_failure(&FailedCall { peer, status, problem, path, instance, trace });
    }

    #[test]
    fn causes_differ_by_their_words_and_not_by_their_ids() {
        let mut edge = Edge::default();
        for path in ["/order/17", "/refund", "/order/a2f", "/a", "/b", "/c", "/d"] {
            let (peer, problem, instance, trace) = (Peer::Nobody, None, None, None);
            edge.record(&FailedCall { peer, status: 403, problem, path, instance, trace });
        }
        let causes = Vec::from_iter(edge.causes.iter().map(|it| (it.path.as_str(), it.calls)));
        assert_eq!(causes, [("/order/17", 2), ("/refund", 1), ("/a", 1), ("/b", 3)]);
    }

    #[test]
    fn a_flood_of_missing_names_hides_no_real_agent() {
        let mut traffic = Traffic::default();
        for n in 0..100 {
            record(&mut traffic, &format!("demo/typo{n}"), false, 404, Some(Code::AgentNotFound));
        }
        for status in 400..520 {
            record(&mut traffic, "demo/real", true, status, None);
        }
        assert_eq!(traffic.edges.len(), MOST_MISSING + 1);
        let [real, typo] =
            ["demo/real", "demo/typo0"].map(|to| &traffic.edges[&to.parse().unwrap()]);
        assert_eq!((real.refused, real.failed, real.causes.len()), (99, 21, MOST_CAUSES));
        assert_eq!((typo.calls, typo.failed), (1, 1));
        assert!(typo.causes[0].detail.as_ref().unwrap().len() <= LONGEST_TEXT);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn percentiles_over_several_reports_are_right_to_an_eighth(
            reports in vec(vec(4_u64..900_000_000, 1..40), 1..5),
            share in 0.01..1.0_f64,
        ) {
            let (latencies, mut edge) = (Latencies::new(), Edge::default());
            for report in &reports {
                report.iter().for_each(|micros| latencies.record(Duration::from_micros(*micros)));
                edge.add(&latencies.take());
            }
            let mut all = reports.concat();
            all.sort();
            let exact = all[(all.len() as f64 * share).ceil() as usize - 1] as f64 / 1000.;
            prop_assert_eq!(edge.calls, all.len() as u64);
            prop_assert!((edge.percentile_ms(share).unwrap() / exact - 1.).abs() <= 0.1251);
        }
    }
}
