//! The life of a call that reaches this sidecar from a peer: verify, classify, authorize, hand
//! back, limit, validate, wait for a slot, de-duplicate, deliver, inspect.

mod answer_reader;
mod audit;
mod authorize;
mod call;
mod callback;
mod capture;
mod chain;
mod classify;
mod connection;
mod deduplicate;
mod deliver;
mod detached;
mod hand_back;
mod inspect;
mod key;
mod listing;
mod lookup;
mod outcome;
mod ownership;
mod profile;
mod report;
mod routing;
mod run;
mod session;
mod slots;
mod stall;
mod unsettled;
mod validate;
mod verify;

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use audit::AuditEntry;
pub use call::InboundCall;
use http::{HeaderValue, Request, Response};
use parking_lot::Mutex;
pub use profile::ActiveProfile;
use tokio::{sync::watch, time::timeout_at};
use tokio_util::sync::CancellationToken;

use crate::{
    adapters::session::Seal,
    chain::Chains,
    config::{Live, Settings},
    health::{Failures, Health},
    identity::Identity,
    policy::{Access, Inspector, JsonReader, RateLimits, Restrictions, Slots},
    protocol::{
        AgentName, Code, Delivered, Problem, headers,
        routing::{SLOT_PATH, is_question},
        stateful::is_lookup,
        timeout,
    },
    store::Store,
    telemetry::{Direction, Metrics, Span, Tracer},
    transport::{AgentClient, Body, Buffers, OpenCall, OpenCalls},
};

/// The agent that this sidecar serves, and what is known of it.
pub struct Served {
    pub client: AgentClient,
    pub open: Arc<OpenCalls>,
    pub health: watch::Receiver<Health>,
    pub failures: Arc<Failures>,
    /// `None` until it is known which paths the agent exposes.
    pub active: watch::Receiver<Option<Arc<ActiveProfile>>>,
}

pub struct Inbound {
    name: AgentName,
    instance: HeaderValue,
    settings: Arc<Settings>,
    identity: Arc<Identity>,
    store: Store,
    chains: Arc<Chains>,
    metrics: Arc<Metrics>,
    tracer: Option<Arc<Tracer>>,
    pub agent: Served,
    access: Live<Access>,
    pub restrictions: Restrictions,
    rates: RateLimits,
    pub slots: Slots,
    reserved: slots::Reserved,
    usual_silence: stall::UsualSilence,
    json: JsonReader,
    inspector: Inspector,
    seal: Seal,
    buffers: Buffers,
    /// For answers on their way to or from the store, which a slow caller can keep in memory.
    answers: Buffers,
    /// A budget apart, since an answer that was inspected is still held while it waits for `answers`.
    inspected: Buffers,
    detached: detached::Detached,
    closed: AtomicBool,
    /// The same, for those that wait. Asking it takes a lock.
    closing: Mutex<CancellationToken>,
}

impl Inbound {
    pub fn new(
        settings: Arc<Settings>,
        identity: Arc<Identity>,
        store: Store,
        chains: Arc<Chains>,
        metrics: Arc<Metrics>,
        tracer: Option<Arc<Tracer>>,
        agent: Served,
    ) -> anyhow::Result<Arc<Self>> {
        let name = settings.agent.name()?;
        Ok(Arc::new(Self {
            instance: settings.agent.instance.as_str().try_into()?,
            access: Access::follow(&settings)?,
            restrictions: Restrictions::default(),
            rates: RateLimits::default(),
            slots: Slots::default(),
            reserved: slots::Reserved::default(),
            usual_silence: stall::UsualSilence::default(),
            json: JsonReader::new(&settings.limits),
            inspector: Inspector::new(&settings.results),
            seal: Seal::generate()?,
            buffers: Buffers::for_peers(&settings.limits),
            answers: capture::budget(&settings.limits),
            inspected: capture::budget(&settings.limits),
            detached: detached::Detached::default(),
            closed: false.into(),
            closing: Mutex::default(),
            name,
            settings,
            identity,
            store,
            chains,
            metrics,
            tracer,
            agent,
        }))
    }

    /// From now on, new calls are refused as not delivered.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.closing.lock().cancel();
    }

    pub fn reopen(&self) {
        self.agent.open.reopen();
        *self.closing.lock() = CancellationToken::new();
        self.closed.store(false, Relaxed);
    }

    /// Answers one request from `peer`. Every failure becomes a problem response.
    async fn answer(
        self: Arc<Self>,
        peer: Result<AgentName, Problem>,
        mut request: Request<Body>,
    ) -> Response<Body> {
        let begin =
            |(tracer, peer)| Tracer::begin(tracer, Direction::Inbound, peer, None, &mut request);
        let span = self.tracer.as_ref().zip(peer.as_ref().ok()).and_then(begin);
        let mut audit = AuditEntry::begin(&self, peer.as_ref().ok(), &request);
        let result = match peer {
            Ok(peer) => self.serve(peer, request, &mut audit).await,
            Err(problem) => Err(problem),
        };
        let mut response = result.unwrap_or_else(Problem::into_response);
        audit.end(&response);
        let load = self.agent.open.working().max(self.agent.health.borrow().backlog as usize);
        response.headers_mut().insert(headers::LOAD, load.into());
        response.headers_mut().insert(headers::INSTANCE, self.instance.clone());
        Span::end_with(span, response)
    }

    async fn serve(
        self: &Arc<Self>,
        peer: AgentName,
        request: Request<Body>,
        audit: &mut AuditEntry<'_>,
    ) -> Result<Response<Body>, Problem> {
        let (head, body) = request.into_parts();
        let (open, active) = self.admit(&peer)?;
        let mut call = self.verify(peer, head, active, open)?;
        if call.headers.contains_key(headers::RESULT_STATUS) {
            return Box::pin(self.take_callback(call, body, audit)).await;
        }
        self.allow(&mut call).await?;
        audit.admitted(&call);
        self.verify_body(&mut call, body).await?;
        if is_lookup(&call.path) {
            audit.allowed();
            return Box::pin(self.look_up(*call)).await;
        }
        self.read_grants(&mut call).await?;
        if is_question(&call.path) {
            audit.dismiss();
            return Box::pin(self.answer_question(*call)).await;
        }
        self.classify(&mut call).await?;
        audit.classified(&call);
        self.authorize(&call).await?;
        self.check_ownership(&mut call).await?;
        if let Some(handed_back) = self.hand_back(&mut call).await {
            audit.dismiss();
            return Ok(handed_back);
        }
        self.limit(&call)?;
        self.validate(&call).await?;
        self.derive_key(&mut call).await?;
        audit.allowed();
        if let Some(ended) = self.detached.would_cancel(&call) {
            return Ok(self.deliver_after(ended, call));
        }
        if self.needs_store(&call) {
            return Box::pin(self.deduplicate_and_deliver(*call)).await;
        }
        self.wait_for_slot(&call).await?;
        self.deliver_in_time(call).await
    }

    /// What a caller's sidecar asks about a call that it has yet to place, or has placed here.
    async fn answer_question(&self, call: InboundCall) -> Result<Response<Body>, Problem> {
        let answer = async {
            match call.path.as_str() {
                SLOT_PATH => self.reserve_slot(call).await,
                _ => self.report_stall(call).await,
            }
        };
        let closing = self.closing.lock().clone();
        closing.run_until_cancelled(answer).await.ok_or_else(|| self.draining())?
    }

    async fn deliver_in_time(&self, call: Box<InboundCall>) -> Result<Response<Body>, Problem> {
        let (deadline, limit) = (call.deadline, call.timeout);
        let ended = timeout_at(deadline, pin!(self.deliver_and_inspect(call))).await;
        ended.map_err(|_| timeout::exceeded(limit, Delivered::Unknown))?
    }

    fn unavailable(&self, why: &str) -> Problem {
        Problem::refusal(Code::Unavailable, format!("an instance of {} {why}", self.name))
    }

    fn draining(&self) -> Problem {
        self.unavailable("is draining: try again, to reach another")
    }

    fn admit(&self, peer: &AgentName) -> Result<(OpenCall, Arc<ActiveProfile>), Problem> {
        // Counted first, so that a drain which has closed the port either sees this call or stops it.
        let open = self.agent.open.enter(peer.as_str())?;
        if self.closed.load(Relaxed) {
            return Err(self.draining());
        }
        let active = self.agent.active.borrow().clone();
        Ok((
            open,
            active.ok_or_else(|| {
                self.unavailable("has not yet said what it offers: see its sidecar's /readyz")
            })?,
        ))
    }
}
