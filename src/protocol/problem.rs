//! The one error type that reaches the wire. It knows its status and whether the agent got the call.

use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};

macro_rules! codes {
    ($($variant:ident $name:literal $status:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Code {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn status(self) -> StatusCode {
                let status = match self { $(Self::$variant => $status,)* };
                StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
            }
        }
    };
}

codes! {
    BadRequest "bad_request" 400,
    MessageExpired "message_expired" 400,
    IdempotencyKeyRequired "idempotency_key_required" 400,
    SignatureInvalid "signature_invalid" 401,
    TokenInvalid "token_invalid" 401,
    Forbidden "forbidden" 403,
    DelegationInvalid "delegation_invalid" 403,
    AgentNotFound "agent_not_found" 404,
    CapabilityNotFound "capability_not_found" 404,
    NotFound "not_found" 404,
    IntentNotSupported "intent_not_supported" 405,
    AlreadyExecuted "already_executed" 409,
    OutcomeUnknown "outcome_unknown" 409,
    MessageIdReused "message_id_reused" 409,
    PlanRequired "plan_required" 409,
    ContextLocked "context_locked" 409,
    AmbiguousCapability "ambiguous_capability" 409,
    ParentCancelled "parent_cancelled" 409,
    ContextStopped "context_stopped" 409,
    TooLarge "too_large" 413,
    SchemaViolation "schema_violation" 422,
    RateLimited "rate_limited" 429,
    QuotaExceeded "quota_exceeded" 429,
    AgentFailed "agent_failed" 502,
    Unavailable "unavailable" 503,
    Overloaded "overloaded" 503,
    StoreUnavailable "store_unavailable" 503,
    Timeout "timeout" 504,
    ChainLimit "chain_limit" 508,
}

/// Whether the called agent received the call. The greatest of several attempts describes them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Delivered {
    No,
    Unknown,
    Yes,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{}: {detail}", code.as_str())]
pub struct Problem {
    pub code: Code,
    pub status: u16,
    /// Names the cause and the remedy.
    pub detail: String,
    pub delivered: Delivered,
    /// Whole seconds; also sent as `Retry-After`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
}

impl Problem {
    /// The agent may have got the call. That is the default, since nothing resends such a write.
    pub fn new(code: Code, detail: impl Into<String>) -> Self {
        let status = code.status().as_u16();
        Self {
            code,
            status,
            detail: detail.into(),
            delivered: Delivered::Unknown,
            retry_after: None,
        }
    }

    /// The agent provably did not get the call, so it may be sent again.
    pub fn refusal(code: Code, detail: impl Into<String>) -> Self {
        Self::new(code, detail).with_delivered(Delivered::No)
    }

    pub fn with_delivered(self, delivered: Delivered) -> Self {
        Self { delivered, ..self }
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status: status.as_u16(), ..self }
    }

    pub fn with_retry_after(self, wait: Duration) -> Self {
        let seconds = wait.as_secs() + u64::from(wait.subsec_nanos() > 0);
        Self { retry_after: Some(seconds.max(1)), ..self }
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(self.code.status())
    }
}

/// Quotes text from outside for a message: escaped, and cut short so that it cannot flood one.
pub fn excerpt(text: &str) -> String {
    const LONGEST: usize = 100;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
