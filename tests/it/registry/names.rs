//! What a record holds, and that a call goes to the agent that it names and to no other.

use etcd_client::{DeleteOptions, Txn, TxnOp};

use super::*;

#[tokio::test]
async fn a_record_is_kept_under_a_lease_until_the_sidecar_exits() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    let mut etcd = mesh.etcd.client().await;
    let plan = mesh.sidecar("prod.east-1/worker").agent(agent.port);
    let worker = plan.profile(json!({"version": "7"})).start().await;
    let first = publishes(&etcd, &worker, "ready", 100).await;
    let key = format!("{PREFIX}prod.east-1/worker/{}", worker.instance);
    assert_eq!(first.key_str().unwrap(), key);
    let record: Value = serde_json::from_slice(first.value()).unwrap();
    for (pointer, value) in [
        ("/format", json!(1)),
        ("/agent_id", json!("worker")),
        ("/namespace", json!("prod.east-1")),
        ("/instance_id", json!(worker.instance)),
        ("/reach_addr", json!(worker.mesh)),
        ("/health_addr", json!(worker.admin)),
        ("/profile/version", json!("7")),
    ] {
        assert_eq!(record.pointer(pointer), Some(&value), "{pointer}");
    }
    assert_eq!(etcd.lease_time_to_live(first.lease(), None).await.unwrap().granted_ttl(), 15);

    etcd.delete(key, None).await.unwrap();
    assert_eq!(registered(&etcd, &worker).await.lease(), first.lease());

    worker.process.signal(Signal::TERM);
    worker.process.exited().await;
    assert!(entry(&etcd, &worker).await.is_none());
}

#[tokio::test]
async fn similar_names_are_never_confused() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    let open = json!({"policy": {"allow": ["*"]}});
    let agents = [("demo/plan", "plan"), ("demo/plan-b", "plan-b"), ("demo-b/plan", "plan.demo-b")]
        .map(|(name, route)| {
            (mesh.sidecar(name).agent(agent.port).settings(open.clone()).spawn(), route)
        });
    let caller = mesh.sidecar("caller").start().await;
    for (sidecar, route) in &agents {
        reaches(&caller, route, sidecar).await;
    }
    for (sidecar, route) in agents.iter().cycle().take(30) {
        let answer = caller.get(&format!("/agents/{route}/work")).answer().await.ok();
        assert_eq!(answer.header("agent-reach-instance"), Some(sidecar.instance.as_str()));
    }
    caller.get("/agents/pla/work").answer().await.problem(404, "agent_not_found");
}

#[tokio::test]
async fn the_heir_of_a_dead_instances_address_gets_none_of_its_calls() {
    let (mesh, agent, stranger) = (Mesh::start().await, Agent::echo().await, Agent::echo().await);
    let dead = mesh.sidecar("worker").agent(agent.port).start().await;
    let caller = mesh.sidecar("caller").start().await;
    reaches(&caller, "worker", &dead).await;
    dead.process.kill();
    let same_address = json!({"listen": {"mesh": dead.mesh}});
    let heir = mesh.sidecar("other").agent(stranger.port).settings(same_address).start().await;
    reaches(&caller, "other", &heir).await;
    let own_calls = stranger.count();

    let problem = caller.post("/agents/worker/work").answer().await.problem(503, "unavailable");
    assert_eq!(problem["delivered"], "no");
    assert_eq!(stranger.count(), own_calls);
}

#[tokio::test]
async fn a_record_counts_for_the_agent_in_its_key_and_junk_is_skipped() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    let mut etcd = mesh.etcd.client().await;
    let worker = mesh.sidecar("worker").agent(agent.port).start().await;
    let record = registered(&etcd, &worker).await;
    etcd.put(format!("{PREFIX}demo/forger/copy"), record.value(), None).await.unwrap();
    for (key, junk) in [("a", &b"\xff"[..]), ("b", b"{\"format\": 2}"), ("", b"{}")] {
        etcd.put(format!("{PREFIX}demo/worker/{key}"), junk, None).await.unwrap();
    }
    let caller = mesh.sidecar("caller").start().await;
    caller.get("/agents/forger/work").answer().await.problem(503, "unavailable");
    assert_eq!(agent.count(), 0);
    reaches_only(&caller, &worker).await;
    caller.process.wait_for_log("skipped an unreadable registry record").await;
}

#[tokio::test]
async fn unknown_names_cost_etcd_one_stream_and_few_watches() {
    let mesh = Mesh::start().await;
    let caller = mesh.sidecar("caller").start().await;
    for number in 0..200 {
        let call = caller.get(&format!("/agents/nobody-{number}/work"));
        call.answer().await.problem(404, "agent_not_found");
    }
    let page = client().get(format!("{}/metrics", mesh.etcd.members[0].url));
    eventually(
        "etcd has one stream, with two watches for each of the newest 64 names",
        async || {
            let metrics = Metrics(page.try_clone().unwrap().answer().await.text());
            let gauge = |name| metrics.sum(&format!("etcd_debugging_mvcc_{name}_total"), &[]);
            gauge("watch_stream") == 1.0 && (128.0..140.0).contains(&gauge("watcher"))
        },
    )
    .await;
}

#[tokio::test]
async fn a_thousand_pods_come_and_go_and_leave_nothing_behind() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    let mut etcd = mesh.etcd.client().await;
    let worker = mesh.sidecar("worker").agent(agent.port).start().await;
    let caller = mesh.sidecar("caller").start().await;
    let model: Value = serde_json::from_slice(registered(&etcd, &worker).await.value()).unwrap();
    let pods = format!("{PREFIX}demo/worker/pod-");
    // Each pod has a large profile of its own, and the worker's address, so calls open links to it.
    let mut replace = async |generations: std::ops::Range<u32>| {
        for generation in generations {
            for state in ["ready", "draining"] {
                let put = |pod| {
                    let (mut record, name) = (model.clone(), format!("{generation:04}-{pod:03}"));
                    record["state"] = state.into();
                    record["profile"] = json!({"display_name": name.repeat(3000)});
                    TxnOp::put(format!("{pods}{name}"), record.to_string(), None)
                };
                etcd.txn(Txn::new().and_then((0..20).map(put).collect::<Vec<_>>())).await.unwrap();
                caller.get("/agents/worker/work").answer().await.ok();
            }
            etcd.delete(pods.as_str(), Some(DeleteOptions::new().with_prefix())).await.unwrap();
        }
    };
    let sizes = async || {
        let series = caller.metrics().await.0.lines().count();
        let files = std::fs::read_dir(format!("/proc/{}/fd", caller.process.pid())).unwrap();
        (series, files.count(), caller.process.resident_mib())
    };
    replace(0..10).await;
    let before = sizes().await;
    replace(10..60).await;
    // Keeping the profiles would take 23 MiB.
    eventually(&format!("the caller is back near {before:?}"), async || {
        let (series, files, memory) = sizes().await;
        series == before.0 && files <= before.1 + 2 && memory < before.2 + 12.
    })
    .await;
    assert_eq!(caller.status().await["watches"], 1);
}
