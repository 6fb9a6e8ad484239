//! The life of a call that this sidecar's agent makes: resolve, classify, bind, place, sign, send,
//! retry.

mod answer;
mod attempts;
mod bind;
mod call;
mod callback;
mod canary;
mod capability;
mod catalogue;
mod chain;
mod classify;
mod envelope;
mod key;
mod lookup;
mod options;
mod owner;
mod pick;
mod placement;
mod plan;
mod report;
mod reserve;
mod retry;
mod retry_budget;
mod routes;
mod second_send;
mod send;
mod session;
mod sign;
mod stop;
mod upstream;

use std::sync::Arc;

use attempts::Attempts;
pub use call::{Affinity, Destination, OutboundCall};
use http::{HeaderValue, Request, Response};
use options::CallOptions;
use report::CountedCall;
use retry::Failure;
use tokio::time::timeout_at;
pub use upstream::Upstream;

use crate::{
    adapters::{self, Framing},
    chain::{Chains, Parent},
    config::{Limits, RoutingSettings, Settings},
    identity::Identity,
    protocol::{AgentName, Code, Delivered, Problem, timeout},
    registry::{Directory, Members},
    store::Store,
    telemetry::{Direction, Metrics, Span, Tracer},
    transport::{Body, Buffers, OpenCalls, Payload, Tunnel},
};

pub struct Outbound {
    pub name: AgentName,
    pub identity: Arc<Identity>,
    pub directory: Directory<Upstream>,
    /// The calling agent's own part of the store.
    pub store: Store,
    pub open: Arc<OpenCalls>,
    pub chains: Arc<Chains>,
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
    owners: owner::Owners,
    budgets: retry_budget::Budgets,
    stop_rates: stop::StopRates,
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
            chains: Chains::new(&name, settings.chain, identity.clone())?,
            tracer: Tracer::start(settings, &metrics)?,
            hides_catalogue: settings.gateway.as_ref().is_some_and(|gateway| !gateway.catalogue),
            routing: settings.routing.clone(),
            plans_first: settings.context.plan_before_execute,
            serves: settings.agent.port.is_some(),
            buffers: Buffers::new(&limits),
            envelopes: Buffers::new(&limits),
            owners: owner::Owners::default(),
            offset: fastrand::usize(..),
            budgets: retry_budget::Budgets::default(),
            stop_rates: stop::StopRates::default(),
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
        let mut counted = match OutboundCall::read(head, to, &self.name, &self.limits) {
            Ok(call) => CountedCall::new(self, call),
            Err(problem) => return Span::end_with(span, self.refuse(problem)),
        };
        let result = self.carry(&mut counted.call, body).await;
        let mut response = answer::for_caller(&counted.call, result);
        if counted.call.keeps_state {
            Box::pin(self.end_turn(&counted.call, &mut response)).await;
        }
        counted.answered(&response);
        answer::word_refusal(&counted.call, Span::end_with(span, response))
    }

    async fn carry(&self, call: &mut OutboundCall, body: Body) -> Result<Response<Body>, Problem> {
        let open = self.open.enter(call.to.agent.as_str())?;
        let limit = call.timeout_or(timeout::DEFAULT);
        let prepared =
            timeout_at(call.started + limit, std::pin::pin!(self.prepare(call, body))).await;
        let members = prepared.map_err(|_| timeout::exceeded(limit, Delivered::No))??;
        let response = match call.extensions.get().is_some_and(Parent::can_be_cancelled) {
            true => Box::pin(self.send_as_child(call, members)).await?,
            false => self.send_with_retries(call, members).await?,
        };
        let response = open.until_read(&call.method, response);
        answer::translate(call, response).await
    }

    /// All that comes before the first attempt.
    async fn prepare(
        &self,
        call: &mut OutboundCall,
        body: Body,
    ) -> Result<Arc<Members<Upstream>>, Problem> {
        let members = self.resolve(call).await?;
        call.payload = self.read_body(call, body).await?;
        classify::classify(call, &members).await;
        self.check_parent(call, &members)?;
        self.bind(call, &members).await?;
        if call.keeps_state {
            Box::pin(self.permit_callback(call, &members)).await?;
        }
        Ok(members)
    }

    /// Finds the agent's instances, before any memory is spent on the body.
    async fn resolve(&self, call: &mut OutboundCall) -> Result<Arc<Members<Upstream>>, Problem> {
        let members = self.directory.agent(&call.to.agent).await?;
        call.exists = !members.instances.is_empty();
        if call.exists {
            return Ok(members);
        }
        let detail = format!(
            "no instance of {} is registered: check the name and namespace, and that its sidecar is ready",
            call.to.agent
        );
        Err(Problem::refusal(Code::AgentNotFound, detail))
    }

    async fn read_body(&self, call: &OutboundCall, body: Body) -> Result<Payload, Problem> {
        match adapters::framing(&call.method, &call.headers) {
            Some(Framing::Tunnel) => Ok(Payload::Tunnel(Tunnel::default())),
            Some(Framing::Stream) => Ok(Payload::Stream(body)),
            None => self.buffers.read(body, call.to.agent.as_str()).await,
        }
    }

    async fn send_with_retries(
        &self,
        call: &mut OutboundCall,
        mut members: Arc<Members<Upstream>>,
    ) -> Result<Response<Body>, Problem> {
        let mut attempts = Attempts::default();
        loop {
            let failure = match self.place(&members, call, &attempts).await {
                Ok(placement) => {
                    let options = CallOptions::at(call, placement.profile())?;
                    self.continue_chain(call, &options)?;
                    self.require_plan(call, &options).await?;
                    match self.attempt(call, &options, &placement, &attempts).await {
                        Ok(response) => {
                            self.record_plan(call, &options).await;
                            return Ok(response);
                        }
                        Err(failure) => attempts.note(failure, &placement, call, &options),
                    }
                }
                Err(problem) => Failure::of(problem),
            };
            Box::pin(self.before_retry(failure, &members, call, &mut attempts)).await?;
            members = self.directory.agent(&call.to.agent).await?;
        }
    }
}
