//! Traces, as OpenTelemetry's own message definitions read what the sidecars export.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use http_body::Frame;
use serde_json::{Value, json};

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

struct Collector(PythonAgent);

impl Collector {
    async fn start() -> Self {
        Self(PythonAgent::start("tests/agents/otlp_collector.py", &[]).await)
    }

    /// Waits until there are `count` spans, and gives all that there are, oldest first.
    async fn spans(&self, count: usize) -> Vec<Value> {
        let enough = async || {
            let lines = self.0.process.stdout();
            let spans: Vec<Value> = lines.lines().flat_map(serde_json::from_str).collect();
            (spans.len() >= count).then_some(spans)
        };
        let mut spans = eventually_some("the spans arrive", enough).await;
        spans.sort_by_key(|span| span["start"].as_u64());
        spans
    }
}

fn exporting_to(port: u16) -> Value {
    json!({"tracing": {"endpoint": format!("http://127.0.0.1:{port}")}, "drain": {"grace": "0s"}})
}

#[tokio::test]
async fn a_chain_of_three_agents_is_one_trace() {
    let (mesh, collector, last) = tokio::join!(Mesh::start(), Collector::start(), Agent::echo());
    let plan = |id| mesh.sidecar(id).settings(exporting_to(collector.0.port));
    let local = format!("127.0.0.1:{}", free_port());
    let onward = format!("http://{local}/agents/supplier/quote");
    let middle = Agent::start(move |call| {
        let request = client().post(&onward).header("traceparent", &call.headers["traceparent"]);
        async move { reply(request.answer().await.status, "") }
    })
    .await;
    let with_token = json!({"tracing": {"headers_env": "OTLP_HEADERS"}});
    let (planner, stock, _supplier) = tokio::join!(
        plan("planner")
            .settings(with_token)
            .env("OTLP_HEADERS", "authorization=Bearer%20t")
            .start(),
        plan("stock").agent(middle.port).settings(json!({"listen": {"local": local}})).start(),
        plan("supplier").agent(last.port).start(),
    );

    let request = planner.post("/agents/stock/check?key=hidden").body("hidden");
    let answer = request.header("agent-reach-intent", "plan").answer().await.ok();
    let spans = collector.spans(4).await;
    let summary = |span: &Value| json!([span["service.name"], span["kind"], span["name"]]);
    let expected = json!([
        ["planner", "SPAN_KIND_CLIENT", "POST to demo/stock"],
        ["stock", "SPAN_KIND_SERVER", "POST from demo/planner"],
        ["stock", "SPAN_KIND_CLIENT", "POST to demo/supplier"],
        ["supplier", "SPAN_KIND_SERVER", "POST from demo/stock"],
    ]);
    assert_eq!(spans.iter().map(summary).collect::<Value>(), expected);
    let (trace, mut parent) = (answer.header("agent-reach-trace-id").unwrap(), "");
    for span in &spans {
        assert_eq!(json!([span["trace"], span["parent"]]), json!([trace, parent]), "{span}");
        assert_eq!(span["http.response.status_code"], 200);
        assert_eq!(span["status"], "STATUS_CODE_UNSET");
        assert!(span["end"].as_u64() > spans[3]["start"].as_u64());
        assert!(!span.to_string().contains("hidden"), "{span}");
        parent = span["id"].as_str().unwrap();
    }
    assert_eq!(last.last_call().headers["traceparent"], format!("00-{trace}-{parent}-01"));
    assert_eq!(spans[1]["agent_reach.intent"], "plan");
    for span in &spans[..2] {
        assert_eq!(span["url.path"], "/check");
        assert_eq!(
            span["agent_reach.message_id"],
            answer.header("agent-reach-message-id").unwrap()
        );
        assert_eq!(span["agent_reach.instance"], stock.instance);
    }
    assert_eq!(spans[0]["authorization"], "Bearer t");
}

#[tokio::test]
async fn the_callers_trace_context_and_its_sampling_are_kept() {
    let (collector, agent) = tokio::join!(Collector::start(), Agent::echo());
    let mut settings = exporting_to(collector.0.port);
    settings["tracing"]["sample_ratio"] = 0.into();
    let pair = Pair::with(agent.port, settings).await;
    let seen = async |traceparent: &str| {
        let request = pair.caller.get("/agents/worker/x").header("traceparent", traceparent);
        request.header("tracestate", "vendor=1").answer().await.ok();
        let call = agent.last_call();
        (call.header("traceparent").unwrap().to_owned(), call.headers.contains_key("tracestate"))
    };

    let unsampled = format!("00-{TRACE}-{PARENT}-00");
    assert_eq!(seen(&unsampled).await, (unsampled, true));
    let (restarted, has_state) = seen(&format!("00-{TRACE}-nonsense")).await;
    assert!(restarted.ends_with("-00") && !restarted.contains(TRACE) && !has_state, "{restarted}");
    assert!(seen(&format!("00-{TRACE}-{PARENT}-01")).await.1);

    // Leaving flushes, so these are all the spans there will ever be.
    for sidecar in [&pair.caller, &pair.worker] {
        sidecar.process.signal(Signal::TERM);
        assert!(sidecar.process.exited().await.success());
    }
    let spans = collector.spans(2).await;
    assert_eq!(
        json!([spans.len(), spans[0]["trace"], spans[0]["parent"]]),
        json!([2, TRACE, PARENT])
    );
}

#[tokio::test]
async fn a_span_tells_of_a_refusal_and_lasts_as_long_as_a_stream() {
    let (frames, stream) = reply_stream("text/event-stream");
    let stream = parking_lot::Mutex::new(Some(stream));
    let agent = Agent::start(move |_| std::future::ready(stream.lock().take().unwrap())).await;
    let collector = Collector::start().await;
    let pair = Pair::with(agent.port, exporting_to(collector.0.port)).await;

    frames.send(Frame::data("data: 1\n\n".into())).await.unwrap();
    let streaming = pair.caller.get("/agents/worker/events").send().await.unwrap();
    pair.caller.get("/agents/nobody/x").answer().await.problem(404, "agent_not_found");
    let refused = collector.spans(1).await.remove(0);
    assert_eq!(refused["error.type"], "agent_not_found");
    assert_eq!(refused["status"], "STATUS_CODE_ERROR");

    drop(frames);
    streaming.bytes().await.unwrap();
    for span in &collector.spans(3).await[..2] {
        assert_eq!(span["url.path"], "/events");
        assert!(span["end"].as_u64() > refused["end"].as_u64());
    }
}

#[tokio::test]
async fn a_collector_that_stops_reading_costs_spans_and_no_call() {
    let (mesh, collector, agent) = tokio::join!(Mesh::start(), Collector::start(), Agent::echo());
    let caller = mesh.sidecar("caller").settings(exporting_to(collector.0.port));
    let (caller, worker) =
        tokio::join!(caller.start(), mesh.sidecar("worker").agent(agent.port).start());
    let count = async |name| caller.metrics().await.sum(name, &[]);

    collector.0.process.signal(Signal::STOP);
    let mut calls = 0.;
    while count("reach_spans_dropped_total").await == 0. {
        assert!(calls < 3000., "the queue has no bound");
        let call = async |_| caller.get("/agents/worker/x").answer().await.ok();
        calls += futures_util::future::join_all((0..50).map(call)).await.len() as f64;
    }
    assert_eq!(count("reach_spans_exported_total").await, 0.);

    collector.0.process.signal(Signal::CONT);
    eventually("every span is accounted for", async || {
        let exported = count("reach_spans_exported_total").await;
        exported > 0. && exported + count("reach_spans_dropped_total").await == calls
    })
    .await;
    assert!(!worker.metrics().await.0.contains("reach_spans"), "the worker has no exporter");
}

#[tokio::test]
async fn a_batch_is_sent_again_only_where_otlp_allows_it() {
    let posts = AtomicUsize::new(0);
    let collector = Agent::start(move |_| {
        let status = [503, 200, 400][posts.fetch_add(1, Relaxed)];
        async move { reply(status, "").with_header("retry-after", "0") }
    })
    .await;
    let mesh = Mesh::start().await;
    let caller = mesh.sidecar("caller").settings(exporting_to(collector.port)).start().await;
    for counter in ["reach_spans_exported_total", "reach_spans_dropped_total"] {
        caller.get("/agents/nobody/x").answer().await;
        eventually(counter, async || caller.metrics().await.sum(counter, &[]) == 1.).await;
    }
    let posts = collector.calls();
    assert_eq!((posts.len(), &posts[0].body), (3, &posts[1].body));
    caller.process.wait_for_log("dropping spans: the collector answered 400").await;
}

#[tokio::test]
async fn sidecars_without_a_collector_pass_the_context_on_unchanged() {
    let agent = Agent::echo().await;
    let pair = Pair::around(agent.port).await;
    let traceparent = format!("00-{TRACE}-{PARENT}-01");
    let request = pair.caller.get("/agents/worker/x").header("traceparent", &traceparent);
    request.header("tracestate", "vendor=1").answer().await.ok();
    let call = agent.last_call();
    assert_eq!(call.headers["traceparent"], traceparent);
    assert_eq!(call.headers["tracestate"], "vendor=1");
}

#[tokio::test]
async fn a_new_trace_is_sampled_only_by_a_sidecar_that_has_a_collector() {
    let (mesh, collector, agent) = tokio::join!(Mesh::start(), Collector::start(), Agent::echo());
    let worker = |id| mesh.sidecar(id).agent(agent.port);
    let exporting = |id| worker(id).settings(exporting_to(collector.0.port));
    let (caller, _plain, _none, _all) = tokio::join!(
        mesh.sidecar("caller").start(),
        worker("plain").start(),
        exporting("none").settings(json!({"tracing": {"sample_ratio": 0}})).start(),
        exporting("all").start(),
    );
    let mut trace = String::new();
    for (id, flags) in [("plain", "00"), ("none", "00"), ("all", "01")] {
        let answer = caller.get(&format!("/agents/{id}/x")).answer().await.ok();
        trace = answer.header("agent-reach-trace-id").unwrap().to_owned();
        let call = agent.last_call();
        let parts: Vec<_> = call.header("traceparent").unwrap().split('-').collect();
        assert_eq!((parts[1], parts[3]), (&*trace, flags), "{id}");
    }
    let spans = collector.spans(1).await;
    assert_eq!(json!([spans.len(), spans[0]["trace"], spans[0]["parent"]]), json!([1, trace, ""]));
}
