//! Which tool, if any, a request to an MCP endpoint calls. Policy rests on this answer, so a body
//! that two JSON parsers could read differently is refused rather than guessed at.

use std::collections::HashSet;

use http::{HeaderMap, header};
use serde::de::{Deserializer, Error, SeqAccess, Visitor};

use crate::{
    adapters::json::Object,
    protocol::{Code, Problem, excerpt},
};

pub const TOOL_CALL: &str = "tools/call";

#[derive(Debug, PartialEq, Eq)]
pub enum Message {
    ToolCall(String),
    /// Anything else: a handshake, a listing, a notification, no body at all.
    Other,
}

/// `body` is `None` when it is streamed, and so cannot be read before the agent gets it.
pub fn judge(fields: &HeaderMap, body: Option<&[u8]>) -> Result<Message, Problem> {
    let Some(body) = body else {
        let detail = "an MCP request is read whole before it is allowed, and this one is streamed: \
                      send a body within limits.buffered_body, with no upgrade";
        return Err(Problem::refusal(Code::TooLarge, detail));
    };
    if body.is_empty() {
        return Ok(Message::Other);
    }
    let message = check_encoding(fields).and_then(|()| read(fields, body));
    message.map_err(|why| Problem::refusal(Code::BadRequest, format!("bad MCP request: {why}")))
}

fn check_encoding(fields: &HeaderMap) -> Result<(), String> {
    let values = |name| {
        let text =
            |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).to_lowercase();
        fields.get_all(name).into_iter().map(text)
    };
    if let Some(coding) = values(header::CONTENT_ENCODING).find(|coding| coding != "identity") {
        return Err(format!("its body is encoded as {}: send it plain", excerpt(&coding)));
    }
    let is_plain_json = |kind: &str| {
        let kind = kind.replace([' ', '\t', '"'], "");
        let parameters = kind.strip_prefix("application/json");
        matches!(parameters, Some("" | ";" | ";charset=utf-8" | ";charset=utf8"))
    };
    match values(header::CONTENT_TYPE).find(|kind| !is_plain_json(kind)) {
        Some(kind) => {
            Err(format!("its type is {}: send application/json in UTF-8", excerpt(&kind)))
        }
        None => Ok(()),
    }
}

fn read(fields: &HeaderMap, body: &[u8]) -> Result<Message, String> {
    let unreadable = |error| format!("send one JSON-RPC message ({error})");
    if body.trim_ascii_start().starts_with(b"[") {
        let mut json = serde_json::Deserializer::from_slice(body);
        json.deserialize_seq(Batch(fields)).and_then(|()| json.end()).map_err(unreadable)?;
        return Ok(Message::Other);
    }
    read_one(fields, &Object::parse(body).map_err(unreadable)?)
}

fn read_one(fields: &HeaderMap, message: &Object<'_>) -> Result<Message, String> {
    check_keys(message, &["method", "params"])?;
    if message.raw("method").is_none() {
        check_mirror(fields, "mcp-method", "")?;
        return Ok(Message::Other);
    }
    let method: String = message.get("method").ok_or("its method is not a string")?;
    check_mirror(fields, "mcp-method", &method)?;
    if method != TOOL_CALL {
        if fold(&method) == fold(TOOL_CALL) {
            return Err(format!("write the method {} as {TOOL_CALL}", excerpt(&method)));
        }
        return Ok(Message::Other);
    }
    let params: Object<'_> = message.get("params").ok_or("a tool call needs a params object")?;
    check_keys(&params, &["name", "arguments"])?;
    let name: String = params.get("name").ok_or("a tool call needs a string in params.name")?;
    check_mirror(fields, "mcp-name", &name)?;
    Ok(Message::ToolCall(name))
}

/// Parsers differ on which of two equal keys counts, and on which keys are equal.
fn check_keys(object: &Object<'_>, deciding: &[&str]) -> Result<(), String> {
    let mut seen = HashSet::new();
    for key in object.keys() {
        let folded = fold(key);
        if folded != key && deciding.contains(&folded.as_str()) {
            return Err(format!("write the key {} as {folded:?}", excerpt(key)));
        }
        if !seen.insert(folded) {
            return Err(format!("the key {} is there twice: send it once", excerpt(key)));
        }
    }
    Ok(())
}

/// A name as the laxest parser sees it. Go's ignores letter case, Unicode's included, and can
/// ignore `_` and `-`; C's stop at a NUL.
fn fold(name: &str) -> String {
    let name = name.split('\0').next().unwrap_or_default();
    name.to_uppercase().to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// The 2026 revision repeats parts of the body in headers, and a server may route by either.
fn check_mirror(fields: &HeaderMap, name: &str, expected: &str) -> Result<(), String> {
    let encoded = || super::tools::header_text(expected);
    match fields.get_all(name).iter().find(|value| *value != expected && **value != encoded()) {
        Some(_) => Err(format!("header {name} differs from the body's {}", excerpt(expected))),
        None => Ok(()),
    }
}

/// A call is one capability with one answer, so tool calls come alone. Other messages may share a
/// batch, as the 2025-03-26 revision allows.
struct Batch<'h>(&'h HeaderMap);

impl<'j> Visitor<'j> for Batch<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a batch")
    }

    fn visit_seq<A: SeqAccess<'j>>(self, mut batch: A) -> Result<(), A::Error> {
        while let Some(message) = batch.next_element::<Object<'j>>()? {
            if read_one(self.0, &message).map_err(A::Error::custom)? != Message::Other {
                return Err(A::Error::custom("a batch may not hold a tool call"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    const CALL: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"wipe"}}"#;

    fn judged(body: &str) -> Result<Message, Problem> {
        judge(&HeaderMap::new(), Some(body.as_bytes()))
    }

    #[test]
    fn escapes_hide_nothing() {
        let body = r#" {"\u006dethod":"tools\/call","params":{"n\u0061me":"w\u0069pe"}} "#;
        assert_eq!(judged(body), Ok(Message::ToolCall("wipe".into())));
    }

    #[test]
    fn messages_that_call_no_tool_pass() {
        for body in
            ["", r#"{"id":1,"result":{}}"#, r#"[{"method":"ping"},{"method":"tools/list"}]"#]
        {
            assert_eq!(judged(body), Ok(Message::Other), "{body}");
        }
    }

    #[test]
    fn a_body_with_two_readings_is_refused() {
        for body in [
            format!(r#"[{{"method":"ping"}},{CALL}]"#),
            format!("[[{CALL}]]"),
            format!(r#"{{"method":"ping"}}{CALL}"#),
            format!("[]{CALL}"),
            format!("\u{feff}{CALL}"),
            CALL.replace(r#""id":1"#, r#""method":"ping""#),
            CALL.replace(r#""id":1"#, r#""paramſ":{"name":"add"}"#),
            CALL.replace(r#""name""#, r#""name":"add","name""#),
            CALL.replace(r#""name""#, r#""name":"add","Name""#),
            CALL.replace(r#""name""#, r#""name":"add","name\u0000x""#),
            CALL.replace("method", "METHOD"),
            CALL.replace("tools/call", "Tools/Call "),
            CALL.replace(r#""tools/call""#, r#"["tools/call"]"#),
            CALL.replace(r#"{"name":"wipe"}"#, r#"["wipe"]"#),
        ] {
            assert_eq!(
                judged(&body).map_err(|problem| problem.code),
                Err(Code::BadRequest),
                "{body}"
            );
        }
    }

    #[test]
    fn headers_that_change_the_reading_are_refused() {
        let with = |name: &str, value: &str| {
            let fields = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            judge(&fields, Some(CALL.as_bytes()))
        };
        assert!(with("content-type", "Application/JSON; charset=\"UTF-8\"").is_ok());
        assert!(with("mcp-name", "wipe").is_ok());
        for (name, value) in [
            ("content-type", "application/json; charset=utf-7"),
            ("content-type", "application/x-www-form-urlencoded"),
            ("content-encoding", "gzip"),
            ("mcp-method", "ping"),
            ("mcp-name", "add"),
        ] {
            assert!(with(name, value).is_err(), "{name}: {value}");
        }
        assert_eq!(judge(&HeaderMap::new(), None).unwrap_err().code, Code::TooLarge);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_accepted_body_calls_what_an_ordinary_parser_sees(members in prop::collection::vec(
            r#""[mM]ethod":"(ping|tools/call)"|"params":\{"name":"[ab]"(,"[nN]ame":"c")?\}|"id":1"#, 0..4,
        )) {
            let body = format!("{{{}}}", members.join(","));
            let seen: Value = serde_json::from_str(&body.to_lowercase()).unwrap();
            match judged(&body) {
                Ok(Message::ToolCall(name)) => prop_assert_eq!(&seen["params"]["name"], &name),
                Ok(Message::Other) => prop_assert_ne!(&seen["method"], TOOL_CALL),
                Err(problem) => prop_assert_eq!(problem.code, Code::BadRequest),
            }
        }
    }
}
