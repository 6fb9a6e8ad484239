//! The keyed calls that have no known outcome, either yet or for good: listing, settling and
//! cancelling them. An index holds each from its admission until its outcome is known.

use std::time::Duration;

use bytes::Bytes;

use super::{
    Store, StoreError,
    batch::{Batch, Op, Test},
    digest, encode,
    record::{DAY, Details, LEASE, RECORD, Record, RecordState},
};
use crate::protocol::{Idempotency, now_ms};

/// Twice the calls that may be open at one instance by default. Past it the oldest are not listed.
const MOST_INDEXED: usize = 20_000;

/// How many records one batch reads, so that Redis is never held up for long.
const PAGE: usize = 250;

pub struct Unsettled {
    /// Its record's name, which is unique among all of the agent's callers.
    pub name: String,
    pub details: Details,
    pub is_running: bool,
    record: Record,
    stored: Bytes,
}

/// Which calls to look at. What is `None` does not narrow it.
#[derive(Clone, Copy, Default)]
pub struct Selection<'s> {
    pub scope: Option<&'s str>,
    /// A message id, or a record's name.
    pub id: Option<&'s str>,
}

impl Unsettled {
    /// Whether no owner can still deliver it, not even one that is frozen.
    pub fn is_over(&self) -> bool {
        self.details.ended || now_ms() > self.details.deadline_ms
    }
}

impl Store {
    /// Oldest first.
    pub async fn unsettled(&self, wanted: Selection<'_>) -> Result<Vec<Unsettled>, StoreError> {
        let mut batch = Batch::default();
        let index = batch.add(self.index(), Op::Ranked { up_to: 1 << 52, limit: MOST_INDEXED });
        let (replies, mut found) = (self.run(batch).await?, Vec::new());
        let (scope, id) = (wanted.scope.map(tag), wanted.id.map(tag));
        let listed: Vec<(&Bytes, &str)> = (replies.list(index).iter())
            .filter_map(|member| {
                let mut parts = str::from_utf8(member).ok()?.split(' ');
                let [name, own_scope, own_id] = [parts.next()?, parts.next()?, parts.next()?];
                let fits = scope.as_ref().is_none_or(|scope| scope == own_scope)
                    && (id.as_ref().is_none_or(|id| id == own_id) || wanted.id == Some(name));
                fits.then_some((member, name))
            })
            .collect();
        for page in listed.chunks(PAGE) {
            found.extend(self.read_page(page).await?);
        }
        found.retain(|call| wanted.scope.is_none_or(|scope| call.details.scope == scope));
        Ok(found)
    }

    async fn read_page(&self, page: &[(&Bytes, &str)]) -> Result<Vec<Unsettled>, StoreError> {
        let mut batch = Batch::default();
        let read = |&(member, name): &(&Bytes, &str)| {
            let key = self.key(RECORD, name);
            batch.when([(key.clone(), Test::Absent)], |batch| {
                batch.add(self.index(), Op::Unrank { member: member.clone() })
            });
            (batch.add(key, Op::Get), batch.add(self.key(LEASE, name), Op::Get))
        };
        let slots: Vec<_> = page.iter().map(read).collect();
        let replies = self.run(batch).await?;
        let calls = page.iter().zip(slots).filter_map(|(&(listed, name), (slot, lease))| {
            let record: Record = replies.record(slot)?;
            Some(Unsettled {
                name: name.to_owned(),
                // The key may since have been freed and taken by another call.
                details: record.details.clone().filter(|own| member(name, own) == listed)?,
                is_running: record.state == RecordState::Running && replies.value(lease).is_some(),
                stored: replies.value(slot)?.clone(),
                record,
            })
        });
        Ok(calls.collect())
    }

    /// Records that a call with an unknown outcome `ran`, or frees its key. False if it has changed.
    pub async fn settle(&self, call: &Unsettled, ran: bool) -> Result<bool, StoreError> {
        let mut records = vec![(call.name.clone(), call.record.clone())];
        if let Some(name) = &call.details.id_record {
            let mut batch = Batch::default();
            let slot = batch.add(self.key(RECORD, name), Op::Get);
            records
                .extend(self.run(batch).await?.record(slot).map(|record| (name.clone(), record)));
        }
        let mut batch = Batch::durable();
        let unchanged = (self.key(RECORD, &call.name), Test::Equals(call.stored.clone()));
        let (guards, ()) = batch.when([unchanged], |batch| {
            self.unlist_call(batch, &call.name, &call.details);
            for (name, record) in records {
                batch.add(self.key(RECORD, &name), Op::Delete);
                if ran {
                    let settled = Record { state: RecordState::Answered, details: None, ..record };
                    let life = Duration::from_millis(call.details.within_ms);
                    batch.add(self.key(RECORD, &name), Op::set(encode(&settled), life));
                }
            }
            if let Some(once) = call.details.once.clone().filter(|_| !ran) {
                let own = Test::Equals(call.record.owner.clone().into());
                batch.when([(once.clone(), own)], |batch| batch.add(once, Op::Delete));
            }
        });
        Ok(self.run(batch).await?.passed(guards[0]))
    }

    /// Makes a running call's outcome unknown, which its owner takes as the word to stop. False if
    /// it has ended meanwhile.
    pub async fn cancel(&self, call: &Unsettled) -> Result<bool, StoreError> {
        let (key, mut batch) = (self.key(RECORD, &call.name), Batch::durable());
        let life = Duration::from_millis(call.details.within_ms).max(DAY);
        let (guards, _) = batch.when([(key.clone(), Test::Equals(call.stored.clone()))], |batch| {
            batch.add(&key, Op::Delete);
            batch.add(&key, Op::set(encode(&call.record.cancelled()), life))
        });
        Ok(self.run(batch).await?.passed(guards[0]))
    }

    pub(super) fn list_call(&self, batch: &mut Batch, name: &str, details: &Details) {
        let (member, score) = (member(name, details), details.started_ms);
        let life = Idempotency::LONGEST + DAY;
        batch.add(self.index(), Op::Rank { member, score, keep: MOST_INDEXED, life });
    }

    pub(super) fn unlist_call(&self, batch: &mut Batch, name: &str, details: &Details) {
        batch.add(self.index(), Op::Unrank { member: member(name, details) });
    }

    fn index(&self) -> String {
        self.key("unsettled", "index")
    }
}

/// The tags let a search pass over others' calls without reading their records.
fn member(name: &str, details: &Details) -> Bytes {
    format!("{name} {} {}", tag(&details.scope), tag(&details.message_id)).into()
}

fn tag(text: &str) -> String {
    digest(&[text])[..16].to_owned()
}
