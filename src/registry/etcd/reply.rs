//! What etcd's replies may hold, and what its errors mean.

use etcd_client::{Error, ResponseHeader};
use tonic::Code;

use crate::registry::backend::Revision;

/// Keys in one reply: about 100 KiB of ordinary records, and 32 MiB of the largest.
pub const PAGE: i64 = 128;

/// A page of the largest values that etcd takes by default, where the client's own cap is 4 MiB.
pub const LARGEST_REPLY: usize = PAGE as usize * (2 << 20);

pub fn revision(header: Option<&ResponseHeader>) -> Revision {
    header.map_or(0, ResponseHeader::revision)
}

/// Whether a working member refused the request itself, so that another member would too.
pub fn is_refusal(error: &Error) -> bool {
    use Code::{OutOfRange, PermissionDenied, ResourceExhausted};
    matches!(error, Error::GRpcStatus(status)
        if matches!(status.code(), OutOfRange | PermissionDenied | ResourceExhausted))
}

/// The cause in a few words, and the remedy where one is known.
pub fn explain(error: &Error) -> String {
    let deepest = |error: &dyn std::error::Error| {
        let causes = std::iter::successors(error.source(), |cause| cause.source());
        causes.last().map(ToString::to_string)
    };
    let cause = match error {
        Error::GRpcStatus(status) => deepest(status).unwrap_or_else(|| status.message().to_owned()),
        Error::TransportError(error) => deepest(error).unwrap_or_else(|| error.to_string()),
        other => other.to_string(),
    };
    let remedies = [
        ("authentication failed", "check registry.user and its password"),
        ("user name is empty", "set registry.user, or a client certificate in registry.tls"),
        ("authentication is not enabled", "remove registry.user"),
        ("permission denied", "grant this etcd user the keys under /agent-reach/registry/"),
        ("invalid peer certificate", "check registry.tls.roots and the member's name"),
        ("received fatal alert", "check registry.tls.cert and registry.tls.key"),
    ];
    match remedies.iter().find(|(symptom, _)| cause.contains(symptom)) {
        Some((_, remedy)) => format!("{cause}; {remedy}"),
        None => cause,
    }
}
