//! Three replicas of a ledger agent, two replicas each of two callers, and their etcd.

use std::path::PathBuf;

use futures_util::future::join_all;
use serde_json::json;
use tempfile::TempDir;
use tokio::time::sleep;

use super::{
    Run,
    faults::{Fault, Harm, Part},
    sentinels::RedisSet,
};
use crate::support::*;

pub const CALLERS: [&str; 2] = ["demo/ann", "demo/bob"];

pub struct Fleet {
    /// The replicas of each of [`CALLERS`] in turn.
    pub callers: Vec<Sidecar>,
    workers: Vec<Worker>,
    folder: TempDir,
}

struct Worker {
    sidecar: Sidecar,
    /// In front of the sidecar's mesh port.
    relay: Relay,
    agent: PythonAgent,
}

impl Fleet {
    pub async fn start(mesh: &Mesh, etcd: &[Relay], redis: &RedisSet, run: &Run) -> Self {
        let etcd: Vec<_> = etcd.iter().map(|relay| format!("http://{}", relay.address())).collect();
        let settings = json!({
            "registry": {"etcd": etcd},
            "store": {"sentinel": {"urls": redis.sentinel_urls()}},
            "log": {"audit": false},
        });
        let plan = |name| mesh.sidecar(name).settings(settings.clone());
        let folder = TempDir::new().unwrap();
        let mut fleet = Self { callers: Vec::new(), workers: Vec::new(), folder };
        let (ledger, work_ms) = (fleet.ledger(), run.work_ms.to_string());
        let mut tool = json!({"name": "pay", "protocol": "mcp-tool"});
        if run.keyed {
            tool["idempotency"] = json!({"key": ["/order_id"]});
        }
        let profile = json!({"capabilities": [{"name": "order"}, tool]});
        let worker = async |_| {
            let variables = [("LEDGER", ledger.to_str().unwrap()), ("WORK_MS", &work_ms)];
            let agent = PythonAgent::start("tests/agents/ledger_agent.py", &variables).await;
            let port = free_port();
            let relay = Relay::to(port).await;
            let listen = json!({"mesh": format!("127.0.0.1:{port}"), "advertise": relay.address()});
            let own = json!({"listen": listen, "agent": {"port": agent.port, "mcp_path": "/mcp"}});
            let sidecar = plan("worker").settings(own).profile(profile.clone());
            Worker { sidecar: sidecar.start().await, relay, agent }
        };
        fleet.workers = join_all((0..3).map(worker)).await;
        fleet.callers = join_all((0..4).map(|n| plan(CALLERS[n / 2]).start())).await;
        fleet
    }

    pub fn ledger(&self) -> PathBuf {
        self.folder.path().join("ledger")
    }
}

impl Part for Fleet {
    const VICTIMS: &[&str] = &["sidecar", "agent", "caller's sidecar"];
    const LEAST: usize = 9;

    async fn suffer(&mut self, fault: &Fault) {
        let during = sleep(fault.lasts);
        let (caller, workers) = (&mut self.callers[fault.replica % 4], &mut self.workers);
        let Worker { sidecar, relay, agent } = &mut workers[fault.replica % 3];
        let process = match (fault.victim, fault.harm) {
            ("agent", Harm::Cut) => return agent.process.signal(Signal::USR1),
            ("agent", _) => &mut agent.process,
            ("sidecar", _) => &mut sidecar.process,
            (_, Harm::Cut) => {
                // Callers lose every link at once.
                workers.iter().for_each(|worker| worker.relay.cut());
                sleep(fault.lasts / 4).await;
                return workers.iter().for_each(|worker| worker.relay.restore());
            }
            _ => &mut caller.process,
        };
        fault.apply(process, relay, during).await;
        if fault.harm == Harm::Kill {
            process.respawn();
            agent.process.wait_for_port(agent.port).await;
            tokio::join!(sidecar.ready(), caller.ready());
        }
    }
}

pub struct EtcdMembers<'e> {
    pub etcd: &'e mut Etcd,
    /// What the sidecars reach each member through.
    pub relays: Vec<Relay>,
}

impl EtcdMembers<'_> {
    pub async fn relays(etcd: &Etcd) -> Vec<Relay> {
        join_all(etcd.members.iter().map(|member| Relay::to(member.port))).await
    }
}

impl Part for EtcdMembers<'_> {
    const VICTIMS: &'static [&'static str] = &["etcd member"];
    const LEAST: usize = 3;

    async fn suffer(&mut self, fault: &Fault) {
        // etcd 3.4 can exit by itself on waking from a freeze.
        for member in self.etcd.members.iter_mut().filter(|member| !member.process.is_running()) {
            println!("the etcd member at {} had exited, and is started again", member.url);
            member.restart().await;
        }
        let (member, relay) =
            (&mut self.etcd.members[fault.replica % 3], &self.relays[fault.replica % 3]);
        fault.apply(&member.process, relay, sleep(2 * fault.lasts)).await;
        if fault.harm == Harm::Kill {
            member.restart().await;
        }
    }
}
