//! What two sidecars say to steer a call away from a paused, busy or failing instance. A caller
//! says these things only to an instance whose record has `hands_back`.

use http::{HeaderMap, HeaderValue};

use super::{RoutePath, headers};

/// A GET here waits for a slot of the signed capability, and is answered with `Agent-Reach-Slot`.
/// The slot is held while the answer's body is open. The query is the number of instances asked.
pub const SLOT_PATH: &str = "/.agent-reach/slot";

/// A GET here is answered if the agent stalls. The caller keeps the answer's body open for as long
/// as a second send is under way.
pub const STALL_PATH: &str = "/.agent-reach/stall";

/// The most instances at which one call waits.
pub const WIDEST_SPREAD: u8 = 10;

pub fn is_question(path: &RoutePath) -> bool {
    matches!(path.as_str(), SLOT_PATH | STALL_PATH)
}

/// `Agent-Reach-Hand-Back`: the caller has another instance that serves, and would rather have the
/// call back than let it wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandBack {
    /// If the agent is slow to show that it runs, or has no free slot.
    Readily,
    /// Only if the agent has stalled.
    IfStalled,
}

/// `Agent-Reach-Handed-Back`, on an `unavailable` that was not delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandedBack {
    Paused,
    Busy,
    Ejected,
}

impl HandBack {
    pub fn header(self) -> HeaderValue {
        match self {
            Self::Readily => const { HeaderValue::from_static("readily") },
            Self::IfStalled => const { HeaderValue::from_static("if-stalled") },
        }
    }

    pub fn read(value: &HeaderValue) -> Option<Self> {
        [Self::Readily, Self::IfStalled].into_iter().find(|each| each.header() == value)
    }
}

impl HandedBack {
    pub const ALL: [Self; 3] = [Self::Paused, Self::Busy, Self::Ejected];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Paused => "paused",
            Self::Busy => "busy",
            Self::Ejected => "ejected",
        }
    }

    pub fn of(fields: &HeaderMap) -> Option<Self> {
        let value = fields.get(headers::HANDED_BACK)?;
        Self::ALL.into_iter().find(|each| value == each.as_str())
    }
}
