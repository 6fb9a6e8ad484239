//! Decides whether a bearer token is valid, and says plainly why not. No message repeats the token.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{HeaderMap, header};
use jsonwebtoken::{Algorithm, AlgorithmFamily, Validation, errors::ErrorKind};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::jwks::KeySet;
use crate::{
    config::JwtSettings,
    protocol::{Code, Problem, excerpt, vouched},
};

/// Holds hundreds of groups. It also keeps the claims, once escaped, within `limits.headers`.
const LONGEST: usize = 16 << 10;

/// What issuers call an access token. Their other JWTs, such as a logout token, may have the same
/// key, issuer and audience, and differ only in their type (RFC 8725, 3.11).
const USUAL_TYPES: [&str; 3] = ["JWT", "at+jwt", "JOSE"];

/// A token whose header has been read, and nothing checked.
pub struct Token<'t> {
    text: &'t str,
    pub algorithm: Algorithm,
    pub key_id: Option<String>,
    kind: Option<String>,
}

/// All that is read of a token's header. Keys and addresses in it (`jwk`, `jku`, `x5u`) never are.
#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    typ: Option<String>,
    crit: Option<Value>,
}

impl<'t> Token<'t> {
    pub fn of(fields: &'t HeaderMap) -> Result<Self, Problem> {
        let mut given = fields.get_all(header::AUTHORIZATION).iter();
        let value = match (given.next(), given.next()) {
            (Some(value), None) => value.to_str().unwrap_or_default(),
            (None, _) => {
                return Err(invalid("there is no token: send Authorization: Bearer <JWT>"));
            }
            _ => return Err(invalid("Authorization was sent twice: send one token")),
        };
        match value.split_once(' ') {
            Some((scheme, text)) if scheme.eq_ignore_ascii_case("bearer") => {
                Self::parse(text.trim())
            }
            _ => Err(invalid("Authorization holds no bearer token: write it as Bearer <JWT>")),
        }
    }

    fn parse(text: &'t str) -> Result<Self, Problem> {
        if text.len() > LONGEST {
            return Err(invalid(format!(
                "the token is over {LONGEST} bytes: get one with fewer claims"
            )));
        }
        let [header, _, _] = text.splitn(4, '.').collect::<Vec<_>>()[..] else {
            return Err(invalid(
                "the token is not three parts joined by dots: send a signed JWT, not an opaque or encrypted token",
            ));
        };
        let header = BASE64_URL_SAFE_NO_PAD.decode(header).ok();
        let header: Header =
            header.and_then(|json| serde_json::from_slice(&json).ok()).ok_or_else(|| {
                invalid("the token's header is not base64url JSON with an alg: send the JWT as it was issued")
            })?;
        if header.crit.is_some() {
            return Err(invalid("the token needs extensions (crit): get one without them"));
        }
        let algorithm = header.alg.parse::<Algorithm>().ok();
        let algorithm = algorithm.filter(|known| known.family() != AlgorithmFamily::Hmac);
        let algorithm = algorithm.ok_or_else(|| {
            invalid(format!(
                "the token's alg is {}: get one signed with RS*, PS*, ES256, ES384 or EdDSA",
                excerpt(&header.alg)
            ))
        })?;
        Ok(Self { text, algorithm, key_id: header.kid, kind: header.typ })
    }

    /// The token's claims, or `None` if no key of the set signed it.
    pub fn verify(
        &self,
        keys: &KeySet,
        settings: &JwtSettings,
    ) -> Result<Option<Map<String, Value>>, Problem> {
        self.check_type(&settings.types)?;
        let mut rules = Validation::new(self.algorithm);
        rules.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
        rules.set_issuer(&[&settings.issuer]);
        rules.set_audience(&settings.audience);
        (rules.leeway, rules.validate_nbf) = (settings.leeway.as_secs(), true);
        for key in keys.fitting(self.algorithm, self.key_id.as_deref()) {
            match jsonwebtoken::decode(self.text, key, &rules) {
                Ok(token) if vouched::subject(&token.claims).is_some() => {
                    return Ok(Some(token.claims));
                }
                Ok(_) => {
                    return Err(invalid(
                        "the token's iss and sub must each be one text, not empty",
                    ));
                }
                Err(error) if matches!(error.kind(), ErrorKind::InvalidSignature) => {}
                Err(error) => return Err(invalid(explain(error.kind(), settings))),
            }
        }
        Ok(None)
    }

    fn check_type(&self, listed: &[String]) -> Result<(), Problem> {
        let wanted = match listed {
            [] => USUAL_TYPES.into(),
            _ => Vec::from_iter(listed.iter().map(String::as_str)),
        };
        // A media type, whose usual prefix may be left out (RFC 7515, 4.1.9).
        let short = |kind: &str| {
            let kind = kind.to_ascii_lowercase();
            kind.strip_prefix("application/").unwrap_or(&kind).to_owned()
        };
        let found = match &self.kind {
            None if listed.is_empty() => return Ok(()),
            None => "missing".to_owned(),
            Some(kind) if wanted.iter().any(|each| short(each) == short(kind)) => return Ok(()),
            Some(kind) => excerpt(kind).to_string(),
        };
        Err(invalid(format!(
            "the token's typ is {found}: send an access token, whose typ is {} (gateway.jwt.types)",
            wanted.join(" or ")
        )))
    }

    /// Why [`Self::verify`] found no key.
    pub fn unsigned(&self, keys: &KeySet) -> Problem {
        let (algorithm, id) = (self.algorithm, self.key_id.as_deref());
        invalid(match id {
            Some(id) if keys.fitting(algorithm, Some(id)).next().is_none() => format!(
                "the issuer publishes no {algorithm:?} key {}: get a new token",
                excerpt(id)
            ),
            _ => "the token's signature is wrong: send a token of this gateway's issuer, unchanged"
                .to_owned(),
        })
    }
}

fn explain(fault: &ErrorKind, settings: &JwtSettings) -> String {
    match fault {
        ErrorKind::ExpiredSignature => "the token has expired: get a new one".to_owned(),
        ErrorKind::ImmatureSignature => {
            "the token is not valid yet (nbf): wait, or check the clocks".to_owned()
        }
        ErrorKind::InvalidIssuer => {
            format!("the token has another issuer: get one whose iss is {:?}", settings.issuer)
        }
        ErrorKind::InvalidAudience => format!(
            "the token is meant for another audience: get one whose aud is {}",
            settings.audience.join(" or ")
        ),
        ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name) => {
            format!("the token's {name} is missing or of the wrong type: get one that has it")
        }
        _ => "the token's claims or signature cannot be decoded: send the JWT as it was issued"
            .to_owned(),
    }
}

fn invalid(detail: impl Into<String>) -> Problem {
    Problem::refusal(Code::TokenInvalid, detail)
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    struct Issuer(Ed25519KeyPair);

    fn encode(bytes: impl AsRef<[u8]>) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }

    impl Issuer {
        fn new() -> Self {
            Self(Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap())
        }

        fn sign(&self, claims: &str) -> String {
            let signed = format!("{}.{}", encode(r#"{"alg":"EdDSA"}"#), encode(claims));
            format!("{signed}.{}", encode(self.0.sign(signed.as_bytes())))
        }

        fn accepts(&self, token: &str) -> bool {
            let key = json!({"kty": "OKP", "crv": "Ed25519", "x": encode(self.0.public_key())});
            let keys = KeySet::parse(&json!({"keys": [key]}).to_string()).unwrap();
            let settings = JwtSettings {
                issuer: "i".into(),
                audience: vec!["a".into()],
                ..Default::default()
            };
            let claims = Token::parse(token).and_then(|token| token.verify(&keys, &settings));
            matches!(claims, Ok(Some(_)))
        }
    }

    const SOUND: &str = r#"{"iss":"i","aud":"a","sub":"s","exp":99999999999}"#;

    #[test]
    fn a_subject_that_could_be_read_in_two_ways_is_refused() {
        let issuer = Issuer::new();
        assert!(issuer.accepts(&issuer.sign(SOUND)));
        for (old, new) in
            [(r#""s""#, r#""s","sub":"t""#), (r#""s""#, r#""""#), (r#""i""#, r#"["i","j"]"#)]
        {
            assert!(!issuer.accepts(&issuer.sign(&SOUND.replace(old, new))), "{new}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_changed_token_is_valid(at: prop::sample::Index, cut in 0..4usize, new in "[!-~]{0,3}") {
            let issuer = Issuer::new();
            let token = issuer.sign(SOUND);
            let (mut changed, at) = (token.clone(), at.index(token.len()));
            changed.replace_range(at..token.len().min(at + cut), &new);
            assert_eq!(issuer.accepts(&changed), changed == token);
        }
    }
}
