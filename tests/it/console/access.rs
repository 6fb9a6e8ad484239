//! Who may look, and what bad input gets.

use tempfile::TempDir;

use super::*;

const TOKEN: &str = "a-token-that-only-tests-use";

#[tokio::test]
async fn without_a_token_it_only_reads_and_only_for_loopback_hosts() {
    let etcd = Etcd::start().await;
    let console = Console::start(&["--etcd", &etcd.urls()[0]]).await;
    let page = console.get("/").header("host", "localhost:9000").answer().await.ok();
    assert!(page.header("content-security-policy").unwrap().starts_with("default-src 'none'"));
    for path in ["/", "/api/mesh"] {
        console
            .get(path)
            .header("host", "console.example")
            .answer()
            .await
            .problem(403, "forbidden");
    }
    client()
        .delete(format!("{}/api/sessions", console.url))
        .answer()
        .await
        .problem(405, "bad_request");
    for path in [
        "mesh?window=0",
        "mesh?window=x",
        "profile",
        "sessions?agent=%7B*%7D",
        "replay?agent=a/b&scope=c&id=%20%2A",
    ] {
        console.get(&format!("/api/{path}")).answer().await.problem(400, "bad_request");
    }
    console.get("/api/other").answer().await.problem(404, "not_found");
    let mesh = console.get("/api/mesh").answer().await.ok().json();
    assert!(mesh["problems"][0].as_str().unwrap().contains("--redis"), "{mesh}");
}

#[tokio::test]
async fn a_token_guards_the_data_under_any_host() {
    let (etcd, redis, dir) = (Etcd::start().await, Redis::start().await, TempDir::new().unwrap());
    let token = write_file(dir.path().join("token"), format!("\u{feff}{TOKEN}\r\n"));
    let stores = json!({"registry": {"etcd": etcd.urls()}, "store": {"redis": redis.url()}});
    let config = write_file(dir.path().join("stores.yaml"), stores.to_string());
    let console = Console::start(&[
        "--config",
        config.to_str().unwrap(),
        "--token-file",
        token.to_str().unwrap(),
    ])
    .await;
    for path in ["/api/mesh", "/api/sessions", "/api/profile?agent=a/b"] {
        console.get(path).answer().await.problem(401, "token_invalid");
        console.get(path).bearer_auth(&TOKEN[1..]).answer().await.problem(401, "token_invalid");
        console.get(path).header("host", "console.example").bearer_auth(TOKEN).answer().await.ok();
    }
    console.browse("console.token", TOKEN).await;
    assert!(!console.process.logs().contains(TOKEN));
}

#[tokio::test]
async fn a_bad_start_names_its_remedy() {
    let dir = TempDir::new().unwrap();
    let file = |name, text| write_file(dir.path().join(name), text).display().to_string();
    let (short, typo) =
        (file("token", "short"), file("typo.yaml", "stor: {redis: 'redis://127.0.0.1:1'}"));
    for (args, remedy) in [
        (["--listen", "0.0.0.0:0"], "give --token-env or --token-file"),
        (["--token-file", &short], "16 or more"),
        (["--token-env", "NO_SUCH_VARIABLE"], "export it"),
        (["--redis", "127.0.0.1"], "--redis: write a redis://"),
        (["--etcd", "etcd-0"], "--etcd: list the members' URLs"),
        (["--listen", "everywhere"], "write a port"),
        (["--config", &typo], "did you mean store"),
    ] {
        let outcome = reach(&[&["console"], &args[..]].concat()).await;
        assert_eq!(outcome.code, Some(if args[0] == "--config" { 1 } else { 2 }), "{args:?}");
        let error = outcome.failed();
        assert!(error.contains(remedy), "{error}");
    }
}
