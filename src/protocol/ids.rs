//! The values that name a call and its place in a conversation, each checked once at the edge.

use std::{cell::RefCell, fmt, str::FromStr};

use bytes::BytesMut;
use http::HeaderValue;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::{Uuid, Variant};

use super::{Code, Problem, excerpt};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[schemars(!try_from)]
pub enum Intent {
    Plan,
    Execute,
    Validate,
    Delegate,
}

impl Intent {
    pub const ALL: [Self; 4] = [Self::Plan, Self::Execute, Self::Validate, Self::Delegate];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Plan => "plan",
            Self::Execute => "execute",
            Self::Validate => "validate",
            Self::Delegate => "delegate",
        }
    }

    pub fn has_side_effect(self) -> bool {
        matches!(self, Self::Execute | Self::Delegate)
    }

    /// `plan, execute`, for headers and messages.
    pub fn list(intents: &[Self]) -> String {
        intents.iter().map(|intent| intent.as_str()).collect::<Vec<_>>().join(", ")
    }
}

impl FromStr for Intent {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let known = Self::ALL.into_iter().find(|intent| intent.as_str().eq_ignore_ascii_case(text));
        known.ok_or_else(|| {
            let detail =
                format!("unknown intent {}: use one of {}", excerpt(text), Self::list(&Self::ALL));
            Problem::refusal(Code::BadRequest, detail)
        })
    }
}

impl TryFrom<String> for Intent {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map_err(|problem: Problem| problem.detail)
    }
}

impl fmt::Display for Intent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A conversation. Spellings of one UUID are equal; `Display` gives the canonical one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ContextId(Uuid);

impl ContextId {
    pub fn generate() -> Self {
        Self::of_bytes(random())
    }

    /// Nobody can find the seed of an id that another chose.
    pub fn of_seed(seed: &HeaderValue) -> Self {
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, seed.as_bytes());
        Self::of_bytes(std::array::from_fn(|index| digest.as_ref()[index]))
    }

    pub fn of_bytes(bytes: [u8; 16]) -> Self {
        Self(uuid::Builder::from_random_bytes(bytes).into_uuid())
    }

    pub fn bytes(self) -> [u8; 16] {
        self.0.into_bytes()
    }

    pub fn header(self) -> HeaderValue {
        ascii(self.0.hyphenated().encode_lower(&mut Uuid::encode_buffer()).as_bytes())
    }
}

impl FromStr for ContextId {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        // The lengths leave out the braced and URN forms that the parser would also take.
        let id = Uuid::try_parse(text).ok().filter(|id| {
            matches!(text.len(), 32 | 36)
                && id.get_version_num() == 4
                && id.get_variant() == Variant::RFC4122
        });
        id.map(Self).ok_or_else(|| {
            let detail = format!(
                "context id {} is not a UUIDv4: send one, or leave it out and the sidecar makes one",
                excerpt(text)
            );
            Problem::refusal(Code::BadRequest, detail)
        })
    }
}

impl fmt::Display for ContextId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One logical message, the same on every resend: up to 256 printable ASCII characters.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MessageId(HeaderValue);

impl MessageId {
    pub fn generate() -> Self {
        Self(random_hex::<37>("auto_"))
    }

    /// A generated id cannot be resent by its caller, so it alone asks for no de-duplication.
    pub fn is_generated(&self) -> bool {
        self.0.as_bytes().starts_with(b"auto_")
    }

    pub fn from_header(value: HeaderValue) -> Result<Self, Problem> {
        let bytes = value.as_bytes();
        if (1..=256).contains(&bytes.len()) && bytes.iter().all(|b| (b' '..=b'~').contains(b)) {
            return Ok(Self(value));
        }
        Err(Self::refusal(&String::from_utf8_lossy(bytes)))
    }

    pub fn as_str(&self) -> &str {
        self.0.to_str().unwrap_or_default()
    }

    pub fn header(&self) -> HeaderValue {
        self.0.clone()
    }

    fn refusal(text: &str) -> Problem {
        let detail =
            format!("message id {} must be 1 to 256 printable ASCII characters", excerpt(text));
        Problem::refusal(Code::BadRequest, detail)
    }
}

impl FromStr for MessageId {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        Self::from_header(HeaderValue::from_str(text).map_err(|_| Self::refusal(text))?)
    }
}

/// A session of one pair of agents, or `new` to ask for one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SessionId(HeaderValue);

impl SessionId {
    /// The id that stands for `new`, from the hex digits of a digest.
    pub fn of_digest(digest: &str) -> Self {
        Self(ascii(format!("sess_{digest:.32}").as_bytes()))
    }

    pub fn asks_for_new(&self) -> bool {
        self.0.as_bytes().eq_ignore_ascii_case(b"new")
    }

    pub fn as_str(&self) -> &str {
        self.0.to_str().unwrap_or_default()
    }

    pub fn header(&self) -> HeaderValue {
        self.0.clone()
    }
}

impl FromStr for SessionId {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let allowed = |b: u8| b.is_ascii_alphanumeric() || b"-_.:".contains(&b);
        if (1..=128).contains(&text.len()) && text.bytes().all(allowed) && !text.starts_with('.') {
            return Ok(Self(ascii(text.as_bytes())));
        }
        let detail = format!(
            "session id {} must be `new`, or 1 to 128 letters, digits and -_.:, with no dot first",
            excerpt(text)
        );
        Err(Problem::refusal(Code::BadRequest, detail))
    }
}

/// A W3C trace id. `Display` gives its 32 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TraceId(pub [u8; 16]);

impl TraceId {
    pub fn generate() -> Self {
        Self(random())
    }

    /// Reads 32 hex digits, or a UUID.
    pub fn parse(text: &[u8]) -> Option<Self> {
        Uuid::try_parse_ascii(text).ok().filter(|id| !id.is_nil()).map(|id| Self(id.into_bytes()))
    }

    pub fn header(self) -> HeaderValue {
        let mut text = [0; 32];
        write_hex(&self.0, &mut text);
        ascii(&text)
    }
}

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Uuid::from_bytes(self.0).simple().fmt(f)
    }
}

/// Unpredictable bytes, drawn in blocks because each draw costs as much as a call's HMAC.
pub(super) fn random<const N: usize>() -> [u8; N] {
    const BLOCK: usize = 2048;
    thread_local!(static POOL: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
    POOL.with_borrow_mut(|pool| {
        if pool.len() < N {
            pool.resize(BLOCK, 0);
            aws_lc_rs::rand::fill(pool).expect("the system's random source works");
        }
        let mut bytes = [0; N];
        let rest = pool.len() - N;
        bytes.copy_from_slice(&pool[rest..]);
        pool.truncate(rest);
        bytes
    })
}

/// `prefix` and 32 random hex digits, `N` bytes in all.
fn random_hex<const N: usize>(prefix: &str) -> HeaderValue {
    let mut text = [0; N];
    text[..prefix.len()].copy_from_slice(prefix.as_bytes());
    write_hex(&random::<16>(), &mut text[prefix.len()..]);
    ascii(&text)
}

pub(super) fn write_hex(bytes: &[u8], text: &mut [u8]) {
    hex::encode_to_slice(bytes, text).expect("the buffer has two digits for each byte");
}

/// A call's values are cut from one block, which spares each an allocation, and another to share it.
pub(super) fn ascii(text: &[u8]) -> HeaderValue {
    /// A few calls' worth, since a value that lives long keeps its whole block.
    const BLOCK: usize = 1024;
    thread_local!(static ROOM: RefCell<BytesMut> = RefCell::new(BytesMut::with_capacity(BLOCK)));
    let bytes = ROOM.with_borrow_mut(|room| {
        room.extend_from_slice(text);
        room.split().freeze()
    });
    HeaderValue::from_maybe_shared(bytes).expect("printable ASCII is a valid header value")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_id_is_a_uuid_v4_in_any_spelling() {
        let id: ContextId = "3f2b8c1e-5a47-4d09-9b6e-0c8d7e41a2f5".parse().unwrap();
        assert_eq!("3F2B8C1E5A474D099B6E0C8D7E41A2F5".parse::<ContextId>().unwrap(), id);
        for bad in
            ["", "3f2b8c1e-5a47-1d09-9b6e-0c8d7e41a2f5", "{3f2b8c1e-5a47-4d09-9b6e-0c8d7e41a2f5}"]
        {
            assert!(bad.parse::<ContextId>().is_err(), "{bad}");
        }
    }

    #[test]
    fn generated_ids_are_valid_and_distinct_across_refills() {
        let ids: std::collections::HashSet<_> = (0..1000).map(|_| ContextId::generate()).collect();
        assert_eq!(ids.len(), 1000);
        assert!(
            ids.iter().all(|id| id.header().to_str().unwrap().parse::<ContextId>().unwrap() == *id)
        );
        assert!(MessageId::generate().as_str().parse::<MessageId>().unwrap().is_generated());
    }
}
