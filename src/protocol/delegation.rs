//! On whose behalf a call is made, and `Agent-Reach-Delegation-Token`, which proves that from one
//! sidecar to the next. The format is documented in `docs/protocol.md`.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use http::{HeaderValue, StatusCode};
use serde_json::{Map, Value};

use super::{AgentName, Code, Problem, ids::ascii, vouched};

/// Holds the largest claims that a gateway takes, and as many hops as a chain may have by default.
pub const LONGEST: usize = 48 << 10;

/// Each costs the receiver a signature check.
pub const MOST_HOPS: usize = 64;

/// A leaf and its intermediates.
const MOST_CERTIFICATES: usize = 8;

/// Begins what a workload key signs here. What it signs in TLS begins with spaces.
const PURPOSE: &[u8] = b"agent-reach delegation\n";

/// The one claim of an agent's subject.
const AGENT: &str = "agent";

pub type Claims = Map<String, Value>;

/// A delegation that has been verified.
#[derive(Debug)]
pub struct Delegation {
    claims: Claims,
    /// Whether the claims are believed: a token's only if its gateway is trusted here.
    counts: bool,
    /// Who began it, and then each agent that passed it on. The caller is the last.
    pub chain: Vec<AgentName>,
}

impl Delegation {
    /// `token` holds the claims that the first of `chain` vouches for. Without them the subject is
    /// that agent itself.
    pub fn new(token: Option<Claims>, chain: Vec<AgentName>, is_gateway: bool) -> Self {
        let counts = token.is_none() || is_gateway;
        let claims = match token {
            Some(mut claims) => {
                claims.remove(AGENT);
                claims
            }
            None => chain.iter().take(1).map(|it| (AGENT.to_owned(), it.as_str().into())).collect(),
        };
        Self { claims, counts, chain }
    }

    /// The subject's claims, if they count.
    pub fn subject(&self) -> Option<&Claims> {
        self.counts.then_some(&self.claims)
    }

    /// `iss` and `sub` of a token's subject, whether or not its claims count.
    pub fn token_subject(&self) -> Option<[&str; 2]> {
        vouched::subject(&self.claims)
    }

    /// Whether the subject is a token's, and counts.
    pub fn is_for_user(&self) -> bool {
        self.counts && self.token_subject().is_some()
    }

    /// `Agent-Reach-Chain`.
    pub fn chain_header(&self) -> HeaderValue {
        ascii(Vec::from_iter(self.chain.iter().map(AgentName::as_str)).join(", ").as_bytes())
    }
}

/// What a delegation's first agent states, before any hop.
#[derive(Debug, PartialEq)]
pub struct Origin {
    /// In Unix milliseconds.
    pub begun: u64,
    pub expires: u64,
    pub agent: AgentName,
    /// A token's, if the agent is a gateway.
    pub claims: Option<Claims>,
}

/// A token that has been read, with no signature checked.
#[derive(Debug)]
pub struct Token<'t> {
    pub origin: Origin,
    /// At least one.
    pub hops: Vec<Hop<'t>>,
}

/// One agent's word that it passes all that comes before on to another.
#[derive(Debug)]
pub struct Hop<'t> {
    pub from: AgentName,
    pub to: AgentName,
    /// The token up to the signature.
    signed: &'t str,
    certificates: &'t str,
    signature: &'t str,
}

impl Origin {
    pub fn text(&self) -> String {
        let encode = |claims| BASE64.encode(serde_json::to_vec(claims).unwrap_or_default());
        let claims = self.claims.as_ref().map_or("-".to_owned(), encode);
        format!("v1 {} {} {} {claims}", self.begun, self.expires, self.agent)
    }

    fn parse(text: &str) -> Option<Self> {
        let ["v1", begun, expires, agent, claims] = fields(text)? else { return None };
        let claims = match claims {
            "-" => None,
            claims => {
                let claims = serde_json::from_slice(&BASE64.decode(claims).ok()?).ok()?;
                vouched::subject(&claims)?;
                Some(claims)
            }
        };
        let (begun, expires) = (begun.parse().ok()?, expires.parse().ok()?);
        Some(Self { begun, expires, agent: agent.parse().ok()?, claims })
    }
}

impl<'t> Token<'t> {
    pub fn parse(text: &'t [u8]) -> Result<Self, Problem> {
        if is_too_long(text) {
            let detail = format!(
                "Agent-Reach-Delegation-Token is over {LONGEST} bytes or {MOST_HOPS} hops: shorten the chain"
            );
            let problem = Problem::refusal(Code::TooLarge, detail);
            return Err(problem.with_status(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE));
        }
        str::from_utf8(text).ok().filter(|text| text.is_ascii()).and_then(Self::split).ok_or_else(
            || {
                let detail =
                    "Agent-Reach-Delegation-Token is malformed: send the call through a sidecar";
                Problem::refusal(Code::BadRequest, detail)
            },
        )
    }

    fn split(text: &'t str) -> Option<Self> {
        let (first, rest) = text.split_once(';')?;
        let (origin, mut end, mut hops) = (Origin::parse(first)?, first.len(), Vec::<Hop>::new());
        for part in rest.split(';') {
            let [to, certificates, signature] = fields(part)?;
            end += 1 + part.len();
            let from = hops.last().map_or(&origin.agent, |hop| &hop.to).clone();
            let signed = &text[..end - signature.len() - 1];
            hops.push(Hop { from, to: to.parse().ok()?, signed, certificates, signature });
        }
        Some(Self { origin, hops })
    }
}

impl Hop<'_> {
    /// What its signature is of.
    pub fn message(&self) -> Vec<u8> {
        [PURPOSE, self.signed.as_bytes()].concat()
    }

    /// The signer's certificates, leaf first, and the signature.
    pub fn proof(&self) -> Option<(Vec<Vec<u8>>, Vec<u8>)> {
        let certificates = self.certificates.splitn(MOST_CERTIFICATES, ',');
        let certificates = certificates.map(|each| BASE64.decode(each).ok()).collect::<Option<_>>();
        certificates.zip(BASE64.decode(self.signature).ok())
    }
}

/// Adds a hop to a token, or the first to an origin's text. `sign` is given the message.
pub fn extend<E>(
    token: &str,
    to: &AgentName,
    certificates: &[impl AsRef<[u8]>],
    sign: impl FnOnce(&[u8]) -> Result<Vec<u8>, E>,
) -> Result<String, E> {
    let certificates = Vec::from_iter(certificates.iter().map(|each| BASE64.encode(each)));
    let signed = format!("{token};{to} {}", certificates.join(","));
    let signature = sign(&[PURPOSE, signed.as_bytes()].concat())?;
    Ok(signed + " " + &BASE64.encode(signature))
}

pub fn is_too_long(token: &[u8]) -> bool {
    token.len() > LONGEST || memchr::memchr_iter(b';', token).count() > MOST_HOPS
}

pub fn invalid(detail: impl Into<String>) -> Problem {
    Problem::refusal(Code::DelegationInvalid, detail)
}

fn fields<const N: usize>(text: &str) -> Option<[&str; N]> {
    Vec::from_iter(text.splitn(N + 1, ' ')).try_into().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn name(text: &str) -> AgentName {
        text.parse().unwrap()
    }

    fn origin() -> Origin {
        let claims = json!({"iss": "i", "sub": "é; x", "agent": "n/admin"}).as_object().cloned();
        Origin { begun: 1, expires: 2, agent: name("n/gateway"), claims }
    }

    /// Each signature is the end of its message.
    fn token(hops: usize) -> String {
        let sign = |message: &[u8]| Ok::<_, ()>(message[message.len() - 9..].to_vec());
        let hop = |text: String, n| extend(&text, &name(&format!("n/a{n}")), &["x", "y"], sign);
        (0..hops).try_fold(origin().text(), hop).unwrap()
    }

    #[test]
    fn each_hop_is_from_the_agent_that_the_last_one_named_and_signs_all_before_it() {
        let text = token(2);
        let Token { origin: read, hops } = Token::parse(text.as_bytes()).unwrap();
        assert_eq!(read, origin());
        let names = Vec::from_iter(hops.iter().map(|hop| format!("{}>{}", hop.from, hop.to)));
        assert_eq!(names, ["n/gateway>n/a0", "n/a0>n/a1"]);
        let (certificates, signature) = hops[1].proof().unwrap();
        assert_eq!(certificates, [b"x", b"y"]);
        assert!(hops[1].message().ends_with(&signature));
        assert!(hops[1].message().starts_with(&[PURPOSE, token(1).as_bytes()].concat()));
    }

    #[test]
    fn limits_are_exact_and_a_token_needs_a_hop() {
        let code = |text: String| Token::parse(text.as_bytes()).err().map(|problem| problem.code);
        assert_eq!(code(token(MOST_HOPS)), None);
        assert_eq!(code(token(MOST_HOPS + 1)), Some(Code::TooLarge));
        assert_eq!(code(token(1) + &"A".repeat(LONGEST)), Some(Code::TooLarge));
        for bad in [token(0), token(1) + ";", token(1) + " x", token(1).replace("v1", "v2")] {
            assert_eq!(code(bad), Some(Code::BadRequest));
        }
    }

    #[test]
    fn no_token_passes_for_an_agent_nor_counts_from_another_than_a_gateway() {
        let subject = |claims, is_gateway| {
            json!(Delegation::new(claims, vec![name("n/a"), name("n/b")], is_gateway).subject())
        };
        assert_eq!(subject(origin().claims, true), json!({"iss": "i", "sub": "é; x"}));
        assert_eq!(subject(origin().claims, false), Value::Null);
        assert_eq!(subject(None, false), json!({"agent": "n/a"}));
    }
}
