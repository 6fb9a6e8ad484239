//! `reach dev` and `make demo`: a whole mesh with no etcd, Redis or certificates.

use std::{net::TcpStream, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn dev_command(folder: &TempDir, file: impl ToString) -> Command {
    let path = write_file(folder.path().join("mesh.yaml"), file.to_string());
    reach_command(&["dev", path.to_str().unwrap()])
}

const SERVE_FILES: &str = "python3 -m http.server --bind 127.0.0.1 $PORT";

#[tokio::test]
async fn with_no_file_it_serves_a_signed_chain_of_calls_anywhere() {
    let empty = TempDir::new().unwrap();
    let mut command = reach_command(&["dev"]);
    command.current_dir(&empty).env_clear();
    let dev = Dev::start(command, "Ready").await;

    let answer = dev.try_suggestion().await;
    assert_eq!(answer["greeting"], "Hello, demo/you");
    let received = &answer["what_echo_received"]["headers"];
    assert_eq!(received["agent-reach-from"], "demo/greeter");
    assert!(received["agent-reach-signature"].as_str().unwrap().contains(",v1="));
    assert_eq!(std::fs::read_dir(&empty).unwrap().count(), 0);
}

#[tokio::test]
async fn the_demo_shows_a_call_across_three_python_agents() {
    let script = repo("scripts/demo.sh");
    let demo = command(script.to_str().unwrap(), &[env!("CARGO_BIN_EXE_reach")]);
    let dev = Dev::start(demo, "Watch the calls").await;

    dev.0.wait_for_log("POST /quote from demo/planner, signed t=").await;
    dev.0.wait_for_log("GET /levels from demo/planner, signed t=").await;
    let output = dev.0.stdout();
    let console = output.split_once("Watch the calls at ").unwrap().1.lines().next().unwrap();
    client().get(console).answer().await.ok();
    let order = json!({"item": "bolts", "quantity": 60, "cents": 720, "days": 3});
    assert_eq!(dev.try_suggestion().await, json!({"from_stock": 40, "order": order}));
}

#[tokio::test]
async fn agents_that_already_run_get_their_profile_policy_and_one_store() {
    let (folder, agent) = (TempDir::new().unwrap(), Agent::echo().await);
    let [friend, stranger] = [free_port(), free_port()];
    write_file(folder.path().join("till.yaml"), "capabilities: [{name: pay}]");
    let file = json!({"agents": [
        {"id": "friend", "local": friend},
        {"id": "stranger", "local": format!("127.0.0.1:{stranger}")},
        {"id": "till", "port": agent.port, "replicas": 3, "profile": "till.yaml",
         "policy": {"allow": ["default/friend"]}},
    ]});
    let _dev = Dev::start(dev_command(&folder, file), "Ready").await;
    let call = |port, path| client().post(format!("http://127.0.0.1:{port}/agents/till/{path}"));

    call(stranger, "pay").answer().await.problem(403, "forbidden");
    call(friend, "refund").answer().await.problem(404, "capability_not_found");
    for _ in 0..12 {
        call(friend, "pay").header("idempotency-key", "order-1").answer().await.ok();
    }
    assert_eq!(agent.count(), 1);
}

#[tokio::test]
async fn each_command_gets_its_own_port_and_sidecar_and_stops_with_its_children() {
    let (folder, local) = (TempDir::new().unwrap(), free_port());
    // The server is a grandchild, and deaf to SIGTERM.
    let script = format!("echo $WORD $PORT $AGENT_REACH_URL; (trap '' TERM; {SERVE_FILES}) & wait");
    let file = json!({"agents": [
        {"id": "files", "command": script, "env": {"WORD": "given"}, "replicas": 2, "local": local},
    ]});
    let dev = Dev::start(dev_command(&folder, file), "Ready").await;

    let output = dev.0.stdout();
    let given = |instance: &str| {
        let line = output.split_once(&format!("{instance} | given ")).unwrap().1.lines().next();
        let (port, url) = line.unwrap().split_once(' ').unwrap();
        (port.parse::<u16>().unwrap(), url)
    };
    let (first, second) = (given("files-0"), given("files-1"));
    assert_eq!(first.1, format!("http://127.0.0.1:{local}"));
    assert!(first.0 != second.0 && first.1 != second.1);
    client().get(format!("{}/agents/files/mesh.yaml", second.1)).answer().await.ok();

    dev.0.signal(Signal::INT);
    assert!(dev.0.exited().await.success());
    let is_closed = |port| TcpStream::connect(("127.0.0.1", port)).is_err();
    eventually("both servers end", async || is_closed(first.0) && is_closed(second.0)).await;
}

#[tokio::test]
async fn a_command_that_fails_at_start_stops_the_mesh_and_is_named() {
    let file = json!({"agents": [{"id": "broken", "command": "echo no such module >&2; exit 3"}]});
    let outcome = run(dev_command(&TempDir::new().unwrap(), file)).await;
    assert!(outcome.stdout.contains("broken-0 | no such module"), "{outcome:?}");
    let error = outcome.failed();
    assert!(error.contains("broken-0") && error.contains("exit status: 3"), "{error}");
}

#[tokio::test]
async fn a_port_that_is_taken_is_named_before_any_command_runs() {
    let (folder, squatter) = (TempDir::new().unwrap(), Agent::echo().await);
    for key in ["port", "local"] {
        let file = json!({"agents": [{"id": "a", "command": "touch ran", key: squatter.port}]});
        let error = run(dev_command(&folder, file)).await.failed();
        assert!(error.contains(&squatter.port.to_string()) && error.contains(key), "{error}");
    }
    assert!(!folder.path().join("ran").exists());
}

#[tokio::test]
async fn every_fault_in_the_file_is_given_with_its_line() {
    let file = "\u{feff}agents:\r
  - id: a\r
    comand: ls\r
  - id: a\r
    local: 0.0.0.0:9000\r
    replicas: 0\r
    profile: absent.yaml\r
  - id: Not A Label\r
  - port: 5000\r
  - id: b\r
    health:\r
      path: health\r
    local: 5000\r
";
    let error = run(dev_command(&TempDir::new().unwrap(), file)).await.failed();
    let faults = [
        (3, "command"),
        (4, "listed twice"),
        (5, "loopback"),
        (6, "1 or more"),
        (7, "no such file"),
        (8, "not a DNS label"),
        (9, "is required"),
        (12, "begins with /"),
        (13, "port of an agent"),
    ];
    for (line, remedy) in faults {
        let place = format!("mesh.yaml:{line}:");
        let is_given = error.lines().any(|text| text.contains(&place) && text.contains(remedy));
        assert!(is_given, "line {line}: {error}");
    }
}

#[tokio::test]
async fn any_setting_is_given_to_one_agent_or_to_all() {
    let (folder, agent, collector) =
        (TempDir::new().unwrap(), Agent::echo().await, Agent::echo().await);
    let [you, careful] = [free_port(), free_port()];
    write_file(folder.path().join("search.yaml"), "capabilities: [{name: search}]");
    let provider = |id| json!({"id": id, "port": agent.port, "profile": "search.yaml"});
    let file = json!({
        "settings": {
            "log": {"audit": true},
            "tracing": {"endpoint": format!("http://127.0.0.1:{}", collector.port)},
            "routing": {"equals": {"search": ["default/a", "default/b"]}},
        },
        "agents": [
            {"id": "you", "local": you},
            {"id": "careful", "local": careful, "settings": {
                "limits": {"headers": "4KiB"},
                "routing": {"equals": {"search": ["default/b"]}},
            }},
            provider("a"),
            provider("b"),
        ],
    });
    let dev = Dev::start(dev_command(&folder, file), "Ready").await;
    let search = |port| client().post(format!("http://127.0.0.1:{port}/capabilities/search"));

    let answered_by = async |port| {
        search(port).answer().await.ok().header("agent-reach-instance").unwrap().to_owned()
    };
    eventually("a answers too", async || answered_by(you).await == "a-0").await;
    for _ in 0..10 {
        assert_eq!(answered_by(careful).await, "b-0");
    }
    let large = |port| search(port).header("filler", "x".repeat(6000)).answer();
    assert_eq!(large(careful).await.header("agent-reach-error"), Some("too_large"));
    large(you).await.ok();
    dev.0.wait_for_log(r#""caller":"default/careful""#).await;
    eventually("spans arrive", async || collector.count() > 0).await;
    assert_eq!(collector.last_call().uri, "/v1/traces");
}

#[tokio::test]
async fn a_gateway_needs_no_certificate_or_identity_provider() {
    let (folder, agent) = (TempDir::new().unwrap(), Agent::echo().await);
    let file = json!({
        "settings": {"policy": {"gateways": ["default/gateway"]}},
        "tokens": {"alice": {"tier": "gold"}},
        "agents": [
            {"id": "gateway", "settings": {"gateway": {}}},
            {"id": "worker", "port": agent.port},
        ],
    });
    let dev = Dev::start(dev_command(&folder, file), "Ready").await;
    let output = dev.0.stdout();
    let curl = output.split_once("Gateway: ").unwrap().1.lines().next().unwrap();
    run(command("sh", &["-c", &format!("{curl} --fail")])).await.ok();
    let call = agent.last_call();
    let claims: Value = serde_json::from_str(call.header("agent-reach-claims").unwrap()).unwrap();
    assert_eq!(json!([claims["sub"], claims["tier"]]), json!(["alice", "gold"]));

    let [_, roots, _, token, _] = curl.split('\'').collect::<Vec<_>>()[..] else {
        panic!("{curl}")
    };
    let login = format!("Authorization: Bearer {}", std::fs::read_to_string(token).unwrap());
    let url = curl.rsplit(' ').next().unwrap();
    assert!(reach(&["call", "-H", &login, url]).await.one_line(3).contains("certificate"));
    reach(&["call", "-H", &login, "--roots", roots, url]).await.ok();
    let insecure = reach(&["call", "-H", &login, "--insecure", url]).await;
    assert!(insecure.stderr.starts_with("warning: with --insecure"), "{insecure:?}");
    insecure.ok();
    assert!(reach(&["call", "-k", url]).await.failed().contains("token_invalid"));
    assert_eq!(agent.calls().iter().filter(|call| call.uri == "/").count(), 3);

    dev.0.signal(Signal::INT);
    assert!(dev.0.exited().await.success());
    assert!(!std::path::Path::new(token).parent().unwrap().exists());
}

#[tokio::test]
async fn a_command_starts_again_as_its_restart_says() {
    let (folder, local) = (TempDir::new().unwrap(), free_port());
    // It fails at its first start. At its second it leaves its server behind, when told to end.
    let script = format!(
        "echo >>starts; n=$(wc -l <starts); [ $n -gt 1 ] || exit 3; {SERVE_FILES} & \
         until [ -e end-$n ]; do sleep 0.05; done; exit 4"
    );
    let file = json!({"agents": [
        {"id": "files", "command": script, "restart": "on-failure", "local": local},
        {"id": "once", "command": "echo >>once", "restart": "on-failure"},
        {"id": "often", "command": "echo >>often", "restart": "always"},
    ]});
    let dev = Dev::start(dev_command(&folder, file), "Ready").await;
    let runs = |name| std::fs::read(folder.path().join(name)).unwrap().len();
    assert_eq!(runs("starts"), 2);

    write_file(folder.path().join("end-2"), "");
    dev.0.wait_for_log("files-0 ended (exit status: 4), and starts again").await;
    let url = format!("http://127.0.0.1:{local}/agents/files/starts");
    let serves_again = async || client().get(&url).answer().await.body == "\n\n\n";
    eventually("the third run serves", serves_again).await;
    eventually("the other keeps running", async || runs("often") >= 3).await;
    assert_eq!(runs("once"), 1);
    assert!(!dev.0.stdout().contains("Address already in use"));
}

#[tokio::test]
async fn the_consoles_port_is_the_flags_or_else_the_files() {
    let (folder, in_file, in_flag) = (TempDir::new().unwrap(), free_port(), free_port());
    let start = || dev_command(&folder, json!({"console": in_file, "agents": [{"id": "you"}]}));
    let _first = Dev::start(start(), "Ready").await;
    assert!(run(start()).await.failed().contains(&in_file.to_string()));
    let mut second = start();
    second.args(["--console", &in_flag.to_string()]);
    let _second = Dev::start(second, "Ready").await;
    for port in [in_file, in_flag] {
        client().get(format!("http://127.0.0.1:{port}/api/mesh")).answer().await.ok();
    }
}

#[tokio::test]
async fn a_faulty_setting_is_blamed_on_the_line_that_gave_it() {
    let file = "console: 0.0.0.0:80
tokens: {../x: {}}
settings:
  limits: {open_calls: 0}
  store: {redis: 'redis://127.0.0.1'}
  tracing: {endpont: x}
  policy: {allow: [default/*]}
agents:
  - id: a
    restart: always
    policy: {rego: absent.rego}
    settings:
      log: {level: debug}
      drain: {grace: 5}
  - id: b
    command: ls
    settings:
      gateway:
        jwt: {leeway: 1h}
";
    let error = run(dev_command(&TempDir::new().unwrap(), file)).await.failed();
    let faults = [
        "1: console: write a port or a loopback",
        "2: tokens.../x: name it",
        "4: settings.limits.open_calls: write a number",
        "5: settings.store: reach dev keeps this in memory",
        "6: settings.tracing.endpont: unknown key: did you mean endpoint?",
        "10: agents[0].restart: there is no command",
        "11: agents[0].policy.rego: cannot open",
        "13: agents[0].settings.log.level: is one for all",
        "14: agents[0].settings.drain.grace: invalid value",
        "16: agents[1].command: a gateway serves no agent",
        "19: agents[1].settings.gateway.jwt.leeway: write a duration",
    ];
    assert_eq!(error.lines().count(), faults.len() + 1, "{error}");
    for fault in faults {
        assert!(error.contains(&format!("mesh.yaml:{fault}")), "{fault} is not in {error}");
    }
}
