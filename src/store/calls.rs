//! The records of single calls that sidecars leave for the console. They are a cache: an agent's
//! oldest go once they pass its budget, and they never take the room that keys need.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Store, StoreError,
    batch::{Batch, Op},
    decode, encode, millis,
};
use crate::{
    protocol::now_ms,
    telemetry::{CallRecord, Records},
};

/// A list takes the records of this long, and lives for [`LIFE`] after its last.
const PERIOD: Duration = Duration::from_secs(300);
const LIFE: Duration = Duration::from_secs(900);

/// Records in one item of a list. A search fetches whole items.
const CHUNK: usize = 50;
/// Items looked at in one step of a search: few enough that no keyed call waits long behind it.
const SEARCH_STEP: usize = 16;
/// Items in one list: more than any budget holds.
const MOST_CHUNKS: usize = 100_000;

/// The names of the two caches, and the part of `store.budget` that each may take.
const NOTABLE: (&str, u64) = ("calls", 32);
const LONE: (&str, u64) = ("lone-calls", 128);

#[derive(Serialize, Deserialize)]
struct Chunk<C> {
    calls: C,
}

impl Store {
    pub(super) fn keep_calls(&self, batch: &mut Batch, records: &Records) {
        for ((cache, part), records) in [(NOTABLE, &records.notable), (LONE, &records.lone)] {
            let budget = self.0.settings.budget.as_u64() / part;
            for calls in records.chunks(CHUNK) {
                let (value, ledger) = (encode(&Chunk { calls }), self.ledger(cache));
                let keep = Op::Keep { value, life: LIFE, ledger, budget, items: MOST_CHUNKS };
                batch.add(self.calls_key(cache, now_ms() / millis(PERIOD)), keep);
            }
        }
    }

    /// The agent's records whose context, trace, chain or own id is one of `ids`.
    pub(super) async fn calls(&self, ids: &[String]) -> Result<Vec<CallRecord>, StoreError> {
        // One period ahead, for a sidecar whose clock is.
        let periods = (now_ms() - millis(LIFE)) / millis(PERIOD)..=now_ms() / millis(PERIOD) + 1;
        let keys =
            periods.flat_map(|at| [NOTABLE, LONE].map(|(cache, _)| self.calls_key(cache, at)));
        // An item is seen twice if its list grows meanwhile.
        let (mut keys, mut items) = (Vec::from_iter(keys), BTreeSet::new());
        for skip in (0..MOST_CHUNKS).step_by(SEARCH_STEP) {
            let (mut batch, find) =
                (Batch::default(), Op::Find { words: ids.to_vec(), skip, count: SEARCH_STEP });
            let asked =
                Vec::from_iter(keys.drain(..).map(|key| (batch.add(&key, find.clone()), key)));
            let replies = self.run(batch).await?;
            for (slot, key) in asked {
                let Some((looked_at, found)) = replies.list(slot).split_first() else { continue };
                items.extend(found.iter().cloned());
                keys.extend((*looked_at == SEARCH_STEP.to_string()).then_some(key));
            }
            if keys.is_empty() {
                break;
            }
        }
        let chunks = items.iter().filter_map(|item| decode::<Chunk<Vec<CallRecord>>>(item));
        let is_wanted = |call: &CallRecord| {
            let own = [&call.context, &call.trace].into_iter().chain(&call.chain).chain(&call.id);
            own.into_iter().any(|id| ids.contains(id))
        };
        Ok(chunks.flat_map(|chunk| chunk.calls).filter(is_wanted).collect())
    }

    /// Among the edge counts, so that whoever may read those may read these.
    fn calls_key(&self, cache: &str, period: u64) -> String {
        self.key("edges", &format!("{cache}:{period}"))
    }
}
