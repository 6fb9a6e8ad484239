//! The rules and the dashboard, with the real promtool and Prometheus.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{console::Shop, support::*};

fn read(path: &str) -> String {
    std::fs::read_to_string(repo(path)).unwrap()
}

fn rules() -> Value {
    serde_yaml::from_str(&read("k8s/monitoring/rules.yaml")).unwrap()
}

/// Every text under this key, at any depth.
fn texts(json: &Value, key: &str) -> Vec<String> {
    let within: Vec<&Value> = match json {
        Value::Array(items) => items.iter().collect(),
        Value::Object(fields) => fields.values().collect(),
        _ => Vec::new(),
    };
    let own = json[key].as_str().map(str::to_owned);
    own.into_iter().chain(within.into_iter().flat_map(|inner| texts(inner, key))).collect()
}

#[tokio::test]
async fn every_alert_is_tested_and_has_a_runbook() {
    let cases = "tests/monitoring/rules.yaml";
    run(command("promtool", &["test", "rules", repo(cases).to_str().unwrap()])).await.ok();
    let (cases, manual, alerts) =
        (read(cases), read("docs/monitoring.md"), texts(&rules(), "alert"));
    assert!(!alerts.is_empty());
    for (alert, runbook) in alerts.iter().zip(texts(&rules(), "runbook")) {
        assert!(cases.contains(&format!("- alertname: {alert}\n")), "{alert} has no case");
        assert!(manual.contains(&format!("### {alert}\n")), "{alert} has no runbook");
        assert_eq!(runbook, format!("docs/monitoring.md#{}", alert.to_lowercase()));
    }
}

#[tokio::test]
async fn the_chart_carries_the_rules_and_the_dashboard_unchanged() {
    let flags = "--set=prometheusRule.enabled=true,grafanaDashboard.enabled=true";
    let chart = repo("k8s");
    let only = "--show-only=templates/monitoring.yaml";
    let text = run(command("helm", &["template", chart.to_str().unwrap(), flags, only])).await.ok();
    let objects =
        serde_yaml::Deserializer::from_str(&text).map(|yaml| Value::deserialize(yaml).unwrap());
    let objects: Vec<Value> = objects.collect();
    let of = |kind| objects.iter().find(|object| object["kind"] == kind).unwrap();
    assert_eq!(of("PrometheusRule")["spec"], rules());
    assert_eq!(of("ConfigMap")["data"]["agent-reach.json"], read("k8s/monitoring/dashboard.json"));
}

#[tokio::test]
async fn every_rule_and_dashboard_query_has_data_from_real_sidecars() {
    let (shop, dir, port) = (Shop::start().await, TempDir::new().unwrap(), free_port());
    let sidecars = [&shop.caller, &shop.worker];
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [repo("k8s/monitoring/rules.yaml")],
        "scrape_configs": [{
            "job_name": "reach",
            "static_configs": [{"targets": sidecars.map(|sidecar| sidecar.admin)}],
        }],
    });
    write_file(dir.path().join("prometheus.yml"), config.to_string());
    let listen = format!("--web.listen-address=127.0.0.1:{port}");
    let mut server = command(
        "prometheus",
        &["--config.file=prometheus.yml", "--storage.tsdb.path=data", &listen],
    );
    server.current_dir(&dir);
    let prometheus = Process::spawn("prometheus", server);

    let dashboard = serde_json::from_str(&read("k8s/monitoring/dashboard.json")).unwrap();
    let panels = texts(&dashboard, "expr");
    assert!(panels.len() > 20);
    let fill =
        |query: &String, agent| query.replace("$agent", agent).replace("$__rate_interval", "1m");
    let mut waiting: BTreeSet<String> = panels.iter().map(|query| fill(query, ".*")).collect();
    waiting.extend(panels.iter().map(|query| fill(query, "demo/(caller|worker)")));
    waiting.extend(texts(&rules(), "record"));
    // An alert gives nothing while all is well, but each series that it reads must be there.
    let words = texts(&rules(), "expr").join(" ");
    let words = words.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
    // Those of the control plane are looked for in `issuer::upkeep`.
    let words = words.filter(|word| word.contains("reach_") && !word.contains("reach_control_"));
    waiting.extend(words.map(str::to_owned));
    waiting.insert("reach_build_info{agent=\"demo/worker\"}".to_owned());

    let (client, url) = (client(), format!("http://127.0.0.1:{port}/api/v1/query"));
    let value = async |query: &str| {
        let url = url::Url::parse_with_params(&url, [("query", query)]).unwrap();
        let answer =
            client.get(url).try_answer().await.ok().filter(|answer| answer.status != 503)?;
        let number: f64 =
            answer.ok().json()["data"]["result"][0]["value"][1].as_str()?.parse().ok()?;
        number.is_finite().then_some(number)
    };
    while let Some(query) = waiting.pop_first() {
        let has_data = async || {
            shop.call_in_every_way().await;
            value(&query).await.is_some()
        };
        prometheus.wait_until(&format!("has data for {query}"), has_data).await;
    }
    let success =
        value("agent_peer:reach_success:ratio_rate5m{peer=\"demo/worker\"}").await.unwrap();
    assert!(0. < success && success < 1., "{success}");
    assert_eq!(value("max(reach_agent_long_pauses_total)").await, Some(1.));
    let share_left =
        value("min(reach_certificate_expiry_seconds / reach_certificate_lifetime_seconds)").await;
    assert!(share_left.is_some_and(|share| 0. < share && share <= 1.), "{share_left:?}");

    for sidecar in sidecars {
        let scrape = write_file(dir.path().join("scrape"), sidecar.metrics().await.0);
        let mut check = command("sh", &["-c", "promtool check metrics < \"$0\""]);
        check.arg(scrape);
        run(check).await.ok();
    }
}
