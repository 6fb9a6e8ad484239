//! A chain that passes through a sidecar of the last release.

use super::*;

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn a_delegation_ends_at_the_last_release() {
    let (site, agent) = tokio::join!(Site::start(), Agent::echo());
    let (caller, middle, _worker) = tokio::join!(
        site.sidecar("caller", Current).start(),
        site.sidecar("middle", Last).agent(agent.port).start(),
        site.worker(Current).start()
    );
    caller.post("/agents/middle/x").header("agent-reach-intent", "delegate").answer().await.ok();
    let received = agent.last_call();
    assert_eq!((received.subject(), received.header(HANDLE)), (Value::Null, None));
    middle.post("/agents/worker/work/x").headers(received.headers).answer().await.ok();

    let is_ours = |call: &Call| call.header("agent-reach-from") == Some("demo/middle");
    let call = site.agent.calls().into_iter().find(is_ours).unwrap();
    assert_eq!((call.subject(), call.header("agent-reach-chain")), (Value::Null, None));
}
