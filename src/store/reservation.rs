//! The owner's side of an admitted call: recording how it ended, however late.
//!
//! Each write here is guarded by the owner's own value and is safe to repeat, so one that fails is
//! tried again in the background. If it never lands, the claim stays and the outcome is unknown.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    Answer, Store, Transcript, Turn, TurnState,
    backlog::RETRY_FOR,
    batch::{Batch, Op, Test},
    encode,
    idempotency::{CLAIM_LIFE, Claim, ClaimState},
};
use crate::protocol::{Code, Problem, SessionId};

pub(super) const ANSWER_LIFE: Duration = Duration::from_secs(3600);

/// Permission to deliver one call.
pub struct Reservation {
    store: Store,
    held: Held,
    turn: Option<u64>,
}

/// How a call ended.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// With the answer, if it can be kept. Only a 4xx frees the claim.
    Answered {
        status: u16,
        answer: Option<Answer>,
    },
    /// The agent provably never got it. The answer is for a caller that was told to poll.
    NotDelivered(Option<Answer>),
    Unknown,
}

impl Outcome {
    pub fn turn_state(&self) -> TurnState {
        match self {
            Self::Answered { .. } => TurnState::Answered,
            Self::NotDelivered(_) => TurnState::NotDelivered,
            Self::Unknown => TurnState::Interrupted,
        }
    }
}

#[derive(Default)]
pub(super) struct Held {
    pub owner: Bytes,
    pub claim: Option<HeldClaim>,
    pub lock: Option<String>,
    pub session: Option<(String, SessionId, Turn)>,
}

pub(super) struct HeldClaim {
    pub call: String,
    pub record: Claim,
    pub stored: Bytes,
    pub once: Option<String>,
    pub has_callback: bool,
}

impl Reservation {
    /// A lock outlives its owner by at most this long.
    pub const LOCK_LIFE: Duration = Duration::from_secs(15);

    pub(super) fn new(store: Store, held: Held, turn: Option<u64>) -> Self {
        Self { store, held, turn }
    }

    /// The call's number in its session.
    pub fn turn(&self) -> Option<u64> {
        self.turn
    }

    /// Whether nothing is left to record.
    pub fn is_spent(&self) -> bool {
        self.held.claim.is_none() && self.held.lock.is_none() && self.held.session.is_none()
    }

    /// Keeps the context locked for as long as it is polled.
    pub fn keep_locked(&self) -> impl Future<Output = std::convert::Infallible> + use<> {
        let (store, lock, owner) =
            (self.store.clone(), self.held.lock.clone(), self.held.owner.clone());
        async move {
            let Some(lock) = lock else { return std::future::pending().await };
            loop {
                tokio::time::sleep(Self::LOCK_LIFE / 3).await;
                let mut batch = Batch::default();
                batch.when([(lock.clone(), Test::Equals(owner.clone()))], |batch| {
                    batch.add(&lock, Op::Expire { life: Self::LOCK_LIFE })
                });
                // A failure is logged where it happens, and there are two more tries in hand.
                let _ = store.run(batch).await;
            }
        }
    }

    /// Settles the claim alone, for a stream: its lock and its turn last until it ends.
    pub async fn settle(&mut self, outcome: &Outcome) {
        let mut batch = Batch::default();
        let has_callback = self.settle_claim(&mut batch, outcome);
        self.write(batch, has_callback).await;
    }

    /// Records the end of the call, in one round trip.
    pub async fn finish(mut self, outcome: &Outcome, replay: Option<Transcript>) {
        let mut batch = Batch::default();
        let has_callback = self.settle_claim(&mut batch, outcome);
        self.unlock(&mut batch);
        if let Some(((scope, id, turn), number)) = self.held.session.take().zip(self.turn) {
            let status = match outcome {
                Outcome::Answered { status, .. } => Some(*status),
                Outcome::NotDelivered(_) | Outcome::Unknown => None,
            };
            let turn = turn.ended(number, outcome.turn_state(), status);
            self.store.end_turn(&mut batch, &scope, &id, &turn);
            if let Some(replay) = replay {
                self.store.keep_transcript(&mut batch, &scope, &id, turn, replay);
            }
        }
        self.write(batch, has_callback).await;
    }

    async fn write(&self, batch: Batch, has_callback: bool) {
        self.store.write(batch).await;
        if has_callback {
            self.store.0.released.notify_one();
        }
    }

    /// Undoes an admission that may or may not have been stored, and whose call was never
    /// delivered. It could also still be on its way, so a mark is left that will turn it back.
    pub(super) fn abandon(mut self) {
        if self.held.claim.is_none() && self.held.lock.is_none() {
            return;
        }
        let mut batch = Batch::default();
        self.settle_claim(&mut batch, &Outcome::NotDelivered(None));
        self.unlock(&mut batch);
        batch.add(self.store.withdrawal(&self.held), Op::cache(Bytes::new(), RETRY_FOR));
        self.store.write_later(Arc::new(batch));
    }

    /// Returns whether the claim has a callback.
    fn settle_claim(&mut self, batch: &mut Batch, outcome: &Outcome) -> bool {
        let Some(claim) = self.held.claim.take() else { return false };
        let (store, owner) = (&self.store, &self.held.owner);
        let key = store.key("claim", &claim.call);
        let (kept, answer) = match outcome {
            Outcome::Answered { status: 400..500, answer } => (None, answer.as_ref()),
            Outcome::Answered { status, answer } => {
                (Some((ClaimState::Answered, Some(*status))), answer.as_ref())
            }
            Outcome::NotDelivered(answer) => (None, answer.as_ref()),
            Outcome::Unknown => (Some((ClaimState::Unknown, None)), None),
        };
        batch.durable = true;
        // First, since a store that is full lets a batch through if it begins by deleting.
        let deadline = store.key("deadline", &claim.call);
        batch.when([(deadline.clone(), Test::Equals(owner.clone()))], |batch| {
            batch.add(deadline, Op::Delete)
        });
        if kept.is_some() {
            // If the store lost the claim while the call ran, this is the last chance to mend that.
            batch.when([(key.clone(), Test::Absent)], |batch| {
                batch.add(&key, Op::set(claim.stored.clone(), CLAIM_LIFE))
            });
        }
        batch.when([(key.clone(), Test::Equals(claim.stored.clone()))], |batch| {
            batch.add(&key, Op::Delete);
            if let Some((state, status)) = kept {
                let record = encode(&Claim { state, status, ..claim.record });
                batch.add(&key, Op::set(record, CLAIM_LIFE));
            } else if let Some(once) = claim.once {
                batch.when([(once.clone(), Test::Equals(owner.clone()))], |batch| {
                    batch.add(once, Op::Delete)
                });
            }
            let publish = |batch: &mut Batch, answer: Option<&Answer>| {
                if let Some(answer) = answer {
                    let key = store.key("answer", &claim.call);
                    batch.add(key, Op::cache(answer.encode(), ANSWER_LIFE));
                }
                if claim.has_callback {
                    store.release_callback(batch, &claim.call);
                }
            };
            if !matches!(outcome, Outcome::NotDelivered(None)) {
                return publish(batch, answer);
            }
            // The owner's caller hears of this directly. A duplicate may have left to poll.
            let followed = store.key("followed", &claim.call);
            batch.when([(followed.clone(), Test::Present)], |batch| {
                let detail = "the call could not be delivered: send it again with the same id";
                publish(batch, Some(&Problem::refusal(Code::Unavailable, detail).into()));
            });
            if claim.has_callback {
                let drop_callback = |batch: &mut Batch| store.drop_callback(batch, &claim.call);
                batch.when([(followed, Test::Absent)], drop_callback);
            }
        });
        claim.has_callback
    }

    fn unlock(&self, batch: &mut Batch) {
        if let Some(lock) = &self.held.lock {
            let mine = Test::Equals(self.held.owner.clone());
            batch.when([(lock.clone(), mine)], |batch| batch.add(lock, Op::Delete));
        }
    }
}

impl Store {
    /// For a call that goes on although the store is away.
    pub fn unrecorded(&self) -> Reservation {
        Reservation::new(self.clone(), Held::default(), None)
    }

    pub(super) fn withdrawal(&self, held: &Held) -> String {
        self.key("withdrawn", &String::from_utf8_lossy(&held.owner))
    }
}
