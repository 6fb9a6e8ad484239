//! `docs/openapi.yaml` against running sidecars: every documented response is provoked and checked,
//! and nothing else is served.

use std::{cell::RefCell, collections::BTreeSet};

use futures_util::future::join_all;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::support::*;

const METHODS: [Method; 5] =
    [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];

struct Spec {
    document: Value,
    /// Each path, method and response that no answer has yet been checked against.
    unseen: RefCell<BTreeSet<[String; 3]>>,
}

impl Spec {
    fn read() -> Self {
        let text = std::fs::read(repo("docs/openapi.yaml")).unwrap();
        let (mut document, mut unseen): (Value, _) =
            (serde_yaml::from_slice(&text).unwrap(), BTreeSet::new());
        for (path, item) in document["paths"].as_object().unwrap() {
            for (method, operation) in item.as_object().unwrap() {
                let responses = operation["responses"].as_object().into_iter().flatten();
                unseen
                    .extend(responses.map(|(status, _)| [path, method, status].map(String::clone)));
            }
        }
        close(&mut document);
        Self { document, unseen: unseen.into() }
    }

    fn paths(&self) -> impl Iterator<Item = &String> {
        self.document["paths"].as_object().unwrap().keys()
    }

    fn resolve<'s>(&'s self, node: &'s Value) -> &'s Value {
        node["$ref"].as_str().map_or(node, |to| self.document.pointer(&to[1..]).expect(to))
    }

    #[track_caller]
    fn validate(&self, schema: &Value, body: &[u8], what: &str) {
        let root = json!({"allOf": [schema], "components": self.document["components"]});
        let value: Value = serde_json::from_slice(body).expect(what);
        let validator = jsonschema::validator_for(&root).unwrap();
        let faults: Vec<_> = validator.iter_errors(&value).map(|it| it.to_string()).collect();
        assert!(faults.is_empty(), "{what}: {faults:?} in {value}");
    }

    /// Sends a request that must get `status`, and holds the answer against the document.
    async fn check(&self, status: u16, request: RequestBuilder) -> Answer {
        let sent = request.try_clone().unwrap().build().unwrap();
        let (method, path) = (sent.method().as_str().to_lowercase(), sent.url().path());
        let (answer, what) = (request.answer().await, format!("{method} {path}"));
        assert_eq!(answer.status, status, "{what}: {}", answer.text());

        let template = self.paths().find(|template| fits(template, path)).expect(&what).clone();
        let operation = &self.document["paths"][&template][&method];
        let taken = &self.resolve(&operation["requestBody"])["content"]["application/json"];
        if let Some(schema) = taken.get("schema").filter(|_| status < 300) {
            self.validate(schema, sent.body().unwrap().as_bytes().unwrap(), &what);
        }
        let keys = [status.to_string(), format!("{}XX", status / 100), "default".to_owned()];
        let key = keys.into_iter().find(|key| operation["responses"].get(key).is_some());
        let key = key.unwrap_or_else(|| panic!("{what}: {status} is not documented"));
        let response = self.resolve(&operation["responses"][&key]);
        for (name, header) in response["headers"].as_object().into_iter().flatten() {
            let required = self.resolve(header)["required"] == true;
            assert!(!required || answer.header(name).is_some(), "{what}: no {name}");
        }
        match response["content"].get(answer.header("content-type").unwrap_or_default()) {
            Some(media) => self.validate(&media["schema"], &answer.body, &what),
            None if response.get("content").is_none() => assert!(answer.body.is_empty(), "{what}"),
            None => assert!(response["content"].get("*/*").is_some(), "{what}: {answer:?}"),
        }
        self.unseen.borrow_mut().remove(&[template, method, key]);
        answer
    }
}

/// The file leaves room for later fields. Here a field that it does not list is a fault.
fn close(node: &mut Value) {
    if node["type"] == "object" && node.get("properties").is_some() {
        node["additionalProperties"] = false.into();
    }
    match node {
        Value::Object(fields) => fields.values_mut().for_each(close),
        Value::Array(items) => items.iter_mut().for_each(close),
        _ => {}
    }
}

fn fits(template: &str, path: &str) -> bool {
    let same = |(want, got): (&str, &str)| want == got || want.starts_with('{');
    template.split('/').count() == path.split('/').count()
        && template.split('/').zip(path.split('/')).all(same)
}

#[tokio::test]
async fn every_documented_response_is_given_and_fits_its_schema() {
    let spec = Spec::read();
    let agent = Agent::start(async |call| match call.uri.path() {
        "/slow" => std::future::pending().await,
        "/gone" => hang_up(),
        _ => reply_json(200, json!({"done": true})),
    });
    let (agent, mesh) = tokio::join!(agent, Mesh::start());
    let offered = ["work", "slow", "gone"].map(|name| json!({"name": name}));
    let settings =
        json!({"replay": {"payloads": true}, "drain": {"grace": "1ms", "timeout": "10ms"}});
    let no_redis = json!({"store": {"redis": format!("redis://127.0.0.1:{}", free_port())}});
    let no_etcd = json!({"registry": {"etcd": [format!("http://127.0.0.1:{}", free_port())]}});
    let worker = mesh.sidecar("worker").agent(agent.port).settings(settings);
    let (worker, storeless, caller, cut_off) = tokio::join!(
        worker.profile(json!({"capabilities": offered})).start(),
        mesh.sidecar("storeless").agent(agent.port).settings(no_redis).start(),
        mesh.sidecar("caller").start(),
        mesh.sidecar("cut-off").settings(no_etcd).start(),
    );

    let routes = METHODS.map(|method| (method, "/agents/worker"));
    for (method, base) in routes.into_iter().chain([(Method::POST, "/capabilities")]) {
        let call = |name| caller.request(method.clone(), &format!("{base}/{name}"));
        spec.check(200, call("work")).await;
        spec.check(404, call("absent")).await;
        spec.check(502, call("gone")).await;
        let running = spec.check(202, call("slow").header("prefer", "respond-async")).await;
        spec.check(202, caller.get(running.header("location").unwrap())).await;
    }

    let turn = json!({"to": {"agent_id": "worker", "capability": "work"}, "message_id": "m1",
        "intent": "execute", "session": {"session_id": "s1", "mode": "sync"}, "payload": {}});
    for _ in 0..2 {
        spec.check(200, caller.post("/v1/reach").json(&turn)).await;
    }
    let to = |capability| json!({"to": {"capability": capability}, "payload": {}});
    spec.check(404, caller.post("/v1/reach").json(&to("absent"))).await;
    spec.check(502, caller.post("/v1/reach").json(&to("gone"))).await;

    // The sidecar retries before it gives up on a store, so these wait together.
    let mut outages = Vec::new();
    for (method, path, status) in [
        (Method::GET, "/v1/calls/AGENT/m1", 200),
        (Method::GET, "/v1/sessions/AGENT/s1/replay", 200),
        (Method::GET, "/v1/sessions/AGENT/s1", 200),
        (Method::DELETE, "/v1/sessions/AGENT/s1", 204),
    ] {
        let ask = |path: String| caller.request(method.clone(), &path);
        spec.check(status, ask(path.replace("AGENT", "worker"))).await;
        spec.check(404, ask(path.replace("AGENT/", "worker/no-"))).await;
        outages.push(ask(path.replace("AGENT", "storeless")));
    }

    let running = caller.post("/agents/worker/slow").header("idempotency-key", "m2");
    spec.check(202, running.header("prefer", "respond-async")).await;
    for (from, method, path) in [
        (&caller, Method::GET, "/v1/calls/AGENT?state=running"),
        (&caller, Method::DELETE, "/v1/calls/AGENT/m2"),
        (&worker, Method::POST, "/v1/calls/AGENT/m2/settle"),
    ] {
        let ask = |from: &Sidecar, agent| {
            from.request(method.clone(), &path.replace("AGENT", agent)).json(&json!({"ran": true}))
        };
        spec.check(200, ask(from, "worker")).await;
        spec.check(404, ask(from, "nobody")).await;
        outages.push(ask(&storeless, "storeless"));
    }

    for path in ["/v1/agents", "/v1/agents/worker"] {
        spec.check(200, caller.get(path)).await;
        spec.check(400, caller.get(&format!("{path}?colour=red"))).await;
        outages.push(cut_off.get(path));
    }
    spec.check(404, caller.get("/v1/agents/nobody")).await;
    let stop = |context: &str| format!("/v1/contexts/{context}/stop");
    let served = caller.get("/agents/worker/work").answer().await.ok();
    let served = stop(served.header("agent-reach-context-id").unwrap());
    spec.check(202, caller.post(&served)).await;
    spec.check(403, worker.post(&served)).await;
    outages.push(cut_off.post(&served));
    join_all(outages.into_iter().map(|request| spec.check(503, request))).await;

    let put = |profile: Value| worker.request(Method::PUT, "/v1/profile").json(&profile);
    spec.check(200, worker.get("/v1/profile")).await;
    spec.check(400, caller.get("/v1/profile")).await;
    spec.check(200, put(json!({"capabilities": [{"name": "more"}]}))).await;
    spec.check(400, put(json!({"capabilitys": []}))).await;
    spec.check(403, put(json!({"agent_id": "another"}))).await;
    spec.check(413, put(json!({"display_name": "x".repeat(257 << 10)}))).await;

    spec.check(200, worker.get("/v1/doctor")).await;
    spec.check(200, cut_off.get("/v1/doctor")).await;
    for (status, sidecar) in [(200, &worker), (400, &caller), (503, &storeless)] {
        spec.check(status, sidecar.post("/v1/store/accept-loss")).await;
    }
    for (status, sidecar) in [(200, &worker), (400, &caller)] {
        let other = |method| sidecar.request(method, "/v1/restrictions/other");
        spec.check(status, other(Method::PUT).json(&json!({"rps": 2, "for": "1h"}))).await;
        spec.check(status, sidecar.get("/v1/restrictions")).await;
        spec.check(status, other(Method::DELETE)).await;
    }
    spec.check(202, worker.post("/v1/drain")).await;
    spec.check(200, worker.post("/v1/drain?wait=true")).await;
    spec.check(200, worker.request(Method::DELETE, "/v1/drain")).await;
    let lingering = json!({"drain": {"grace": "3s"}});
    let stopping = mesh.sidecar("stopping").agent(agent.port).settings(lingering).start().await;
    stopping.process.signal(Signal::TERM);
    stopping.process.wait_for_log("draining").await;
    spec.check(503, stopping.request(Method::DELETE, "/v1/drain")).await;
    assert_eq!(spec.unseen.take(), BTreeSet::new(), "documented, but never seen");
}

#[tokio::test]
async fn no_other_route_or_method_is_served() {
    let spec = Spec::read();
    let routers = ["src/sidecar", "src/outbound", "src/protocol"];
    let in_code = literals(&routers, "/v1/");
    assert!(in_code.contains("/v1/drain") && in_code.contains("/v1/calls/"), "{in_code:?}");
    for route in in_code {
        let covers =
            |path: &String| *path == route || (route.ends_with('/') && path.starts_with(&route));
        assert!(spec.paths().any(covers), "{route} is not in docs/openapi.yaml");
    }

    let mesh = Mesh::start().await;
    let sidecar = mesh.sidecar("caller").start().await;
    let own = spec.paths().filter(|path| path.starts_with("/v1/")).map(String::as_str);
    for template in own.chain(["/", "/v1", "/v1/", "/agents", "/status", "/metrics"]) {
        for method in METHODS {
            if spec.document["paths"][template].get(method.as_str().to_lowercase()).is_none() {
                let path = template.replace(['{', '}'], "");
                let problem =
                    sidecar.request(method, &path).answer().await.problem(404, "not_found");
                assert!(problem["detail"].as_str().unwrap().contains("no route"), "{problem}");
            }
        }
    }
}
