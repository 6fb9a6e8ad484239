//! Turns what the probes see into the state and weight that are published. It has no I/O or clock.

use std::time::Duration;

use tokio::time::Instant;

use super::signals::Signals;
use crate::{config::HealthSettings, protocol::State};

/// Failed probes in a row that make an agent unhealthy. One or two may be a quick restart.
const FAILURES: u32 = 3;
/// Probe intervals for which an improvement must last, so that a flapping agent does not flood etcd.
const HOLD_DOWN: u32 = 3;
/// A collector that stopped the agent for longer than this is likely to do so again soon.
const LONG_PAUSE_MS: u64 = 2000;
const PAUSE_COUNTS_FOR: Duration = Duration::from_secs(30);
/// Silence shorter than this is never fatal: a pause, or work of the agent's own, is no open call.
const LONGEST_IDLE_SILENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    pub state: State,
    /// 100 when ready, and 0 only when unhealthy.
    pub weight: u32,
    pub backlog: u32,
    pub last_pause_ms: Option<u64>,
    /// How many GC pauses have been long enough to degrade it.
    pub long_pauses: u64,
    /// Whether a probe is overdue right now.
    pub stalled: bool,
    /// It is degraded only by a backlog that is not worth moving a session for.
    pub keeps_sessions: bool,
    /// Why it is not ready; empty when it is.
    pub reason: String,
    /// Grows when the agent is first alive, and when it is alive again after being unreachable.
    pub starts: u64,
}

pub enum Event {
    Answered(Signals),
    /// A probe is overdue, and still open.
    Silent,
    /// It answered with an error.
    Failed(String),
    /// The connection was refused or broke, as when the agent restarts.
    Unreachable(String),
    Scraped(Signals),
}

/// From best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Ready,
    Backlogged,
    /// At least twice as busy as any ready replica.
    Swamped,
    Paused,
    Stalled,
    Unhealthy,
}

impl Level {
    fn state_and_weight(self) -> (State, u32) {
        match self {
            Self::Ready => (State::Ready, 100),
            Self::Backlogged | Self::Swamped => (State::Degraded, 50),
            Self::Paused => (State::Degraded, 25),
            Self::Stalled => (State::Degraded, 1),
            Self::Unhealthy => (State::Unhealthy, 0),
        }
    }
}

pub struct Machine {
    backlog_threshold: u32,
    hold_down: Duration,
    health: Health,
    level: Level,
    better_since: Option<Instant>,
    /// Why the agent is unhealthy. Only a good answer clears it.
    down: Option<String>,
    failures: u32,
    may_have_restarted: bool,
    silent_since: Option<Instant>,
    answered: Signals,
    scraped_backlog: Option<u32>,
    long_pause_at: Option<Instant>,
}

impl Machine {
    pub fn new(settings: &HealthSettings) -> Self {
        let reason = "the agent has not answered yet".to_owned();
        Self {
            backlog_threshold: settings.backlog_threshold,
            hold_down: settings.interval.saturating_mul(HOLD_DOWN),
            down: Some(reason.clone()),
            health: Health {
                state: State::Unhealthy,
                weight: 0,
                backlog: 0,
                last_pause_ms: None,
                long_pauses: 0,
                stalled: false,
                keeps_sessions: false,
                reason,
                starts: 0,
            },
            level: Level::Unhealthy,
            better_since: None,
            failures: 0,
            may_have_restarted: true,
            silent_since: None,
            answered: Signals::default(),
            scraped_backlog: None,
            long_pause_at: None,
        }
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    /// `open_calls` are those at the agent: each is within its time-out, or is a live stream.
    pub fn observe(&mut self, event: Event, open_calls: usize, now: Instant) {
        let starting = self.health.starts == 0;
        self.remember(event, open_calls, now);
        // The agent's own figure may or may not include the open calls, so they are not added up.
        let reported = self.answered.backlog.max(self.scraped_backlog).unwrap_or(0);
        self.health.backlog = reported.max(open_calls.try_into().unwrap_or(u32::MAX));
        self.health.stalled = self.silent_since.is_some();

        let (level, reason) = self.judge(now);
        if self.failures > 0 && level < self.level {
            self.better_since = None;
            return;
        }
        let at_once = starting || level >= self.level;
        if at_once || now - *self.better_since.get_or_insert(now) >= self.hold_down {
            (self.level, self.better_since, self.health.reason) = (level, None, reason);
            (self.health.state, self.health.weight) = level.state_and_weight();
            self.health.keeps_sessions = level == Level::Backlogged;
        }
    }

    fn remember(&mut self, event: Event, open_calls: usize, now: Instant) {
        match event {
            Event::Answered(signals) => {
                (self.down, self.failures, self.silent_since) = (None, 0, None);
                self.health.starts += u64::from(std::mem::take(&mut self.may_have_restarted));
                // An agent repeats its last pause until it has another.
                if signals.pause_ms != self.answered.pause_ms {
                    self.pause(signals.pause_ms, now);
                }
                self.answered = signals;
            }
            Event::Silent => {
                let silence = now - *self.silent_since.get_or_insert(now);
                if open_calls == 0 && silence >= LONGEST_IDLE_SILENCE {
                    self.down =
                        Some("the agent is silent, with no call to be busy with".to_owned());
                }
            }
            Event::Failed(why) => self.fail(why),
            Event::Unreachable(why) => {
                self.may_have_restarted = true;
                self.fail(why);
            }
            Event::Scraped(signals) => {
                self.scraped_backlog = signals.backlog;
                self.pause(signals.pause_ms, now);
            }
        }
    }

    fn fail(&mut self, why: String) {
        (self.failures, self.silent_since) = (self.failures.saturating_add(1), None);
        if self.failures >= FAILURES || self.level == Level::Unhealthy {
            self.down = Some(why);
        }
    }

    fn pause(&mut self, pause_ms: Option<u64>, now: Instant) {
        self.health.last_pause_ms = pause_ms.or(self.health.last_pause_ms);
        if pause_ms > Some(LONG_PAUSE_MS) {
            self.long_pause_at = Some(now);
            self.health.long_pauses += 1;
        }
    }

    fn judge(&self, now: Instant) -> (Level, String) {
        if let Some(why) = &self.down {
            (Level::Unhealthy, why.clone())
        } else if self.silent_since.is_some() {
            (Level::Stalled, "a health probe is unanswered".to_owned())
        } else if self.long_pause_at.is_some_and(|at| now - at < PAUSE_COUNTS_FOR) {
            (Level::Paused, format!("a recent GC pause was over {LONG_PAUSE_MS} ms"))
        } else if let Some(limit) = self.backlog_over(Level::Swamped, 2) {
            (Level::Swamped, format!("the backlog went over {limit}"))
        } else if let Some(limit) = self.backlog_over(Level::Backlogged, 1) {
            (Level::Backlogged, format!("the backlog went over {limit}"))
        } else {
            (Level::Ready, String::new())
        }
    }

    /// The limit of `level`, which is `times` the threshold, if the backlog is past it. A level
    /// ends only a quarter below its limit, so that a backlog which hovers there does not flap.
    fn backlog_over(&self, level: Level, times: u32) -> Option<u32> {
        let limit = self.backlog_threshold.saturating_mul(times);
        let is_there = (level..=Level::Swamped).contains(&self.level);
        (self.health.backlog > if is_there { limit - limit / 4 } else { limit }).then_some(limit)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Plays one probe a second, and gives each resulting state's first letter. `.` is a good
    /// answer, `b` one with a backlog, `p` one with a pause, `5` an error, `x` a refusal, `s` silence.
    fn play(probes: &str, open_calls: usize) -> (String, Health) {
        let (mut machine, start) = (Machine::new(&HealthSettings::default()), Instant::now());
        let states = probes.chars().zip(0..).map(|(probe, second)| {
            let event = match probe {
                'b' => Event::Answered(Signals { backlog: Some(33), pause_ms: None }),
                'p' => Event::Answered(Signals { backlog: None, pause_ms: Some(2001) }),
                '5' => Event::Failed("503".to_owned()),
                'x' => Event::Unreachable("refused".to_owned()),
                's' => Event::Silent,
                _ => Event::Answered(Signals::default()),
            };
            machine.observe(event, open_calls, start + Duration::from_secs(second));
            &machine.health().state.as_str()[..1]
        });
        (states.collect(), machine.health().clone())
    }

    #[test]
    fn worse_is_at_once_and_better_after_the_hold_down() {
        for (probes, states) in [
            ("x5s.", "uuur"),
            (".xx.55.", "rrrrrrr"),
            (".x5x....", "rrruuuur"),
            (".xxx..x....", "rrruuuuuuur"),
            (".s....", "rddddr"),
            (".s..s....", "rdddddddr"),
            (".s..xx.", "rdddddd"),
            (".bb....", "rdddddr"),
        ] {
            assert_eq!(play(probes, 0).0, states, "{probes}");
        }
    }

    #[test]
    fn a_long_call_excuses_any_silence() {
        let probes = format!(".{}", "s".repeat(900));
        assert!(!play(&probes, 1).0.contains('u'));
        assert_eq!(play(&probes, 0).0.find('u'), Some(31));
    }

    #[test]
    fn a_pause_counts_for_thirty_seconds_however_long_it_is_reported() {
        let (states, health) = play(&"p".repeat(40), 0);
        assert_eq!((states.find('r'), health.last_pause_ms), (Some(33), Some(2001)));
    }

    #[test]
    fn open_calls_are_backlog() {
        assert_eq!(play(".", 32).1.weight, 100);
        assert_eq!(play(".", 33).1.weight, 50);
    }

    #[test]
    fn a_backlog_near_a_limit_does_not_flap_and_only_a_large_one_sheds_sessions() {
        let (mut machine, mut now) = (Machine::new(&HealthSettings::default()), Instant::now());
        let settled = [30, 33, 25, 64, 65, 49, 48, 24].map(|open_calls| {
            for _ in 0..5 {
                now += Duration::from_secs(1);
                machine.observe(Event::Answered(Signals::default()), open_calls, now);
            }
            (machine.health().weight, machine.health().keeps_sessions)
        });
        let (ready, busy, swamped) = ((100, false), (50, true), (50, false));
        assert_eq!(settled, [ready, busy, busy, busy, swamped, swamped, busy, ready]);
    }

    #[test]
    fn only_a_lost_connection_suggests_a_restart() {
        assert_eq!(
            ["x5", "x5.", ".s.555.", ".x5.."].map(|probes| play(probes, 0).1.starts),
            [0, 1, 1, 2]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_history_ends_ready_and_never_flaps(history in "[.bp5xs]{0,60}") {
            let (states, health) = play(&format!("{history}{}", ".".repeat(40)), 0);
            prop_assert_eq!((health.state, health.weight), (State::Ready, 100));
            for flap in ["rdr", "rddr", "rur", "ruur"] {
                prop_assert!(!states.contains(flap), "{}", states);
            }
        }
    }
}
