//! A resend is known by its meaning, and gets the first answer in the form that it asks for.

use std::io::Write;

use http_body::Frame;

use super::*;

#[tokio::test]
async fn a_resend_may_be_written_out_differently() {
    let rig = Replicas::start().await;
    let upload = |boundary: &str, text: &str| {
        let part =
            format!("--{boundary}\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n{text}");
        (
            format!("multipart/form-data; boundary={boundary}"),
            format!("{part}\r\n--{boundary}--\r\n"),
        )
    };
    let json = |text: &str| ("application/json".to_owned(), text.to_owned());
    let cases = [
        [json(r#"{"a": 1, "b": 90}"#), json(r#"{"b":90.0,"a":1}"#), json(r#"{"a": 90, "b": 1}"#)],
        [
            json("[100000000000000000001]"),
            json("[ 100000000000000000001 ]"),
            json("[100000000000000000002]"),
        ],
        [upload("x", "minutes"), upload("y", "minutes"), upload("x", "agenda")],
    ];
    for (number, [first, again, other]) in cases.into_iter().enumerate() {
        let send = |id: String, (kind, body): (String, String)| {
            rig.caller
                .post("/agents/worker/pay")
                .header("idempotency-key", id)
                .header("content-type", kind)
                .body(body)
        };
        let (plain, quoted) = (format!("m{number}"), format!("\"m{number}\""));
        let [one, two] = if number == 0 { [plain, quoted] } else { [quoted, plain] };
        assert_eq!(run_of(send(one.clone(), first)).await, number + 1);
        assert_eq!(run_of(send(two, again)).await, number + 1);
        send(one, other).answer().await.problem(409, "message_id_reused");
    }
}

#[tokio::test]
async fn a_redirect_passes_the_key_on_and_an_encoding_is_undone() {
    let agent = Agent::start(async |call: Call| match call.uri.path() {
        "/pay" => reply(307, "").with_header("location", "/v2/pay"),
        _ => {
            assert_eq!(call.header("accept-encoding"), Some("gzip"));
            let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            packed.write_all(b"receipt").unwrap();
            reply(200, packed.finish().unwrap()).with_header("content-encoding", "gzip")
        }
    });
    let (mesh, agent) = tokio::join!(Mesh::start(), agent);
    let worker = mesh.sidecar("worker").agent(agent.port).start().await;
    let send = |path: &str, accepted| {
        let request = worker.post(path).header("idempotency-key", "m");
        request.header("accept-encoding", accepted).answer()
    };
    for (accepted, coding) in
        [("br, gzip", Some("gzip")), ("gzip;q=0", None), ("GZIP", Some("gzip")), ("", None)]
    {
        for _ in 0..2 {
            let moved = send("/agents/worker/pay", accepted).await;
            assert!(
                moved.status == 307
                    && moved.header("location").unwrap().ends_with("/agents/worker/v2/pay")
            );
        }
        let paid = send("/agents/worker/v2/pay", accepted).await.ok();
        assert_eq!(
            (paid.header("content-encoding"), paid.body == "receipt"),
            (coding, coding.is_none())
        );
    }
    assert_eq!(worker.get("/v1/calls/worker/m").answer().await.ok().text(), "receipt");
    assert_eq!(agent.count(), 2);
}

#[tokio::test]
async fn a_tool_runs_on_through_a_cancel_and_its_result_fits_any_later_call() {
    let release = tokio_util::sync::CancellationToken::new();
    let released = release.clone();
    let agent = Agent::start(move |call| {
        let request: Value = serde_json::from_slice(&call.body).unwrap_or_default();
        let answer = |result| json!({"jsonrpc": "2.0", "id": request["id"], "result": result});
        if request["method"] != "tools/call" {
            let listing =
                answer(json!({"protocolVersion": "2025-11-25", "tools": [{"name": "pay"}]}));
            return std::future::ready(reply_json(200, listing));
        }
        let (frames, reply) = reply_stream("text/event-stream");
        let (released, event) =
            (released.clone(), format!("data: {}\n\n", answer(json!({"paid": 90}))));
        tokio::spawn(async move {
            frames.send(Frame::data(": working\n\n".into())).await.ok();
            released.cancelled().await;
            frames.send(Frame::data(event.into())).await.ok();
        });
        std::future::ready(reply)
    });
    let (mesh, agent) = tokio::join!(Mesh::start(), agent);
    let tools =
        mesh.sidecar("worker").agent(agent.port).settings(json!({"agent": {"mcp_path": "/mcp"}}));
    let tools = tools.profile(json!({"idempotency": {"key": "arguments"}})).start().await;
    let pay = |id: u8| {
        let params =
            json!({"name": "pay", "arguments": {"amount": 90}, "_meta": {"progressToken": id}});
        post(
            &tools,
            "/mcp",
            json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}),
        )
    };
    let heard = |method: &str| {
        agent
            .calls()
            .iter()
            .filter(|call| String::from_utf8_lossy(&call.body).contains(method))
            .count()
    };

    drop(pay(1).send().await.unwrap());
    let cancel =
        json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}});
    assert_eq!(post(&tools, "/mcp", cancel).answer().await.status, 202);
    assert_eq!(heard("notifications/cancelled"), 0);
    release.cancel();

    let expected = |id: u8| json!({"jsonrpc": "2.0", "id": id, "result": {"paid": 90}});
    assert_eq!(pay(2).header("accept", "application/json").answer().await.ok().json(), expected(2));
    let events =
        pay(3).header("accept", "application/json, text/event-stream").answer().await.ok().text();
    assert_eq!(events, format!("event: message\ndata: {}\n\n", expected(3)));
    let bare = tools.post("/capabilities/pay").json(&json!({"amount": 90.0}));
    assert_eq!(bare.answer().await.ok().json(), json!({"paid": 90}));
    eventually("the server hears the cancel after all", async || {
        heard("notifications/cancelled") == 1
    })
    .await;
    assert_eq!(heard("tools/call"), 1);
}

#[tokio::test]
async fn an_answer_is_kept_while_its_callers_sidecar_is_frozen() {
    const SIZE: usize = 800 << 10;
    let release = tokio_util::sync::CancellationToken::new();
    let released = release.clone();
    let agent = Agent::start(move |_| {
        let ((frames, reply), released) = (reply_stream("text/plain"), released.clone());
        tokio::spawn(async move {
            released.cancelled().await;
            for _ in 0..100 {
                frames.send(Frame::data(vec![b'x'; SIZE / 100].into())).await.ok();
            }
        });
        std::future::ready(reply)
    });
    let (mesh, agent) = tokio::join!(Mesh::start(), agent);
    let (_worker, frozen, other) = tokio::join!(
        mesh.sidecar("worker").agent(agent.port).start(),
        mesh.sidecar("caller").start(),
        mesh.sidecar("caller").start()
    );
    let send = |caller| post(caller, "/export", json!({})).header("idempotency-key", "m");
    let _unread = send(&frozen).send().await.unwrap();
    frozen.process.signal(Signal::STOP);
    release.cancel();
    assert_eq!((send(&other).answer().await.ok().body.len(), agent.count()), (SIZE, 1));
}

#[tokio::test]
async fn a_caller_that_stops_reading_loses_its_lock() {
    let export = |call: Call| {
        std::future::ready(reply(200, vec![b' '; if call.uri == "/export" { 48 << 20 } else { 0 }]))
    };
    let (mesh, agent) = tokio::join!(Mesh::start(), Agent::start(export));
    let profile =
        json!({"capabilities": [{"name": "export", "exclusive": true}, {"name": "status"}]});
    let worker = mesh.sidecar("worker").agent(agent.port).profile(profile).start().await;
    let call = |path| {
        post(&worker, path, json!({}))
            .header("agent-reach-context-id", "7c9e6679-7425-40de-944b-e07fc1f90ae7")
    };
    let unread = call("/export").header("agent-reach-timeout-ms", 5000).send().await.unwrap();
    assert_eq!(unread.status(), 200);
    eventually("the lock is free", async || call("/status").answer().await.status == 200).await;
    unread.bytes().await.unwrap_err();
}

#[tokio::test]
async fn a_servers_4xx_frees_the_key_of_a_call_with_bare_arguments() {
    let agent = Agent::start(async |call: Call| {
        let request: Value = serde_json::from_slice(&call.body).unwrap_or_default();
        if request["method"] == "tools/call" && call.header("x-turn") == Some("1") {
            return reply(429, "slow down");
        }
        let result = json!({"protocolVersion": "2025-11-25", "tools": [{"name": "pay"}]});
        reply_json(200, json!({"jsonrpc": "2.0", "id": request["id"], "result": result}))
    });
    let (mesh, agent) = tokio::join!(Mesh::start(), agent);
    let tools =
        mesh.sidecar("worker").agent(agent.port).settings(json!({"agent": {"mcp_path": "/mcp"}}));
    let tools = tools.profile(json!({"idempotency": {"key": "arguments"}})).start().await;
    let pay = |turn: u16| tools.post("/capabilities/pay").header("x-turn", turn).answer();
    pay(1).await.problem(429, "agent_failed");
    assert_eq!(pay(2).await.ok().header("agent-reach-replayed"), None);
}
