//! `Agent-Reach-Claims`: the claims of a token that a gateway has checked, as one JSON object.

use std::fmt::Write;

use http::HeaderValue;
use serde_json::{Map, Value};

use super::{Code, Problem, ids::ascii};

/// In a request's extensions, where no caller can put it: the claims that the call is made with.
#[derive(Clone)]
pub struct Vouched(pub HeaderValue);

impl Vouched {
    /// Escapes all but printable ASCII, since servers disagree on how to read other header bytes.
    pub fn new(claims: &Map<String, Value>) -> Self {
        let mut text = String::new();
        for unit in serde_json::to_string(claims).unwrap_or_default().encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ b' '..=b'~') => text.push(byte.into()),
                _ => drop(write!(text, "\\u{unit:04x}")),
            }
        }
        Self(ascii(text.as_bytes()))
    }

    /// The claims in a header, which must say whose they are.
    pub fn read(header: &HeaderValue) -> Result<Map<String, Value>, Problem> {
        let claims = serde_json::from_slice(header.as_bytes()).ok();
        claims.filter(|claims| subject(claims).is_some()).ok_or_else(|| {
            let detail = "Agent-Reach-Claims must be a JSON object with iss and sub: call through `reach gateway`";
            Problem::refusal(Code::BadRequest, detail)
        })
    }
}

/// `iss` and `sub`. A subject is unique only within its issuer.
pub fn subject(claims: &Map<String, Value>) -> Option<[&str; 2]> {
    let text = |name| claims.get(name)?.as_str().filter(|text| !text.is_empty());
    Some([text("iss")?, text("sub")?])
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_survives_the_header(name in "(?s)x.*", sub in "(?s).+") {
            let claims = serde_json::json!({"iss": "i", "sub": sub, name: ["\u{7f}\r\n😀"]});
            let Vouched(header) = Vouched::new(claims.as_object().unwrap());
            assert!(header.to_str().is_ok());
            assert_eq!(Value::Object(Vouched::read(&header).unwrap()), claims);
        }
    }

    #[test]
    fn claims_without_a_subject_are_refused() {
        for text in ["", "[]", "{}", r#"{"iss":"i","sub":""}"#, r#"{"iss":["i"],"sub":"s"}"#] {
            assert!(Vouched::read(&HeaderValue::from_static(text)).is_err(), "{text}");
        }
    }
}
