//! Sessions: a count of turns, and the ids, states and timings of the latest. No business data.
//!
//! A turn is written to one list when it begins and to another when it ends, so that neither write
//! has to read first. The first list grows with the count, which is what numbers its items.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Store, StoreError,
    batch::{Batch, Op, Test},
    decode, digest, encode, millis,
    session_state::{SessionKey, TurnReads},
};
use crate::{
    config::SessionSettings,
    protocol::{ContextId, Intent, MessageId, SessionId, now_ms},
};

/// More than are shown, since turns may end in another order than they began.
const KEPT_TURNS: usize = 12;
const RECENT_TURNS: usize = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    /// Counted from 1; not yet known when the turn begins.
    #[serde(default)]
    pub turn: u64,
    pub message_id: String,
    pub context_id: String,
    pub capability: Option<String>,
    pub intent: Option<Intent>,
    pub instance: String,
    pub state: TurnState,
    pub status: Option<u16>,
    #[serde(with = "humantime_serde")]
    pub started_at: std::time::SystemTime,
    pub timeout_ms: u64,
    pub duration_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TurnState {
    Running,
    Answered,
    NotDelivered,
    /// The agent may have got the turn, but no whole answer came.
    Interrupted,
}

impl TurnState {
    pub const ENDINGS: [Self; 3] = [Self::Answered, Self::NotDelivered, Self::Interrupted];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Answered => "answered",
            Self::NotDelivered => "not_delivered",
            Self::Interrupted => "interrupted",
        }
    }
}

/// What a caller needs to resume a session.
#[derive(Debug, PartialEq, Serialize)]
pub struct Snapshot {
    pub session_id: String,
    pub turn_count: u64,
    pub last_message_id: String,
    /// Oldest first.
    pub recent_context: Vec<Turn>,
}

struct Keys {
    session: SessionKey,
    count: String,
    last: String,
    begun: String,
    ended: String,
}

impl Turn {
    pub fn begin(
        message_id: &MessageId,
        context: ContextId,
        instance: &str,
        timeout: Duration,
    ) -> Self {
        Self {
            turn: 0,
            message_id: message_id.as_str().to_owned(),
            context_id: context.to_string(),
            capability: None,
            intent: None,
            instance: instance.to_owned(),
            state: TurnState::Running,
            status: None,
            started_at: UNIX_EPOCH + Duration::from_millis(now_ms()),
            timeout_ms: millis(timeout),
            duration_ms: None,
        }
    }

    pub(super) fn ended(self, turn: u64, state: TurnState, status: Option<u16>) -> Self {
        Self { turn, state, status, duration_ms: Some(self.age_ms()), ..self }
    }

    fn age_ms(&self) -> u64 {
        millis(self.started_at.elapsed().unwrap_or_default())
    }
}

impl Store {
    /// How long a session lasts without a turn. It is set once, before the first.
    pub fn keep_sessions_for(&self, idle: Duration) {
        self.0.session_idle.get_or_init(|| idle);
    }

    fn session_idle(&self) -> Duration {
        *self.0.session_idle.get_or_init(|| SessionSettings::default().idle)
    }

    /// A session is not idle while it waits for an answer.
    pub(super) fn life_during(&self, turn: &Turn) -> Duration {
        self.session_idle().max(Duration::from_millis(turn.timeout_ms))
    }

    pub async fn snapshot(
        &self,
        scope: &str,
        id: &SessionId,
    ) -> Result<Option<Snapshot>, StoreError> {
        let (keys, mut batch) = (self.session_keys(scope, id), Batch::default());
        let count = batch.add(keys.count, Op::Get);
        let last = batch.add(keys.last, Op::Get);
        let begun = batch.add(keys.begun, Op::List);
        let ended = batch.add(keys.ended, Op::List);
        let replies = self.run(batch).await?;
        Ok(replies.number(count).map(|turn_count| Snapshot {
            session_id: id.as_str().to_owned(),
            turn_count,
            last_message_id: String::from_utf8_lossy(replies.value(last).map_or(&[], |id| id))
                .into_owned(),
            recent_context: recent_turns(turn_count, replies.list(begun), replies.list(ended)),
        }))
    }

    /// Ends a session, and tells whether there was one. Its replay record stays.
    pub async fn hang_up(&self, scope: &str, id: &SessionId) -> Result<bool, StoreError> {
        let (keys, mut batch) = (self.session_keys(scope, id), Batch::default());
        let count = batch.add(&keys.count, Op::Get);
        self.untally_session(&mut batch, &keys.count);
        for key in [keys.count, keys.last, keys.begun, keys.ended] {
            batch.add(key, Op::Delete);
        }
        keys.session.forget_state(&mut batch);
        Ok(self.run(batch).await?.value(count).is_some())
    }

    /// A resend of the latest message is the same turn again. Returns where its number will be.
    pub(super) fn begin_turn(
        &self,
        batch: &mut Batch,
        scope: &str,
        id: &SessionId,
        turn: &Turn,
    ) -> TurnReads {
        let (keys, life) = (self.session_keys(scope, id), self.life_during(turn));
        // An older sidecar may have ended the session, or let it expire, and left these behind.
        batch.when(
            [(keys.count.clone(), Test::Absent), (keys.session.opening(), Test::Present)],
            |batch| keys.session.forget_state(batch),
        );
        let message_id = Bytes::from(turn.message_id.clone());
        batch.when([(keys.last.clone(), Test::Differs(message_id.clone()))], |batch| {
            batch.add(&keys.count, Op::Count { life });
            batch.add(&keys.last, Op::cache(message_id, life));
            self.tally_session(batch, &keys.count, life);
            batch.add(keys.begun, log(turn, life));
            batch.add(keys.ended, Op::Expire { life });
            keys.session.renew_state(batch, life);
        });
        keys.session.read_turn(batch, life)
    }

    /// A turn that outlasts a hang-up does not bring the session back.
    pub(super) fn end_turn(&self, batch: &mut Batch, scope: &str, id: &SessionId, turn: &Turn) {
        let (keys, life) = (self.session_keys(scope, id), self.session_idle());
        batch.when([(keys.count.clone(), Test::Present)], |batch| {
            batch.add(keys.ended, log(turn, life));
            for key in [keys.count, keys.last, keys.begun] {
                batch.add(key, Op::Expire { life });
            }
            keys.session.renew_state(batch, life);
        });
    }

    /// A key that exists for as long as the session does.
    pub(super) fn session_marker(&self, scope: &str, id: &SessionId) -> String {
        self.session_keys(scope, id).count
    }

    fn session_keys(&self, scope: &str, id: &SessionId) -> Keys {
        let session = self.session_key(scope, id);
        let [count, last, begun, ended] =
            ["count", "last", "begun", "ended"].map(|name| session.part(name));
        Keys { session, count, last, begun, ended }
    }

    pub(super) fn session_key(&self, scope: &str, id: &SessionId) -> SessionKey {
        SessionKey(self.key("session", &digest(&[scope, id.as_str()])))
    }
}

fn log(turn: &Turn, life: Duration) -> Op {
    Op::Push { item: encode(turn), keep: KEPT_TURNS, life }
}

fn recent_turns(count: u64, begun: &[Bytes], ended: &[Bytes]) -> Vec<Turn> {
    let ended: Vec<Turn> = ended.iter().filter_map(|item| decode(item)).collect();
    let latest_state = |(number, item): (u64, &Bytes)| {
        let begun = Turn { turn: number, ..decode(item)? };
        let same = |end: &&Turn| end.turn == number && end.message_id == begun.message_id;
        Some(match ended.iter().rfind(same) {
            Some(end) => end.clone(),
            None if begun.age_ms() > begun.timeout_ms => {
                Turn { state: TurnState::Interrupted, ..begun }
            }
            None => begun,
        })
    };
    let newest_first = (1..=count).rev().zip(begun.iter().rev()).take(RECENT_TURNS);
    let mut turns: Vec<Turn> = newest_first.filter_map(latest_state).collect();
    turns.reverse();
    turns
}
