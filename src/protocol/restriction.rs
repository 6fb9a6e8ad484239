//! What an operator imposes on one caller of one agent, for a time.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{AgentName, Code, Problem};

/// Followed by nothing, or by `/<caller>`.
pub const ROUTE: &str = "/v1/restrictions";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restriction {
    pub caller: AgentName,
    /// The calls a second that each instance takes from it. At 0 it is denied.
    pub rps: f64,
    #[serde(with = "humantime_serde")]
    pub until: SystemTime,
}

impl Restriction {
    pub const USUAL: Duration = Duration::from_secs(24 * 3600);
    /// What should last longer belongs in the agent's settings.
    const LONGEST: Duration = Duration::from_secs(30 * 24 * 3600);

    pub fn new(caller: AgentName, rps: f64, lasts: Duration) -> Result<Self, Problem> {
        let fault = if rps != 0. && !(0.001..=1e6).contains(&rps) {
            "rps must be 0, which denies the caller, or from 0.001 to 1000000"
        } else if !(Duration::from_secs(1)..=Self::LONGEST).contains(&lasts) {
            "a restriction lasts from 1s to 30d: for longer, use policy.deny or rate_limit"
        } else {
            let end = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + lasts;
            let until = SystemTime::UNIX_EPOCH + Duration::from_secs(end.as_secs() + 1);
            return Ok(Self { caller, rps, until });
        };
        Err(Problem::refusal(Code::BadRequest, fault))
    }

    /// One that is over, and so ends whichever it replaces.
    pub fn lifted(caller: AgentName) -> Self {
        Self { caller, rps: 0., until: SystemTime::UNIX_EPOCH }
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.until.duration_since(SystemTime::now()).ok()
    }
}
