//! What an agent's answer asks its sidecar to keep for the session: `Agent-Reach-Grant` and
//! `Agent-Reach-Session-State`.

use std::time::Duration;

use http::{HeaderMap, HeaderValue};

use super::{excerpt, headers};

const LARGEST_STATE: usize = 4 << 10;

const DEFAULT_TTL: Duration = Duration::from_secs(3600);
/// A grant's key outlasts a hang-up, so this bounds what ended sessions leave in the store.
const LONGEST_TTL: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Default, PartialEq)]
pub struct SessionChanges {
    /// Each claim once, with how long it is held. No time takes it back.
    pub grants: Vec<(String, Duration)>,
    /// An empty one clears it.
    pub state: Option<HeaderValue>,
}

/// A header that has no effect.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Ignored {
    #[error("Agent-Reach-Grant names {0}: add it to auth.grantable in the profile")]
    NotGrantable(String),
    #[error("Agent-Reach-Grant is {0}: write it as in `may-order; ttl=600`, in whole seconds")]
    MalformedGrant(String),
    #[error("Agent-Reach-Session-State has {0} bytes, over the limit of {LARGEST_STATE}")]
    StateTooLarge(usize),
    #[error("Agent-Reach-Session-State was sent with two different values: send one")]
    StateRepeated,
}

impl Ignored {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NotGrantable(_) => "not_grantable",
            Self::MalformedGrant(_) => "malformed_grant",
            Self::StateTooLarge(_) => "state_too_large",
            Self::StateRepeated => "state_repeated",
        }
    }
}

impl SessionChanges {
    pub fn read(fields: &HeaderMap, grantable: &[String], mut ignore: impl FnMut(Ignored)) -> Self {
        let mut changes = Self::default();
        for list in fields.get_all(headers::GRANT) {
            let list = String::from_utf8_lossy(list.as_bytes());
            for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
                match grant(item) {
                    Some((claim, ttl)) if grantable.iter().any(|listed| listed == claim) => {
                        changes.grants.retain(|(earlier, _)| earlier != claim);
                        changes.grants.push((claim.to_owned(), ttl));
                    }
                    Some((claim, _)) => ignore(Ignored::NotGrantable(excerpt(claim))),
                    None => ignore(Ignored::MalformedGrant(excerpt(item))),
                }
            }
        }
        let mut states = fields.get_all(headers::SESSION_STATE).iter();
        match states.next() {
            Some(state) if states.any(|other| other != state) => ignore(Ignored::StateRepeated),
            Some(state) if state.len() > LARGEST_STATE => {
                ignore(Ignored::StateTooLarge(state.len()));
            }
            state => changes.state = state.cloned(),
        }
        changes
    }

    pub fn is_empty(&self) -> bool {
        self.grants.is_empty() && self.state.is_none()
    }
}

/// An unknown parameter may be a mistyped `ttl`, so it voids the grant rather than lengthen it.
fn grant(item: &str) -> Option<(&str, Duration)> {
    let (claim, parameter) = item.split_once(';').unwrap_or((item, ""));
    if parameter.trim().is_empty() {
        return Some((claim.trim(), DEFAULT_TTL));
    }
    let (name, seconds) = parameter.split_once('=')?;
    let ttl = Duration::from_secs(seconds.trim().parse().ok()?).min(LONGEST_TTL);
    name.trim().eq_ignore_ascii_case("ttl").then_some((claim.trim(), ttl))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: http::HeaderName, values: &[&str]) -> (SessionChanges, Vec<&'static str>) {
        let fields = values.iter().map(|value| (name.clone(), value.parse().unwrap())).collect();
        let (grantable, mut ignored) = (["a", "tier=gold"].map(str::to_owned), Vec::new());
        (SessionChanges::read(&fields, &grantable, |why| ignored.push(why.reason())), ignored)
    }

    #[test]
    fn a_grant_is_a_listed_claim_with_a_bounded_time() {
        let grants = |values| read(headers::GRANT, values).0.grants;
        let held = |claim: &str, ttl| (claim.to_owned(), ttl);
        assert_eq!(
            grants(&["a; ttl=9, tier=gold", "a ;TTL = 0,"]),
            [held("tier=gold", DEFAULT_TTL), held("a", Duration::ZERO)]
        );
        assert_eq!(grants(&["a;ttl=18446744073709551615"]), [held("a", LONGEST_TTL)]);
        for bad in ["a; ttl=-1", "a; ttl=1.5", "a; ttl", "a; tll=5", "a; ttl=5; ttl=6", "a; ttl="] {
            assert_eq!(read(headers::GRANT, &[bad]), (<_>::default(), vec!["malformed_grant"]));
        }
        for other in ["A", "tier", "a b", "; ttl=5"] {
            assert_eq!(read(headers::GRANT, &[other]), (<_>::default(), vec!["not_grantable"]));
        }
    }

    #[test]
    fn a_state_is_one_value_within_the_limit() {
        let state = |values: &[&str]| {
            let (changes, ignored) = read(headers::SESSION_STATE, values);
            (changes.state.map(|state| state.len()), ignored)
        };
        assert_eq!(state(&[&"x".repeat(4096)]), (Some(4096), vec![]));
        assert_eq!(state(&[&"x".repeat(4097)]), (None, vec!["state_too_large"]));
        assert_eq!(state(&["a", "a"]), (Some(1), vec![]));
        assert_eq!(state(&["a", "b"]), (None, vec!["state_repeated"]));
    }
}
