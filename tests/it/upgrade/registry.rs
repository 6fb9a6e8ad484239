//! Each release reads the other's registry records, whatever profile they carry.

use std::collections::BTreeSet;

use super::*;

/// Asserts that `new` says all that `old` does. It may say more.
#[track_caller]
fn assert_covers(new: &Value, old: &Value, at: &str) {
    match old {
        Value::Object(fields) => {
            for (name, old) in fields {
                assert_covers(&new[name], old, &format!("{at}/{name}"));
            }
        }
        Value::Array(items) => {
            for (index, old) in items.iter().enumerate() {
                assert_covers(&new[index], old, &format!("{at}/{index}"));
            }
        }
        _ => assert_eq!(new, old, "{at}"),
    }
}

#[tokio::test]
async fn the_fixture_of_a_record_is_read_and_this_build_writes_all_that_it_has() {
    let (site, elsewhere) = tokio::join!(Site::start(), Etcd::start());
    // The caller can find this worker only by the fixture.
    let hidden = json!({"registry": {"etcd": elsewhere.urls()}});
    let _worker = site.worker(Current).settings(hidden).start().await;
    let (new, mut old) = (elsewhere.records("demo/worker/").await.remove(0), fixture("registry"));
    for own in [
        "/reach_addr",
        "/health_addr",
        "/store_id",
        "/fingerprints/roots",
        "/fingerprints/issuer",
        "/fingerprints/certificate",
    ] {
        if let Some(field) = old.pointer_mut(own) {
            *field = new.pointer(own).expect(own).clone();
        }
    }
    assert_covers(&new, &old, "");

    let key = "/agent-reach/registry/demo/worker/worker-0";
    site.mesh.etcd.client().await.put(key, old.to_string(), None).await.unwrap();
    let caller = site.sidecar("caller", Current).start().await;
    for path in ["/agents/worker/work/x", "/capabilities/work/x", "/capabilities/pay"] {
        caller.post(path).json(&json!({})).answer().await.ok();
    }
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn replicas_of_both_releases_name_the_same_store_and_keys() {
    let site = Site::start().await;
    let _workers = tokio::join!(site.worker(Last).start(), site.worker(Current).start());
    let [old, new] = site.mesh.etcd.records("demo/worker/").await.try_into().unwrap();
    save_capture("registry", &old);
    for same in ["/store_id", "/fingerprints/roots", "/fingerprints/signing_keys"] {
        assert_eq!(new.pointer(same), Some(old.pointer(same).expect(same)));
    }
}

/// The keys and the fixed values that a JSON Schema names.
fn words_of_schema(schema: &Value, words: &mut BTreeSet<String>) {
    let fixed = schema["enum"].as_array().into_iter().flatten().chain([&schema["const"]]);
    words.extend(fixed.filter_map(Value::as_str).map(str::to_owned));
    words
        .extend(schema["properties"].as_object().into_iter().flat_map(|keys| keys.keys().cloned()));
    let fields = schema.as_object().into_iter().flat_map(|fields| fields.values());
    for part in fields.chain(schema.as_array().into_iter().flatten()) {
        words_of_schema(part, words);
    }
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn the_last_release_calls_an_agent_whose_profile_uses_every_key() {
    const FILE: &str = "tests/it/upgrade/every-key.yaml";
    let read = |path| std::fs::read_to_string(repo(path)).unwrap();
    let profile: Value = serde_yaml::from_str(&read(FILE)).unwrap();
    let (mut unused, text) = (BTreeSet::new(), profile.to_string());
    words_of_schema(&read("config/profile.schema.json").parse().unwrap(), &mut unused);
    assert!(unused.contains("capabilities") && unused.contains("execute"), "{unused:?}");
    unused.retain(|word| !text.contains(&format!("\"{word}\"")));
    assert!(unused.is_empty(), "use these in {FILE}: {unused:?}");

    let site = Site::start().await;
    let _worker = site.worker(Current).profile(profile.clone()).start().await;
    let caller = site.sidecar("caller", Last).start().await;
    let listed = caller.get("/v1/agents/worker").answer().await.ok().text();
    for capability in profile["capabilities"].as_array().unwrap() {
        assert!(listed.contains(&format!("\"name\":{}", capability["name"])), "{listed}");
        if capability.get("protocol").is_none() && capability.get("required_claims").is_none() {
            let name = capability["name"].as_str().unwrap();
            let call =
                caller.post(&format!("/capabilities/{name}")).header("idempotency-key", name);
            call.json(&json!({"id": 1, "task_spec": {}})).answer().await.ok();
        }
    }
}
