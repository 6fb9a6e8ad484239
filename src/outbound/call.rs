//! A request from the agent, checked once and given its ids.

use std::time::Duration;

use http::{
    Extensions, HeaderMap, HeaderValue, Method, Uri, header, request,
    uri::{Authority, PathAndQuery, Scheme},
};
use tokio::time::Instant;

use crate::{
    adapters::{self, Adapter, Operation},
    chain::Parent,
    config::Limits,
    protocol::{
        AgentName, ContextId, Delivered, Intent, MessageId, Problem, RoutePath, SessionId, TraceId,
        Traceparent, copied, headers, timeout, vouched::Vouched,
    },
    transport::Payload,
};

pub struct Destination {
    pub agent: AgentName,
    /// Path and query, as the called agent will see them.
    pub target: PathAndQuery,
    /// What the caller puts before a path to reach this agent; empty when the host names it.
    pub route: String,
    pub affinity: Affinity,
}

/// Which of an agent's instances may take a call.
#[derive(Clone, Debug, Default)]
pub enum Affinity {
    #[default]
    Any,
    /// This instance, unless another is in a better state.
    Prefer(String),
    /// This instance in any state, unless it fails the call.
    Owner(String),
    /// This instance in any state, or none.
    Bound(String),
    /// One of these, or none.
    Only(Vec<String>),
}

impl Destination {
    /// `target` on any instance of `agent`, as `/agents/<id>.<namespace>` reaches it.
    pub fn new(agent: AgentName, target: PathAndQuery) -> Self {
        Self { route: format!("/agents/{}", agent.route()), agent, target, affinity: Affinity::Any }
    }
}

pub struct OutboundCall {
    pub to: Destination,
    pub origin: Origin,
    pub adapter: &'static dyn Adapter,
    pub operation: Operation,
    pub method: Method,
    pub path: RoutePath,
    /// What goes to the peer on every attempt. Of the reserved headers, only the unsigned extras,
    /// the session, the named capability and a gateway's claims; `sign` adds the rest.
    pub headers: HeaderMap,
    pub extensions: Extensions,
    pub payload: Payload,
    pub intent: Option<Intent>,
    pub context: Context,
    pub message: MessageId,
    pub trace: TraceId,
    /// The request named no trace.
    pub begins_trace: bool,
    /// Set if the caller chose one.
    pub timeout: Option<Duration>,
    /// What its parent had left when it started.
    pub time_left: Option<Duration>,
    pub started: Instant,
    /// Over every attempt so far.
    pub delivered: Delivered,
    /// Whether the called agent is in the registry.
    pub exists: bool,
    /// It has a session or a callback.
    pub keeps_state: bool,
    /// The store in which an earlier attempt may have been recorded.
    pub bound_to: Option<String>,
}

/// A context id, in the caller's own spelling: the agent may compare it with one in the body.
pub struct Context {
    pub id: ContextId,
    pub header: HeaderValue,
    pub generated: bool,
    /// The caller's own header names it, so the body cannot.
    pub is_named: bool,
}

/// The address at which the caller reached this sidecar, in case an answer must lead back to it.
pub struct Origin {
    is_tls: bool,
    authority: Option<Authority>,
    host: Option<HeaderValue>,
}

impl Origin {
    fn of(uri: &Uri, host: Option<HeaderValue>) -> Self {
        let is_tls = uri.scheme() == Some(&Scheme::HTTPS);
        Self { is_tls, authority: uri.authority().cloned(), host }
    }

    pub fn url(&self, route: &str) -> String {
        let host = || self.host.as_ref()?.to_str().ok();
        let host = self.authority.as_ref().map(Authority::as_str).or_else(host);
        let scheme = if self.is_tls { "https" } else { "http" };
        format!("{scheme}://{}{route}", host.unwrap_or("localhost"))
    }
}

impl OutboundCall {
    pub fn timeout_or(&self, default: Duration) -> Duration {
        self.timeout.unwrap_or(default).min(self.time_left.unwrap_or(Duration::MAX))
    }

    pub fn read(
        head: request::Parts,
        to: Destination,
        me: &AgentName,
        limits: &Limits,
    ) -> Result<Self, Problem> {
        let mut fields = head.headers;
        headers::check_size(&fields, limits.headers.as_u64())?;
        let path = RoutePath::parse(to.target.path())?;
        copied::forget(&mut fields, me);
        let mut ours = headers::take_reserved(&mut fields)?;
        adapters::carry_over(&head.method, &mut fields);
        headers::strip_hop_by_hop(&mut fields);
        if head.version == http::Version::HTTP_2 {
            headers::join_cookies(&mut fields);
        }
        let origin = Origin::of(&head.uri, fields.remove(header::HOST));
        // The sidecar has already let the caller continue, by reading the body.
        fields.remove(header::EXPECT);

        let context = match headers::parse(&ours, &headers::CONTEXT_ID)? {
            Some(id) => {
                let header = ours[headers::CONTEXT_ID].clone();
                Context { id, header, generated: false, is_named: true }
            }
            None => {
                let inherited = Parent::context_in(&head.extensions);
                let id = inherited.unwrap_or_else(ContextId::generate);
                Context { id, header: id.header(), generated: inherited.is_none(), is_named: false }
            }
        };
        let message =
            ours.get(headers::MESSAGE_ID).or(fields.get(headers::IDEMPOTENCY_KEY)).cloned();
        let message = message.map_or_else(|| Ok(MessageId::generate()), MessageId::from_header)?;
        let named = ours.get(headers::TRACE_ID);
        let begins_trace = named.is_none() && !fields.contains_key(headers::TRACEPARENT);
        let trace = Traceparent::join(&mut fields, named).trace;
        let session = headers::parse::<SessionId>(&ours, &headers::SESSION_ID)?;
        let callback = ours.remove(headers::CALLBACK);
        let keeps_state = session.is_some() || callback.is_some();
        if let Some(session) = session {
            fields.insert(headers::SESSION_ID, session.header());
        }
        if let Some(callback) = callback {
            fields.insert(headers::CALLBACK, callback);
        }
        if let Some(capability) = ours.remove(headers::CAPABILITY) {
            fields.insert(headers::CAPABILITY, capability);
        }
        if let Some(Vouched(claims)) = head.extensions.get() {
            fields.insert(headers::CLAIMS, claims.clone());
        }
        Ok(Self {
            time_left: head.extensions.get::<Parent>().and_then(|parent| parent.time_left(&fields)),
            to,
            origin,
            adapter: adapters::PLAIN,
            operation: Operation::default(),
            method: head.method,
            path,
            headers: fields,
            extensions: head.extensions,
            payload: Payload::Spent,
            intent: headers::parse(&ours, &headers::INTENT)?,
            context,
            message,
            trace,
            begins_trace,
            timeout: timeout::requested(&ours)?,
            started: Instant::now(),
            delivered: Delivered::No,
            exists: false,
            keeps_state,
            bound_to: None,
        })
    }
}
