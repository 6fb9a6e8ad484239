//! How long a call may wait for its answer's headers.

use std::time::Duration;

use http::HeaderMap;

use super::{Code, Delivered, Problem, excerpt, headers};

pub const DEFAULT: Duration = Duration::from_secs(60);

/// For long-running and async calls, and the most that a caller may ask for.
pub const LONGEST: Duration = Duration::from_secs(15 * 60);

/// Reads `Agent-Reach-Timeout-Ms`.
pub fn requested(fields: &HeaderMap) -> Result<Option<Duration>, Problem> {
    let Some(value) = fields.get(headers::TIMEOUT_MS) else { return Ok(None) };
    let text = String::from_utf8_lossy(value.as_bytes());
    match text.parse().map(Duration::from_millis) {
        Ok(timeout) if !timeout.is_zero() && timeout <= LONGEST => Ok(Some(timeout)),
        _ => Err(Problem::refusal(
            Code::BadRequest,
            format!(
                "Agent-Reach-Timeout-Ms is {}: give 1 to {} milliseconds",
                excerpt(&text),
                LONGEST.as_millis()
            ),
        )),
    }
}

pub fn exceeded(timeout: Duration, delivered: Delivered) -> Problem {
    let detail = format!(
        "no answer within {} ms: allow more with Agent-Reach-Timeout-Ms, or mark the capability long_running",
        timeout.as_millis()
    );
    Problem::new(Code::Timeout, detail).with_delivered(delivered)
}
