//! The sidecar's errors as gRPC statuses, since a gRPC client reads no problem document.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tonic::Code as Status;

use crate::protocol::{Code, Delivered, Problem};

/// What `grpc-message` may not hold as it is.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// Makes a problem response a trailers-only one: status 200, no body, and the outcome among the
/// headers. Any other response stays as it is.
pub fn translate<B: From<Bytes>>(response: &mut Response<B>) {
    let Some(problem) = response.extensions().get::<Problem>().cloned() else { return };
    *response.status_mut() = StatusCode::OK;
    *response.body_mut() = Bytes::new().into();
    let fields = response.headers_mut();
    fields.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    fields.insert("grpc-status", (status(&problem) as i32).into());
    let message = utf8_percent_encode(&problem.to_string(), ESCAPED).to_string();
    if let Ok(message) = HeaderValue::try_from(message) {
        fields.insert("grpc-message", message);
    }
    if let Some(seconds) = problem.retry_after {
        fields.insert("grpc-retry-pushback-ms", seconds.saturating_mul(1000).into());
    }
}

/// The status as `google.rpc.Code` spells it, such as `NOT_FOUND`.
pub fn status_name(problem: &Problem) -> String {
    let word_by_word = |name: String, (index, letter): (usize, char)| {
        let gap = if index > 0 && letter.is_ascii_uppercase() { "_" } else { "" };
        format!("{name}{gap}{}", letter.to_ascii_uppercase())
    };
    format!("{:?}", status(problem)).char_indices().fold(String::new(), word_by_word)
}

fn status(problem: &Problem) -> Status {
    match problem.code {
        Code::BadRequest
        | Code::IdempotencyKeyRequired
        | Code::SchemaViolation
        | Code::AmbiguousCapability => Status::InvalidArgument,
        Code::SignatureInvalid | Code::TokenInvalid => Status::Unauthenticated,
        Code::Forbidden | Code::DelegationInvalid => Status::PermissionDenied,
        Code::AgentNotFound | Code::NotFound => Status::NotFound,
        Code::CapabilityNotFound | Code::IntentNotSupported => Status::Unimplemented,
        Code::AlreadyExecuted | Code::MessageIdReused => Status::AlreadyExists,
        Code::PlanRequired | Code::ChainLimit => Status::FailedPrecondition,
        Code::ContextLocked => Status::Aborted,
        Code::ParentCancelled | Code::ContextStopped => Status::Cancelled,
        Code::TooLarge | Code::RateLimited | Code::QuotaExceeded => Status::ResourceExhausted,
        Code::Timeout | Code::MessageExpired => Status::DeadlineExceeded,
        Code::OutcomeUnknown => Status::Unknown,
        // Clients retry UNAVAILABLE, so it is kept for calls that the agent never saw.
        Code::AgentFailed | Code::Unavailable | Code::Overloaded | Code::StoreUnavailable => {
            match problem.delivered {
                Delivered::No => Status::Unavailable,
                Delivered::Unknown | Delivered::Yes => Status::Unknown,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(problem: Problem) -> tonic::Status {
        let mut response = problem.into_response::<Bytes>();
        translate(&mut response);
        tonic::Status::from_header_map(response.headers()).unwrap()
    }

    #[test]
    fn a_client_reads_the_detail_as_it_was_written() {
        let status = read(Problem::refusal(Code::Forbidden, "100% of\r\n\"café\""));
        assert_eq!(status.code(), Status::PermissionDenied);
        assert_eq!(status.message(), "forbidden: 100% of\r\n\"café\"");
    }

    #[test]
    fn a_call_that_may_have_run_never_invites_a_retry() {
        assert_eq!(read(Problem::refusal(Code::Unavailable, "")).code(), Status::Unavailable);
        for code in Code::ALL {
            let status = read(Problem::new(*code, ""));
            assert!(!matches!(status.code(), Status::Ok | Status::Unavailable), "{code:?}");
        }
    }
}
