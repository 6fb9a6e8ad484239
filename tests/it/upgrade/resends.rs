//! A keyed call of every kind gets its first answer again, whichever releases carry the resend.

use super::*;

/// Each call by name. `rpc_id` is what an A2A client changes in a resend.
fn keyed_calls(caller: &Sidecar, rpc_id: u32) -> Vec<(&'static str, RequestBuilder)> {
    const ID: &str = "agent-reach-message-id";
    const JSON: &str = "application/json";
    // Spacing, order and digits that a canonical form would change.
    const ORDER: &str = r#"{"z": 1.50,  "a": [12345678901234567890123, "\u00e9"]}"#;
    const PARTS: &str = "--b\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\n1\r\n--b--\r\n";
    let post = |path: &str, kind: &str, body: &str| {
        let request = caller.post(&format!("/agents/worker{path}"));
        request.header("content-type", kind).body(body.to_owned())
    };
    let order = || post("/work/order", JSON, ORDER);
    let large = json!({"text": "x".repeat(300 << 10)}).to_string();
    let tool = json!({"name": "pay", "arguments": {"amount": 9}, "_meta": {"progressToken": 1}});
    let tool = json!({"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": tool});
    let mcp = || {
        post("/mcp", JSON, &tool.to_string())
            .header("accept", "application/json, text/event-stream")
    };
    let message =
        |id| json!({"message": {"messageId": id, "role": "user", "parts": [{"text": "hi"}]}});
    let a2a = |method, id| {
        let request =
            json!({"jsonrpc": "2.0", "id": rpc_id, "method": method, "params": message(id)});
        post("/rpc", JSON, &request.to_string())
    };
    vec![
        ("JSON", order().header(ID, "json")),
        ("execute", order().header(ID, "execute").header("agent-reach-intent", "execute")),
        ("large JSON", post("/work/order", JSON, &large).header(ID, "large")),
        ("query", post("/work/%6Frder?z=%7e&a=1", JSON, "{}").header(ID, "query")),
        ("credentials", order().header(ID, "credentials").bearer_auth("a-token")),
        ("text", post("/work/text", "text/plain", "not JSON").header(ID, "text")),
        (
            "form",
            post("/work/text", "application/x-www-form-urlencoded", "z=1&a=2").header(ID, "form"),
        ),
        (
            "multipart",
            post("/work/text", "multipart/form-data; boundary=b", PARTS).header(ID, "parts"),
        ),
        (
            "no body",
            caller.request(http::Method::DELETE, "/agents/worker/work/7").header(ID, "none"),
        ),
        ("failure", post("/work/fail", JSON, "{}").header(ID, "failure")),
        ("Idempotency-Key", order().header("idempotency-key", "bare")),
        ("quoted Idempotency-Key", order().header("idempotency-key", "\"quoted\"")),
        ("MCP tool call", mcp().header(ID, "tool")),
        ("MCP tool call, quoted key", mcp().header("idempotency-key", "\"quoted-tool\"")),
        (
            "MCP bare arguments",
            caller.post("/capabilities/pay").header(ID, "arguments").json(&json!({"amount": 9})),
        ),
        ("A2A 0.3", a2a("message/send", "a2a-0.3")),
        ("A2A 1.0", a2a("SendMessage", "a2a-1.0").header("a2a-version", "1.0")),
        ("A2A HTTP+JSON", post("/rest/v1/message:send", JSON, &message("a2a-rest").to_string())),
    ]
}

fn lost_call(caller: &Sidecar) -> RequestBuilder {
    caller.post("/agents/worker/work/reset").header("agent-reach-message-id", "lost")
}

/// What a resend must repeat: all but the JSON-RPC id.
fn gist(answer: &Answer) -> Value {
    let mut body = serde_json::from_slice(&answer.body).unwrap_or(json!(answer.text()));
    if body.get("jsonrpc").is_some() {
        body["id"].take();
    }
    json!([answer.status, answer.header("content-type"), body])
}

/// Makes each call for the first time, and gives the answers.
pub async fn send(site: &Site, caller: &Sidecar) -> Value {
    let mut answers = json!({});
    for (name, call) in keyed_calls(caller, 1) {
        let before = site.runs();
        let answer = call.answer().await;
        assert_eq!(answer.header("agent-reach-error"), None, "{name}: {answer:?}");
        assert!(site.runs() > before, "{name} did not reach the agent");
        answers[name] = gist(&answer);
    }
    assert_eq!(lost_call(caller).answer().await.json()["delivered"], "unknown");
    answers
}

pub async fn resend(site: &Site, caller: &Sidecar, answers: &Value) {
    let before = site.runs();
    for (name, call) in keyed_calls(caller, 2) {
        let answer = call.answer().await;
        let got = (gist(&answer), answer.header("agent-reach-replayed"));
        assert_eq!(got, (answers[name].clone(), Some("true")), "{name}");
    }
    lost_call(caller).answer().await.problem(409, "outcome_unknown");
    let other = caller.post("/agents/worker/work/order").header("agent-reach-message-id", "json");
    other.json(&json!({"z": 2})).answer().await.problem(409, "message_id_reused");
    assert_eq!(site.runs(), before);
}

/// The caller and the worker are upgraded apart, so every pair of releases gets the resends.
async fn first_sent_through(caller: Release, worker: Release) {
    let site = Site::start().await;
    let start = async |caller, worker| {
        println!("from {caller:?} to {worker:?}");
        [site.worker(worker).start().await, site.sidecar("caller", caller).start().await]
    };
    let pair = start(caller, worker).await;
    let answers = send(&site, &pair[1]).await;
    stop(pair).await;
    for (caller, worker) in [(Current, Current), (Last, Current), (Current, Last), (Last, Last)] {
        let pair = start(caller, worker).await;
        resend(&site, &pair[1], &answers).await;
        stop(pair).await;
    }
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn calls_from_before_an_upgrade_are_not_run_again() {
    first_sent_through(Last, Last).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn calls_from_before_a_rollback_are_not_run_again() {
    first_sent_through(Current, Current).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn calls_from_the_last_release_to_this_build_are_not_run_again() {
    first_sent_through(Last, Current).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn calls_from_this_build_to_the_last_release_are_not_run_again() {
    first_sent_through(Current, Last).await;
}

/// Only this build's profile declares a key, as when one is added with the upgrade.
async fn a_declared_key_comes_or_goes(before: Release, after: Release) {
    let (site, mut rounds) = (Site::start().await, Vec::new());
    for release in [before, after] {
        let mut profile =
            json!({"capabilities": [{"name": "work", "path": "/work/*"}, {"name": "a2a"}]});
        if let Current = release {
            profile["idempotency"] = json!({"key": "arguments"});
        }
        let worker = site.worker(release).profile(profile).start().await;
        let caller = site.sidecar("caller", release).start().await;
        let mut answers = Vec::new();
        for (name, call) in keyed_calls(&caller, 1) {
            if ["JSON", "MCP tool call", "A2A 0.3"].contains(&name) {
                answers.push(gist(&call.answer().await.ok()));
            }
        }
        rounds.push(answers);
        stop([worker, caller]).await;
    }
    assert_eq!((&rounds[0], site.runs()), (&rounds[1], 3));
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn a_key_that_is_declared_with_an_upgrade_runs_no_call_again() {
    a_declared_key_comes_or_goes(Last, Current).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn a_key_that_is_dropped_with_a_rollback_runs_no_call_again() {
    a_declared_key_comes_or_goes(Current, Last).await;
}
