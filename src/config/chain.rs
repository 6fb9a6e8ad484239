//! The limits on chains of calls.

use std::{num::NonZeroU32, time::Duration};

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ChainSettings {
    /// A call that is deeper in its chain is refused.
    pub max_depth: u16,
    /// How many calls of one chain this instance takes. Default: any number.
    pub max_calls: Option<NonZeroU32>,
    /// When a call to this agent is cancelled, cancel the calls with no key that it made for that
    /// one, and refuse new ones.
    pub cancel_with_parent: bool,
    /// How long after its beginning a delegation holds here.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub delegation_ttl: Duration,
    /// For the delegations of calls that have ended, which the agent may yet continue.
    #[schemars(with = "String")]
    pub delegation_memory: ByteSize,
}

impl Default for ChainSettings {
    fn default() -> Self {
        Self {
            max_depth: 32,
            max_calls: None,
            cancel_with_parent: false,
            delegation_ttl: Duration::from_secs(3600),
            delegation_memory: ByteSize::mib(8),
        }
    }
}
