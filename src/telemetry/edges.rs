//! What a sidecar tells the console: whom its agent called, how long that took, and why calls
//! failed. A call that goes well adds one to a bucket, and nothing else.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::protocol::{AgentName, Code, Problem};

/// Each doubling of time has this many buckets, so a percentile is right to within an eighth.
const STEPS: u32 = 4;
/// Enough for 2^31 microseconds, which is past the longest time-out.
const BUCKETS: usize = 31 * STEPS as usize;

/// Names that nobody has are bounded apart, so that a flood of them hides no real agent.
const MOST_MISSING: usize = 16;
/// Of one edge. Calls with yet another cause are still counted.
const MOST_CAUSES: usize = 8;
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
}

/// A call whose status was 400 or above.
pub struct Mishap<'c> {
    pub to: &'c AgentName,
    /// Whether that agent is in the registry.
    pub exists: bool,
    pub status: u16,
    pub problem: Option<&'c Problem>,
    pub path: &'c str,
    pub instance: Option<&'c str>,
    pub trace_id: &'c str,
}

impl Traffic {
    pub fn is_empty(&self) -> bool {
        self.edges.is_empty() && self.suspicious.is_empty()
    }

    pub(super) fn record_failure(&mut self, mishap: &Mishap) {
        // Until a report is taken, only the edges to missing agents have calls.
        let missing = || self.edges.values().filter(|edge| edge.calls > 0).count();
        if !mishap.exists && !self.edges.contains_key(mishap.to) && missing() >= MOST_MISSING {
            return;
        }
        let code = mishap.problem.map(|problem| problem.code);
        // These are 4xx, but no fault of the request.
        let failed = mishap.status >= 500
            || matches!(
                code,
                Some(Code::AgentNotFound | Code::SignatureInvalid | Code::OutcomeUnknown)
            );
        let edge = self.edges.entry(mishap.to.clone()).or_default();
        edge.calls += u64::from(!mishap.exists);
        edge.failed += u64::from(failed);
        edge.refused += u64::from(!failed);
        let code = code.map(Code::as_str);
        if let Some(cause) = edge.cause(mishap.status, code) {
            cause.calls += 1;
        } else if edge.causes.len() < MOST_CAUSES {
            edge.causes.push(Cause {
                status: mishap.status,
                code: code.map(str::to_owned),
                failed,
                calls: 1,
                detail: mishap.problem.map(|problem| cut(&problem.detail)),
                path: cut(mishap.path),
                instance: mishap.instance.map(cut),
                trace_id: cut(mishap.trace_id),
            });
        }
    }

    pub(super) fn record_suspicion(&mut self, caller: &AgentName, suspicion: Suspicion) {
        if self.suspicious.len() < MOST_CALLERS || self.suspicious.contains_key(caller) {
            *self.suspicious.entry(caller.clone()).or_default() += 1;
        }
        if self.suspicions.len() < MOST_SUSPICIONS {
            self.suspicions.push(suspicion);
        }
    }
}

impl Edge {
    /// Adds a later count, whose examples replace the earlier ones. It may come from any sidecar,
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
            if let Some(cause) = self.cause(new.status, new.code.as_deref()) {
                *cause = Cause { calls: cause.calls.saturating_add(new.calls), ..new.clone() };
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

    fn cause(&mut self, status: u16, code: Option<&str>) -> Option<&mut Cause> {
        self.causes.iter_mut().find(|cause| cause.status == status && cause.code.as_deref() == code)
    }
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

fn cut(text: &str) -> String {
    text[..text.floor_char_boundary(LONGEST_TEXT)].to_owned()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn record(traffic: &mut Traffic, to: &str, exists: bool, status: u16, code: Option<Code>) {
        let problem = code.map(|code| Problem::refusal(code, "語".repeat(LONGEST_TEXT)));
        let (to, problem) = (&to.parse().unwrap(), problem.as_ref());
        let (path, instance, trace_id) = ("/", None, "");
        traffic.record_failure(&Mishap { to, exists, status, problem, path, instance, trace_id });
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
        assert_eq!((real.refused, real.failed, real.causes.len()), (100, 20, MOST_CAUSES));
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
