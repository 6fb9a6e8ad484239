//! The idempotency record of a keyed call, and what it says of that call.
//!
//! A record is never taken over. Beside it lives a lease, by the store's clock, that its owner
//! renews until the call's deadline: a running record without that lease has an unknown outcome.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Answer, Store, StoreError,
    batch::{Batch, Op, Replies, Slot},
    digest,
};
use crate::protocol::{Code, Delivered, Idempotency, MessageId, Problem};

/// The stored names of a record and of its lease.
pub(super) const RECORD: &str = "claim";
pub(super) const LEASE: &str = "deadline";

/// The least time for which an unknown outcome is remembered.
pub(super) const DAY: Duration = Idempotency::WITHIN;

/// What makes a call a duplicate of another.
#[derive(Clone, Debug)]
pub struct RecordKey {
    /// Calls with one name meet at one record.
    pub name: String,
    /// What they must also share: a digest of their meaning, and the one that format 1 began with.
    pub meaning: String,
    pub fingerprint: String,
    /// Only a duplicate with the same one gets the answer.
    pub holder: Option<String>,
    /// A redirect is the answer for this target alone.
    pub target: String,
    pub within: Duration,
    pub keep_answer: Duration,
    /// Set if the call is listed, settled and cancelled by this record.
    pub details: Option<Details>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub owner: String,
    pub fingerprint: String,
    pub state: RecordState,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// Its short name keeps the usual record within 160 bytes, which is one of Redis's sizes.
    #[serde(rename = "m", default, skip_serializing_if = "Option::is_none")]
    pub meaning: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<String>,
    /// Dropped once the outcome is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<Details>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum RecordState {
    Running,
    Answered,
    Unknown,
}

/// What an operator needs to find out how a call ended, and to settle it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    pub scope: String,
    pub message_id: String,
    pub capability: Option<String>,
    pub trace_id: Option<String>,
    pub instance: String,
    /// The record of its message id, if that is another.
    pub id_record: Option<String>,
    pub started_ms: u64,
    pub deadline_ms: u64,
    pub within_ms: u64,
    /// Its `execute_once` mark.
    pub once: Option<String>,
    /// Its owner has recorded the end, and so will not deliver it later.
    pub ended: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallState {
    Running,
    Answered(Box<Answer>),
    /// It ran, with this status or 0, but the answer is not kept or is another's.
    Executed(u16),
    Unknown,
}

/// The reads that tell a call's state.
pub(super) struct CallReads {
    pub record: Slot,
    lease: Slot,
    answer: Slot,
}

impl RecordKey {
    /// The name of a message id's record.
    pub fn name_of(scope: &str, message_id: &str) -> String {
        digest(&[scope, message_id])
    }
}

impl Record {
    /// What a running record becomes when its call is cancelled, by which its owner knows.
    pub fn cancelled(&self) -> Self {
        Self { state: RecordState::Unknown, ..self.clone() }
    }

    /// Whether a call with this key is the same call. An older sidecar recorded no meaning.
    pub fn is_for(&self, key: &RecordKey) -> bool {
        self.meaning.as_ref().map_or(self.fingerprint == key.fingerprint, |own| *own == key.meaning)
    }
}

impl Store {
    /// `None` if the caller has made no such keyed call, or it is forgotten.
    pub async fn call_state(
        &self,
        scope: &str,
        message_id: &MessageId,
    ) -> Result<Option<CallState>, StoreError> {
        self.follow(&RecordKey::name_of(scope, message_id.as_str()), false).await
    }

    /// The same, for a duplicate. If it `leaves` to poll or be called back, the call must end with
    /// a result even if it is never delivered.
    pub async fn follow(&self, name: &str, leaves: bool) -> Result<Option<CallState>, StoreError> {
        let mut batch = Batch { durable: leaves, ..Batch::default() };
        if leaves {
            batch
                .add(self.key("followed", name), Op::cache(Bytes::new(), Idempotency::KEEP_ANSWER));
        }
        let reads = self.read_call(&mut batch, name);
        Ok(reads.state(&self.run(batch).await?))
    }

    pub(super) fn read_call(&self, batch: &mut Batch, name: &str) -> CallReads {
        CallReads {
            record: batch.add(self.key(RECORD, name), Op::Get),
            lease: batch.add(self.key(LEASE, name), Op::Get),
            answer: batch.add(self.key("answer", name), Op::Get),
        }
    }

    /// Where the redirect is kept by which this request passed its key on.
    pub(super) fn redirect(&self, key: &RecordKey) -> String {
        let holder = key.holder.as_deref().unwrap_or_default();
        self.key("redirect", &digest(&[&key.name, &key.meaning, &key.target, holder]))
    }
}

impl CallState {
    /// The agent's answer, or why there is none to give. Models read these, so neither hints at a
    /// way to make the call run again.
    pub fn into_answer(self) -> Result<Answer, Problem> {
        Err(match self {
            Self::Answered(answer) => return Ok(*answer),
            Self::Executed(status) => {
                let status = Some(status).filter(|status| *status != 0);
                let status =
                    status.map_or(String::new(), |status| format!(", with status {status}"));
                let detail = format!(
                    "this call has already run{status}, so do not repeat it: its answer was not kept, has expired, made room for newer ones (store.budget, store.memory_limit), or belongs to other credentials"
                );
                Problem::new(Code::AlreadyExecuted, detail).with_delivered(Delivered::Yes)
            }
            Self::Running | Self::Unknown => {
                let detail = "this call may have run, but no answer was recorded, so do not repeat it in any \
                              form: report it to the called agent's operator, who can settle it";
                Problem::new(Code::OutcomeUnknown, detail)
            }
        })
    }
}

impl CallReads {
    pub fn state(&self, replies: &Replies) -> Option<CallState> {
        let answer = replies.value(self.answer).and_then(Answer::decode);
        let answer = answer.map(|answer| CallState::Answered(Box::new(answer)));
        if replies.value(self.record).is_none() {
            return answer;
        }
        // A record that this version cannot read may still stand for a side effect.
        let Some(record) = replies.record::<Record>(self.record) else {
            return Some(CallState::Unknown);
        };
        Some(match record.state {
            RecordState::Running if replies.value(self.lease).is_some() => CallState::Running,
            RecordState::Running | RecordState::Unknown => CallState::Unknown,
            RecordState::Answered => {
                answer.unwrap_or(CallState::Executed(record.status.unwrap_or_default()))
            }
        })
    }
}
