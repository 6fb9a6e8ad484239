//! A span for each call that a sidecar sends or serves, linked by W3C `traceparent`.
//!
//! A sidecar with no collector has no [`Tracer`], and passes `traceparent` on as it came.

use std::{
    sync::Arc,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use http::{HeaderMap, HeaderName, Request, Response, uri::PathAndQuery};
use opentelemetry_proto::tonic::{
    common::v1::any_value::Value,
    trace::v1::{self as otlp, span::SpanKind, status::StatusCode},
};

use super::{
    Direction, Metrics,
    otlp::{Exporter, attribute},
};
use crate::{
    config::Settings,
    protocol::{AgentName, TraceId, Traceparent, headers},
    transport::Body,
};

/// Longer values are cut, so that the queue's bound on spans is a bound on memory too.
const LONGEST_VALUE: usize = 256;

/// What a peer's request tells of its call. An agent's own may hold copies from another call.
static ASKED: [(HeaderName, &str); 3] = [
    (headers::INTENT, "agent_reach.intent"),
    (headers::CAPABILITY, "agent_reach.capability"),
    (headers::FROM_INSTANCE, "agent_reach.caller_instance"),
];

/// What a request or its answer tells. The answer is right where they differ.
static SETTLED: [(HeaderName, &str); 5] = [
    (headers::CONTEXT_ID, "agent_reach.context_id"),
    (headers::MESSAGE_ID, "agent_reach.message_id"),
    (headers::SESSION_ID, "agent_reach.session_id"),
    (headers::INSTANCE, "agent_reach.instance"),
    (headers::REPLAYED, "agent_reach.replayed"),
];

pub struct Tracer {
    exporter: Exporter,
    sample_ratio: f64,
}

/// Exported when it is dropped, so a call that is cancelled has one too.
pub struct Span {
    tracer: Arc<Tracer>,
    record: otlp::Span,
    started: Instant,
    answered: bool,
}

impl Tracer {
    /// `None` unless the settings name a collector. The export runs on the current runtime.
    pub fn start(settings: &Settings, metrics: &Metrics) -> anyhow::Result<Option<Arc<Self>>> {
        let Some(endpoint) = &settings.tracing.endpoint else { return Ok(None) };
        let exporter = Exporter::start(endpoint, settings, metrics)?;
        Ok(Some(Arc::new(Self { exporter, sample_ratio: settings.tracing.sample_ratio })))
    }

    /// Begins a span below the request's `traceparent`, and makes it the parent of what follows.
    /// `None` if the trace is not sampled. `target` is the called agent's, if not the request's.
    pub fn begin(
        self: &Arc<Self>,
        direction: Direction,
        peer: &AgentName,
        target: Option<&PathAndQuery>,
        request: &mut Request<Body>,
    ) -> Option<Box<Span>> {
        let fields = request.headers_mut();
        let parent = fields.get(headers::TRACEPARENT);
        let parent = parent.and_then(|parent| Traceparent::parse(parent.as_bytes()));
        let root = |trace| Traceparent::new(trace, fastrand::f64() < self.sample_ratio);
        let (own, parent) = match parent {
            Some(parent) if parent.is_undecided() => (root(parent.trace), None),
            Some(Traceparent { sampled: false, .. }) => return None,
            Some(parent) => (Traceparent::new(parent.trace, true), Some(parent)),
            None => {
                fields.remove(headers::TRACESTATE);
                (root(named_trace(fields)), None)
            }
        };
        fields.insert(headers::TRACEPARENT, own.header());
        if !own.sampled {
            return None;
        }
        let (method, path) = (
            cut(request.method().as_str()),
            target.map_or(request.uri().path(), PathAndQuery::path),
        );
        let (kind, name) = match direction {
            Direction::Outbound => (SpanKind::Client, format!("{method} to {peer}")),
            Direction::Inbound => (SpanKind::Server, format!("{method} from {peer}")),
        };
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let record = otlp::Span {
            trace_id: own.trace.0.into(),
            span_id: own.span.into(),
            parent_span_id: parent.map(|parent| parent.span.into()).unwrap_or_default(),
            name,
            kind: kind.into(),
            start_time_unix_nano: since_epoch.as_nanos() as u64,
            ..Default::default()
        };
        let mut span = Box::new(Span {
            tracer: self.clone(),
            record,
            started: Instant::now(),
            answered: false,
        });
        span.set("http.request.method", Value::StringValue(method));
        span.set("url.path", Value::StringValue(cut(path)));
        span.set("agent_reach.peer", Value::StringValue(peer.to_string()));
        if kind == SpanKind::Server {
            span.copy(request.headers(), &ASKED);
            span.copy(request.headers(), &SETTLED);
        }
        Some(span)
    }

    /// Gives the collector a moment to take what is still queued.
    pub async fn flush(&self) {
        self.exporter.flush().await;
    }
}

impl Span {
    /// Records the answer's head, and makes the span end with its body.
    pub fn end_with(span: Option<Box<Self>>, response: Response<Body>) -> Response<Body> {
        let Some(mut span) = span else { return response };
        span.record_answer(&response);
        response.map(|body| body.holding(span))
    }

    fn record_answer(&mut self, response: &Response<Body>) {
        self.answered = true;
        let status = response.status();
        self.set("http.response.status_code", Value::IntValue(status.as_u16().into()));
        self.copy(response.headers(), &SETTLED);
        let code = headers::text(response.headers(), &headers::ERROR);
        // By OpenTelemetry's conventions, a 4xx is the client's failure and not the server's.
        let is_client = self.record.kind() == SpanKind::Client;
        if status.is_server_error() || (status.is_client_error() && is_client) {
            self.fail(code.unwrap_or(status.as_str()));
        }
    }

    fn fail(&mut self, kind: &str) {
        self.set("error.type", Value::StringValue(cut(kind)));
        self.record.status =
            Some(otlp::Status { code: StatusCode::Error.into(), message: String::new() });
    }

    fn copy(&mut self, fields: &HeaderMap, wanted: &[(HeaderName, &str)]) {
        for (name, key) in wanted {
            if let Some(text) = headers::text(fields, name) {
                self.set(key, Value::StringValue(cut(text)));
            }
        }
    }

    fn set(&mut self, key: &str, value: Value) {
        self.record.attributes.retain(|earlier| earlier.key != key);
        self.record.attributes.push(attribute(key, value));
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if !self.answered {
            self.fail("cancelled");
        }
        let mut record = std::mem::take(&mut self.record);
        record.end_time_unix_nano =
            record.start_time_unix_nano + self.started.elapsed().as_nanos() as u64;
        self.tracer.exporter.send(record);
    }
}

/// The trace that `Agent-Reach-Trace-ID` names, in either spelling, or else a new one.
fn named_trace(fields: &HeaderMap) -> TraceId {
    let named = fields.get(headers::TRACE_ID).or_else(|| fields.get("x-agent-reach-trace-id"));
    named.and_then(|id| TraceId::parse(id.as_bytes())).unwrap_or_else(TraceId::generate)
}

fn cut(text: &str) -> String {
    text[..text.floor_char_boundary(LONGEST_VALUE)].to_owned()
}
