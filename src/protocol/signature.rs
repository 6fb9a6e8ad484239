//! Signing and verifying calls. The signed text is documented in `docs/protocol.md`.

use std::{fmt, io::Write};

use aws_lc_rs::{digest, hmac};
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use super::{
    Code, Problem, headers,
    ids::{ascii, write_hex},
};

/// The `Body-Hash` of a body that is not buffered, and so rests on TLS alone.
pub const STREAM: HeaderValue = HeaderValue::from_static("STREAM");

/// How far apart the signer's and the verifier's clocks may be, in seconds.
pub const MAX_SKEW: u64 = 300;

/// The headers that a signature covers, in order.
pub static SIGNED_HEADERS: [HeaderName; 9] = [
    headers::INTENT,
    headers::CONTEXT_ID,
    headers::MESSAGE_ID,
    headers::FROM,
    headers::TO,
    headers::CAPABILITY,
    headers::SESSION_ID,
    headers::CLAIMS,
    headers::BODY_HASH,
];

/// The parts of a request that are signed.
#[derive(Clone, Copy)]
pub struct Signed<'r> {
    pub method: &'r Method,
    /// Path and query, as the called agent sees them.
    pub target: &'r str,
    pub headers: &'r HeaderMap,
}

impl Signed<'_> {
    pub fn signing_string(&self, time: u64) -> Vec<u8> {
        let mut text = Vec::with_capacity(320 + self.target.len());
        // Writing to a vector cannot fail.
        let _ = write!(text, "agent-reach/1.3\n{time}");
        let values = headers::pick(self.headers, &SIGNED_HEADERS);
        let values = values.map(|value| value.map_or(&[][..], HeaderValue::as_bytes));
        for line in [self.method.as_str().as_bytes(), self.target.as_bytes()].iter().chain(&values)
        {
            text.push(b'\n');
            text.extend_from_slice(line);
        }
        text
    }
}

/// The mesh's keys. The first signs and all verify, which is how they rotate.
#[derive(Clone)]
pub struct KeyRing(Vec<Key>);

#[derive(Clone)]
struct Key {
    id: String,
    secret: hmac::Key,
}

impl KeyRing {
    /// Reads one key a line, trimmed. `None` if there is no key.
    pub fn parse(text: &str) -> Option<Self> {
        let key = |line: &str| Key {
            id: hex::encode(&digest::digest(&digest::SHA256, line.as_bytes()).as_ref()[..4]),
            secret: hmac::Key::new(hmac::HMAC_SHA256, line.as_bytes()),
        };
        let keys: Vec<Key> =
            text.lines().map(str::trim).filter(|line| !line.is_empty()).map(key).collect();
        (!keys.is_empty()).then_some(Self(keys))
    }

    /// Key ids, the signing key's first.
    pub fn ids(&self) -> Vec<String> {
        self.0.iter().map(|key| key.id.clone()).collect()
    }

    pub fn sign(&self, request: Signed<'_>, time: u64) -> HeaderValue {
        let key = &self.0[0];
        let mut mac = [0; 64];
        write_hex(hmac::sign(&key.secret, &request.signing_string(time)).as_ref(), &mut mac);
        let mut text = Vec::with_capacity(96);
        let _ = write!(text, "t={time},kid={},v1=", key.id);
        text.extend_from_slice(&mac);
        ascii(&text)
    }

    /// Checks the request's signature header and its time. A refusal never shows what was expected.
    pub fn verify(&self, request: Signed<'_>, now: u64) -> Result<(), Problem> {
        let header = request.headers.get(headers::SIGNATURE);
        let header = header.ok_or_else(|| {
            refusal("the call has no Agent-Reach-Signature: send it through a sidecar")
        })?;
        let Signature { time, key_id, mac } = header.to_str().ok().and_then(Signature::parse).ok_or_else(|| {
            refusal("Agent-Reach-Signature is malformed: it must be t=<unix seconds>,kid=<8 hex>,v1=<64 hex>")
        })?;
        let key = self.0.iter().find(|key| key.id.eq_ignore_ascii_case(key_id)).ok_or_else(|| {
            refusal(format!("the call was signed with the unknown key {key_id}: give both sidecars the same signing keys"))
        })?;
        hmac::verify(&key.secret, &request.signing_string(time), &mac).map_err(|_| {
            refusal("the signature does not match the request: a signed part changed after signing; compare with `reach debug-sign`")
        })?;
        let skew = now.abs_diff(time);
        if skew > MAX_SKEW {
            return Err(refusal(format!(
                "the signature's time is {skew} s from the receiver's clock, and the limit is {MAX_SKEW} s: check both clocks"
            )));
        }
        Ok(())
    }
}

impl fmt::Debug for KeyRing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KeyRing").field(&self.ids()).finish()
    }
}

/// The fields of an `Agent-Reach-Signature` header.
#[derive(Debug, PartialEq, Eq)]
pub struct Signature<'h> {
    pub time: u64,
    pub key_id: &'h str,
    pub mac: [u8; 32],
}

impl<'h> Signature<'h> {
    /// Unknown fields are skipped, so that a later scheme can travel beside `v1`.
    pub fn parse(header: &'h str) -> Option<Self> {
        let (mut time, mut key_id, mut digits) = (None, None, None);
        for field in header.split(',') {
            let (name, value) = field.trim_ascii().split_once('=')?;
            let slot = match name {
                "t" => &mut time,
                "kid" => &mut key_id,
                "v1" => &mut digits,
                _ => continue,
            };
            if slot.replace(value).is_some() {
                return None;
            }
        }
        let mut mac = [0; 32];
        hex::decode_to_slice(digits?, &mut mac).ok()?;
        let key_id =
            key_id.filter(|id| id.len() == 8 && id.bytes().all(|b| b.is_ascii_hexdigit()))?;
        Some(Self { time: time?.parse().ok()?, key_id, mac })
    }
}

/// The `Body-Hash` of a buffered body.
pub fn body_hash(body: &[u8]) -> HeaderValue {
    let mut text = [0; 64];
    write_hex(digest::digest(&digest::SHA256, body).as_ref(), &mut text);
    ascii(&text)
}

pub fn refusal(detail: impl Into<String>) -> Problem {
    Problem::refusal(Code::SignatureInvalid, detail)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    #[test]
    fn signatures_match_the_published_vectors() {
        let vectors: Vec<Value> =
            serde_json::from_str(include_str!("../../docs/signature-vectors.json")).unwrap();
        assert_eq!(vectors.len(), 4);
        for vector in vectors {
            let text = |name: &str| vector[name].as_str().unwrap();
            let pairs = vector["headers"].as_object().unwrap().iter();
            let mut headers: HeaderMap = pairs
                .map(|(name, value)| {
                    (name.parse().unwrap(), value.as_str().unwrap().parse().unwrap())
                })
                .collect();
            let hash = vector["body"].as_str().map_or(STREAM, |body| body_hash(body.as_bytes()));
            assert_eq!(headers[headers::BODY_HASH], hash);

            let (method, time) = (text("method").parse().unwrap(), vector["t"].as_u64().unwrap());
            let request = Signed { method: &method, target: text("target"), headers: &headers };
            assert_eq!(request.signing_string(time), text("signing_string").as_bytes());
            let signature = KeyRing::parse(text("key")).unwrap().sign(request, time);
            assert_eq!(signature, text("signature"));

            headers.insert(headers::SIGNATURE, signature);
            let request = Signed { method: &method, target: text("target"), headers: &headers };
            let rotated = KeyRing::parse(&format!("newer\r\n\r\n {} \r\n", text("key"))).unwrap();
            assert!(rotated.verify(request, time + MAX_SKEW).is_ok());
            assert!(
                rotated.verify(request, time - MAX_SKEW - 1).unwrap_err().detail.contains("clock")
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn changing_any_signed_header_breaks_the_signature(
            values in prop::array::uniform9("[!-~]{0,12}"), changed in 0..9usize, extra in "[!-~]{1,4}",
        ) {
            let keys = KeyRing::parse("key").unwrap();
            let mut headers: HeaderMap =
                SIGNED_HEADERS.iter().cloned().zip(values.iter().map(|value| value.parse().unwrap())).collect();
            fn request(headers: &HeaderMap) -> Signed<'_> {
                Signed { method: &Method::POST, target: "/a?b", headers }
            }
            let signature = keys.sign(request(&headers), 1);
            headers.insert(headers::SIGNATURE, signature);
            prop_assert!(keys.verify(request(&headers), 1).is_ok());
            headers.insert(&SIGNED_HEADERS[changed], format!("{}{extra}", values[changed]).parse().unwrap());
            prop_assert!(keys.verify(request(&headers), 1).is_err());
        }
    }
}
