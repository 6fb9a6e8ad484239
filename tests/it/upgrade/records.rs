//! One release leaves a store full of unfinished business, and the other carries on with it.

use redis::AsyncCommands;

use super::*;

const CONTEXT: &str = "5f0c2f0e-9d1b-4c57-8a43-0d6f3b1c7e21";

fn turn(caller: &Sidecar, id: &str) -> RequestBuilder {
    let request = caller.post("/agents/worker/work/talk").header("agent-reach-session-id", "s");
    request.header("agent-reach-message-id", id)
}

fn once_in_context(caller: &Sidecar) -> RequestBuilder {
    let request = caller.post("/agents/worker/work/ship").header("agent-reach-intent", "execute");
    request.header("agent-reach-context-id", CONTEXT)
}

/// A worker, and a caller that is called back at `listener`.
async fn pair(site: &Site, release: Release, listener: &Agent) -> [Sidecar; 2] {
    let worker = site.worker(release).settings(json!({"context": {"execute_once": true}}));
    // Only a callback's grant opens this agent.
    let closed = json!({"policy": {"allow": []}});
    let caller = site.sidecar("caller", release).agent(listener.port).settings(closed);
    [worker.start().await, caller.start().await]
}

/// Leaves keyed calls, a session and a callback that is still owed. Gives what callers were told.
async fn leave(site: &Site, release: Release) -> Value {
    let busy = Agent::start(|_| ready(reply(503, ""))).await;
    let [worker, caller] = pair(site, release, &busy).await;
    let answers = resends::send(site, &caller).await;
    once_in_context(&caller).answer().await.ok();
    for id in ["turn-1", "turn-2"] {
        turn(&caller, id).answer().await.ok();
    }
    let replay = caller.get("/v1/sessions/worker/s/replay").answer().await.ok().json();
    let job = caller.post("/agents/worker/work/job").header("prefer", "respond-async");
    let accepted = job.header("agent-reach-callback", "/done?job=7").answer().await.ok();
    eventually("the callback is tried", async || busy.count() > 0).await;
    stop([worker, caller]).await;
    let (location, result) = (accepted.header("location"), busy.last_call().json());
    json!({"answers": answers, "replay": replay, "location": location, "result": result})
}

async fn carry_on(site: &Site, release: Release, told: &Value) {
    let listener = Agent::echo().await;
    let [_worker, caller] = pair(site, release, &listener).await;
    resends::resend(site, &caller, &told["answers"]).await;
    once_in_context(&caller).answer().await.problem(409, "already_executed");

    let replay = caller.get("/v1/sessions/worker/s/replay").answer().await.ok().json();
    for (at, id) in ["turn-1", "turn-2"].into_iter().enumerate() {
        assert_eq!(replay["turns"][at]["message_id"], id);
        for field in ["turn", "state", "status", "target", "started_at", "request", "response"] {
            assert_eq!(replay["turns"][at][field], told["replay"]["turns"][at][field], "{field}");
        }
    }
    for (id, number) in [("turn-2", "2"), ("turn-3", "3")] {
        assert_eq!(turn(&caller, id).answer().await.ok().header("agent-reach-turn"), Some(number));
    }
    let snapshot = caller.get("/v1/sessions/worker/s").answer().await.ok().json();
    assert_eq!(snapshot["turn_count"], 3);
    assert_eq!(snapshot["recent_context"][0]["message_id"], "turn-1");

    let polled = caller.get(told["location"].as_str().unwrap()).answer().await;
    assert_eq!(polled.ok().json(), told["result"]);
    eventually("the callback arrives", async || listener.count() > 0).await;
    let callback = listener.last_call();
    assert_eq!((&callback.uri.to_string()[..], &callback.json()), ("/done?job=7", &told["result"]));
}

/// Each key, with the command that makes it again.
async fn dump(redis: &Redis) -> Value {
    let (mut redis, mut keys) = (redis.connection().await, json!({}));
    for key in redis.keys::<_, Vec<String>>("*").await.unwrap() {
        let life: i64 = redis.pttl(&key).await.unwrap();
        let kind: String = redis.key_type(&key).await.unwrap();
        let (command, arguments): (_, Vec<String>) = match &kind[..] {
            "string" => {
                ("SET", redis.get::<_, Option<String>>(&key).await.unwrap().into_iter().collect())
            }
            "list" => ("RPUSH", redis.lrange(&key, 0, -1).await.unwrap()),
            "zset" => {
                let members: Vec<(String, String)> =
                    redis.zrange_withscores(&key, 0, -1).await.unwrap();
                ("ZADD", members.into_iter().flat_map(|(member, score)| [score, member]).collect())
            }
            "none" => continue,
            other => panic!("{key} is a {other}"),
        };
        // None if it has expired meanwhile.
        if !arguments.is_empty() {
            keys[&key] = json!({"life_ms": life, "command": command, "arguments": arguments});
        }
    }
    keys
}

async fn carry_on_from(capture: Value) {
    let site = Site::start().await;
    let mut restore = redis::pipe();
    for (key, kept) in capture["redis"].as_object().unwrap() {
        let arguments: Vec<String> = serde_json::from_value(kept["arguments"].clone()).unwrap();
        restore.cmd(kept["command"].as_str().unwrap()).arg(key).arg(arguments);
        restore.pexpire(key, kept["life_ms"].as_i64().unwrap());
    }
    restore.exec_async(&mut site.redis.connection().await).await.unwrap();
    carry_on(&site, Current, &capture["told"]).await;
}

#[tokio::test]
async fn the_fixture_of_the_store_is_read() {
    carry_on_from(fixture("store")).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn sessions_and_callbacks_outlive_an_upgrade() {
    let site = Site::start().await;
    let told = leave(&site, Last).await;
    save_capture("store", &json!({"told": told, "redis": dump(&site.redis).await}));
    carry_on(&site, Current, &told).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn sessions_and_callbacks_outlive_a_rollback() {
    let site = Site::start().await;
    let told = leave(&site, Current).await;
    carry_on(&site, Last, &told).await;
}
