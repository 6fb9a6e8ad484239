//! A payment tool behind two replicas, with one line in its profile, and stock clients that know
//! nothing of the mesh. However they retry, each order is paid once and they get its receipt.

use std::{collections::BTreeMap, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const AGENT: &str = "tests/agents/payment_agent.py";
const PYTHON_CLIENT: &str = "tests/agents/payment_client.py";
const NODE_CLIENT: &str = "tests/agents/payment_client.js";

struct Shop {
    caller: Sidecar,
    bank: TempDir,
    _replicas: [(Sidecar, PythonAgent); 2],
    _stores: (Mesh, Redis),
}

/// The version of the Python SDK that the tool is served by.
#[derive(Clone, Copy)]
enum Server {
    V1,
    V2,
}

fn keyed_by(key: Value) -> Value {
    json!({"idempotency": {"key": key}})
}

impl Shop {
    async fn open(server: Server, profile: Value) -> Self {
        let ((mesh, redis), bank) =
            (tokio::join!(Mesh::start(), Redis::start()), TempDir::new().unwrap());
        let replica = async || {
            let variables = [("BANK", bank.path().to_str().unwrap())];
            let agent = match server {
                Server::V1 => PythonAgent::start_mcp1(AGENT, &variables).await,
                Server::V2 => PythonAgent::start(AGENT, &variables).await,
            };
            let plan = mesh.sidecar("payments").store(&redis).agent(agent.port);
            let plan = plan.settings(json!({"agent": {"mcp_path": "/mcp"}}));
            (plan.profile(profile.clone()).start().await, agent)
        };
        let (first, second) = tokio::join!(replica(), replica());
        let caller = mesh.sidecar("caller").store(&redis).start().await;
        Self { caller, bank, _replicas: [first, second], _stores: (mesh, redis) }
    }

    /// The receipt of each payment that was made for an order.
    fn payments(&self, order: &str) -> Vec<String> {
        let account = std::fs::read_to_string(self.bank.path().join(order)).unwrap_or_default();
        account.lines().map(str::to_owned).collect()
    }

    /// The receipts that a client got, for each of its orders.
    async fn serve(&self, mut client: Command) -> BTreeMap<String, Vec<String>> {
        client.env("BANK", self.bank.path()).env("URL", self.caller.url("/agents/payments/mcp"));
        let orders: BTreeMap<_, _> = serde_json::from_str(&run(client).await.ok()).unwrap();
        assert!(!orders.is_empty());
        orders
    }

    async fn is_paid_once_by(&self, client: Command) {
        let who = format!("{:?}", (client.get_program(), client.get_args()));
        for (order, mut receipts) in self.serve(client).await {
            receipts.dedup();
            let payments = self.payments(&order);
            assert_eq!(payments.len(), 1, "{order} by {who}");
            assert_eq!(receipts, payments, "{order} by {who}");
        }
    }
}

/// The example's LangGraph run, which keeps its checkpoints in `folder`.
fn checkout(sidecar: &str, folder: &TempDir, args: &[&str]) -> Command {
    let mut checkout = python_mcp1(&[repo("examples/payments/checkout.py").to_str().unwrap()]);
    checkout.args(args).current_dir(folder).env("AGENT_REACH_URL", sidecar);
    checkout
}

#[tokio::test]
async fn clients_that_time_out_and_retry_pay_once() {
    let shop = Shop::open(Server::V2, keyed_by(json!("arguments"))).await;
    tokio::join!(
        shop.is_paid_once_by(python(&[PYTHON_CLIENT, "retry"])),
        shop.is_paid_once_by(python_mcp1(&[PYTHON_CLIENT, "retry"])),
        shop.is_paid_once_by(node(&[NODE_CLIENT, "retry", "1"])),
        shop.is_paid_once_by(node(&[NODE_CLIENT, "retry", "2"])),
    );
}

/// Here version 2 of the Python client falls back to a revision with sessions.
#[tokio::test]
async fn clients_that_time_out_and_retry_pay_an_older_server_once() {
    let shop = Shop::open(Server::V1, keyed_by(json!(["/order_id"]))).await;
    tokio::join!(
        shop.is_paid_once_by(python(&[PYTHON_CLIENT, "retry"])),
        shop.is_paid_once_by(python_mcp1(&[PYTHON_CLIENT, "retry"])),
        shop.is_paid_once_by(node(&[NODE_CLIENT, "retry", "1"])),
    );
}

#[tokio::test]
async fn without_the_line_in_the_profile_every_retry_pays() {
    let shop = Shop::open(Server::V1, json!({})).await;
    for (order, receipts) in shop.serve(node(&[NODE_CLIENT, "retry", "1"])).await {
        assert!(shop.payments(&order).len() > 2, "{order}");
        assert_ne!(receipts[0], receipts[1]);
    }
}

/// Version 2 of the Python client is asked in rounds, which only the replica that began them can
/// continue. The others are asked by elicitation.
#[tokio::test]
async fn a_payment_that_is_confirmed_twice_is_made_once_and_a_retry_asks_nothing() {
    let shop = Shop::open(Server::V2, keyed_by(json!("arguments"))).await;
    tokio::join!(
        shop.is_paid_once_by(python(&[PYTHON_CLIENT, "confirm"])),
        shop.is_paid_once_by(python_mcp1(&[PYTHON_CLIENT, "confirm"])),
        shop.is_paid_once_by(node(&[NODE_CLIENT, "confirm", "1"])),
        shop.is_paid_once_by(node(&[NODE_CLIENT, "confirm", "2"])),
    );
}

#[tokio::test]
async fn a_langgraph_run_that_is_killed_while_it_pays_resumes_with_the_receipt() {
    let shop = Shop::open(Server::V1, keyed_by(json!(["/order_id"]))).await;
    let start =
        || Process::spawn("checkout", checkout(&shop.caller.url(""), &shop.bank, &["order-1"]));
    let first = start();
    first.wait_until("has begun to pay", async || !shop.payments("order-1").is_empty()).await;
    first.kill();

    let resumed = start();
    resumed.wait_for_log("paying").await;
    write_file(shop.bank.path().join("order-1.done"), "");
    assert!(resumed.exited().await.success());
    let [receipt] = &shop.payments("order-1")[..] else { panic!("it paid again") };
    assert_eq!(resumed.stdout(), format!("paying\n{receipt}\n"));
}

#[tokio::test]
async fn the_example_crashes_after_paying_and_resumes_with_the_receipt() {
    let mut mesh = reach_command(&["dev", repo("examples/payments/mesh.yaml").to_str().unwrap()]);
    mesh.env("PATH", std::env::join_paths([repo(".cache/venv-mcp1/bin"), "/bin".into()]).unwrap());
    let (dev, folder) = (Dev::start(mesh, "/v1/agents").await, TempDir::new().unwrap());
    let printed = dev.0.stdout();
    let sidecar = printed.rsplit_once("curl ").unwrap().1.split_once("/v1/agents").unwrap().0;

    let crashed = run(checkout(sidecar, &folder, &["order-1", "--crash"])).await;
    assert_eq!((crashed.code, &*crashed.stdout), (None, "pricing\npaying\n"), "{crashed:?}");
    let resumed = run(checkout(sidecar, &folder, &["order-1"])).await.ok();
    let receipt = resumed.strip_prefix("paying\n").expect(&resumed);
    dev.0.wait_for_log(&format!("charged 500 cents for order-1: {receipt}")).await;
    assert_eq!(dev.0.logs().matches("charged").count(), 1);
}
