//! What an agent leaves with a session: its state, and the claims that it has granted the caller.
//!
//! A session id can be used again after a hang-up, so each opening has a random value, and only a
//! turn of that opening can change it. All of this is in keys that older sidecars never read.

use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use serde::{Deserialize, Serialize};

use super::{
    Store, StoreError,
    batch::{Batch, Op, Replies, Slot, Test},
    encode, millis,
};
use crate::protocol::{ContextId, SessionId, now_ms, session::SessionChanges};

/// The keys that last as long as their session.
const OPENING: &str = "opening";
const STATE: &str = "state";
/// The number of the turn that wrote the state.
const STATE_TURN: &str = "state-turn";

/// A turn's place in its session.
pub(super) struct Begun {
    pub number: u64,
    pub state: Option<HeaderValue>,
    opening: Bytes,
}

/// Where a batch's replies will tell that.
pub(super) struct TurnReads {
    number: Slot,
    opening: Slot,
    state: Slot,
}

#[derive(Serialize, Deserialize)]
struct Grant {
    opening: String,
    /// The key's own life would be too long after a write that was retried.
    until_ms: u64,
}

/// What the keys of one session begin with.
pub(super) struct SessionKey(pub String);

impl TurnReads {
    pub fn begun(&self, replies: &Replies) -> Option<Begun> {
        let state = replies.value(self.state).and_then(|state| state[..].try_into().ok());
        let opening = replies.value(self.opening).cloned().unwrap_or_default();
        Some(Begun { number: replies.number(self.number)?, state, opening })
    }
}

impl SessionKey {
    pub fn part(&self, name: &str) -> String {
        format!("{}:{name}", self.0)
    }

    pub fn opening(&self) -> String {
        self.part(OPENING)
    }

    fn grant(&self, claim: &str) -> String {
        self.part(&format!("grant:{claim}"))
    }

    pub fn forget_state(&self, batch: &mut Batch) {
        for name in [OPENING, STATE, STATE_TURN] {
            batch.add(self.part(name), Op::Delete);
        }
    }

    pub fn renew_state(&self, batch: &mut Batch, life: Duration) {
        for name in [OPENING, STATE, STATE_TURN] {
            batch.add(self.part(name), Op::Expire { life });
        }
    }

    /// For a turn that has just been counted.
    pub fn read_turn(&self, batch: &mut Batch, life: Duration) -> TurnReads {
        let opening = Op::cache(ContextId::generate().to_string().into(), life);
        batch.when([(self.opening(), Test::Absent)], |batch| batch.add(self.opening(), opening));
        let [number, opening, state] =
            ["count", OPENING, STATE].map(|name| batch.add(self.part(name), Op::Get));
        TurnReads { number, opening, state }
    }
}

impl Store {
    /// Those of these claims that the caller holds in this session now.
    pub async fn grants(
        &self,
        scope: &str,
        id: &SessionId,
        grantable: &[String],
    ) -> Result<Vec<String>, StoreError> {
        let (session, mut batch) = (self.session_key(scope, id), Batch::default());
        // An older sidecar's hang-up deletes the count, and leaves the opening.
        let (_, (opening, slots)) = batch.when([(session.part("count"), Test::Present)], |batch| {
            let slots = grantable.iter().map(|claim| batch.add(session.grant(claim), Op::Get));
            let slots = Vec::from_iter(slots);
            (batch.add(session.opening(), Op::Get), slots)
        });
        let replies = self.run(batch).await?;
        let holds = |grant: Grant| {
            replies.value(opening).is_some_and(|opening| *opening == grant.opening)
                && now_ms() < grant.until_ms
        };
        let held = grantable
            .iter()
            .zip(slots)
            .filter(|(_, slot)| replies.record(*slot).is_some_and(holds));
        Ok(held.map(|(claim, _)| claim.clone()).collect())
    }

    /// Safe to repeat, however late: a later turn's state stands.
    pub(super) fn change_session(
        &self,
        batch: &mut Batch,
        session: &SessionKey,
        (turn, life): (&Begun, Duration),
        changes: SessionChanges,
    ) {
        batch.durable = true;
        batch.when([(session.opening(), Test::Equals(turn.opening.clone()))], |batch| {
            for (claim, ttl) in changes.grants {
                // First, since a store that is full lets a batch through if it begins by deleting.
                batch.add(session.grant(&claim), Op::Delete);
                if !ttl.is_zero() {
                    let opening = String::from_utf8_lossy(&turn.opening).into_owned();
                    let grant = encode(&Grant { opening, until_ms: now_ms() + millis(ttl) });
                    batch.add(session.grant(&claim), Op::cache(grant, ttl));
                }
            }
            let Some(state) = changes.state else { return };
            batch.when([(session.part(STATE_TURN), Test::AtMost(turn.number))], |batch| {
                batch.add(session.part(STATE), Op::Delete);
                if !state.is_empty() {
                    let state = Bytes::copy_from_slice(state.as_bytes());
                    batch.add(session.part(STATE), Op::cache(state, life));
                }
                let number = Op::cache(turn.number.to_string().into(), life);
                batch.add(session.part(STATE_TURN), number);
            });
        });
    }
}
