//! A client that has only the gateway's URL finds the issuer and logs in.

use super::*;

#[tokio::test]
async fn the_metadata_needs_no_token_and_opens_nothing_else() {
    let world = World::start().await;
    let gateway = world.gateway().await;
    let url = |rest: &str| gateway.url(&format!("/.well-known/oauth-protected-resource{rest}"));
    for path in ["", "/agents/absent/mcp"] {
        assert_eq!(
            gateway.client.get(url(path)).answer().await.ok().json(),
            json!({
                "resource": gateway.url(path),
                "authorization_servers": [ISSUER],
                "bearer_methods_supported": ["header"],
            })
        );
    }
    for request in [gateway.client.post(url("")), gateway.client.get(url("s"))] {
        request.answer().await.problem(401, "token_invalid");
    }
}

#[tokio::test]
async fn the_stock_mcp_client_logs_in_and_calls_a_tool() {
    let (world, agent, issuer) = tokio::join!(
        World::start(),
        PythonAgent::start("tests/agents/mcp_agent.py", &[]),
        PythonAgent::start("tests/agents/authorization_server.py", &[]),
    );
    let issuer_url = format!("http://127.0.0.1:{}", issuer.port);
    let worker = world.worker(agent.port).settings(json!({"agent": {"mcp_path": "/mcp"}}));
    let worker = worker.start().await;
    let roots = write_file(worker.path("public.crt"), &world.public.root);
    for audience in ["", "/agents/worker/mcp"] {
        let port = free_port();
        let jwt = json!({
            "issuer": issuer_url,
            "jwks_url": format!("{issuer_url}/keys"),
            "audience": format!("https://127.0.0.1:{port}{audience}"),
            "types": "at+jwt",
            "scopes": "agents",
        });
        let settings = json!({"gateway": {"listen": format!("127.0.0.1:{port}"), "jwt": jwt}});
        let gateway = Gateway { port, ..world.spawn(|plan| plan.settings(settings)) }.ready().await;

        let url = gateway.url("/agents/worker/mcp");
        let mut client = python(&["tests/agents/mcp_login_client.py", &url]);
        client.env("SSL_CERT_FILE", &roots);
        assert_eq!(run(client).await.ok().trim(), format!("{} demo/gateway 0", agent.port));
    }
}
