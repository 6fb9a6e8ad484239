//! `chain.max_depth` and `chain.max_calls`.

use std::num::NonZeroUsize;

use lru::LruCache;
use parking_lot::Mutex;

use crate::{
    config::ChainSettings,
    protocol::{
        AgentName, Code, Problem,
        lineage::{CallId, Position},
    },
};

/// Past this many, the chain that has been quiet longest is forgotten. A runaway is never that one.
const CHAINS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

pub struct Limits {
    name: AgentName,
    settings: ChainSettings,
    calls: Mutex<LruCache<CallId, u32>>,
}

impl Limits {
    pub(super) fn new(name: AgentName, settings: ChainSettings) -> Self {
        Self { name, settings, calls: Mutex::new(LruCache::sparse(CHAINS)) }
    }

    /// Counts one call.
    pub fn admit(&self, call: &Position) -> Result<(), Problem> {
        let refuse = |what: String, setting: &str| {
            let (route, name) = (call.route_to(&self.name), &self.name);
            let detail =
                format!("{what}, and {route}: end the chain, or raise {setting} of {name}");
            Err(Problem::refusal(Code::ChainLimit, detail))
        };
        if call.depth() > self.settings.max_depth {
            return refuse(format!("this call is {} deep", call.depth()), "chain.max_depth");
        }
        let Some(most) = self.settings.max_calls else { return Ok(()) };
        let mut calls = self.calls.lock();
        let count = calls.get_or_insert_mut(call.chain(), || 0);
        if *count >= most.get() {
            return refuse(format!("this chain has made {most} calls here"), "chain.max_calls");
        }
        *count += 1;
        Ok(())
    }
}
