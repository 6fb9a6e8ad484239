//! Says whose data Redis has lost. Sidecars put that in their records, since the console may read
//! none of the keys that tell.

use std::collections::BTreeSet;

use crate::registry::Record;

/// An emptied Redis loses every agent's data at once.
const NAMED: usize = 10;

pub fn problem(records: &[Record]) -> Option<String> {
    let lost = || records.iter().filter(|record| record.store_lost_at.is_some());
    let since = lost().filter_map(|record| record.store_lost_at).min()?;
    let agents: BTreeSet<_> =
        lost().map(|it| format!("{}/{}", it.namespace, it.agent_id)).collect();
    let mut names = agents.iter().take(NAMED).cloned().collect::<Vec<_>>().join(", ");
    if agents.len() > NAMED {
        names += &format!(" and {} more", agents.len() - NAMED);
    }
    Some(format!(
        "Redis has lost data of {names}, as noticed at {}. Keyed calls may run twice, or are refused \
         until `reach accept-loss` is run for each agent.",
        humantime::format_rfc3339_seconds(since)
    ))
}
