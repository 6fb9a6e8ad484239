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
        let name = &self.name;
        if call.depth() > self.settings.max_depth {
            return Err(too_deep(call.depth().into(), &call.route_to(name), name));
        }
        let Some(most) = self.settings.max_calls else { return Ok(()) };
        let mut calls = self.calls.lock();
        let count = calls.get_or_insert_mut(call.chain(), || 0);
        if *count >= most.get() {
            let what = format!("this chain has made {most} calls here");
            return Err(refusal(&what, &call.route_to(name), "chain.max_calls", name));
        }
        *count += 1;
        Ok(())
    }
}

pub(super) fn too_deep(depth: usize, route: &str, me: &AgentName) -> Problem {
    refusal(&format!("this call is {depth} deep"), route, "chain.max_depth", me)
}

fn refusal(what: &str, route: &str, setting: &str, me: &AgentName) -> Problem {
    let detail = format!("{what}, and {route}: end the chain, or raise {setting} of {me}");
    Problem::refusal(Code::ChainLimit, detail)
}
