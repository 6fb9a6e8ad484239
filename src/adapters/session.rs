//! A server's session ids, made to name their replica and fit only their caller. A client treats the
//! id as opaque and sends it back, so this needs no store and nothing to expire.

use aws_lc_rs::{constant_time::verify_slices_are_equal, hmac, rand::SystemRandom};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use http::{HeaderValue, uri::PathAndQuery};

use crate::protocol::{Code, Problem};

const PREFIX: &str = "reach1.";

/// The last parameter of an address that belongs to one replica.
const REPLICA: &str = "agent-reach-instance=";

/// How sidecars of every release end the refusal of a session that is over.
const REMEDY: &str = ": open a new one";

/// On a 404, a client opens a new session.
pub fn over(why: String) -> Problem {
    Problem::refusal(Code::NotFound, why + REMEDY)
}

pub fn is_over(problem: &Problem) -> bool {
    problem.code == Code::NotFound && problem.detail.ends_with(REMEDY)
}

/// For a session that is named by an address: the one that a client gets.
pub fn wrap_address(instance: &str, address: &str) -> String {
    let joint = if address.contains('?') { '&' } else { '?' };
    format!("{address}{joint}{REPLICA}{}", BASE64.encode(instance))
}

/// The instance and the server's own target, or `None` for one that no sidecar wrapped.
pub fn unwrap_address(target: &PathAndQuery) -> Option<(String, PathAndQuery)> {
    let last = target.query()?.rsplit('&').next()?;
    let instance = String::from_utf8(BASE64.decode(last.strip_prefix(REPLICA)?).ok()?).ok()?;
    Some((instance, target.as_str().strip_suffix(last)?.strip_suffix(['?', '&'])?.parse().ok()?))
}

/// The id that a client gets: `reach1.<instance>.<the sealed id>`.
pub fn wrap(instance: &str, id: &HeaderValue) -> Option<HeaderValue> {
    let prefix = format!("{PREFIX}{}.", BASE64.encode(instance));
    HeaderValue::from_bytes(&[prefix.as_bytes(), id.as_bytes()].concat()).ok()
}

/// The instance and the sealed id, or `None` for an id that no sidecar wrapped.
pub fn unwrap(wrapped: &HeaderValue) -> Option<(String, HeaderValue)> {
    let mut parts = wrapped.as_bytes().strip_prefix(PREFIX.as_bytes())?.splitn(2, |b| *b == b'.');
    let instance = String::from_utf8(BASE64.decode(parts.next()?).ok()?).ok()?;
    Some((instance, HeaderValue::from_bytes(parts.next()?).ok()?))
}

/// Binds a server's session ids to those who opened them. A session stays with one replica, so the
/// key never leaves this process.
pub struct Seal(hmac::Key);

impl Seal {
    pub fn generate() -> anyhow::Result<Self> {
        let key = hmac::Key::generate(hmac::HMAC_SHA256, &SystemRandom::new());
        key.map(Self).map_err(|_| anyhow::anyhow!("the system gave no random bytes"))
    }

    /// `<tag>.<the server's id>`.
    pub fn close(&self, holder: &str, id: &[u8]) -> Option<HeaderValue> {
        // No header holds a NUL, so the text has one reading.
        let tag = BASE64.encode(hmac::sign(&self.0, &[id, b"\0", holder.as_bytes()].concat()));
        HeaderValue::from_bytes(&[tag.as_bytes(), b".", id].concat()).ok()
    }

    /// The server's id, if this seal was closed on it for `holder`.
    pub fn open(&self, holder: &str, sealed: &HeaderValue) -> Option<HeaderValue> {
        let id = sealed.as_bytes().splitn(2, |b| *b == b'.').nth(1)?;
        verify_slices_are_equal(self.close(holder, id)?.as_bytes(), sealed.as_bytes()).ok()?;
        HeaderValue::from_bytes(id).ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_id_comes_back_with_its_owner(instance in ".{1,20}", id in "[!-~]{1,40}") {
            let id = HeaderValue::try_from(id).unwrap();
            let wrapped = wrap(&instance, &id).unwrap();
            prop_assert!(wrapped.as_bytes().iter().all(u8::is_ascii_graphic));
            prop_assert_eq!(unwrap(&id), None);
            prop_assert_eq!(unwrap(&wrapped), Some((instance, id)));
        }

        #[test]
        fn any_address_comes_back_with_its_owner(instance in ".{1,20}", target in "/[a-z=&?/]{0,9}") {
            let wrapped = wrap_address(&instance, &target).parse().unwrap();
            let target: PathAndQuery = target.parse().unwrap();
            prop_assert_eq!(unwrap_address(&target), None);
            prop_assert_eq!(unwrap_address(&wrapped), Some((instance, target)));
        }

        #[test]
        fn a_sealed_id_opens_for_its_holder_alone(holder in ".{1,20}", id in "[!-~]{1,40}") {
            let seal = Seal::generate().unwrap();
            let sealed = seal.close(&holder, id.as_bytes()).unwrap();
            prop_assert_eq!(seal.open(&holder, &sealed).unwrap(), &id);
            prop_assert_eq!(seal.open(&format!("{holder}x"), &sealed), None);
            let longer = format!("{}x", sealed.to_str().unwrap());
            for other in [id, longer] {
                prop_assert_eq!(seal.open(&holder, &other.try_into().unwrap()), None);
            }
        }
    }
}
