//! Rego's `input.arguments`. They are parsed only for a policy that names them.

use bytes::Bytes;
use http::{HeaderMap, header};
use serde_json::{Value, json};

use super::JsonReader;
use crate::protocol::{Code, Problem, headers};

/// A call's arguments, unread.
pub struct Arguments<'a> {
    /// `None` if the body is streamed.
    pub text: Option<Bytes>,
    /// They are part of a message, and not the whole body.
    pub is_part: bool,
    pub fields: &'a HeaderMap,
    pub reader: &'a JsonReader,
}

impl Arguments<'_> {
    /// `None` for a body that is plainly not JSON. One that the agent might read as JSON, though
    /// the sidecar cannot, is refused: a rule that denies by an argument would never see it.
    pub(super) async fn read(&self) -> Result<Option<Value>, Problem> {
        let kind = headers::media_type(self.fields);
        let may_be_json = (kind.is_empty()
            || kind.contains("json")
            || self.fields.contains_key(header::CONTENT_ENCODING))
            && !headers::is_grpc(self.fields);
        match &self.text {
            Some(text) if text.is_empty() => Ok(self.is_part.then(|| json!({}))),
            Some(text) if self.is_part || may_be_json || begins_as_json(text) => {
                self.reader.judge(text, |parsed| parsed).await.map(Some)
            }
            None if may_be_json && !self.fields.contains_key(headers::UPGRADE) => {
                let detail =
                    "the policy reads this body, so it must fit limits.buffered_body: send less";
                Err(Problem::refusal(Code::TooLarge, detail))
            }
            _ => Ok(None),
        }
    }
}

/// In UTF-8, UTF-16 or UTF-32, with or without a byte order mark.
fn begins_as_json(text: &[u8]) -> bool {
    let is_padding = |byte: &u8| {
        byte.is_ascii_whitespace() || matches!(byte, 0 | 0xef | 0xbb | 0xbf | 0xfe | 0xff)
    };
    matches!(text.iter().find(|byte| !is_padding(byte)), Some(b'{' | b'['))
}

/// Whether a Rego module has `.arguments` or `"arguments"` outside its comments.
pub(super) fn are_named_in(module: &str) -> bool {
    let (mut code, mut closer, mut is_escaped) = (String::new(), None, false);
    for letter in module.chars() {
        match (closer, letter) {
            (None, '#') => closer = Some('\n'),
            (None, '"' | '`') => closer = Some(letter),
            (Some(end), _) if letter == end && !is_escaped => closer = None,
            _ => {}
        }
        is_escaped = closer == Some('"') && letter == '\\' && !is_escaped;
        code.extend((closer != Some('\n')).then_some(letter));
    }
    [".arguments", "\"arguments\"", "`arguments`"].iter().any(|name| code.contains(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Limits;

    #[test]
    fn a_comment_names_no_arguments_and_a_text_begins_no_comment() {
        for named in [
            "allow if input.arguments.n < 5",
            r##"x := "\"#"; y := input["arguments"]"##,
            "# \"\nx := `#\\`; import input.arguments as a",
        ] {
            assert!(are_named_in(named), "{named}");
        }
        assert!(!are_named_in("# not input.arguments\nreason := \"bad arguments\""));
    }

    #[tokio::test]
    async fn what_an_agent_might_read_as_json_is_read_or_refused() {
        let reader = &JsonReader::new(&Limits::default());
        for (kind, text, expected) in [
            ("text/plain", Some(r#"{"n": 1}"#), Ok(Some(json!({"n": 1})))),
            ("text/plain", Some(r#"{"n": 1} x"#), Err(Code::SchemaViolation)),
            ("text/plain", Some("\0{\0}"), Err(Code::SchemaViolation)),
            ("application/json", Some(r#"{"n": 1, "n": 900}"#), Err(Code::SchemaViolation)),
            ("application/json", Some("\u{1f}gzip"), Err(Code::SchemaViolation)),
            ("application/json", None, Err(Code::TooLarge)),
            ("application/json", Some(""), Ok(None)),
            ("image/png", Some("PNG"), Ok(None)),
            ("application/grpc+json", None, Ok(None)),
        ] {
            let fields = &HeaderMap::from_iter([(header::CONTENT_TYPE, kind.parse().unwrap())]);
            let arguments =
                Arguments { text: text.map(Bytes::from), is_part: false, fields, reader };
            assert_eq!(arguments.read().await.map_err(|it| it.code), expected, "{kind} {text:?}");
        }
    }
}
