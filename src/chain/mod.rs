//! What joins the calls that an agent makes to those that it serves. The inbound pipeline enters
//! each delivery here, and the outbound one looks for a call's parent.

mod delegations;
mod delivery;
#[cfg(test)]
#[path = "../../fuzz/src/chain.rs"]
mod fuzz;
mod limits;
mod stops;
mod table;

use std::{pin::pin, sync::Arc, time::SystemTime};

pub use delegations::{Delegations, Held};
pub use delivery::Delivery;
use futures_util::{Stream, StreamExt};
use limits::Limits;
use stops::Stops;
use table::Table;
pub use table::{Call, Parent};

use crate::{
    config::ChainSettings,
    identity::Identity,
    protocol::{AgentName, Problem, handle::Handle, stop::Stop},
};

pub struct Chains {
    pub open: Arc<Table>,
    pub limits: Limits,
    pub stops: Stops,
    pub delegations: Delegations,
}

impl Chains {
    pub fn new(
        name: &AgentName,
        settings: ChainSettings,
        identity: Arc<Identity>,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            open: Arc::new(Table::new(settings.cancel_with_parent)),
            limits: Limits::new(name.clone(), settings),
            stops: Stops::default(),
            delegations: Delegations::new(name.clone(), settings, identity)?,
        }))
    }

    /// Enters a call that is about to be delivered, and gives the handle for its agent.
    pub fn deliver(&self, call: Call) -> (Delivery, Handle) {
        if let Some(held) = &call.delegation {
            self.delegations.keep(held);
        }
        Delivery::begin(&self.open, call)
    }

    /// Applies each stop as it comes. A delivery asks `stops` after it has entered the table, so
    /// none slips between the two steps here.
    pub async fn obey(self: Arc<Self>, stops: impl Stream<Item = Stop>) {
        let mut stops = pin!(stops);
        while let Some(stop) = stops.next().await {
            if !self.stops.add(&stop, SystemTime::now()) {
                continue;
            }
            let applies = |call: &Call| stop.by.as_ref().is_none_or(|by| *by == call.initiator);
            let calls = self.open.cancel(stop.context, &stop.refusal(), applies);
            if calls > 0 {
                tracing::info!(context = %stop.context, calls, "cancelled the calls of a stopped context");
            }
        }
    }

    /// The call that `handle` names. A delegation that is over is an error, since a call that went
    /// on without its subject would have the agent's own rights, keys and sessions.
    pub fn parent(&self, handle: &Handle) -> Result<Parent, Problem> {
        let mut parent = self.open.named_by(handle);
        let own = parent.delegation.take();
        let find = |secret| self.delegations.find(&secret, own);
        parent.delegation = handle.secret.map(find).transpose()?;
        Ok(parent)
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use proptest::{
        collection::vec,
        prelude::*,
        sample::{Index, select},
    };

    /// What the formats give a meaning to.
    const WORDS: [&str; 16] = [
        "",
        " ",
        ";",
        ",",
        "=",
        "/",
        "-",
        "+",
        "%2D",
        "0",
        "65535",
        "18446744073709551616",
        "AAAA",
        "n/a",
        ";n/a AAAA BBBB",
        ",agent-reach-delegation=x",
    ];

    fn seeds() -> Vec<Vec<u8>> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds/chain");
        let files = fs::read_dir(folder).unwrap();
        let mut seeds = Vec::from_iter(files.map(|file| fs::read(file.unwrap().path()).unwrap()));
        seeds.sort();
        seeds
    }

    /// A seed in which a few stretches have been replaced, some by enough to pass a limit.
    fn edited_seed() -> impl Strategy<Value = Vec<u8>> {
        let times = prop_oneof![20 => Just(1_usize), 4 => 2..70_usize, 1 => 70..4000_usize];
        let word = (select(&WORDS[..]), times).prop_map(|(word, n)| word.repeat(n).into_bytes());
        let edit =
            (any::<Index>(), 0..4_usize, prop_oneof![3 => word, 1 => vec(any::<u8>(), 1..3)]);
        (select(seeds()), vec(edit, 0..4)).prop_map(|(mut text, edits)| {
            for (place, length, new) in edits {
                let start = place.index(text.len() + 1);
                text.splice(start..text.len().min(start + length), new);
            }
            text
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn edits_of_the_fuzzers_seeds_pass_its_checks(text in edited_seed()) {
            super::fuzz::check(&text);
        }
    }
}
