//! What is shared is shared fairly: one agent's load holds up that agent alone.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http_body::Frame;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::TcpStream, sync::Barrier};

use crate::support::*;

#[tokio::test]
async fn stalled_uploads_and_a_frozen_peer_hold_up_no_other_call() {
    let (mesh, agent) = tokio::join!(Mesh::start(), Agent::echo());
    let small = json!({"limits": {"buffered_body": "1MiB", "buffered_total": "4MiB"}});
    let (_idle, frozen, caller) = tokio::join!(
        mesh.sidecar("idle").agent(agent.port).start(),
        mesh.sidecar("frozen").agent(agent.port).start(),
        mesh.sidecar("caller").settings(small).start()
    );
    caller.get("/agents/frozen/x").answer().await.ok();
    frozen.process.signal(Signal::STOP);
    let large =
        || tokio::spawn(caller.post("/agents/frozen/x").body(vec![0; 500 << 10]).try_answer());
    let (_waiting, mut stalled) = (Vec::from_iter((0..8).map(|_| large())), Vec::new());
    for route in ["/agents/idle/x", "/v1/reach"].repeat(2) {
        for framing in
            ["Transfer-Encoding: chunked\r\n\r\nFFFFF\r\n", "Content-Length: 1048576\r\n\r\n"]
        {
            let mut upload = TcpStream::connect(caller.local).await.unwrap();
            let head = format!(
                "POST {route} HTTP/1.1\r\nHost: localhost\r\n{framing}{}",
                " ".repeat(20 << 10)
            );
            upload.write_all(head.as_bytes()).await.unwrap();
            stalled.push(upload);
        }
    }
    eventually("they are open", async || caller.status().await["open_calls"]["outbound"] == 12)
        .await;
    let text = "x".repeat(64 << 10);
    caller.post("/agents/idle/x").body(text.clone()).answer().await.ok();
    caller
        .post("/v1/reach")
        .json(&json!({"to": {"agent_id": "idle"}, "payload": text}))
        .answer()
        .await
        .ok();
    assert_eq!(caller.status().await["open_calls"]["outbound"], 12);
}

#[tokio::test]
async fn one_agents_answers_leave_room_for_everyones_keys_and_answers() {
    let (mesh, redis, agent) =
        tokio::join!(Mesh::start(), Redis::with(&["--maxmemory", "12mb"]), Agent::echo());
    let plan = |id| mesh.sidecar(id).store(&redis).agent(agent.port).start();
    let (greedy, modest) = tokio::join!(plan("greedy"), plan("modest"));
    let send = |to: &str, id: usize, kib: usize| {
        modest
            .post(&format!("/agents/{to}/x"))
            .header("idempotency-key", id)
            .body(vec![b'x'; kib << 10])
            .answer()
    };
    send("modest", 0, 20).await.ok();
    for id in 0..30 {
        send("greedy", id, 600).await.ok();
    }
    send("modest", 1, 20).await.ok();
    for (to, id, kib) in [("modest", 0, 20), ("modest", 1, 20), ("greedy", 29, 600)] {
        assert_eq!(send(to, id, kib).await.ok().header("agent-reach-replayed"), Some("true"));
    }
    let dropped = send("greedy", 0, 600).await.problem(409, "already_executed");
    assert!(dropped["detail"].as_str().unwrap().contains("store.budget"), "{dropped}");
    assert_eq!(agent.count(), 32);
    let gauge = async |name: &str| {
        let page = greedy.metrics().await.0;
        page.lines()
            .find(|line| line.starts_with(name))
            .map_or(0., |line| line.rsplit(' ').next().unwrap().parse().unwrap())
    };
    eventually("it shows who fills Redis", async || gauge("reach_store_answer_bytes").await > 1e6)
        .await;
    assert!((0.1..0.85).contains(&gauge("reach_store_memory_ratio").await));
}

#[tokio::test]
async fn an_agent_that_would_fill_redis_with_keys_is_refused_alone_and_is_named() {
    // In a smaller Redis, its own buffers can take the little room that is left for answers.
    let (mesh, redis, agent) =
        tokio::join!(Mesh::start(), Redis::with(&["--maxmemory", "3mb"]), Agent::echo());
    let plan = |id| mesh.sidecar(id).store(&redis).agent(agent.port).start();
    let (greedy, modest) = tokio::join!(plan("greedy"), plan("modest"));
    let send = |to: &str, id: usize| {
        modest.post(&format!("/agents/{to}/x")).header("idempotency-key", id).answer()
    };
    let mut made = 0;
    let refused = loop {
        let answer = send("greedy", made).await;
        if answer.status != 200 {
            break answer.problem(429, "quota_exceeded");
        }
        made += 1;
    };
    assert!(made > 100 && refused["delivered"] == "no", "{made}: {refused}");
    for id in 0..20 {
        send("modest", id).await.ok();
    }
    // Its answers are still kept.
    send("modest", 19).await.ok();
    for id in [0, made - 1] {
        assert_ne!(send("greedy", id).await.status, 429);
    }
    assert_eq!(agent.count(), made + 20);

    let near = async |sidecar: &Sidecar| {
        sidecar.metrics().await.sum("reach_store_quota_ratio", &[("of", "keys")]) > 0.9
    };
    eventually("its metric says so", async || near(&greedy).await).await;
    let doctor = greedy.get("/v1/doctor").answer().await.text();
    assert!(doctor.contains(&format!("this agent has {made} keys")), "{doctor}");

    let (address, store) = (format!("127.0.0.1:{}", free_port()), redis.url());
    let etcd = mesh.etcd.urls().join(",");
    let flags = ["console", "--listen", &address, "--etcd", &etcd, "--redis", &store];
    let console = Process::spawn("console", reach_command(&flags));
    console.wait_for_log("Console:").await;
    let page = client().get(format!("http://{address}/api/mesh")).answer().await.ok().json();
    assert!(page["problems"].to_string().contains("demo/greedy has nearly all the keys"), "{page}");
    let line = page["store"].as_str().unwrap();
    assert!(line.contains(&format!("of 3.0 MiB. demo/greedy has {made} keys")), "{line}");
}

#[tokio::test]
async fn sessions_that_fill_their_quota_leave_room_for_others_when_they_have_grown() {
    let (mesh, redis, agent) =
        tokio::join!(Mesh::start(), Redis::with(&["--maxmemory", "2mb"]), Agent::echo());
    let plan = |id| mesh.sidecar(id).store(&redis).agent(agent.port).start();
    let (_worker, modest, caller) =
        tokio::join!(plan("worker"), plan("modest"), mesh.sidecar("caller").start());
    let turn = |session: usize| caller.turn("/x", &session.to_string()).answer();
    let mut opened = 0;
    while turn(opened).await.status == 200 {
        opened += 1;
    }
    turn(opened).await.problem(429, "quota_exceeded");
    assert!(opened > 10, "only {opened} sessions fit");
    // More turns than a session keeps.
    for _ in 0..14 {
        join_all((0..opened).map(turn)).await.into_iter().for_each(|answer| drop(answer.ok()));
    }
    for id in 0..100 {
        modest.post("/agents/modest/x").header("idempotency-key", id).answer().await.ok();
    }
}

#[tokio::test]
async fn a_redirect_counts_as_a_key_and_is_kept_without_a_large_body() {
    let moved = |_| async { reply(307, vec![b'x'; 100 << 10]).with_header("location", "/new") };
    let (mesh, redis, agent) = tokio::join!(Mesh::start(), Redis::start(), Agent::start(moved));
    let worker = mesh.sidecar("worker").store(&redis).agent(agent.port);
    let worker = worker.settings(json!({"store": {"max_keys": 2}})).start().await;
    let send = |id: &str| worker.post("/agents/worker/old").header("idempotency-key", id).answer();
    assert_eq!([send("a").await.status, send("b").await.status], [307; 2]);
    send("c").await.problem(429, "quota_exceeded");
    let again = send("a").await;
    assert_eq!((again.status, again.body.len()), (307, 0));
    assert_eq!((again.header("location"), agent.count()), (Some("/agents/worker/new"), 2));
}

#[tokio::test]
async fn lists_of_tools_that_together_exceed_the_memory_limit_all_get_through() {
    const LISTS: usize = 16;
    let result = |description: &str| json!({"tools": [{"name": "t", "description": description}]});
    let large = json!({"jsonrpc": "2.0", "id": "large", "result": result(&"x".repeat(3 << 20))});
    let event = Bytes::from(format!("data: {large}\n\n"));
    let (sent, all_open) = (event.clone(), Arc::new(Barrier::new(LISTS)));
    let server = Agent::start(move |call| {
        let (event, all_open) = (sent.clone(), all_open.clone());
        async move {
            let id = serde_json::from_slice::<Value>(&call.body).unwrap_or_default()["id"].take();
            if id != "large" {
                return reply_json(200, json!({"jsonrpc": "2.0", "id": id, "result": result("")}));
            }
            let (frames, reply) = reply_stream("text/event-stream");
            tokio::spawn(async move {
                all_open.wait().await;
                // Piece by piece and side by side, so that each is half read when memory runs short.
                for piece in event.chunks(64 << 10) {
                    frames.send(Frame::data(event.slice_ref(piece))).await.unwrap();
                    tokio::time::sleep(POLL / 4).await;
                }
            });
            reply
        }
    });
    let (mesh, server) = tokio::join!(Mesh::start(), server);
    let settings = json!({"agent": {"mcp_path": "/mcp"}, "limits": {"memory": "32MiB"}});
    let (_tools, caller) = tokio::join!(
        mesh.sidecar("tools").agent(server.port).settings(settings).start(),
        mesh.sidecar("caller").start()
    );
    let list = json!({"jsonrpc": "2.0", "id": "large", "method": "tools/list"});
    let lists = (0..LISTS).map(|_| caller.post("/agents/tools/mcp").json(&list).answer());
    for answer in join_all(lists).await {
        assert!(answer.status == 200 && answer.body == event, "{}", answer.status);
    }
}

#[tokio::test]
async fn at_its_memory_limit_a_sidecar_refuses_the_busy_caller_and_serves_the_others() {
    let (mesh, streams, agent) = tokio::join!(Mesh::start(), Scripted::start(), Agent::echo());
    let (_held, _other, caller) = tokio::join!(
        mesh.sidecar("held").agent(streams.port).start(),
        mesh.sidecar("other").agent(agent.port).start(),
        mesh.sidecar("caller").settings(json!({"limits": {"memory": "32MiB"}})).start()
    );
    let mut open = tokio::task::JoinSet::new();
    let refused = loop {
        assert!(open.len() < 900, "nothing was refused");
        let before = streams.count();
        open.spawn(caller.post("/agents/held/hold").answer());
        tokio::select! {
            Some(answer) = open.join_next() => break answer.unwrap().problem(503, "unavailable"),
            () = async { while streams.count() == before { tokio::task::yield_now().await } } => {}
        }
    };
    assert!(refused["detail"].as_str().unwrap().contains("limits.memory"), "{refused}");
    assert!(open.len() > 100 && refused["delivered"] == "no");
    // Larger than a narrowed window, in both directions.
    let body = vec![b'x'; 200 << 10];
    assert_eq!(caller.post("/agents/other/x").body(body.clone()).answer().await.ok().body, body);
    assert!((0.3..1.).contains(&caller.metrics().await.sum("reach_memory_ratio", &[])));
}

#[tokio::test]
async fn async_answers_wait_for_room_and_a_slow_caller_delays_only_its_own_callbacks() {
    let (mesh, agent, done) = tokio::join!(Mesh::start(), Agent::echo(), Scripted::start());
    let small = json!({"limits": {"buffered_body": "1MiB", "buffered_total": "2MiB"}});
    let (_worker, slow, quick) = tokio::join!(
        mesh.sidecar("worker").agent(agent.port).settings(small).start(),
        mesh.sidecar("slow").agent(done.port).start(),
        mesh.sidecar("quick").agent(done.port).start()
    );
    let job = |caller: &Sidecar, callback: &str, size| {
        let call = caller.post("/agents/worker/job").header("prefer", "respond-async");
        call.header("agent-reach-callback", callback).body(vec![b'x'; size]).answer()
    };
    for _ in 0..100 {
        assert_eq!(job(&slow, "/hold", 1).await.status, 202);
    }
    join_all((0..6).map(|_| job(&quick, "/done", 400 << 10))).await;
    let whole = || done.calls().iter().filter(|call| call.body.len() == 400 << 10).count();
    eventually("the other caller has its results", async || whole() == 6).await;
    assert_eq!(done.count(), 24 + 6);
}

#[tokio::test]
async fn a_runaway_caller_is_limited_or_denied_alone() {
    let (mesh, agent) = tokio::join!(Mesh::start(), Agent::echo());
    let profile =
        json!({"rate_limit": {"rps": 0.01, "burst": 4, "per_caller": {"rps": 0.01, "burst": 2}}});
    let worker = mesh.sidecar("worker").agent(agent.port).profile(profile);
    let (_worker, runaway, other, denied) = tokio::join!(
        worker.settings(json!({"policy": {"deny": ["demo/denied"]}})).start(),
        mesh.sidecar("runaway").start(),
        mesh.sidecar("other").start(),
        mesh.sidecar("denied").start()
    );
    for (caller, statuses) in
        [(&denied, &[403][..]), (&runaway, &[200, 200, 429, 429, 429]), (&other, &[200, 200])]
    {
        for status in statuses {
            assert_eq!(caller.get("/agents/worker/x").answer().await.status, *status);
        }
    }
}
