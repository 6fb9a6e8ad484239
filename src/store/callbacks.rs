//! Both ends of a callback: the called agent's queue, and the calling agent's permit.
//!
//! A callback is queued together with its idempotency record, due at the call's deadline, and brought forward
//! when the call ends. So the caller hears even of a call whose instance died.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    CallState, Quota, Store, StoreError,
    batch::{Batch, Op, Replies, Test},
    digest, encode, millis,
    quota::{tally, untally},
};
use crate::protocol::{AgentName, ContextId, Idempotency, now_ms};

/// Past this many waiting callbacks, to one caller or in all, new ones are refused.
const MOST_FOR_ONE: u64 = 10_000;
const QUEUE_LIMIT: usize = 50_000;

/// How long a callback is tried.
const TRIED_FOR: Duration = Idempotency::KEEP_ANSWER;

/// Covers the longest call, the hour of retries and the difference between two clocks.
const LONGEST_LIFE: Duration = Duration::from_secs(90 * 60);

const SPENT: Bytes = Bytes::from_static(br#"{"format":1,"state":"spent"}"#);

/// Where a call's result goes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Callback {
    pub caller: AgentName,
    /// The instance that called, which is preferred while it lives.
    pub instance: Option<String>,
    pub target: String,
    pub message_id: String,
    pub context_id: String,
    pub traceparent: Option<String>,
}

/// A callback that this instance alone may now send.
#[derive(Debug)]
pub struct Due {
    call: String,
    stored: Bytes,
    pub callback: Callback,
    pub state: Option<CallState>,
    /// Counted from 1.
    pub attempt: u64,
}

/// The right of one agent to post one call's result to one path.
#[derive(Clone)]
pub struct Permit {
    store: Store,
    name: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum PermitState {
    /// It is now this instance's to deliver. The value is for [`Permit::close`].
    Taken(Bytes),
    /// Another delivery is under way.
    Busy,
    Spent,
    Missing,
}

/// Tells a record from the one that a resend of the same message writes while this is in use.
#[derive(Serialize)]
struct Unique<T> {
    nonce: String,
    #[serde(flatten)]
    record: T,
}

fn unique(record: impl Serialize) -> Bytes {
    encode(&Unique { nonce: ContextId::generate().to_string(), record })
}

impl Store {
    /// Resolves once this instance has made a callback due.
    pub async fn callback_released(&self) {
        self.0.released.notified().await;
    }

    /// Whether any callback is waiting, and the names of up to `limit` that are due.
    pub async fn due_callbacks(&self, limit: usize) -> Result<(bool, Vec<String>), StoreError> {
        let (queue, mut batch) = (self.callback_queue(), Batch::default());
        let (waiting, due) = batch.when([(queue.clone(), Test::Present)], |batch| {
            batch.add(queue, Op::Ranked { up_to: now_ms(), limit })
        });
        let replies = self.run(batch).await?;
        let names = replies.list(due).iter().map(|name| String::from_utf8_lossy(name).into_owned());
        Ok((replies.passed(waiting[0]), names.collect()))
    }

    /// Whom each of these callbacks is for, if it is still there.
    pub async fn callback_callers(
        &self,
        calls: &[String],
    ) -> Result<Vec<Option<AgentName>>, StoreError> {
        let mut batch = Batch::default();
        let slots: Vec<_> =
            calls.iter().map(|call| batch.add(self.key("callback", call), Op::Get)).collect();
        let replies = self.run_if_any(batch).await?;
        Ok(slots.into_iter().map(|slot| Some(replies.record::<Callback>(slot)?.caller)).collect())
    }

    /// Moves due callbacks behind the others that are due, without counting an attempt.
    pub async fn postpone_callbacks(&self, calls: &[String]) {
        let mut batch = Batch::default();
        calls.iter().for_each(|call| self.schedule(&mut batch, call, Duration::ZERO));
        self.write(batch).await;
    }

    /// Keeps other replicas off a due callback for `lease`. `None` if it is taken, or gone.
    pub async fn take_callback(
        &self,
        call: String,
        lease: Duration,
    ) -> Result<Option<Due>, StoreError> {
        let (key, mut batch) = (self.key("callback", &call), Batch::default());
        let (sending, attempts) = (format!("{key}:sending"), format!("{key}:attempts"));
        batch.when([(key.clone(), Test::Absent)], |batch| {
            batch.add(self.callback_queue(), Op::Unrank { member: call.clone().into() })
        });
        let free = [(key.clone(), Test::Present), (sending.clone(), Test::Absent)];
        let (_, (record, attempt, reads)) = batch.when(free, |batch| {
            batch.add(&attempts, Op::Count { life: LONGEST_LIFE });
            batch.add(sending, Op::set(Bytes::new(), lease));
            self.schedule(batch, &call, lease);
            let record = batch.add(key, Op::Get);
            (record, batch.add(attempts, Op::Get), self.read_call(batch, &call))
        });
        let replies = self.run(batch).await?;
        Ok(replies.record(record).map(|callback| Due {
            call,
            stored: replies.value(record).cloned().unwrap_or_default(),
            callback,
            state: reads.state(&replies),
            attempt: replies.number(attempt).unwrap_or(1),
        }))
    }

    /// Ends an attempt: for good, or until `retry_in` has passed.
    pub async fn return_callback(&self, due: &Due, retry_in: Option<Duration>) {
        let (key, mut batch) = (self.key("callback", &due.call), Batch::default());
        batch.add(format!("{key}:sending"), Op::Delete);
        batch.when([(key, Test::Equals(due.stored.clone()))], |batch| match retry_in {
            Some(wait) => self.schedule(batch, &due.call, wait),
            None => self.drop_callback(batch, &due.call, &due.callback.caller),
        });
        self.write(batch).await;
    }

    /// Names the callback that `callee` may make to `target` for one of this agent's calls.
    pub fn callback_permit(&self, callee: &AgentName, message_id: &str, target: &str) -> Permit {
        Permit { store: self.clone(), name: digest(&[callee.as_str(), message_id, target]) }
    }

    /// The tests that one more callback may wait for this caller.
    pub(super) fn room_for_callback(&self, caller: &AgentName) -> [(String, Test); 2] {
        let within = Test::WithinQuota { most: MOST_FOR_ONE, headroom: 0, unless: None };
        [(self.owed_to(caller), within), (self.callback_queue(), Test::Fewer(QUEUE_LIMIT))]
    }

    fn owed_to(&self, caller: &AgentName) -> String {
        self.ledger(&format!("callbacks:{}", digest(&[caller.as_str()])))
    }

    pub(super) fn callback_queue(&self) -> String {
        self.key("callback", "queue")
    }

    pub(super) fn queue_callback(
        &self,
        batch: &mut Batch,
        call: &str,
        callback: &Callback,
        deadline: Duration,
    ) {
        batch.add(self.key("callback", call), Op::set(unique(callback), deadline + TRIED_FOR));
        batch.add(self.owed_to(&callback.caller), tally(call, deadline + TRIED_FOR, LONGEST_LIFE));
        self.schedule(batch, call, deadline);
    }

    /// The result is there: the callback is due.
    pub(super) fn release_callback(&self, batch: &mut Batch, call: &str) {
        let key = self.key("callback", call);
        batch.when([(key.clone(), Test::Present)], |batch| {
            batch.add(key, Op::Expire { life: TRIED_FOR });
            self.schedule(batch, call, Duration::ZERO);
        });
    }

    pub(super) fn drop_callback(&self, batch: &mut Batch, call: &str, caller: &AgentName) {
        batch.add(self.owed_to(caller), untally(call));
        let key = self.key("callback", call);
        batch.add(format!("{key}:attempts"), Op::Delete);
        batch.add(key, Op::Delete);
        batch.add(self.callback_queue(), Op::Unrank { member: call.to_owned().into() });
    }

    fn schedule(&self, batch: &mut Batch, call: &str, wait: Duration) {
        let (member, score) = (call.to_owned().into(), now_ms() + millis(wait));
        // Admission enforces the limit; this one is only there because every set needs one.
        let rank = Op::Rank { member, score, keep: 2 * QUEUE_LIMIT, life: LONGEST_LIFE };
        batch.add(self.callback_queue(), rank);
    }
}

impl Permit {
    /// For a call with a subject. Another subject's may have the same message id, and a callback
    /// names no subject, so their contexts tell them apart.
    pub fn in_context(&self, context: ContextId) -> Self {
        Self { store: self.store.clone(), name: digest(&[&self.name, &context.to_string()]) }
    }

    /// Made before the call is sent, and durably, so that any replica can honour it. It counts as one
    /// of this agent's keys, so the answer is `false` if the agent has all that it may.
    pub async fn open(&self) -> Result<bool, StoreError> {
        let mut batch = Batch::durable();
        let open = unique(serde_json::json!({"state": "open"}));
        let within = Vec::from_iter(self.store.within(Quota::Keys, Some(self.key())));
        let (guards, _) = batch.when(within, |batch| {
            batch.when([(self.key(), Test::Absent)], |batch| {
                self.store.tally_key(batch, LONGEST_LIFE)
            });
            batch.add(self.key(), Op::set(open, LONGEST_LIFE))
        });
        let replies = self.store.run(batch).await?;
        Ok(guards.iter().all(|guard| replies.passed(*guard)))
    }

    /// Keeps other deliveries off for `lease`, or until [`Self::close`]. If there is a permit for
    /// `context` alone, this becomes that one.
    pub async fn take(
        &mut self,
        context: ContextId,
        lease: Duration,
    ) -> Result<PermitState, StoreError> {
        let (narrow, mut batch) = (self.in_context(context), Batch::default());
        let of_narrow = narrow.take_in(&mut batch, lease);
        let (_, of_own) =
            batch.when([(narrow.key(), Test::Absent)], |batch| self.take_in(batch, lease));
        let replies = self.store.run(batch).await?;
        Ok(match of_narrow(&replies) {
            PermitState::Missing => of_own(&replies),
            state => {
                *self = narrow;
                state
            }
        })
    }

    /// Gives the way to read what came of it.
    fn take_in(
        &self,
        batch: &mut Batch,
        lease: Duration,
    ) -> impl Fn(&Replies) -> PermitState + use<> {
        let tests = [
            (self.key(), Test::Present),
            (self.key(), Test::Differs(SPENT)),
            (self.busy_key(), Test::Absent),
        ];
        let (guards, open) = batch.when(tests, |batch| {
            batch.add(self.busy_key(), Op::set(Bytes::new(), lease));
            batch.add(self.key(), Op::Get)
        });
        move |replies: &Replies| match guards.iter().position(|guard| !replies.passed(*guard)) {
            Some(0) => PermitState::Missing,
            Some(1) => PermitState::Spent,
            Some(_) => PermitState::Busy,
            None => PermitState::Taken(replies.value(open).cloned().unwrap_or_default()),
        }
    }

    /// Ends a delivery. Only one that the agent accepted uses the permit up.
    pub async fn close(&self, taken: Bytes, accepted: bool) {
        let mut batch = Batch { durable: accepted, ..Batch::default() };
        batch.add(self.busy_key(), Op::Delete);
        if accepted {
            batch.when([(self.key(), Test::Equals(taken))], |batch| {
                batch.add(self.key(), Op::set(SPENT, LONGEST_LIFE))
            });
        }
        self.store.write(batch).await;
    }

    fn key(&self) -> String {
        // Format 1 stores it under this name.
        self.store.key("grant", &self.name)
    }

    fn busy_key(&self) -> String {
        format!("{}:busy", self.key())
    }
}
