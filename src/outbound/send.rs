//! One attempt: connect to the chosen instance, sign, send, and judge what came back.

use std::{
    io,
    time::{Duration, SystemTime},
};

use http::{HeaderValue, Request, Response};
use http_body_util::LengthLimitError;
use tokio::{
    net::TcpStream,
    time::{Instant, timeout, timeout_at},
};

use super::{CallOptions, Failure, Outbound, OutboundCall, answer, pick::Instance};
use crate::{
    protocol::{
        self, AgentName, Code, Delivered, Problem, headers,
        signature::{self, Signed},
    },
    transport::{Body, Payload, SendError, link::Link},
};

/// For TCP, TLS and the first round trip together. It allows one lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

impl Outbound {
    pub(super) async fn attempt(
        &self,
        call: &mut OutboundCall,
        options: &CallOptions,
        instance: &Instance,
    ) -> Result<Response<Body>, Failure> {
        let (outstanding, before) = (instance.local.begin(), call.delivered);
        let result = timeout_at(options.deadline, self.exchange(call, options, instance)).await;
        let problem = match result {
            Ok(Ok(response)) => {
                if response.status().is_server_error() && !is_replayed(&response) {
                    instance.local.failed()
                } else {
                    instance.local.succeeded()
                }
                return Ok(response.map(|body| body.holding(outstanding)));
            }
            Ok(Err(problem)) => problem,
            Err(_) => protocol::timeout::exceeded(options.timeout, call.delivered),
        };
        if matches!(problem.code, Code::Unavailable | Code::AgentFailed | Code::SignatureInvalid) {
            instance.local.failed();
        }
        call.delivered = before.max(problem.delivered);
        Err(Failure::at(&instance.record, problem, call, options))
    }

    async fn exchange(
        &self,
        call: &mut OutboundCall,
        options: &CallOptions,
        instance: &Instance,
    ) -> Result<Response<Body>, Problem> {
        let connect = || self.connect(&instance.record.reach_addr, &call.to.agent);
        let link = instance.local.links.get(connect).await.map_err(|error| {
            instance.local.unreachable();
            self.problem(SendError::Connect(error), instance)
        })?;
        let request = self.sign(call, options);
        call.delivered = call.delivered.max(Delivered::Unknown);
        let give_back = async {
            if call.payload.is_charged() {
                Box::pin(self.buffers.wanted_back()).await;
                call.payload = Payload::Spent;
            }
            std::future::pending().await
        };
        let sent = tokio::select! {
            biased;
            sent = link.send(request) => sent,
            never = give_back => never,
        };
        let mut response = sent.map_err(|error| self.problem(error, instance))?;
        let load = response.headers_mut().remove(headers::LOAD);
        if let Some(load) = load.and_then(|load| load.to_str().ok()?.parse().ok()) {
            instance.local.reported(load);
        }
        if response.headers().contains_key(headers::ERROR) && !is_replayed(&response) {
            return Box::pin(answer::peer_problem(response)).await;
        }
        Ok(response)
    }

    /// Each attempt gets a fresh signature and is told the time that is left.
    fn sign(&self, call: &mut OutboundCall, options: &CallOptions) -> Request<Body> {
        let mut fields = http::HeaderMap::with_capacity(call.headers.len() + 12);
        fields.extend(call.headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        let left = options.deadline.saturating_duration_since(Instant::now());
        fields.insert(headers::VERSION, HeaderValue::from_static(protocol::VERSION));
        fields.insert(headers::FROM, self.from.clone());
        fields.insert(headers::FROM_INSTANCE, self.from_instance.clone());
        fields.insert(headers::TO, call.to.agent.header());
        fields.insert(headers::CONTEXT_ID, call.context.header.clone());
        fields.insert(headers::MESSAGE_ID, call.message.header());
        fields.insert(
            headers::TIMEOUT_MS,
            (left.as_millis() as u64 + 1).min(options.timeout.as_millis() as u64).into(),
        );
        fields.insert(
            headers::BODY_HASH,
            call.payload.bytes().map_or(signature::STREAM, |b| signature::body_hash(b)),
        );
        if let Some(intent) = options.intent {
            fields.insert(headers::INTENT, HeaderValue::from_static(intent.as_str()));
        }
        if let Some(capability) = &options.capability {
            fields.insert(headers::CAPABILITY, capability.clone());
        }
        if options.checks_lock {
            fields.insert(headers::CHECK_LOCK, HeaderValue::from_static("true"));
        }
        let signed =
            Signed { method: &call.method, target: options.target.as_str(), headers: &fields };
        let signature =
            self.identity.keys().sign(signed, protocol::unix_seconds(SystemTime::now()));
        fields.insert(headers::SIGNATURE, signature);

        let mut request = Request::new(call.payload.body());
        *request.method_mut() = call.method.clone();
        *request.uri_mut() = options.target.clone().into();
        *request.headers_mut() = fields;
        request
    }

    /// A link to `agent` and no other, which takes no new call once either side's certificate or
    /// our roots are no longer what the handshake saw.
    async fn connect(&self, address: &str, agent: &AgentName) -> io::Result<Link> {
        let mut changes = self.identity.changes();
        changes.mark_unchanged();
        let open = async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let (stream, peer) = self.identity.connect(stream, agent).await?;
            let valid_for = peer.expires.duration_since(SystemTime::now()).unwrap_or_default();
            let retire = async move { drop(timeout(valid_for, changes.changed()).await) };
            Link::open(stream, &self.limits, true, retire).await
        };
        timeout(CONNECT_TIMEOUT, open).await?
    }

    fn problem(&self, error: SendError, instance: &Instance) -> Problem {
        let record = &instance.record;
        let who = format!(
            "{}/{} ({} at {})",
            record.namespace, record.agent_id, record.instance_id, record.reach_addr
        );
        match error {
            SendError::Lost(error) if error.is::<LengthLimitError>() => {
                self.buffers.too_large().with_delivered(Delivered::Unknown)
            }
            SendError::Lost(error) => Problem::new(
                Code::AgentFailed,
                format!(
                    "the connection to {who} was lost, and the call may have run: {error}; check before you repeat it"
                ),
            ),
            error => Problem::refusal(
                Code::Unavailable,
                format!("{who}: {error}; check that sidecar with `reach doctor`"),
            ),
        }
    }
}

/// A stored result says nothing of the instance that passes it on, even if it is an error.
fn is_replayed(response: &Response<Body>) -> bool {
    response.headers().contains_key(headers::REPLAYED)
}
