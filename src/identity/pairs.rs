//! Signing keys that this agent shares with one peer, in place of the mesh's.

use std::{collections::BTreeMap, env, ops::Deref, sync::Arc};

use anyhow::Context;
use arc_swap::ArcSwap;

use super::{Identity, files};
use crate::{
    config::PairKeys,
    protocol::{
        AgentName, Problem,
        signature::{KeyRing, Signed, refusal},
    },
};

pub type Pairs = BTreeMap<AgentName, ArcSwap<KeyRing>>;

/// The name under which a sidecar shows the ids of the keys that it shares with `peer`.
pub fn pair_fingerprint(peer: &AgentName) -> String {
    format!("signing_keys:{peer}")
}

impl Identity {
    /// Those that sign and verify the calls between this agent and `peer`.
    pub fn keys_for(&self, peer: &AgentName) -> impl Deref<Target = Arc<KeyRing>> + use<> {
        self.pair(peer).unwrap_or(&self.keys).load()
    }

    /// Checks the signature of a request from the TLS peer `peer`.
    pub fn verify(&self, peer: &AgentName, request: Signed<'_>, now: u64) -> Result<(), Problem> {
        self.keys_for(peer).verify(request, now).map_err(|problem| {
            match self.pair(peer).is_some() && self.keys().verify(request, now).is_ok() {
                true => refusal(format!(
                    "the call was signed with the mesh's key, but the called agent has keys for {peer} alone: add them to signing.pairs of {peer}"
                )),
                false => problem,
            }
        })
    }

    pub(super) fn follow_pairs(
        self: &Arc<Self>,
        settings: &BTreeMap<AgentName, PairKeys>,
    ) -> anyhow::Result<()> {
        let first = |(peer, source): (&AgentName, _)| {
            anyhow::Ok((peer.clone(), ArcSwap::from_pointee(read(peer, source)?)))
        };
        let pairs = settings.iter().map(first).collect::<Result<Pairs, _>>()?;
        self.pairs.get_or_init(|| pairs);
        for (peer, source) in settings.clone() {
            let Some(file) = source.key_file.clone() else { continue };
            files::follow(self, &format!("signing keys for {peer}"), &[file], move |identity| {
                read(&peer, &source).map(|ring| identity.set_pair(&peer, ring))
            })?;
        }
        Ok(())
    }

    pub(super) fn pair_fingerprints(&self) -> impl Iterator<Item = (String, String)> {
        let pairs = self.pairs.get().into_iter().flatten();
        pairs.map(|(peer, ring)| (pair_fingerprint(peer), ring.load().ids().join(",")))
    }

    fn pair(&self, peer: &AgentName) -> Option<&ArcSwap<KeyRing>> {
        self.pairs.get()?.get(peer)
    }

    fn set_pair(&self, peer: &AgentName, next: KeyRing) {
        let ids = next.ids();
        if self.pair(peer).is_some_and(|ring| ring.swap(Arc::new(next)).ids() != ids) {
            tracing::info!(%peer, keys = ids.join(","), "signing keys reloaded");
            self.changed.send_replace(());
        }
    }
}

fn read(peer: &AgentName, source: &PairKeys) -> anyhow::Result<KeyRing> {
    let setting = format!("signing.pairs.{peer}");
    if let Some(file) = &source.key_file {
        return Ok(files::key_file(&format!("{setting}.key_file"), file)?.ring);
    }
    let text = source.key_env.as_ref().and_then(|variable| env::var(variable).ok());
    text.as_deref().and_then(KeyRing::parse).with_context(|| {
        format!("the variable that {setting}.key_env names holds no key: set it to the pair's key")
    })
}
