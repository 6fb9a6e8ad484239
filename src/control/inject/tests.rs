//! Whole outcomes are kept as golden files in `snapshots/`; `cargo insta review` updates them.

use json_patch::PatchOperation;
use proptest::prelude::*;

use super::*;

fn template() -> Template {
    Template {
        sidecar: SidecarArgs {
            image: "agent-reach:test".to_owned(),
            image_pull_policy: "IfNotPresent".to_owned(),
            image_pull_secrets: Vec::new(),
            annotations: Vec::new(),
        },
        mesh_namespace: "mesh".to_owned(),
        trust_domain: "cluster.local".to_owned(),
        etcd: vec!["https://etcd:2379".to_owned()],
        redis: Some(crate::config::StoreAddress::new(vec!["rediss://redis:6379".to_owned()], None)),
        roots: Some("ROOTS".to_owned()),
    }
}

/// A labelled pod as a ReplicaSet makes it, with `changes` merged in.
fn pod(changes: Value) -> Value {
    let mut pod = json!({
        "metadata": {"generateName": "planner-", "labels": {INJECT: "enabled"}},
        "spec": {
            "serviceAccountName": "planner",
            "terminationGracePeriodSeconds": 30,
            "containers": [{"name": "agent", "ports": [{"name": "http", "containerPort": 5000}]}],
        },
    });
    json_patch::merge(&mut pod, &changes);
    pod
}

fn annotated(annotations: Value) -> Value {
    pod(json!({"metadata": {"annotations": annotations}}))
}

fn outcome(pod: &Value) -> Value {
    match decide(pod, &template()) {
        Decision::Inject { patch, warnings } => json!({"patch": patch, "warnings": warnings}),
        Decision::Skip { warning } => json!({"skipped": warning}),
        Decision::Refuse { reason } => json!({"refused": reason}),
    }
}

fn injected_by(template: &Template, pod: &Value) -> Value {
    let Decision::Inject { patch, .. } = decide(pod, template) else { panic!("{}", outcome(pod)) };
    assert!(patch.iter().all(|operation| matches!(operation, PatchOperation::Add(_))));
    let mut pod = pod.clone();
    json_patch::patch(&mut pod, &patch).unwrap();
    pod
}

fn injected(pod: &Value) -> Value {
    injected_by(&template(), pod)
}

fn variable<'a>(pod: &'a Value, name: &str) -> &'a Value {
    let mut variables = items(&pod["spec"]["initContainers"][0]["env"]);
    variables
        .find(|variable| variable["name"] == name)
        .map_or(&Value::Null, |found| &found["value"])
}

/// Whether all of `part` is still in `whole`, with lists in their order.
fn survives(part: &Value, whole: &Value) -> bool {
    match part {
        Value::Object(map) => map.iter().all(|(key, value)| survives(value, &whole[key])),
        Value::Array(list) => {
            let mut rest = items(whole);
            list.iter().all(|item| rest.any(|candidate| survives(item, candidate)))
        }
        _ => part.is_null() || part == whole,
    }
}

#[test]
fn a_plain_pod() {
    insta::assert_json_snapshot!(outcome(&pod(json!({}))));
}

#[test]
fn a_pod_that_uses_everything() {
    let pod = pod(json!({
        "metadata": {"annotations": {
            "agent-reach.io/port": "grpc",
            "agent-reach.io/health-path": "/healthz?$(POD_IP)",
            "agent-reach.io/allow": "demo/*, buying/stock",
            "agent-reach.io/profile": "planner/profile.json",
            "agent-reach.io/policy": "planner-rules",
            "agent-reach.io/exposed": "True",
            "agent-reach.io/cpu-request": "2",
            "agent-reach.io/memory-limit": "24Mi",
            "config.agent-reach.io/drain.timeout": "10m",
            "config.agent-reach.io/listen.local": "9910",
            "config.agent-reach.io/listen.admin": "9913",
            "config.agent-reach.io/listen.mesh": "[::]:9912",
        }},
        "spec": {
            "initContainers": [{"name": "migrate", "env": [{"name": "TO", "value": "$(AGENT_REACH_URL)"}]}],
            "containers": [
                {"name": "agent", "ports": [{"containerPort": 8910}, {"name": "grpc", "containerPort": 50051}],
                 "lifecycle": {"postStart": {"sleep": {"seconds": 1}}}},
                {"name": "logs", "env": [{"name": "AGENT_REACH_URL", "value": "mine"}],
                 "lifecycle": {"preStop": {"sleep": {"seconds": 1}}}},
            ],
            "volumes": [{"name": "scratch", "emptyDir": {}}],
        },
    }));
    insta::assert_json_snapshot!(outcome(&pod));
}

#[test]
fn each_skip_and_refusal_gives_its_reason() {
    let spec = |spec| pod(json!({"spec": spec}));
    let label = |value| json!({"labels": {INJECT: value}});
    let container = |container| spec(json!({"containers": [container]}));
    let mut pods = vec![
        ("label disabled", pod(json!({"metadata": label(json!("disabled"))}))),
        ("label true", pod(json!({"metadata": label(json!("true"))}))),
        ("default account, labelled pod", spec(json!({"serviceAccountName": "default"}))),
        (
            "default account, labelled namespace",
            pod(json!({"metadata": label(Value::Null), "spec": {"serviceAccountName": null}})),
        ),
        ("account with a dot", spec(json!({"serviceAccountName": "a.b"}))),
        ("host network", spec(json!({"hostNetwork": true}))),
        ("windows", spec(json!({"os": {"name": "windows"}}))),
        (
            "clashing port",
            container(json!({"ports": [{"containerPort": 80}, {"containerPort": 8912}]})),
        ),
        ("clashing name", container(json!({"name": "agent-reach"}))),
        (
            "mounts the token",
            container(json!({"volumeMounts": [{"name": "agent-reach-identity"}]})),
        ),
        ("unquoted annotation", annotated(json!({"agent-reach.io/port": 80}))),
        (
            "request above limit",
            annotated(
                json!({"agent-reach.io/cpu-request": "1", "agent-reach.io/cpu-limit": "500m"}),
            ),
        ),
    ];
    for annotation in [
        "agent-reach.io/inject=disabled",
        "agent-reach.io/prot=80",
        "agent-reach.io/port=70000",
        "agent-reach.io/port=8913",
        "agent-reach.io/health-path=health",
        "agent-reach.io/allow=planner",
        "agent-reach.io/profile=My Profile",
        "agent-reach.io/profile=planner/a/b",
        "agent-reach.io/exposed=yes",
        "agent-reach.io/memory-limit=64MB",
        "config.agent-reach.io/drain.timout=1m",
        "config.agent-reach.io/drain.timeout=soon",
        "config.agent-reach.io/agent.id=admin",
        "config.agent-reach.io/identity.issuer.url=https://elsewhere",
        "config.agent-reach.io/policy.rego=/etc",
        "config.agent-reach.io/listen.local=0.0.0.0:8910",
        "config.agent-reach.io/listen.admin=127.0.0.1:8913",
        "config.agent-reach.io/listen.admin=8912",
    ] {
        let (key, value) = annotation.split_once('=').unwrap();
        pods.push((annotation, annotated(json!({key: value}))));
    }
    let outcomes: Value = pods.iter().map(|(case, pod)| (*case, outcome(pod))).collect();
    insta::assert_json_snapshot!(outcomes);
}

#[test]
fn a_pod_without_a_port_is_warned_unless_it_says_so() {
    let udp =
        json!({"spec": {"containers": [{"ports": [{"containerPort": 53, "protocol": "UDP"}]}]}});
    assert!(outcome(&pod(udp))["warnings"][0].as_str().unwrap().contains("no port"));
    let caller = annotated(json!({"agent-reach.io/port": "none"}));
    assert_eq!(outcome(&caller)["warnings"], json!([]));
    assert!(variable(&injected(&caller), "REACH_AGENT_PORT").is_null());
}

#[test]
fn a_pod_overrides_the_defaults_of_the_mesh() {
    let mut template = template();
    template.sidecar.annotations = vec![
        ("config.agent-reach.io/agent.health.path".to_owned(), "/mesh".to_owned()),
        ("config.agent-reach.io/log.level".to_owned(), "warn".to_owned()),
    ];
    let pod = injected_by(&template, &annotated(json!({"agent-reach.io/health-path": "/mine"})));
    assert_eq!(variable(&pod, "REACH_AGENT_HEALTH_PATH"), "/mine");
    assert_eq!(variable(&pod, "REACH_LOG_LEVEL"), "warn");
}

#[test]
fn a_second_call_after_anothers_edits_changes_nothing() {
    let mut pod = injected(&pod(json!({})));
    pod["spec"]["initContainers"].as_array_mut().unwrap().insert(0, json!({"name": "vault"}));
    pod["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "logs"}));
    assert_eq!(outcome(&pod), json!({"patch": [], "warnings": []}));
}

#[test]
fn the_webhook_adds_only_the_roots_to_a_pod_injected_offline() {
    let offline = injected_by(&Template { roots: None, ..template() }, &pod(json!({})));
    assert_ne!(offline, injected(&pod(json!({}))));
    assert_eq!(injected(&offline), injected(&pod(json!({}))));
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 48, ..crate::seeded() })]

    #[test]
    fn whatever_a_pod_has_survives(present: [bool; 7], unknown in "[a-z/~]{1,8}") {
        let maybe = |index: usize, value| if present[index] { value } else { Value::Null };
        let before = pod(json!({
            "metadata": {"annotations": maybe(0, json!({&unknown: "x"}))},
            "spec": {
                "terminationGracePeriodSeconds": maybe(1, json!(900)),
                "initContainers": maybe(2, json!([{"name": "init", &unknown: 1}])),
                "volumes": maybe(3, json!([{"name": "data", "newKind": {&unknown: []}}])),
                "containers": [{
                    "name": "agent",
                    "env": maybe(4, json!([{"name": "A", "newSource": true}])),
                    "lifecycle": maybe(5, json!({"stopSignal": "SIGUSR1"})),
                }],
                "newField": maybe(6, json!({&unknown: [1, 2]})),
            },
        }));
        let after = injected(&before);
        prop_assert!(survives(&before, &after));
        prop_assert!(after["spec"]["containers"][0]["volumeMounts"].is_null());
        prop_assert_eq!(injected(&after), after);
    }

    #[test]
    fn no_annotation_panics(name in "(config\\.)?agent-reach\\.io/(port|allow|cpu-limit|profile|drain\\.grace|\\PC{0,9})", value in "\\PC{0,12}") {
        let decided = outcome(&annotated(json!({&name: value})));
        prop_assert!(decided["refused"].as_str().is_none_or(|reason| reason.contains(&name)));
    }
}

#[test]
fn the_sidecar_fits_within_a_pods_own_resources() {
    let sidecar = |pod_has: Value, agent_has: Value| {
        let agent = json!({"name": "agent", "resources": agent_has});
        let pod = injected(&pod(json!({"spec": {"resources": pod_has, "containers": [agent]}})));
        pod["spec"]["initContainers"][0]["resources"].clone()
    };
    let small = json!({"cpu": "300m", "memory": "128Mi"});
    assert_eq!(
        sidecar(json!({"limits": small}), json!({"requests": {"cpu": 0.29, "memory": "128Mi"}})),
        json!({
            "requests": {"cpu": "10m", "memory": "0"},
            "limits": {"cpu": "300m", "memory": "134217728"},
        })
    );
    let roomy = json!({"requests": {"cpu": "1"}, "limits": {"cpu": "2", "memory": "1Gi"}});
    assert_eq!(sidecar(roomy, json!({"limits": small})), sidecar(json!({}), json!({})));
}

#[test]
fn the_user_can_be_chosen_or_left_to_the_cluster() {
    let with = |id: &str| annotated(json!({"agent-reach.io/user-id": id}));
    let context = |id| injected(&with(id))["spec"]["initContainers"][0]["securityContext"].clone();
    assert_eq!(context("1000")["runAsUser"], 1000);
    let auto = context("auto");
    assert!(auto["runAsUser"].is_null() && auto["runAsGroup"].is_null());
    assert_eq!(auto["runAsNonRoot"], true);
    assert!(outcome(&with("0"))["refused"].as_str().unwrap().contains("above 0, or auto"));
}
