//! Addresses in requests and answers stay true across the mesh.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn addresses_in_an_answers_headers_lead_back_through_the_sidecar() {
    let agent = Agent::start(|call| async move {
        let next = format!("<http://{}/runs?page=2>; rel=next", call.header("host").unwrap());
        let answer = reply(201, "").with_header("location", "/runs/7").with_header("link", &next);
        answer.with_header("set-cookie", "run=7; Path=/runs")
    })
    .await;
    let Pair { caller, .. } = &Pair::around(agent.port).await;
    let (answer, base) =
        (caller.post("/agents/worker/runs").answer().await, caller.url("/agents/worker"));
    assert_eq!(answer.header("location").unwrap(), format!("{base}/runs/7"));
    assert_eq!(answer.header("link").unwrap(), format!("<{base}/runs?page=2>; rel=next"));
    assert_eq!(answer.header("set-cookie"), Some("run=7; Path=/agents/worker/runs"));
    assert_eq!(answer.header("agent-reach-base"), None);
}

#[tokio::test]
async fn the_dialled_origin_is_the_agents_own_and_no_other_is() {
    let agent = Agent::echo().await;
    let Pair { caller, .. } = &Pair::around(agent.port).await;
    let own = format!("http://127.0.0.1:{}", agent.port);
    for (sent, seen) in
        [(&*caller.url(""), &*own), ("http://localhost:3000", "http://localhost:3000")]
    {
        let request = caller.get("/agents/worker/chat").header("origin", sent);
        let request = request.header("agent-reach-base", "http://localhost:3000");
        request.header("upgrade", "websocket").answer().await.ok();
        let call = agent.last_call();
        assert_eq!((call.header("origin"), call.header("agent-reach-base")), (Some(seen), None));
    }
}

#[tokio::test]
async fn a_client_finds_out_how_to_log_in_to_an_mcp_server() {
    const PAGE: &str = "/.well-known/oauth-protected-resource";
    let agent = Agent::raw(|request| async move {
        let own = format!("http://{}", request.headers()["host"].to_str().unwrap());
        match request.uri().path().strip_prefix(PAGE) {
            Some(_) => reply_json(
                200,
                json!({"resource": format!("{own}/mcp"), "scopes_supported": ["a"]}),
            ),
            None if request.uri().path() != "/mcp" => reply(404, ""),
            None => reply(401, "").with_header(
                "www-authenticate",
                &format!("Bearer resource_metadata=\"{own}{PAGE}/mcp\""),
            ),
        }
    })
    .await;
    let mesh = Mesh::start().await;
    let worker =
        mesh.sidecar("worker").agent(agent.port).settings(json!({"agent": {"mcp_path": "/mcp"}}));
    let (_worker, caller) = tokio::join!(worker.start(), mesh.sidecar("caller").start());

    let refusal = caller.post("/agents/worker/mcp").answer().await;
    let named = refusal.header("www-authenticate").unwrap().split('"').nth(1).unwrap();
    assert_eq!(named, caller.url(&format!("/agents/worker{PAGE}/mcp")));
    for url in [named, &caller.url(&format!("{PAGE}/agents/worker/mcp"))] {
        let page = client().get(url).answer().await.ok().json();
        assert_eq!(
            page,
            json!({"resource": caller.url("/agents/worker/mcp"), "scopes_supported": ["a"]})
        );
    }
    caller
        .get(&format!("/agents/worker{PAGE}/admin"))
        .answer()
        .await
        .problem(404, "capability_not_found");
}
