//! A caller's share of A2A: the message id, the replica that owns a task, and cards whose URLs
//! lead back through this sidecar.

use std::{num::NonZeroUsize, time::Duration};

use futures_util::{StreamExt, stream};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Affinity, Destination, Outbound, OutboundCall, Terms, Upstream, pick::Instance};
use crate::{
    adapters::a2a::{self, Owner, card},
    protocol::{AgentName, Code, Delivered, Problem, State, vouched::Vouched},
    registry::Members,
    transport::Body,
};

/// About 2 MiB. A forgotten owner costs one question.
const OWNERS_KEPT: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

/// Long enough to spare a polling client the question, short enough to notice that a task moved.
const OWNER_KEPT_FOR: Duration = Duration::from_secs(60);

/// A replica answers from its store, so one that takes longer will not answer.
const PATIENCE: Duration = Duration::from_secs(3);

/// How many replicas are asked at a time when they share no store.
const ASKED_AT_ONCE: usize = 16;

/// Cards run to a few KiB; this one is held in memory while it is rewritten.
const LARGEST_CARD: usize = 1 << 20;

/// Instances by agent and thread, each with the time that it was learned.
pub struct Owners(Mutex<LruCache<(AgentName, String), (String, Instant)>>);

impl Default for Owners {
    fn default() -> Self {
        // Grown on demand: most sidecars never see a task.
        let mut cache = LruCache::unbounded();
        cache.resize(OWNERS_KEPT);
        Self(Mutex::new(cache))
    }
}

impl Outbound {
    /// Reads a call to an A2A endpoint. Returns whether its answer is a card.
    pub(super) async fn prepare_a2a(
        &self,
        call: &mut OutboundCall,
        members: &Members<Upstream>,
    ) -> bool {
        let body = call.payload.bytes().map_or(&[][..], |bytes| bytes);
        let asked = a2a::Call::read(call.to.target.path(), body);
        if let Some(id) = asked.message_id.filter(|_| call.message.is_generated()) {
            call.message = id;
        }
        if members.instances.len() > 1
            && let Some(key) = asked.thread.keys().next()
            && let Some(owner) = self.owner(key, call.extensions.get(), members).await
        {
            call.to.affinity = Affinity::Owner(owner);
        }
        asked.asks_for_card
    }

    async fn owner(
        &self,
        key: String,
        claims: Option<&Vouched>,
        members: &Members<Upstream>,
    ) -> Option<String> {
        let key = (members.name.clone(), key);
        let known = self.owners.0.lock().get(&key).cloned();
        let is_current = |(owner, since): &(String, Instant)| {
            since.elapsed() < OWNER_KEPT_FOR
                && members.instances.iter().any(|instance| instance.record.instance_id == *owner)
        };
        if let Some((owner, _)) = known.filter(is_current) {
            return Some(owner);
        }
        let owner = self.find_owner(Question { key: &key.1, claims }, members).await?;
        self.owners.0.lock().put(key, (owner.clone(), Instant::now()));
        Some(owner)
    }

    /// Any replica can tell if they share a store. If not, only the owner knows.
    async fn find_owner(
        &self,
        question: Question<'_>,
        members: &Members<Upstream>,
    ) -> Option<String> {
        let first = self.pick(members, &question.call(members, self)?, &[]).ok()?;
        match self.ask_owner(question, members, first.clone()).await {
            Some(Owner { instance: Some(owner), .. }) => return Some(owner),
            Some(Owner { shared: true, .. }) => return None,
            _ => {}
        }
        let mut others = members.instances.clone();
        others.retain(|other| {
            other.record.state != State::Unhealthy
                && other.record.instance_id != first.record.instance_id
        });
        let asking = stream::iter(others).map(|other| self.ask_owner(question, members, other));
        let mut answers = asking.buffer_unordered(ASKED_AT_ONCE);
        while let Some(answer) = answers.next().await {
            if let Some(owner) = answer.and_then(|answer| answer.instance) {
                return Some(owner);
            }
        }
        None
    }

    async fn ask_owner(
        &self,
        question: Question<'_>,
        members: &Members<Upstream>,
        at: Instance,
    ) -> Option<Owner> {
        let mut call = question.call(members, self)?;
        let terms = Terms::agree(&mut call, None).ok()?;
        let answer = self.attempt(&mut call, &terms, &at).await.ok()?;
        serde_json::from_slice(&answer.into_body().bytes(LARGEST_CARD).await.ok()?).ok()
    }
}

/// Who owns a thread, asked with the claims of the call that needs to know.
#[derive(Clone, Copy)]
struct Question<'q> {
    key: &'q str,
    claims: Option<&'q Vouched>,
}

impl Question<'_> {
    fn call(self, members: &Members<Upstream>, from: &Outbound) -> Option<OutboundCall> {
        let target = format!("{}?{}", Owner::PATH, self.key).try_into().ok()?;
        let (mut head, ()) = Request::new(()).into_parts();
        if let Some(claims) = self.claims {
            head.extensions.insert(claims.clone());
        }
        let to = Destination::new(members.name.clone(), target);
        let call = OutboundCall::read(head, to, &from.name, &from.limits).ok()?;
        Some(OutboundCall { payload: bytes::Bytes::new().into(), timeout: Some(PATIENCE), ..call })
    }
}

/// An agent may be mounted below a prefix, with its card.
pub fn is_public_card(call: &OutboundCall) -> bool {
    call.method == Method::GET && card::PATHS.iter().any(|path| call.path.as_str().ends_with(path))
}

/// Asks for the card in a form that can be rewritten.
pub fn ask_for_plain_card(call: &mut OutboundCall) {
    call.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    call.headers.remove(header::RANGE);
}

/// `base` is the URL by which the caller reaches the agent.
pub async fn reroute_card(
    response: Response<Body>,
    agent: &AgentName,
    base: &str,
) -> Result<Response<Body>, Problem> {
    if response.status() != StatusCode::OK {
        return Ok(response);
    }
    let (mut head, body) = response.into_parts();
    let read = body.bytes(LARGEST_CARD).await;
    let read =
        read.map_err(|error| format!("it cannot be read within {LARGEST_CARD} bytes: {error}"));
    let card = read.and_then(|card| card::reroute(&card, base)).map_err(|why| {
        let detail = format!("the A2A card of {agent} needs mending: {why}");
        Problem::new(Code::AgentFailed, detail).with_delivered(Delivered::Yes)
    })?;
    for stale in ["content-length", "content-digest", "repr-digest"] {
        head.headers.remove(stale);
    }
    Ok(Response::from_parts(head, card.into()))
}
