//! What both sidecars must agree on about keyed calls, async calls and lookups in the store.

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, uri::PathAndQuery};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::{AgentName, Code, Intent, MessageId, Problem, RoutePath, excerpt, headers};

/// Paths that the called sidecar answers from its store. The signed session and message id headers
/// say what is looked up, so an id needs no escaping.
pub const SESSION_PATH: &str = "/.agent-reach/session";
pub const REPLAY_PATH: &str = "/.agent-reach/replay";
pub const CALL_PATH: &str = "/.agent-reach/call";

/// More that can be asked of calls. They are queries on that path, which an older sidecar also
/// keeps from its agent.
pub const LIST_RUNNING: &str = "/.agent-reach/call?list=running";
pub const LIST_UNKNOWN: &str = "/.agent-reach/call?list=unknown";
pub const SETTLE_RAN: &str = "/.agent-reach/call?ran=true";
pub const SETTLE_NOT_RUN: &str = "/.agent-reach/call?ran=false";

/// Asks which replica owns the task or conversation whose digest is the query.
pub const OWNER_PATH: &str = "/.well-known/agent-reach/a2a-owner";

/// Where the calling agent polls.
pub const CALLS_ROUTE: &str = "/v1/calls/";

/// The `Agent-Reach-Call-State` of a 202 whose `Location` is on that route.
pub const RUNNING: HeaderValue = HeaderValue::from_static("running");

const PREFER: HeaderName = HeaderName::from_static("prefer");
const RESPOND_ASYNC: &str = "respond-async";

/// A callback's path is stored for an hour, for each of many calls.
const LONGEST_CALLBACK: usize = 2048;

/// What cannot stand in one segment of a path, or in a query's value.
pub const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// The answer at [`OWNER_PATH`].
#[derive(Serialize, Deserialize)]
pub struct Owner {
    pub instance: Option<String>,
    /// Whether the answer speaks for every replica.
    pub shared: bool,
}

/// The answer to a listing. Its calls stay JSON, so that a newer sidecar's fields are passed on.
#[derive(Default, Serialize, Deserialize)]
pub struct CallList {
    pub calls: Vec<serde_json::Value>,
    pub truncated: bool,
}

/// The target that lists the calls which `query` asks for.
pub fn list_target(query: &str) -> Result<&'static str, Problem> {
    match query {
        "state=running" => Ok(LIST_RUNNING),
        "state=unknown" => Ok(LIST_UNKNOWN),
        other => {
            let detail =
                format!("unknown filter {}: use state=unknown or state=running", excerpt(other));
            Err(Problem::refusal(Code::BadRequest, detail))
        }
    }
}

/// Whether the called sidecar records the message id before delivery.
pub fn records_id(intent: Option<Intent>, message: &MessageId, fields: &HeaderMap) -> bool {
    intent.is_some_and(Intent::has_side_effect) || !message.is_generated() || is_deferred(fields)
}

/// Whether the result is to be polled for, or posted to the caller.
pub fn is_deferred(fields: &HeaderMap) -> bool {
    prefers_async(fields) || fields.contains_key(headers::CALLBACK)
}

/// The IETF's draft of `Idempotency-Key` writes its value in quotes.
pub fn unquoted(id: &str) -> &str {
    let inner = id.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.filter(|inner| !inner.is_empty()).unwrap_or(id)
}

pub fn is_lookup(path: &RoutePath) -> bool {
    matches!(path.as_str(), SESSION_PATH | REPLAY_PATH | CALL_PATH | OWNER_PATH)
}

pub fn prefers_async(fields: &HeaderMap) -> bool {
    preferences(fields).any(is_async)
}

/// Takes `respond-async` out, so that the agent does not act on it too. Other preferences stay.
pub fn take_async_preference(fields: &mut HeaderMap) -> bool {
    if !prefers_async(fields) {
        return false;
    }
    let others: Vec<_> = preferences(fields).filter(|item| !is_async(item)).collect();
    match HeaderValue::try_from(others.join(", ")).ok().filter(|rest| !rest.is_empty()) {
        Some(rest) => fields.insert(PREFER, rest),
        None => fields.remove(PREFER),
    };
    true
}

/// The path and query that `Agent-Reach-Callback` names.
pub fn callback_target(fields: &HeaderMap) -> Result<Option<&str>, Problem> {
    let Some(value) = fields.get(headers::CALLBACK) else { return Ok(None) };
    let is_path = |text: &&str| {
        let sound = |to: PathAndQuery| to == *text && RoutePath::parse(to.path()).is_ok();
        text.starts_with('/')
            && !text.starts_with("//")
            && text.len() <= LONGEST_CALLBACK
            && text.parse().is_ok_and(sound)
    };
    value.to_str().ok().filter(is_path).map(Some).ok_or_else(|| {
        let detail = format!(
            "Agent-Reach-Callback is {}: give a path of the calling agent, such as /done, of up to {LONGEST_CALLBACK} characters and never a URL",
            excerpt(&String::from_utf8_lossy(value.as_bytes()))
        );
        Problem::refusal(Code::BadRequest, detail)
    })
}

/// Whether an agent that answers a callback with `status` wants it again.
pub fn asks_to_repeat(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500..)
}

/// The route on which the caller finds the result of its call to `agent`.
pub fn location(agent: &AgentName, message: &MessageId) -> String {
    format!("{CALLS_ROUTE}{}/{}", agent.route(), utf8_percent_encode(message.as_str(), ESCAPED))
}

fn preferences(fields: &HeaderMap) -> impl Iterator<Item = &str> {
    let lists = fields.get_all(PREFER).into_iter().filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

/// RFC 7240 lets any preference have parameters.
fn is_async(preference: &str) -> bool {
    let name = preference.split([';', '=']).next().unwrap_or_default();
    name.trim().eq_ignore_ascii_case(RESPOND_ASYNC)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(name: HeaderName, value: &str) -> HeaderMap {
        HeaderMap::from_iter([(name, value.parse().unwrap())])
    }

    #[test]
    fn only_the_async_preference_is_taken() {
        let mut fields = one(PREFER, "wait=5 , Respond-Async; x=1");
        fields.append(PREFER, "return=minimal".parse().unwrap());
        assert!(take_async_preference(&mut fields));
        assert_eq!(fields, one(PREFER, "wait=5, return=minimal"));
        assert!(!take_async_preference(&mut fields));
    }

    #[test]
    fn a_callback_is_a_plain_path() {
        let is_taken = |text| callback_target(&one(headers::CALLBACK, text)).is_ok();
        assert!(is_taken("/") && is_taken("/done/a%20b?job=7"));
        for text in ["", "done", "http://a.test/", "//a.test/", "/a/../b", "/a b", "/a#b", "*"] {
            assert!(!is_taken(text), "{text}");
        }
    }
}
