//! Admitting a call: its idempotency record, its context rules, its turn and its callback, all or
//! none, in one round trip.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    Answer, Callback, Quota, Reservation, Store, StoreError, Turn,
    batch::{Batch, Op, Replies, Slot, Test},
    digest, encode, millis,
    record::{CallReads, CallState, Details, LEASE, RECORD, Record, RecordKey, RecordState},
    reservation::{Held, HeldRecord},
    session_state::TurnReads,
};
use crate::protocol::{ContextId, SessionId, now_ms};

/// Added to a deadline, so that an answer that comes just in time is also recorded in time.
const DEADLINE_MARGIN: Duration = Duration::from_secs(1);

/// What a call needs of the store before it may be delivered.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Who calls. Callers with different scopes share no message id, session or result.
    pub scope: String,
    pub context: ContextId,
    pub timeout: Duration,
    pub key: Option<RecordKey>,
    /// Allow a keyed call only once for this capability in this context.
    pub once: Option<String>,
    /// Lock the context while the call runs. Every call respects another's lock.
    pub exclusive: bool,
    pub session: Option<(SessionId, Turn)>,
    /// Post a keyed call's result to the caller.
    pub callback: Option<Callback>,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Main,
    /// For the message id of a call that is yet to be admitted under another key, where it will
    /// meet the context's rules. If it `yields`, an earlier record of the id that has no answer for
    /// it does not count, provided that a declared key stood behind that record too.
    Preliminary {
        yields: bool,
    },
}

pub enum Admission {
    Granted(Box<Reservation>),
    /// The same call came before.
    Duplicate(CallState),
    /// Another call came before with this key.
    Reused,
    Yielded,
    ExecutedInContext,
    ContextLocked,
    OverQuota(Quota),
}

#[derive(Clone, Copy)]
enum Refusal {
    Recorded,
    Once,
    QueueFull,
    Locked,
    Withdrawn,
    Quota(Quota),
}

impl Store {
    /// Do not drop this future: a record that nobody holds blocks its key.
    pub async fn admit(&self, entry: &Entry) -> Result<Admission, StoreError> {
        let held = self.holdings(entry);
        let mut batch = Batch { durable: entry.key.is_some(), ..Batch::default() };
        let earlier = entry.key.as_ref().map(|key| {
            (key, self.read_call(&mut batch, &key.name), batch.add(self.redirect(key), Op::Get))
        });
        let (refusals, tests): (Vec<_>, Vec<_>) = self.conditions(entry, &held).into_iter().unzip();
        let (guards, turn) = batch.when(tests, |batch| self.acquire(batch, entry, &held));

        let replies = match self.run_admission(batch, entry.key.is_some()).await {
            Ok(replies) => replies,
            Err(error) => {
                if error.in_doubt {
                    Reservation::new(self.clone(), held, None).abandon();
                }
                return Err(error);
            }
        };
        let failed = guards.iter().position(|guard| !replies.passed(*guard));
        Ok(match failed.map(|at| refusals[at]) {
            None => {
                let turn = turn.and_then(|turn| turn.begun(&replies));
                Admission::Granted(Box::new(Reservation::new(self.clone(), held, turn)))
            }
            Some(Refusal::Recorded) => match earlier {
                Some((key, reads, redirect)) => {
                    compare(key, entry.role, &reads, redirect, &replies)
                }
                None => Admission::Duplicate(CallState::Unknown),
            },
            Some(Refusal::Once) => Admission::ExecutedInContext,
            Some(Refusal::Quota(quota)) => Admission::OverQuota(quota),
            Some(Refusal::Locked) => Admission::ContextLocked,
            Some(Refusal::Withdrawn) => return Err(StoreError::unsent("the record came too late")),
            Some(Refusal::QueueFull) => {
                return Err(StoreError::unsent("too many callbacks are waiting to be delivered"));
            }
        })
    }

    fn holdings(&self, entry: &Entry) -> Held {
        let (owner, left) = (ContextId::generate().to_string(), entry.timeout + DEADLINE_MARGIN);
        let context = || entry.context.to_string();
        let record = entry.key.clone().map(|mut key| {
            let once = |name: &String| self.key("once", &digest(&[&entry.scope, &context(), name]));
            let (once, started_ms) = (entry.once.as_ref().map(once), now_ms());
            let details = key.details.take().map(|details| Details {
                started_ms,
                deadline_ms: started_ms + millis(left),
                within_ms: millis(key.within),
                once: once.clone(),
                ..details
            });
            let record = Record {
                owner: owner.clone(),
                fingerprint: key.fingerprint.clone(),
                state: RecordState::Running,
                status: None,
                meaning: Some(key.meaning.clone()),
                holder: key.holder.clone(),
                details,
            };
            HeldRecord {
                stored: encode(&record),
                deadline: Instant::now() + left,
                calls_back: entry.callback.as_ref().map(|callback| callback.caller.clone()),
                key,
                record,
                once,
            }
        });
        Held {
            records: Vec::from_iter(record),
            lock: entry.exclusive.then(|| self.lock(entry.context)),
            session: entry.session.clone().map(|(id, turn)| (entry.scope.clone(), id, turn)),
            owner: Bytes::from(owner),
        }
    }

    fn lock(&self, context: ContextId) -> String {
        self.key("lock", &digest(&[&context.to_string()]))
    }

    /// A duplicate must meet its own record before any context rule, so that test is first.
    fn conditions(&self, entry: &Entry, held: &Held) -> Vec<(Refusal, (String, Test))> {
        let mut tests = Vec::new();
        for HeldRecord { key, once, calls_back, .. } in &held.records {
            tests.push((Refusal::Recorded, (self.key(RECORD, &key.name), Test::Absent)));
            tests.push((Refusal::Recorded, (self.redirect(key), Test::Absent)));
            if let Some(once) = once {
                tests.push((Refusal::Once, (once.clone(), Test::Absent)));
            }
            for room in calls_back.iter().flat_map(|caller| self.room_for_callback(caller)) {
                tests.push((Refusal::QueueFull, room));
            }
        }
        if entry.role == Role::Main {
            tests.push((Refusal::Locked, (self.lock(entry.context), Test::Absent)));
        }
        if !held.records.is_empty() || held.lock.is_some() {
            tests.push((Refusal::Withdrawn, (self.withdrawal(held), Test::Absent)));
        }
        // Whether a preliminary entry's call is new shows only under its other key.
        let key =
            entry.key.as_ref().filter(|_| entry.role == Role::Main).map(|_| (Quota::Keys, None));
        let session = entry.session.as_ref().map(|(id, _)| self.session_marker(&entry.scope, id));
        for (quota, unless) in
            key.into_iter().chain(session.map(|key| (Quota::Sessions, Some(key))))
        {
            tests.extend(self.within(quota, unless).map(|test| (Refusal::Quota(quota), test)));
        }
        tests
    }

    /// Returns where the turn's number will be.
    fn acquire(&self, batch: &mut Batch, entry: &Entry, held: &Held) -> Option<TurnReads> {
        let left = entry.timeout + DEADLINE_MARGIN;
        for own in &held.records {
            let name = &own.key.name;
            batch.add(self.key(RECORD, name), Op::set(own.stored.clone(), own.life_if_unknown()));
            batch.add(
                self.key(LEASE, name),
                Op::set(held.owner.clone(), left.min(Reservation::LEASE)),
            );
            // What is there is the refusal that freed an earlier record.
            batch.add(self.key("answer", name), Op::Delete);
            batch.add(self.key("followed", name), Op::Delete);
            if let Some(details) = &own.record.details {
                self.list_call(batch, name, details);
            }
            if let Some(once) = &own.once {
                batch.add(once, Op::set(held.owner.clone(), self.0.settings.keep.contexts));
            }
            if let Some(callback) = &entry.callback {
                self.queue_callback(batch, name, callback, left);
            }
        }
        if let Some(lock) = &held.lock {
            batch.add(lock, Op::set(held.owner.clone(), Reservation::LEASE));
        }
        held.session.as_ref().map(|(scope, id, turn)| self.begin_turn(batch, scope, id, turn))
    }
}

/// What a call is to the one that came before it with its key.
fn compare(
    key: &RecordKey,
    role: Role,
    reads: &CallReads,
    redirect: Slot,
    replies: &Replies,
) -> Admission {
    if let Some(redirect) = replies.value(redirect).and_then(Answer::decode) {
        return Admission::Duplicate(CallState::Answered(Box::new(redirect)));
    }
    let record = replies.record::<Record>(reads.record);
    let is_reused = record.as_ref().is_some_and(|record| !record.is_for(key));
    let holder = record.and_then(|record| record.holder);
    let yields = role == Role::Preliminary { yields: true } && holder.is_some();
    Admission::Duplicate(match reads.state(replies).unwrap_or(CallState::Unknown) {
        state if yields && (is_reused || state == CallState::Unknown) => return Admission::Yielded,
        _ if is_reused => return Admission::Reused,
        CallState::Answered(answer) if holder.is_some() && holder != key.holder => {
            CallState::Executed(answer.status.as_u16())
        }
        state => state,
    })
}
