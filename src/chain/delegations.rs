//! Begins, verifies, keeps and passes on delegations.
//!
//! A token names a subject and a route, and no call. So the calls of one subject along one route
//! share a token for a moment, which is signed and verified once.

use std::{
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use aws_lc_rs::{digest, hmac, rand::SystemRandom};
use http::HeaderValue;
use lru::LruCache;
use parking_lot::Mutex;

use super::limits::too_deep;
use crate::{
    config::ChainSettings,
    identity::Identity,
    protocol::{
        AgentName, Code, Problem,
        delegation::{self, Claims, Origin, Token, invalid},
        handle::Secret,
        lineage::describe_route,
        now_ms,
        signature::MAX_SKEW,
    },
    transport::offload,
};

/// Delegations that begin within one such step of the clock are the same, in milliseconds.
const MOMENT: u64 = 500;

const SIGNATURES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// Checking a hop holds a thread up for about as long as reading a body of this size does.
const HOP_AS_BYTES: usize = 4 << 10;

/// What a kept delegation takes beside its token.
const OVERHEAD: usize = 160;

/// A token that was verified as being for this agent.
pub struct Held {
    secret: Secret,
    token: Box<str>,
    /// In Unix milliseconds.
    expires: u64,
}

pub struct Delegations {
    name: AgentName,
    settings: ChainSettings,
    identity: Arc<Identity>,
    /// Makes a token's secret, by which it is also known to have been verified.
    key: hmac::Key,
    /// With the bytes that they take.
    kept: Mutex<(LruCache<Secret, Arc<Held>>, usize)>,
    /// By the digest of their message.
    signatures: Mutex<LruCache<Vec<u8>, Vec<u8>>>,
}

impl Held {
    pub(super) fn secret(&self) -> Secret {
        self.secret
    }

    pub fn check_time(&self) -> Result<(), Problem> {
        if now_ms() < self.expires {
            return Ok(());
        }
        Err(invalid(
            "the delegation has expired, with its token or after chain.delegation_ttl: its subject must make a new request",
        ))
    }

    fn size(&self) -> usize {
        self.token.len() + OVERHEAD
    }
}

impl Delegations {
    pub(super) fn new(
        name: AgentName,
        settings: ChainSettings,
        identity: Arc<Identity>,
    ) -> anyhow::Result<Self> {
        let key = hmac::Key::generate(hmac::HMAC_SHA256, &SystemRandom::new());
        let key = key.map_err(|_| anyhow::anyhow!("the system gave no random bytes"))?;
        let (kept, signatures) = ((LruCache::unbounded(), 0), LruCache::sparse(SIGNATURES));
        Ok(Self { name, settings, identity, key, kept: kept.into(), signatures: signatures.into() })
    }

    /// The token of a new delegation to `to`: for the subject of `claims`, or else for this agent.
    pub fn begin(&self, claims: Option<Claims>, to: &AgentName) -> Result<HeaderValue, Problem> {
        let begun = now_ms() / MOMENT * MOMENT;
        let ends = claims.as_ref().and_then(|claims| claims.get("exp")?.as_f64());
        let expires = ends.map_or(u64::MAX, |seconds| (seconds * 1000.) as u64);
        let expires = expires.min(self.latest_end(begun));
        self.extend(&Origin { begun, expires, agent: self.name.clone(), claims }.text(), to)
    }

    pub fn pass_on(&self, held: &Held, to: &AgentName) -> Result<HeaderValue, Problem> {
        self.extend(&held.token, to)
    }

    /// Checks all of a token from `caller` but that it has not expired. Gives a token's claims, and
    /// the agents that signed.
    pub async fn verify(
        &self,
        text: &HeaderValue,
        caller: &AgentName,
    ) -> Result<(Arc<Held>, Option<Claims>, Vec<AgentName>), Problem> {
        let Token { origin, hops } = Token::parse(text.as_bytes())?;
        let chain = Vec::from_iter(hops.iter().map(|hop| hop.from.clone()));
        if let Some(last) = hops.last().filter(|last| last.from != *caller || last.to != self.name)
        {
            return Err(invalid(format!(
                "the delegation is from {} to {}, but this call is from {caller} to {}",
                last.from, last.to, self.name
            )));
        }
        if chain.len() > self.settings.max_depth.into() {
            let route = describe_route(chain.iter().chain([&self.name]));
            return Err(too_deep(chain.len(), &route, &self.name));
        }
        if origin.begun > now_ms() + MAX_SKEW * 1000 {
            let detail =
                format!("the delegation begins in the future: check the clock of {}", origin.agent);
            return Err(invalid(detail));
        }
        let mac = hmac::sign(&self.key, text.as_bytes());
        let secret: Secret = std::array::from_fn(|index| mac.as_ref()[index]);
        let known = self.kept.lock().0.get(&secret).cloned();
        if let Some(held) = known {
            return Ok((held, origin.claims, chain));
        }
        let held = Arc::new(Held {
            secret,
            token: String::from_utf8_lossy(text.as_bytes()).into(),
            expires: origin.expires.min(self.latest_end(origin.begun)),
        });
        let (identity, checked) = (self.identity.clone(), held.clone());
        offload(chain.len() * HOP_AS_BYTES, move || check_hops(&identity, &checked.token)).await?;
        Ok((held, origin.claims, chain))
    }

    /// Lets the agent continue a delegation after its call has ended, while there is room.
    pub(super) fn keep(&self, held: &Arc<Held>) {
        let (kept, bytes) = &mut *self.kept.lock();
        if kept.put(held.secret, held.clone()).is_none() {
            *bytes += held.size();
        }
        let (room, now) = (self.settings.delegation_memory.as_u64(), now_ms());
        while let Some((_, oldest)) = kept.peek_lru()
            && (*bytes as u64 > room || oldest.expires <= now)
        {
            *bytes -= oldest.size();
            kept.pop_lru();
        }
    }

    /// `own` is that of the open call, which no lack of room takes away.
    pub(super) fn find(
        &self,
        secret: &Secret,
        own: Option<Arc<Held>>,
    ) -> Result<Arc<Held>, Problem> {
        let kept = || self.kept.lock().0.get(secret).cloned();
        let held = own.filter(|held| held.secret == *secret).or_else(kept).ok_or_else(|| {
            invalid(
                "this sidecar does not hold the delegation: it has expired, came to another instance or before a restart, \
                 or found no room in chain.delegation_memory; its subject must make a new request",
            )
        })?;
        held.check_time().map(|()| held)
    }

    fn latest_end(&self, begun: u64) -> u64 {
        begun.saturating_add(self.settings.delegation_ttl.as_millis() as u64)
    }

    fn extend(&self, token: &str, to: &AgentName) -> Result<HeaderValue, Problem> {
        let signer = self.identity.signer();
        let sign = |message: &[u8]| {
            let digest = digest::digest(&digest::SHA256, message).as_ref().to_vec();
            if let Some(signature) = self.signatures.lock().get(&digest) {
                return Ok(signature.clone());
            }
            let signature = signer.sign(message)?;
            self.signatures.lock().put(digest, signature.clone());
            anyhow::Ok(signature)
        };
        let token = delegation::extend(token, to, signer.certificates(), sign)
            .map_err(|error| invalid(format!("{} cannot sign a delegation: {error}", self.name)))?;
        let is_too_long = delegation::is_too_long(token.as_bytes());
        HeaderValue::try_from(token).ok().filter(|_| !is_too_long).ok_or_else(|| {
            let detail = format!(
                "a delegation has at most {} hops and {} bytes: end the chain",
                delegation::MOST_HOPS,
                delegation::LONGEST
            );
            Problem::refusal(Code::ChainLimit, detail)
        })
    }
}

fn check_hops(identity: &Identity, token: &str) -> Result<(), Problem> {
    let Token { origin, hops } = Token::parse(token.as_bytes())?;
    let begun = UNIX_EPOCH + Duration::from_millis(origin.begun);
    hops.iter().try_for_each(|hop| {
        let refuse = |why: String| {
            invalid(format!("the delegation's hop from {} to {} is void: {why}", hop.from, hop.to))
        };
        let (certificates, signature) =
            hop.proof().ok_or_else(|| refuse("it is malformed".to_owned()))?;
        let signed =
            identity.verify_signed(&hop.from, certificates, &hop.message(), &signature, begun);
        signed.map_err(|error| refuse(error.to_string()))
    })
}
