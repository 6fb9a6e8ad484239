//! Turns a reading into what the page draws. It has no I/O.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use super::{
    Reading,
    history::{Periods, ReportedSuspicion},
};
use crate::{
    protocol::{AgentName, Profile, State, now_ms},
    registry::Record,
    store::Report,
    telemetry::{Cause, Edge, Open},
};

const LISTED_SUSPICIONS: usize = 200;

#[derive(Serialize)]
pub struct Mesh<'r> {
    now_ms: u64,
    problems: &'r [String],
    /// How full it is, and who fills it.
    store: Option<String>,
    total: Figures,
    agents: Vec<Agent<'r>>,
    edges: Vec<EdgeView<'r>>,
    /// Newest first.
    suspicions: Vec<Suspect<'r>>,
}

#[derive(Serialize)]
struct Agent<'r> {
    name: String,
    display_name: Option<&'r str>,
    capabilities: Vec<&'r str>,
    /// None for an agent that only calls, or that is called and does not exist.
    instances: Vec<Instance<'r>>,
    /// When it was last known to have one, if that was in the last minutes.
    registered_ms: Option<u64>,
    /// Why no agent could be chosen for capabilities that it called.
    unrouted: Vec<Cause>,
    /// Its calls that are missing from the trees of their requests.
    unrecorded: u64,
    /// Of the calls to it.
    #[serde(flatten)]
    figures: Figures,
}

#[derive(Serialize)]
struct Instance<'r> {
    id: &'r str,
    address: &'r str,
    version: Option<&'r str>,
    state: State,
    drained: bool,
    reason: &'r str,
    weight: u32,
    backlog: u32,
    last_pause_ms: Option<u64>,
}

#[derive(Serialize)]
struct EdgeView<'r> {
    from: &'r AgentName,
    to: &'r AgentName,
    #[serde(flatten)]
    figures: Figures,
    /// Commonest first.
    causes: Vec<Cause>,
}

#[derive(Serialize)]
struct Suspect<'r> {
    agent: &'r AgentName,
    #[serde(flatten)]
    reported: &'r ReportedSuspicion,
}

#[derive(Serialize)]
struct Figures {
    calls: u64,
    /// Calls a second.
    rate: f64,
    failed: u64,
    refused: u64,
    suspicious: u64,
    /// The calls that have long been open now.
    open: Open,
    p50_ms: Option<f64>,
    p95_ms: Option<f64>,
    p99_ms: Option<f64>,
    /// Calls, failed and refused in each period, oldest first.
    trend: Vec<[u64; 3]>,
}

#[derive(Default)]
struct Sum {
    edge: Edge,
    suspicious: u64,
    open: Open,
    trend: BTreeMap<u64, [u64; 3]>,
}

/// What is gathered of one agent.
#[derive(Default)]
struct Facts<'r> {
    records: Vec<&'r Record>,
    registered_ms: Option<u64>,
    called: Sum,
    unrouted: Sum,
    unrecorded: u64,
}

/// The periods that are added up, and the time that they cover.
struct Window {
    periods: std::ops::RangeInclusive<u64>,
    seconds: f64,
}

pub fn describe(reading: &Reading, seconds: u64) -> Mesh<'_> {
    describe_at(reading, seconds, now_ms())
}

/// That of the agent's instance in the best state.
pub fn profile<'r>(records: &'r [Record], agent: &AgentName) -> Option<&'r Profile> {
    let is_its =
        |record: &&Record| record.namespace == agent.namespace() && record.agent_id == agent.id();
    best_profile(records.iter().filter(is_its))
}

fn best_profile<'r>(records: impl Iterator<Item = &'r Record>) -> Option<&'r Profile> {
    records.min_by_key(|record| record.state)?.profile.as_deref()
}

fn describe_at(reading: &Reading, seconds: u64, now_ms: u64) -> Mesh<'_> {
    let (first, last) = ((now_ms - seconds * 1000) / Report::PERIOD_MS, now_ms / Report::PERIOD_MS);
    let mut edges: BTreeMap<(&AgentName, &AgentName), Sum> = BTreeMap::new();
    let (mut suspicions, mut earliest) = (Vec::new(), now_ms);
    let mut agents: BTreeMap<String, Facts> = BTreeMap::new();
    for (agent, periods) in &reading.history.agents {
        let mut facts = Facts { registered_ms: periods.registered_ms, ..Facts::default() };
        for (period, tally) in periods.tallies.range(first..) {
            earliest = earliest.min(tally.since_ms);
            for (to, edge) in &tally.edges {
                edges.entry((agent, to)).or_default().add_period(*period.min(&last), edge);
            }
            for (caller, edge) in &tally.deferred {
                edges.entry((caller, agent)).or_default().add_period(*period.min(&last), edge);
            }
            facts.unrouted.add_period(*period.min(&last), &tally.unrouted);
            facts.unrecorded = facts.unrecorded.saturating_add(tally.unrecorded);
            for (caller, count) in &tally.suspicious {
                let sum = &mut edges.entry((caller, agent)).or_default().suspicious;
                *sum = sum.saturating_add(*count);
            }
            suspicions.extend(tally.suspicions.iter().map(|reported| Suspect { agent, reported }));
        }
        for (caller, open) in open_calls(periods, now_ms) {
            edges.entry((caller, agent)).or_default().open.add(*open);
        }
        if facts.registered_ms.is_some() || !facts.unrouted.edge.is_empty() {
            agents.insert(agent.to_string(), facts);
        }
    }
    suspicions.sort_by_key(|suspect| Reverse(suspect.reported.at_ms));
    suspicions.truncate(LISTED_SUSPICIONS);
    // A mesh that is younger than the window has had less time for its calls.
    let covered = now_ms - earliest.max(first * Report::PERIOD_MS);
    let window = Window { periods: first..=last, seconds: (covered as f64 / 1000.).max(1.) };

    for record in &reading.records {
        let name = format!("{}/{}", record.namespace, record.agent_id);
        agents.entry(name).or_default().records.push(record);
    }
    let mut total = Sum::default();
    agents.values().for_each(|facts| total.add(&facts.unrouted));
    for ((from, to), sum) in &edges {
        agents.entry(from.to_string()).or_default();
        agents.entry(to.to_string()).or_default().called.add(sum);
        total.add(sum);
    }
    let agent = |(name, facts)| Agent::new(name, facts, &window);
    let view = |((from, to), mut sum): (_, Sum)| {
        sum.edge.causes.sort_by_key(|cause| Reverse((cause.failed, cause.calls)));
        EdgeView { from, to, figures: sum.figures(&window), causes: sum.edge.causes }
    };
    Mesh {
        now_ms,
        problems: &reading.problems,
        store: reading.fullness.line(),
        total: total.figures(&window),
        agents: agents.into_iter().map(agent).collect(),
        edges: edges.into_iter().map(view).collect(),
        suspicions,
    }
}

/// By caller, as each of an agent's instances last told them.
fn open_calls(periods: &Periods, now_ms: u64) -> impl Iterator<Item = (&AgentName, &Open)> {
    let latest: BTreeMap<_, _> = periods.tallies.values().flat_map(|tally| &tally.open).collect();
    latest.into_values().filter(move |(_, until_ms)| now_ms < *until_ms).flat_map(|(open, _)| open)
}

impl<'r> Agent<'r> {
    fn new(name: String, facts: Facts<'r>, window: &Window) -> Self {
        let Facts { records, registered_ms, called, unrouted, unrecorded } = facts;
        let profile = best_profile(records.iter().copied());
        let listed = profile.map_or(&[][..], Profile::listed);
        let instance = |record: &&'r Record| Instance {
            id: &record.instance_id,
            address: &record.reach_addr,
            version: record.profile.as_ref().and_then(|profile| profile.version.as_deref()),
            state: record.state,
            drained: record.drained,
            reason: &record.reason,
            weight: record.weight,
            backlog: record.backlog,
            last_pause_ms: record.last_pause_ms,
        };
        Self {
            name,
            display_name: profile.and_then(|profile| profile.display_name.as_deref()),
            capabilities: listed.iter().map(|capability| capability.name.as_str()).collect(),
            instances: records.iter().map(instance).collect(),
            registered_ms,
            unrouted: unrouted.edge.causes,
            unrecorded,
            figures: called.figures(window),
        }
    }
}

impl Sum {
    fn add_period(&mut self, period: u64, edge: &Edge) {
        self.edge.add(edge);
        self.add_to_trend(period, [edge.calls, edge.failed, edge.refused]);
    }

    fn add(&mut self, other: &Self) {
        self.edge.add(&other.edge);
        self.suspicious = self.suspicious.saturating_add(other.suspicious);
        self.open.add(other.open);
        other.trend.iter().for_each(|(period, counts)| self.add_to_trend(*period, *counts));
    }

    fn add_to_trend(&mut self, period: u64, counts: [u64; 3]) {
        for (sum, count) in self.trend.entry(period).or_default().iter_mut().zip(counts) {
            *sum = sum.saturating_add(count);
        }
    }

    fn figures(&self, window: &Window) -> Figures {
        let Edge { calls, failed, refused, .. } = self.edge;
        // An async call may end in the window, and have begun before it.
        let calls = calls.max(failed.saturating_add(refused));
        let in_period = |period| self.trend.get(&period).copied().unwrap_or_default();
        Figures {
            calls,
            rate: calls as f64 / window.seconds,
            failed,
            refused,
            suspicious: self.suspicious,
            open: self.open,
            p50_ms: self.edge.percentile_ms(0.5),
            p95_ms: self.edge.percentile_ms(0.95),
            p99_ms: self.edge.percentile_ms(0.99),
            trend: window.periods.clone().map(in_period).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::Traffic;

    const NOW: u64 = 1_000_000_000;

    /// Two replicas of `demo/a`, each reporting `calls` to `demo/b` every ten seconds.
    fn reading(periods: u64, calls: u64) -> Reading {
        let list = |ago| {
            let until_ms = NOW - 1 - ago * Report::PERIOD_MS;
            let report = || {
                let edge = Edge { calls, latencies: vec![(u8::MAX, calls)], ..Edge::default() };
                let edges = [("demo/b".parse().unwrap(), edge)].into();
                let traffic = Traffic { edges, ..Traffic::default() };
                Report {
                    since_ms: until_ms + 1 - Report::PERIOD_MS,
                    until_ms,
                    traffic,
                    ..Report::default()
                }
            };
            (until_ms / Report::PERIOD_MS, vec![report(), report()])
        };
        let mut reading = Reading::default();
        let known = reading.history.agents.entry("demo/a".parse().unwrap()).or_default();
        known.replace((0..periods).map(list).collect(), 0);
        reading
    }

    #[test]
    fn the_rate_is_the_same_for_any_window_and_any_age_of_the_mesh() {
        for (periods, window, calls) in [(30, 300, 3000), (30, 60, 600), (2, 300, 200)] {
            let reading = reading(periods, 50);
            let figures = &describe_at(&reading, window, NOW).edges[0].figures;
            assert_eq!((figures.calls, figures.rate), (calls, 10.));
        }
    }

    #[test]
    fn absurd_counts_overflow_nothing() {
        assert_eq!(describe_at(&reading(3, u64::MAX), 60, NOW).total.calls, u64::MAX);
    }
}
