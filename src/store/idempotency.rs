//! Admitting a call: its claim, its context rules, its turn and its callback, all or none, in one
//! round trip.
//!
//! A claim is never taken over. Beside it lives a key that expires at the call's deadline, by the
//! store's clock: a running claim without that key has an unknown outcome.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Answer, Callback, Reservation, Store, StoreError, Turn,
    batch::{Batch, Op, Replies, Slot, Test},
    callbacks, digest, encode,
    reservation::{ANSWER_LIFE, Held, HeldClaim},
};
use crate::protocol::{Code, ContextId, Delivered, MessageId, Problem, SessionId, excerpt};

/// How long a message id, and an `execute_once` mark, is remembered.
pub(super) const CLAIM_LIFE: Duration = Duration::from_secs(24 * 3600);

/// Added to a deadline, so that an answer that comes just in time is also recorded in time.
const DEADLINE_MARGIN: Duration = Duration::from_secs(1);

/// What a call needs of the store before it may be delivered.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Who calls. Callers with different scopes share no message id, session or result.
    pub scope: String,
    pub message_id: MessageId,
    pub context: ContextId,
    pub timeout: Duration,
    /// Claim the message id, for the request that this digest stands for.
    pub fingerprint: Option<String>,
    /// Allow a claimed call only once for this capability in this context.
    pub once: Option<String>,
    /// Lock the context while the call runs. Every call respects another's lock.
    pub exclusive: bool,
    pub session: Option<(SessionId, Turn)>,
    /// Post a claimed call's result to the caller.
    pub callback: Option<Callback>,
}

pub enum Admission {
    Granted(Box<Reservation>),
    /// The same call came before.
    Duplicate(CallState),
    /// Another call came before with this message id.
    Reused,
    ExecutedInContext,
    ContextLocked,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallState {
    Running,
    Answered(Box<Answer>),
    /// The agent answered with this status, but the answer is not kept.
    Executed(u16),
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Claim {
    pub owner: String,
    pub fingerprint: String,
    pub state: ClaimState,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ClaimState {
    Running,
    Answered,
    Unknown,
}

/// The reads that tell a call's state.
pub(super) struct CallReads {
    claim: Slot,
    deadline: Slot,
    answer: Slot,
}

impl Store {
    /// Do not drop this future: a claim that nobody holds blocks its message id.
    pub async fn admit(&self, entry: &Entry) -> Result<Admission, StoreError> {
        let held = self.holdings(entry);
        let mut batch = Batch { durable: held.claim.is_some(), ..Batch::default() };
        let earlier = held.claim.as_ref().map(|claim| self.read_call(&mut batch, &claim.call));
        let (refusals, tests): (Vec<_>, Vec<_>) = self.conditions(entry, &held).into_iter().unzip();
        let (guards, turn) = batch.when(tests, |batch| self.acquire(batch, entry, &held));

        let replies = match self.run_admission(batch, held.claim.is_some()).await {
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
                let turn = turn.and_then(|turn| replies.number(turn));
                Admission::Granted(Box::new(Reservation::new(self.clone(), held, turn)))
            }
            Some(Refusal::Claimed) => match earlier {
                Some(earlier) => earlier.compare(&replies, entry.fingerprint.as_deref()),
                None => Admission::Duplicate(CallState::Unknown),
            },
            Some(Refusal::Once) => Admission::ExecutedInContext,
            Some(Refusal::Locked) => Admission::ContextLocked,
            Some(Refusal::Withdrawn) => return Err(StoreError::unsent("the claim came too late")),
            Some(Refusal::QueueFull) => {
                return Err(StoreError::unsent("too many callbacks are waiting to be delivered"));
            }
        })
    }

    /// `None` if the caller has made no such claimed call, or it is forgotten.
    pub async fn call_state(
        &self,
        scope: &str,
        message_id: &MessageId,
    ) -> Result<Option<CallState>, StoreError> {
        self.follow(scope, message_id, false).await
    }

    /// The same, for a duplicate. If it `leaves` to poll or be called back, the call must end with
    /// a result even if it is never delivered.
    pub async fn follow(
        &self,
        scope: &str,
        message_id: &MessageId,
        leaves: bool,
    ) -> Result<Option<CallState>, StoreError> {
        let call = digest(&[scope, message_id.as_str()]);
        let mut batch = Batch { durable: leaves, ..Batch::default() };
        if leaves {
            batch.add(self.key("followed", &call), Op::cache(Bytes::new(), ANSWER_LIFE));
        }
        let reads = self.read_call(&mut batch, &call);
        Ok(reads.state(&self.run(batch).await?))
    }

    pub(super) fn read_call(&self, batch: &mut Batch, call: &str) -> CallReads {
        CallReads {
            claim: batch.add(self.key("claim", call), Op::Get),
            deadline: batch.add(self.key("deadline", call), Op::Get),
            answer: batch.add(self.key("answer", call), Op::Get),
        }
    }

    fn holdings(&self, entry: &Entry) -> Held {
        let owner = ContextId::generate().to_string();
        let context = || entry.context.to_string();
        let claim = entry.fingerprint.clone().map(|fingerprint| {
            let state = ClaimState::Running;
            let record = Claim { owner: owner.clone(), fingerprint, state, status: None };
            let once = |name: &String| self.key("once", &digest(&[&entry.scope, &context(), name]));
            HeldClaim {
                call: digest(&[&entry.scope, entry.message_id.as_str()]),
                stored: encode(&record),
                record,
                once: entry.once.as_ref().map(once),
                has_callback: entry.callback.is_some(),
            }
        });
        Held {
            claim,
            lock: entry.exclusive.then(|| self.lock(entry.context)),
            session: entry.session.clone().map(|(id, turn)| (entry.scope.clone(), id, turn)),
            owner: Bytes::from(owner),
        }
    }

    fn lock(&self, context: ContextId) -> String {
        self.key("lock", &digest(&[&context.to_string()]))
    }

    /// A duplicate must meet its own claim before any context rule, so that test is first.
    fn conditions(&self, entry: &Entry, held: &Held) -> Vec<(Refusal, (String, Test))> {
        let mut tests = Vec::new();
        if let Some(claim) = &held.claim {
            tests.push((Refusal::Claimed, (self.key("claim", &claim.call), Test::Absent)));
            if let Some(once) = &claim.once {
                tests.push((Refusal::Once, (once.clone(), Test::Absent)));
            }
            if claim.has_callback {
                let room = Test::Fewer(callbacks::QUEUE_LIMIT);
                tests.push((Refusal::QueueFull, (self.callback_queue(), room)));
            }
        }
        tests.push((Refusal::Locked, (self.lock(entry.context), Test::Absent)));
        if held.claim.is_some() || held.lock.is_some() {
            tests.push((Refusal::Withdrawn, (self.withdrawal(held), Test::Absent)));
        }
        tests
    }

    /// Returns where the turn's number will be.
    fn acquire(&self, batch: &mut Batch, entry: &Entry, held: &Held) -> Option<Slot> {
        let deadline = entry.timeout + DEADLINE_MARGIN;
        if let Some(claim) = &held.claim {
            batch.add(self.key("claim", &claim.call), Op::set(claim.stored.clone(), CLAIM_LIFE));
            batch.add(self.key("deadline", &claim.call), Op::set(held.owner.clone(), deadline));
            // What is there is the refusal that freed an earlier claim.
            batch.add(self.key("answer", &claim.call), Op::Delete);
            batch.add(self.key("followed", &claim.call), Op::Delete);
            if let Some(once) = &claim.once {
                batch.add(once, Op::set(held.owner.clone(), CLAIM_LIFE));
            }
            if let Some(callback) = &entry.callback {
                self.queue_callback(batch, &claim.call, callback, deadline);
            }
        }
        if let Some(lock) = &held.lock {
            batch.add(lock, Op::set(held.owner.clone(), Reservation::LOCK_LIFE));
        }
        held.session.as_ref().map(|(scope, id, turn)| self.begin_turn(batch, scope, id, turn))
    }
}

#[derive(Clone, Copy)]
enum Refusal {
    Claimed,
    Once,
    QueueFull,
    Locked,
    Withdrawn,
}

impl CallState {
    /// The agent's answer, or why there is none to give.
    pub fn into_answer(self, message_id: &str) -> Result<Answer, Problem> {
        let id = excerpt(message_id);
        Err(match self {
            Self::Answered(answer) => return Ok(*answer),
            Self::Executed(status) => {
                let detail = format!(
                    "message {id} has run, with status {status}, but its answer was a stream, was too large to keep, or is over an hour old: take a new id to run it again"
                );
                Problem::new(Code::AlreadyExecuted, detail).with_delivered(Delivered::Yes)
            }
            Self::Running | Self::Unknown => {
                let detail = format!(
                    "message {id} may have run, but no answer was recorded, and it will not run again: check with the agent before you take a new id"
                );
                Problem::new(Code::OutcomeUnknown, detail)
            }
        })
    }
}

impl CallReads {
    pub fn state(&self, replies: &Replies) -> Option<CallState> {
        let answer = replies.value(self.answer).and_then(Answer::decode);
        let answer = answer.map(|answer| CallState::Answered(Box::new(answer)));
        if replies.value(self.claim).is_none() {
            return answer;
        }
        // A claim that this version cannot read may still stand for a side effect.
        let Some(claim) = replies.record::<Claim>(self.claim) else {
            return Some(CallState::Unknown);
        };
        Some(match claim.state {
            ClaimState::Running if replies.value(self.deadline).is_some() => CallState::Running,
            ClaimState::Running | ClaimState::Unknown => CallState::Unknown,
            ClaimState::Answered => {
                answer.unwrap_or(CallState::Executed(claim.status.unwrap_or_default()))
            }
        })
    }

    fn compare(&self, replies: &Replies, fingerprint: Option<&str>) -> Admission {
        match replies.record::<Claim>(self.claim) {
            Some(claim) if Some(claim.fingerprint.as_str()) != fingerprint => Admission::Reused,
            _ => Admission::Duplicate(self.state(replies).unwrap_or(CallState::Unknown)),
        }
    }
}
