//! Stopping a context, and who may: the caller that began it, or an operator.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use aws_lc_rs::digest;
use http::HeaderValue;
use serde_json::{Value, json};

use super::{AgentName, Code, ContextId, Problem, ids::ascii};

/// Followed by `<context id>/stop`.
pub const ROUTE: &str = "/v1/contexts/";

/// Who made a context's first call: an agent, or one subject of a gateway. Between sidecars it is
/// `Agent-Reach-Initiator`, which like a lineage is not proven.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Initiator {
    pub agent: AgentName,
    /// A digest, since every sidecar reads every stop.
    subject: Option<[u8; 16]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stop {
    pub context: ContextId,
    /// It holds for the calls that have this initiator. An operator's has none, and holds for all.
    pub by: Option<Initiator>,
    pub until: SystemTime,
}

impl Initiator {
    /// `subject` is a token's `iss` and `sub`.
    pub fn new(agent: AgentName, subject: Option<[&str; 2]>) -> Self {
        let subject = subject.map(|subject| {
            let digest = digest::digest(&digest::SHA256, json!(subject).to_string().as_bytes());
            std::array::from_fn(|index| digest.as_ref()[index])
        });
        Self { agent, subject }
    }

    /// Whether it is `agent`, with no subject.
    pub fn is(&self, agent: &AgentName) -> bool {
        self.subject.is_none() && self.agent == *agent
    }

    pub fn header(&self) -> HeaderValue {
        ascii(self.to_string().as_bytes())
    }
}

impl fmt::Display for Initiator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.subject {
            Some(subject) => write!(f, "{}/{:032x}", self.agent, u128::from_be_bytes(subject)),
            None => self.agent.fmt(f),
        }
    }
}

impl FromStr for Initiator {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let with_subject = || {
            let (agent, subject) = text.rsplit_once('/')?;
            let subject = Some(u128::from_str_radix(subject, 16).ok()?.to_be_bytes());
            Some(Self { agent: agent.parse().ok()?, subject })
        };
        text.parse().ok().map(|agent| Self::new(agent, None)).or_else(with_subject).ok_or_else(
            || {
                let detail = "Agent-Reach-Initiator is malformed: send the call through a sidecar";
                Problem::refusal(Code::BadRequest, detail)
            },
        )
    }
}

impl Stop {
    pub const LASTS: Duration = Duration::from_secs(3600);

    pub fn from_now(context: ContextId, by: Option<Initiator>) -> Self {
        Self { context, by, until: SystemTime::now() + Self::LASTS }
    }

    /// What whoever asked for it is told.
    pub fn receipt(&self) -> Value {
        json!({
            "context_id": self.context.to_string(),
            "initiator": self.by.as_ref().map(|by| by.agent.as_str()),
            "until": humantime::format_rfc3339_seconds(self.until).to_string(),
        })
    }

    /// For a call that it keeps from the agent.
    pub fn refusal(&self) -> Problem {
        let by = self.by.as_ref().map_or("an operator", |by| by.agent.as_str());
        let until = humantime::format_rfc3339_seconds(self.until);
        let detail = format!(
            "the context {} was stopped by {by}, until {until}: stop working on it",
            self.context
        );
        Problem::refusal(Code::ContextStopped, detail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn initiators_differ_by_subject_and_read_back() {
        let all = [None, Some(["i", "a"]), Some(["i", "b"]), Some(["j", "a"])]
            .map(|subject| Initiator::new("n/abc".parse().unwrap(), subject));
        for (index, one) in all.iter().enumerate() {
            assert_eq!(one.to_string().parse::<Initiator>().unwrap(), *one);
            assert!(!all[..index].contains(one));
        }
        for bad in ["", "n", "n/a/", "n/a/x", "n/a/1/1"] {
            assert!(bad.parse::<Initiator>().is_err(), "{bad}");
        }
    }
}
