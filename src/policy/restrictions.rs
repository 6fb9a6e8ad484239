//! The callers that an operator has denied or slowed with `reach restrict`.

use std::collections::BTreeMap;

use governor::{DefaultDirectRateLimiter, RateLimiter, clock::Clock};
use parking_lot::RwLock;

use super::rate::quota;
use crate::protocol::{AgentName, Code, Problem, restriction::Restriction};

#[derive(Default)]
pub struct Restrictions(RwLock<BTreeMap<AgentName, Entry>>);

struct Entry {
    restriction: Restriction,
    /// `None` for a caller that is denied.
    bucket: Option<DefaultDirectRateLimiter>,
}

impl Restrictions {
    /// A caller's count starts afresh only if its own restriction has changed.
    pub fn replace(&self, restrictions: Vec<Restriction>) {
        let entries = &mut *self.0.write();
        let mut old = std::mem::take(entries);
        for restriction in restrictions {
            let same = old.remove(&restriction.caller).filter(|it| it.restriction == restriction);
            let bucket = quota(Some(restriction.rps), None).map(RateLimiter::direct);
            entries
                .insert(restriction.caller.clone(), same.unwrap_or(Entry { restriction, bucket }));
        }
    }

    pub fn in_force(&self) -> Vec<Restriction> {
        let entries = self.0.read();
        let all = entries.values().map(|entry| &entry.restriction);
        all.filter(|restriction| restriction.time_left().is_some()).cloned().collect()
    }

    /// Refuses a caller that is denied.
    pub fn admit(&self, caller: &AgentName) -> Result<(), Problem> {
        self.check(caller, |entry| {
            entry.bucket.is_none().then(|| entry.refusal(Code::Forbidden, "denied"))
        })
    }

    /// Counts one call.
    pub fn limit(&self, caller: &AgentName) -> Result<(), Problem> {
        self.check(caller, |entry| {
            let bucket = entry.bucket.as_ref()?;
            let wait = bucket.check().err()?.wait_time_from(bucket.clock().now());
            let limited = format!("limited to {} calls a second", entry.restriction.rps);
            Some(entry.refusal(Code::RateLimited, &limited).with_retry_after(wait))
        })
    }

    fn check(
        &self,
        caller: &AgentName,
        refuse: impl FnOnce(&Entry) -> Option<Problem>,
    ) -> Result<(), Problem> {
        let entries = self.0.read();
        let entry = entries.get(caller).filter(|entry| entry.restriction.time_left().is_some());
        entry.and_then(refuse).map_or(Ok(()), Err)
    }
}

impl Entry {
    fn refusal(&self, code: Code, what: &str) -> Problem {
        let Restriction { caller, until, .. } = &self.restriction;
        let until = humantime::format_rfc3339_seconds(*until);
        let detail = format!(
            "{caller} is {what} until {until}: the called agent's operator can end that with \
             `reach restrict --lift`"
        );
        Problem::refusal(code, detail)
    }
}
