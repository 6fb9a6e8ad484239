//! The record from which a session can be looked at afterwards. Secrets are masked on the way in,
//! so no reader has to remember to.

use http::HeaderMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Answer, Store, StoreError, Turn,
    batch::{Batch, Op, Test},
    decode, digest, encode,
    mask::{self, MASK},
};
use crate::protocol::{SessionId, headers::is_secret, now_ms};

const KEPT_TURNS: usize = 500;

/// How many of an agent's latest sessions can be listed.
pub const INDEXED_SESSIONS: usize = 10_000;

const PAYLOAD_LIMIT: usize = 16 << 10;
const HEADER_VALUE_LIMIT: usize = 512;
const KEPT_HEADERS: usize = 64;

/// What was said in one turn.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Transcript {
    pub method: String,
    pub target: String,
    pub request: Message,
    pub response: Option<Message>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub headers: Vec<(String, String)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub payload: Option<String>,
    /// The payload is cut short.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TranscribedTurn {
    #[serde(flatten)]
    turn: Turn,
    #[serde(flatten)]
    replay: Transcript,
}

/// An item of the index, from which a session's key can be worked out.
#[derive(Serialize)]
struct Indexed<'s> {
    scope: &'s str,
    session_id: &'s str,
}

impl Transcript {
    pub fn new(method: &http::Method, target: &str, request: Message) -> Self {
        let mut target = mask::in_urls(target);
        target.truncate(target.floor_char_boundary(HEADER_VALUE_LIMIT));
        Self { method: method.to_string(), target, request, response: None }
    }
}

impl Message {
    pub fn new(headers: &HeaderMap) -> Self {
        let masked = headers.iter().take(KEPT_HEADERS).map(|(name, value)| {
            let value = &value.as_bytes()[..value.len().min(HEADER_VALUE_LIMIT)];
            let secret = is_secret(name.as_str());
            let value =
                if secret { MASK.into() } else { mask::in_urls(&String::from_utf8_lossy(value)) };
            (name.to_string(), value)
        });
        Self { headers: masked.collect(), ..Self::default() }
    }

    /// Credentials are always masked. The fields of `redact` can be found only in JSON, so with any, nothing else is kept.
    pub fn with_payload(self, body: &[u8], redact: &[String]) -> Self {
        let text = if redact.is_empty() {
            // One byte more than is kept tells that there was more.
            Some(String::from_utf8_lossy(&body[..body.len().min(PAYLOAD_LIMIT + 1)]).into_owned())
        } else if body.len() > Answer::LIMIT {
            // Parsing it would hold up every other call.
            None
        } else {
            serde_json::from_slice(body).ok().map(|mut json| {
                mask_fields(&mut json, redact);
                json.to_string()
            })
        };
        let Some(text) = text.filter(|text| !text.is_empty()) else { return self };
        let (whole, mut text) =
            (text.len(), mask::in_payload(&text[..text.floor_char_boundary(PAYLOAD_LIMIT)]));
        let truncated = whole.max(text.len()) > PAYLOAD_LIMIT;
        text.truncate(text.floor_char_boundary(PAYLOAD_LIMIT));
        Self { payload: Some(text), truncated, ..self }
    }
}

impl Store {
    /// A session's ended turns, oldest first.
    pub async fn replay(
        &self,
        scope: &str,
        id: &SessionId,
    ) -> Result<Vec<TranscribedTurn>, StoreError> {
        let mut batch = Batch::default();
        let turns = batch.add(self.key("replay", &digest(&[scope, id.as_str()])), Op::List);
        let replies = self.run(batch).await?;
        let mut turns: Vec<TranscribedTurn> =
            replies.list(turns).iter().filter_map(|item| decode(item)).collect();
        // A write that was in doubt is made again.
        turns.sort_by_key(|each| (each.turn.started_at, each.turn.turn));
        turns.dedup_by(|later, earlier| later.turn == earlier.turn);
        Ok(turns)
    }

    pub(super) fn keep_transcript(
        &self,
        batch: &mut Batch,
        scope: &str,
        id: &SessionId,
        turn: Turn,
        replay: Transcript,
    ) {
        let session = digest(&[scope, id.as_str()]);
        let item = encode(&TranscribedTurn { turn, replay });
        let member = encode(&Indexed { scope, session_id: id.as_str() });
        let (key, life) = (self.key("replay", &session), self.0.settings.keep.replay);
        if life.is_zero() {
            return;
        }
        batch.add(&key, self.keep_replay(item, KEPT_TURNS));
        batch.when([(key, Test::Present)], |batch| {
            let rank = Op::Rank { member, score: now_ms(), keep: INDEXED_SESSIONS, life };
            batch.add(self.key("replay", "index"), rank)
        });
    }
}

/// The parser's own depth limit bounds this recursion.
fn mask_fields(json: &mut Value, names: &[String]) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(|item| mask_fields(item, names)),
        Value::Object(fields) => {
            for (name, value) in fields {
                if names.iter().any(|masked| masked.eq_ignore_ascii_case(name)) {
                    *value = MASK.into();
                } else {
                    mask_fields(value, names);
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_masked_in_headers_and_queries() {
        let names = ["authorization", "x-api-key", "set-cookie", "agent-reach-signature", "accept"];
        let headers = names.map(|name| (name.parse().unwrap(), "hush".parse().unwrap()));
        let request = Message::new(&headers.into_iter().collect());
        let replay = Transcript::new(&http::Method::GET, "/a?Access_Token=hush&page=2", request);
        assert_eq!(replay.target, "/a?Access_Token=***&page=2");
        let shown = replay.request.headers.iter().filter(|(_, value)| value == "hush");
        assert_eq!(shown.map(|(name, _)| name.as_str()).collect::<Vec<_>>(), ["accept"]);
    }

    #[test]
    fn an_idempotency_key_is_no_credential() {
        let replay =
            Transcript::new(&http::Method::GET, "/?Idempotency-Key=7&key=8", <_>::default());
        assert_eq!(replay.target, "/?Idempotency-Key=7&key=***");
    }

    #[test]
    fn fields_are_masked_at_any_depth_and_what_cannot_be_masked_is_not_kept() {
        let keep = |body: &str| Message::default().with_payload(body.as_bytes(), &["card".into()]);
        let kept = keep(r#"{"a":[{"Card":{"number":1}}]}"#).payload;
        assert_eq!(kept.unwrap(), r#"{"a":[{"Card":"***"}]}"#);
        assert_eq!(keep("card=1234").payload, None);
    }

    #[test]
    fn a_long_payload_is_cut_between_characters() {
        let kept = Message::default().with_payload("語".repeat(PAYLOAD_LIMIT).as_bytes(), &[]);
        assert!(kept.truncated);
        assert_eq!(kept.payload.unwrap(), "語".repeat(PAYLOAD_LIMIT / 3));
    }
}
