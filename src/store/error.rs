//! Why the store could not be used, and whether it may have acted all the same.

use std::time::Duration;

use crate::protocol::{Code, Problem};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct StoreError {
    pub(super) reason: String,
    /// The batch left this process, so it may have run, or may yet.
    pub(super) in_doubt: bool,
}

impl StoreError {
    pub(super) fn unsent(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), in_doubt: false }
    }

    pub(super) fn in_doubt(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), in_doubt: true }
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        let detail = format!(
            "this needs the store, which is unavailable ({error}): send the same request again"
        );
        Problem::refusal(Code::StoreUnavailable, detail).with_retry_after(Duration::from_secs(1))
    }
}
