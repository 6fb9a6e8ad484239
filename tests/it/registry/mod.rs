//! Registration and discovery on real etcd processes.

mod access;
mod health;
mod names;
mod outages;

use std::time::Duration;

use etcd_client::{Client, GetOptions, KeyValue};
use serde_json::{Value, json};

use crate::support::*;

const PREFIX: &str = "/agent-reach/registry/";
const HEALTH: &str = "/agent-reach/health/";
/// The shortest that etcd grants.
const LEASE: Duration = Duration::from_secs(2);

fn short_lease() -> Value {
    json!({"registry": {"lease_ttl": format!("{}s", LEASE.as_secs())}})
}

fn through(relay: &Relay) -> Value {
    json!({"registry": {"etcd": [format!("http://{}", relay.address())]}})
}

/// What etcd holds for a sidecar, if it answers and holds anything.
async fn entry(etcd: &Client, sidecar: &Sidecar) -> Option<KeyValue> {
    entry_under(PREFIX, etcd, sidecar).await
}

async fn entry_under(prefix: &str, etcd: &Client, sidecar: &Sidecar) -> Option<KeyValue> {
    let found = etcd.kv_client().get(prefix, Some(GetOptions::new().with_prefix())).await.ok()?;
    let end = format!("/{}", sidecar.instance);
    found.kvs().iter().find(|entry| entry.key().ends_with(end.as_bytes())).cloned()
}

async fn registered(etcd: &Client, sidecar: &Sidecar) -> KeyValue {
    eventually_some("it is registered", async || entry(etcd, sidecar).await).await
}

/// Waits until the newer of the sidecar's two keys has this state and weight, and gives its record.
async fn publishes(etcd: &Client, sidecar: &Sidecar, state: &str, weight: u32) -> KeyValue {
    let fits = |entry: &KeyValue| {
        let record: Value = serde_json::from_slice(entry.value()).unwrap_or_default();
        record["state"] == state && record["weight"] == weight
    };
    let what = format!("{} publishes {state} with weight {weight}", sidecar.instance);
    eventually_some(&what, async || {
        let (record, health) =
            (entry(etcd, sidecar).await?, entry_under(HEALTH, etcd, sidecar).await);
        let newer = health.filter(|health| health.mod_revision() > record.mod_revision());
        fits(newer.as_ref().unwrap_or(&record)).then_some(record)
    })
    .await
}

/// Whether a call to `agent` is answered by this instance within a second.
async fn is_served_by(caller: &Sidecar, agent: &str, instance: &Sidecar) -> bool {
    let call = caller.get(&format!("/agents/{agent}/work"));
    let answer = call.header("agent-reach-timeout-ms", 1000).answer().await;
    answer.status == 200 && answer.header("agent-reach-instance") == Some(&instance.instance)
}

async fn reaches(caller: &Sidecar, agent: &str, instance: &Sidecar) {
    let what = format!("a call reaches {}", instance.instance);
    eventually(&what, async || is_served_by(caller, agent, instance).await).await;
}

/// Waits for a run of calls to `worker` too long for chance, all answered by this instance.
async fn reaches_only(caller: &Sidecar, instance: &Sidecar) {
    let mut run = 0;
    eventually(&format!("only {} gets calls", instance.instance), async || {
        run = if is_served_by(caller, "worker", instance).await { run + 1 } else { 0 };
        run == 20
    })
    .await;
}
