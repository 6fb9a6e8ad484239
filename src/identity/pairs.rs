//! Signing keys that this agent shares with one peer, in place of the mesh's.

use std::{collections::BTreeMap, ops::Deref, sync::Arc};

use arc_swap::ArcSwap;

use super::Identity;
use crate::protocol::{
    AgentName, Problem,
    signature::{KeyRing, Signed, refusal},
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

    pub(super) fn pair_fingerprints(&self) -> impl Iterator<Item = (String, String)> {
        let pairs = self.pairs.get().into_iter().flatten();
        pairs.map(|(peer, ring)| (pair_fingerprint(peer), ring.load().ids().join(",")))
    }

    fn pair(&self, peer: &AgentName) -> Option<&ArcSwap<KeyRing>> {
        self.pairs.get()?.get(peer)
    }

    pub(super) fn set_pair(&self, peer: &AgentName, next: KeyRing) {
        let ids = next.ids();
        if self.pair(peer).is_some_and(|ring| ring.swap(Arc::new(next)).ids() != ids) {
            tracing::info!(%peer, keys = ids.join(","), "signing keys reloaded");
            self.changed.send_replace(());
        }
    }
}
