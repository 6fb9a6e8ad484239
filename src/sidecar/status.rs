//! What a sidecar reports about itself: readiness, `/status`, and the gauges read at each scrape.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::{Serving, Sidecar, drain::Phase};
use crate::{
    protocol::{self, State},
    telemetry::{Direction, logs},
    transport::Memory,
};

impl Sidecar {
    /// Why the sidecar is not ready, each as `name: cause`. Losing etcd after the first
    /// registration is no reason, since calls go on without it.
    pub fn blockers(&self) -> Vec<String> {
        let mut blockers = self.serving.as_ref().map(Serving::blockers).unwrap_or_default();
        if self.identity.expires() <= SystemTime::now() {
            blockers.push("certificate: it has expired".to_owned());
        }
        if self.drain.has_begun() {
            blockers.push("draining: no new calls are taken".to_owned());
        }
        blockers
    }

    pub(super) fn status(&self) -> Value {
        let blockers = self.blockers();
        let mut problems = self.identity.problems();
        problems.extend(
            self.serving.as_ref().and_then(|serving| serving.profiles.sources().file_problem),
        );
        problems.extend(self.serving.iter().flat_map(|serving| serving.inbound.policy_problems()));
        let time = |time| humantime::format_rfc3339_millis(time).to_string();
        json!({
            "agent": self.outbound.name,
            "instance": self.settings.agent.instance,
            "version": env!("CARGO_PKG_VERSION"),
            "protocol": protocol::VERSION,
            "time": time(SystemTime::now()),
            "ready": blockers.is_empty(),
            "blockers": blockers,
            "problems": problems,
            "state": self.state(),
            "health": self.serving.as_ref().map(|serving| {
                let health = serving.inbound.agent.health.borrow();
                json!({
                    "state": health.state,
                    "reason": health.reason,
                    "weight": health.weight,
                    "backlog": health.backlog,
                    "last_pause_ms": health.last_pause_ms,
                    "stalled": health.stalled,
                })
            }),
            "registered": self.serving.as_ref().is_some_and(|serving| serving.registration.is_registered()),
            "drained": self.drain.follow().borrow().phase == Phase::Drained,
            "watches": self.outbound.directory.watches(),
            "open_calls": {"inbound": self.open_inbound(), "outbound": self.outbound.open.count()},
            "certificate_expires": time(self.identity.expires()),
            "fingerprints": self.identity.fingerprints(),
            "grant_revision": self.identity.grant_revision(),
        })
    }

    pub(super) fn update_gauges(&self) {
        let metrics = &self.metrics;
        let set = |name, help, value: f64| metrics.gauge(name, help, &[]).set(value);
        let since = |time| {
            protocol::unix_seconds(SystemTime::now()) as f64 - protocol::unix_seconds(time) as f64
        };

        let version = [("version", env!("CARGO_PKG_VERSION"))];
        metrics.gauge("reach_build_info", "Always 1.", &version).set(1);
        set("reach_ready", "1 while /readyz passes.", self.blockers().is_empty().into());
        let help = "Time until the first certificate in this sidecar's chain expires.";
        set("reach_certificate_expiry_seconds", help, -since(self.identity.expires()));
        let help = "The whole time for which that certificate is valid.";
        set("reach_certificate_lifetime_seconds", help, self.identity.lifetime().as_secs_f64());
        if let Some(created) = self.identity.signing_key_created() {
            set("reach_signing_key_age_seconds", "Age of the key that signs.", since(created));
        }
        set(
            "reach_registry_watches",
            "Agents and namespaces being watched.",
            self.outbound.directory.watches() as f64,
        );
        let help = "The share of limits.memory that the sidecar uses. 0 if there is no limit.";
        set("reach_memory_ratio", help, Memory::now().ratio());
        let open = [
            (Direction::Inbound, self.open_inbound()),
            (Direction::Outbound, self.outbound.open.count()),
        ];
        for (direction, count) in open {
            metrics
                .gauge("reach_open_calls", "Calls in flight.", &[("direction", direction.as_str())])
                .set(count as f64);
        }
        for (output, count) in logs::dropped() {
            let help = "Lines lost because their reader had stopped reading.";
            metrics
                .counter("reach_log_lines_dropped_total", help, &[("output", output)])
                .absolute(count);
        }

        let reload_failed = |of, failed: bool| {
            let help = "1 while the newest version cannot be used, and the last good one stays.";
            metrics.gauge("reach_reload_failed", help, &[("of", of)]).set(f64::from(failed));
        };
        reload_failed("identity", !self.identity.problems().is_empty());

        let Some(Serving { inbound, registration, profiles, .. }) = &self.serving else { return };
        reload_failed("profile", profiles.sources().file_problem.is_some());
        reload_failed("policy", inbound.policy_problems().next().is_some());
        for state in State::ALL {
            let gauge = metrics.gauge(
                "reach_agent_state",
                "1 for the agent's state.",
                &[("state", state.as_str())],
            );
            gauge.set(f64::from(self.state() == Some(state)));
        }
        let help = "Calls that wait for a slot, each split among the instances at which it waits.";
        set("reach_calls_waiting", help, inbound.slots.waiting());
        let help = "1 while this instance has ejected itself for its agent's failures.";
        set("reach_agent_ejected", help, inbound.agent.failures.follow().0.is_some().into());
        let health = inbound.agent.health.borrow().clone();
        set(
            "reach_agent_weight",
            "The agent's weight in balancing; 100 when ready.",
            health.weight.into(),
        );
        set("reach_agent_backlog", "The backlog that the agent reports.", health.backlog.into());
        set(
            "reach_agent_stalled",
            "1 while a health probe goes unanswered.",
            health.stalled.into(),
        );
        let pause = health.last_pause_ms.unwrap_or_default() as f64 / 1000.;
        set("reach_agent_last_pause_seconds", "The agent's last GC pause.", pause);
        let help = "The agent's GC pauses of over 2 s.";
        metrics.counter("reach_agent_long_pauses_total", help, &[]).absolute(health.long_pauses);
        set(
            "reach_lease_held",
            "1 while this instance is registered under a live lease.",
            registration.is_registered().into(),
        );
        let (attempts, failures) = registration.counts();
        metrics
            .counter("reach_registrations_total", "Attempts to register.", &[])
            .absolute(attempts);
        metrics
            .counter("reach_registration_failures_total", "Attempts to register that failed.", &[])
            .absolute(failures);
    }

    fn state(&self) -> Option<State> {
        let health =
            self.serving.as_ref().map(|serving| serving.inbound.agent.health.borrow().state);
        self.drain.has_begun().then_some(State::Draining).or(health)
    }

    fn open_inbound(&self) -> usize {
        self.serving.as_ref().map_or(0, |serving| serving.inbound.agent.open.count())
    }
}

impl Serving {
    fn blockers(&self) -> Vec<String> {
        let health = self.inbound.agent.health.borrow().clone();
        let (attempts, failures) = self.registration.counts();
        let blocker = if health.state == State::Unhealthy {
            format!("agent: {}", health.reason)
        } else if self.inbound.agent.active.borrow().is_none() {
            let why = self.profiles.sources().described.and_then(Result::err);
            format!(
                "profile: {}",
                why.as_deref().unwrap_or("the agent has not yet said what it offers")
            )
        } else if attempts == failures {
            "registry: not yet registered in etcd".to_owned()
        } else {
            return Vec::new();
        };
        vec![blocker]
    }
}
