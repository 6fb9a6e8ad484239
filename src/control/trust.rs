//! What the issuer hands out and rotates: the agents' CA, the signing key and the seed of their
//! passwords. Plain data, and the pure steps of a rotation.

use std::{collections::BTreeMap, time::SystemTime};

use anyhow::{Context, ensure};
use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};

use super::moves::Moves;
use crate::{
    identity::{Authority, Roots, grant, random_secret},
    protocol::{AgentName, signature::KeyRing, unix_seconds},
};

const FORMAT: u32 = 1;

/// It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trust {
    format: u32,
    /// Grows with each change. Sidecars renew when it differs from that of their grant.
    pub revision: u64,
    pub authority: Rotating<Ca>,
    pub signing_key: Rotating<SigningKey>,
    /// The one in use stands alone, where the release before rotating seeds looks for it.
    pub seed: Seed,
    next_seed: Option<Seed>,
    previous_seed: Option<Seed>,
    /// `None` until a release that records it has started.
    pub trust_domain: Option<String>,
    #[serde(default)]
    pub moves: Moves,
    /// A later version's fields, kept when this one writes.
    #[serde(flatten)]
    unknown: serde_json::Map<String, serde_json::Value>,
}

impl Trust {
    pub fn new(authority: Ca) -> anyhow::Result<Self> {
        Ok(Self {
            format: FORMAT,
            revision: 1,
            authority: Rotating::new(authority),
            signing_key: Rotating::new(SigningKey::generate()?),
            seed: Seed::generate()?,
            next_seed: None,
            previous_seed: None,
            trust_domain: None,
            moves: Moves::default(),
            unknown: serde_json::Map::new(),
        })
    }

    pub fn parse(json: &str) -> anyhow::Result<Self> {
        let value: serde_json::Value = serde_json::from_str(json).context("it is not JSON")?;
        let format = value["format"].as_u64().context("it has no format")?;
        ensure!(
            format == u64::from(FORMAT),
            "it has format {format} and this version reads {FORMAT}: run the version that wrote it"
        );
        // serde's own error would quote the value, which may be a key.
        serde_json::from_value(value).ok().context("a field is missing or damaged")
    }

    pub fn seeds(&self) -> Rotating<Seed> {
        let (next, previous) = (self.next_seed.clone(), self.previous_seed.clone());
        Rotating { current: self.seed.clone(), next, previous }
    }

    pub fn change_seeds(&mut self, change: impl FnOnce(&mut Rotating<Seed>)) {
        let mut seeds = self.seeds();
        change(&mut seeds);
        Rotating { current: self.seed, next: self.next_seed, previous: self.previous_seed } = seeds;
    }

    /// PEM.
    pub fn roots(&self) -> String {
        self.authority.all().map(|ca| format!("{}\n", ca.roots.trim())).collect()
    }

    /// The first signs.
    pub fn signing_keys(&self) -> Vec<String> {
        self.signing_key.all().map(|key| key.secret.clone()).collect()
    }

    /// What a sidecar reports once it holds this version.
    pub fn fingerprints(&self) -> anyhow::Result<BTreeMap<String, String>> {
        let keys = KeyRing::parse(&self.signing_keys().join("\n")).context("no signing key")?;
        let issuer = self.authority.current.open()?.fingerprint();
        Ok(grant::fingerprints(&Roots::parse(&self.roots(), "")?, &issuer, &keys))
    }
}

/// A value that is replaced in three steps, so that nobody signs with what another cannot verify.
/// The stage is in the data, so a rotation that was interrupted can go on from it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rotating<T> {
    /// Signs.
    pub current: T,
    /// Trusted, and about to sign.
    next: Option<T>,
    /// Still trusted, and no longer signs.
    previous: Option<T>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Added,
    Switched,
    Settled,
}

impl<T> Rotating<T> {
    fn new(current: T) -> Self {
        Self { current, next: None, previous: None }
    }

    pub fn stage(&self) -> Stage {
        match (&self.next, &self.previous) {
            (Some(_), _) => Stage::Added,
            (None, Some(_)) => Stage::Switched,
            (None, None) => Stage::Settled,
        }
    }

    /// What will sign when the rotation in progress, if any, has ended.
    pub fn newest(&self) -> &T {
        self.next.as_ref().unwrap_or(&self.current)
    }

    /// The first step. Only for a settled value.
    pub fn add(&mut self, next: T) {
        self.next = Some(next);
    }

    /// The second step, and then the third.
    pub fn advance(&mut self) {
        self.previous = self.next.take().map(|next| std::mem::replace(&mut self.current, next));
    }

    /// The current one first.
    pub fn all(&self) -> impl Iterator<Item = &T> {
        std::iter::once(&self.current).chain(&self.next).chain(&self.previous)
    }
}

/// A CA as PEM text.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ca {
    pub certificate: String,
    pub key: String,
    pub roots: String,
}

impl Ca {
    pub fn generate() -> anyhow::Result<Self> {
        let authority = Authority::generate()?;
        let certificate = authority.certificate().to_owned();
        Ok(Self { roots: certificate.clone(), certificate, key: authority.private_key() })
    }

    pub fn open(&self) -> anyhow::Result<Authority> {
        Authority::from_pem(&self.certificate, &self.key)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SigningKey {
    secret: String,
    /// Unix seconds.
    pub created: u64,
}

impl SigningKey {
    pub fn generate() -> anyhow::Result<Self> {
        Ok(Self { secret: random_secret()?, created: unix_seconds(SystemTime::now()) })
    }
}

/// Each agent's passwords and ticket are derived from this, so that every replica gives the same
/// ones, and a store that has lost its users can be given them again.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Seed(String);

impl Seed {
    pub fn generate() -> anyhow::Result<Self> {
        random_secret().map(Self)
    }

    pub fn derive(&self, purpose: &str, agent: &AgentName) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.0.as_bytes());
        hex::encode(hmac::sign(&key, format!("{purpose}\n{agent}").as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sidecars_one_step_apart_trust_each_other() {
        let mut value = Rotating::new("old");
        let mut steps = vec![value.clone()];
        value.add("new");
        while value.stage() != Stage::Settled {
            steps.push(value.clone());
            value.advance();
        }
        assert_eq!(value.all().collect::<Vec<_>>(), [&"new"]);
        steps.push(value);
        assert_eq!(steps.len(), 4);
        for [behind, ahead] in steps.array_windows() {
            assert!(behind.all().any(|trusted| *trusted == ahead.current));
            assert!(ahead.all().any(|trusted| *trusted == behind.current));
        }
    }

    #[test]
    fn later_fields_are_kept_and_later_formats_refused() {
        let mut stored = json!(Trust::new(Ca::generate().unwrap()).unwrap());
        stored["added_later"] = json!([1]);
        assert_eq!(json!(Trust::parse(&stored.to_string()).unwrap()), stored);
        stored["format"] = json!(2);
        let refusal = Trust::parse(&stored.to_string()).err().unwrap();
        assert!(refusal.to_string().contains("format 2"));
    }
}
