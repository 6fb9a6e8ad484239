//! The life of a call that this sidecar's agent makes: resolve, pick, sign, send, retry.

mod a2a;
mod answer;
mod call;
mod callback;
mod capability;
mod catalogue;
mod envelope;
mod lookup;
mod mcp;
mod pick;
mod plan;
mod protocols;
mod retry;
mod routes;
mod send;
mod session;
mod terms;
mod upstream;
mod websocket;

use std::sync::Arc;

pub use call::{Affinity, Destination, OutboundCall};
use http::{HeaderValue, Request, Response};
use protocols::Kind;
use retry::{Attempts, Failure};
use terms::Terms;
use tokio::time::{Instant, sleep_until, timeout_at};
pub use upstream::Upstream;

use crate::{
    config::{Limits, RoutingSettings, Settings},
    identity::Identity,
    protocol::{AgentName, Code, Delivered, Problem, headers, timeout},
    registry::{Directory, Members},
    store::Store,
    telemetry::{Direction, Metrics, Mishap, Span, Tracer},
    transport::{Body, Buffers, OpenCalls, Payload},
};

pub struct Outbound {
    pub name: AgentName,
    pub identity: Arc<Identity>,
    pub directory: Directory<Upstream>,
    /// The calling agent's own part of the store.
    pub store: Store,
    pub open: Arc<OpenCalls>,
    pub metrics: Arc<Metrics>,
    pub tracer: Option<Arc<Tracer>>,
    pub limits: Limits,
    from: HeaderValue,
    from_instance: HeaderValue,
    routing: RoutingSettings,
    plans_first: bool,
    /// Whether the agent takes calls too.
    serves: bool,
    /// A gateway's callers are not members of the mesh.
    hides_catalogue: bool,
    buffers: Buffers,
    /// A budget apart, since an envelope is still held while its payload waits for `buffers`.
    envelopes: Buffers,
    /// Where this sidecar's share of a large agent's instances begins.
    offset: usize,
    owners: a2a::Owners,
    retries: metrics::Counter,
}

impl Outbound {
    pub fn new(
        settings: &Settings,
        identity: Arc<Identity>,
        directory: Directory<Upstream>,
        store: Store,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Self> {
        let (name, limits) = (settings.agent.name()?, settings.limits);
        Ok(Self {
            from: name.as_str().try_into()?,
            from_instance: settings.agent.instance.as_str().try_into()?,
            open: OpenCalls::new(limits.open_calls),
            tracer: Tracer::start(settings, &metrics)?,
            hides_catalogue: settings.gateway.as_ref().is_some_and(|gateway| !gateway.catalogue),
            routing: settings.routing.clone(),
            plans_first: settings.context.plan_before_execute,
            serves: settings.agent.port.is_some(),
            buffers: Buffers::new(&limits),
            envelopes: Buffers::new(&limits),
            owners: a2a::Owners::default(),
            offset: fastrand::usize(..),
            retries: metrics.counter("reach_retries_total", "Attempts after a call's first.", &[]),
            name,
            identity,
            directory,
            store,
            metrics,
            limits,
        })
    }

    /// Carries one request to `destination`. Every failure becomes a problem response.
    pub async fn call(&self, to: Destination, mut request: Request<Body>) -> Response<Body> {
        let begin = |tracer| {
            Tracer::begin(tracer, Direction::Outbound, &to.agent, Some(&to.target), &mut request)
        };
        let span = self.tracer.as_ref().and_then(begin);
        let (head, body) = request.into_parts();
        let mut call = match OutboundCall::read(head, to, &self.name, &self.limits) {
            Ok(call) => call,
            Err(problem) => return Span::end_with(span, self.refuse(problem)),
        };
        let result = self.carry(&mut call, body).await;
        let mut response = answer::for_caller(&call, result);
        if call.keeps_state {
            Box::pin(self.end_turn(&call, &mut response)).await;
        }
        self.count(call.exists.then_some(&call.to.agent), &response, call.started);
        self.note_mishap(&call, &response);
        Span::end_with(span, response)
    }

    /// Answers a request that named no agent, or was too malformed to become a call.
    pub fn refuse(&self, problem: Problem) -> Response<Body> {
        let response = problem.into_response();
        self.count(None, &response, Instant::now());
        response
    }

    async fn carry(&self, call: &mut OutboundCall, body: Body) -> Result<Response<Body>, Problem> {
        let open = self.open.enter()?;
        let limit = call.timeout.unwrap_or(timeout::DEFAULT);
        let mut members = timeout_at(call.started + limit, self.prepare(call, body))
            .await
            .map_err(|_| timeout::exceeded(limit, Delivered::No))??;
        let mut attempts = Attempts::default();
        loop {
            let failure = match self.pick(&members, call, attempts.tried()) {
                Ok(instance) => {
                    let terms = Terms::agree(call, instance.record.profile.as_deref())?;
                    if self.plans_first {
                        Box::pin(self.require_plan(call, &terms)).await?;
                    }
                    match self.attempt(call, &terms, instance).await {
                        Ok(response) => {
                            if self.plans_first {
                                Box::pin(self.record_plan(call, &terms)).await;
                            }
                            let response = response.map(|body| body.holding(open));
                            return protocols::adapt_answer(call, response).await;
                        }
                        Err(failure) => {
                            attempts.failed_at(&instance.record, terms.deadline);
                            failure
                        }
                    }
                }
                Err(problem) => Failure::of(problem),
            };
            let another = self
                .pick(&members, call, attempts.tried())
                .is_ok_and(|next| attempts.is_new(&next.record));
            sleep_until(attempts.next(failure, another, call)?).await;
            self.retries.increment(1);
            members = self.directory.agent(&call.to.agent).await?;
        }
    }

    /// Finds the agent's instances, and only then spends memory on the body.
    async fn prepare(
        &self,
        call: &mut OutboundCall,
        body: Body,
    ) -> Result<Arc<Members<Upstream>>, Problem> {
        let members = self.directory.agent(&call.to.agent).await?;
        if members.instances.is_empty() {
            let detail = format!(
                "no instance of {} is registered: check the name and namespace, and that its sidecar is ready",
                call.to.agent
            );
            return Err(Problem::refusal(Code::AgentNotFound, detail));
        }
        call.exists = true;
        call.payload = match call.kind {
            Kind::WebSocket => websocket::begin(call),
            _ if headers::is_grpc(&call.headers) => Payload::Stream(body),
            _ => self.buffers.read(body).await?,
        };
        self.adapt(call, &members).await?;
        if call.keeps_state {
            Box::pin(self.join_session(call, &members)).await;
            Box::pin(self.grant_callback(call)).await?;
        }
        Ok(members)
    }

    /// Tells the console why a call went wrong.
    fn note_mishap(&self, call: &OutboundCall, response: &Response<Body>) {
        if response.status().as_u16() >= 400 {
            self.metrics.mishap(&Mishap {
                to: &call.to.agent,
                exists: call.exists,
                status: response.status().as_u16(),
                problem: response.extensions().get(),
                path: call.to.target.path(),
                instance: headers::text(response.headers(), &headers::INSTANCE),
                trace_id: call.trace.header().to_str().unwrap_or_default(),
            });
        }
    }

    fn count(&self, peer: Option<&AgentName>, response: &Response<Body>, started: Instant) {
        let error = response.extensions().get::<Problem>().map(|problem| problem.code);
        self.metrics.call(Direction::Outbound, peer, response.status(), error, started.elapsed());
    }
}
