//! Replaces the root, the signing key or the agents' passwords under a running mesh: add, switch,
//! remove. After each step it waits until every live sidecar reports the result.

use anyhow::ensure;

use super::{
    secrets::{Held, SecretStore},
    sidecars::Sidecars,
    trust::{Ca, Seed, SigningKey, Stage, Trust},
};

pub enum Subject {
    /// The new CA is in this Secret, or is made here.
    Root {
        ca_secret: Option<String>,
        trust_domain: String,
    },
    Key,
    Passwords,
}

pub struct Rotation {
    pub sidecars: Sidecars,
    pub subject: Subject,
}

impl Rotation {
    /// Runs a rotation to its end, going on with the one in progress if there is one.
    pub async fn run(&self, say: impl Fn(&str)) -> anyhow::Result<()> {
        let secrets = SecretStore::new(self.sidecars.client.clone(), &self.sidecars.namespace);
        if !self.begin(&secrets).await? {
            say("resuming the rotation in progress");
        }
        let (what, acts) = match self.subject {
            Subject::Root { .. } => ("root", "signs"),
            Subject::Key => ("signing key", "signs"),
            Subject::Passwords => ("password of each agent", "is in use"),
        };
        loop {
            say(&match self.stage(&secrets.read().await?.trust) {
                Stage::Added => format!("1/3 add: the new {what} is trusted"),
                Stage::Switched => format!("2/3 switch: the new {what} {acts}"),
                Stage::Settled => format!("3/3 remove: the old {what} is no longer trusted"),
            });
            let (mut held, sidecars) = self.agreement(&secrets).await?;
            say(&format!("    confirmed by {sidecars} of {sidecars} sidecars"));
            if self.stage(&held.trust) == Stage::Settled {
                let fingerprints = held.trust.fingerprints()?;
                let (roots, keys) = (&fingerprints["roots"], &fingerprints["signing_keys"]);
                say(&format!("done: roots {roots}, signing keys {keys}"));
                return Ok(());
            }
            match self.subject {
                Subject::Root { .. } => held.trust.authority.advance(),
                Subject::Key => held.trust.signing_key.advance(),
                Subject::Passwords => held.trust.change_seeds(|seeds| seeds.advance()),
            }
            // If somebody else wrote first, the next round waits for their version.
            secrets.write(held).await?;
        }
    }

    /// Takes the first step. False if it had been taken already.
    async fn begin(&self, secrets: &SecretStore) -> anyhow::Result<bool> {
        loop {
            let mut held = secrets.read().await?;
            if self.stage(&held.trust) != Stage::Settled {
                return Ok(false);
            }
            match &self.subject {
                Subject::Key => held.trust.signing_key.add(SigningKey::generate()?),
                Subject::Passwords => {
                    let next = Seed::generate()?;
                    held.trust.change_seeds(|seeds| seeds.add(next));
                }
                Subject::Root { ca_secret: None, .. } => held.trust.authority.add(Ca::generate()?),
                Subject::Root { ca_secret: Some(name), trust_domain } => {
                    let ca = secrets.users_ca(name, trust_domain).await?;
                    ensure!(
                        ca != held.trust.authority.current,
                        "the Secret {name} holds the CA that is in use: put the new one in it, or name another with --ca-secret"
                    );
                    held.trust.authority.add(ca);
                }
            }
            if secrets.write(held).await? {
                return Ok(true);
            }
        }
    }

    fn stage(&self, trust: &Trust) -> Stage {
        match self.subject {
            Subject::Root { .. } => trust.authority.stage(),
            Subject::Key => trust.signing_key.stage(),
            Subject::Passwords => trust.seeds().stage(),
        }
    }

    async fn agreement(&self, secrets: &SecretStore) -> anyhow::Result<(Held, usize)> {
        let of_key = match self.subject {
            Subject::Passwords => return self.sidecars.follow(secrets).await,
            Subject::Key => true,
            Subject::Root { .. } => false,
        };
        let wanted = |trust: &Trust| {
            // A sidecar with signing keys of its own has no say in a root's rotation.
            let all = trust.fingerprints()?.into_iter();
            let wanted = all.filter(|(name, _)| (name == "signing_keys") == of_key);
            Ok(wanted
                .map(|(name, value)| (format!("/fingerprints/{name}"), value.into()))
                .collect())
        };
        self.sidecars.agreement(secrets, wanted).await
    }
}
