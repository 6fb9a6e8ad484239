//! A real Redis Cluster.

use futures_util::future::join_all;
use redis::FromRedisValue;

use super::{Leaf, Redis, eventually, free_port};

/// It takes three primaries for a majority to outlive one.
const PRIMARIES: usize = 3;
const SLOTS: usize = 16384;

pub struct RedisCluster {
    /// The primaries, which share the slots equally and in order, and then any replica of each.
    pub nodes: Vec<Redis>,
    /// For each node, the URL that the cluster itself gives.
    pub urls: Vec<String>,
    _certificate: tempfile::TempDir,
}

impl RedisCluster {
    /// With a `certificate`, the nodes also serve TLS, and name only those ports.
    pub async fn start(replicated: bool, certificate: Option<&Leaf>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        certificate.inspect(|leaf| leaf.write(folder.path()));
        let (files, count) = (folder.path().display(), PRIMARIES << usize::from(replicated));
        let ports: Vec<_> = (0..count).map(|_| (free_port(), free_port())).collect();
        let start = async |(bus, tls): &(u16, u16)| {
            let mut flags = format!(
                "--cluster-enabled yes --cluster-port {bus} --cluster-node-timeout 2000
                 --repl-diskless-sync-delay 0 --appendonly yes"
            );
            if certificate.is_some() {
                flags += &format!(
                    " --tls-port {tls} --tls-cluster yes --tls-replication yes --tls-auth-clients no
                     --tls-cert-file {files}/tls.crt --tls-key-file {files}/tls.key
                     --tls-ca-cert-file {files}/ca.crt"
                );
            }
            Redis::with(&flags.split_whitespace().collect::<Vec<_>>()).await
        };
        let nodes = join_all(ports.iter().map(start)).await;
        let url = |(node, (_, tls)): (&Redis, &(u16, u16))| match certificate {
            Some(_) => format!("rediss://127.0.0.1:{tls}"),
            None => node.url(),
        };
        let urls = nodes.iter().zip(&ports).map(url).collect();
        let cluster = Self { nodes, urls, _certificate: folder };

        for at in 0..count {
            if at < PRIMARIES {
                let (first, last) = (at * SLOTS / PRIMARIES, (at + 1) * SLOTS / PRIMARIES - 1);
                cluster.run(at, &format!("CLUSTER ADDSLOTSRANGE {first} {last}")).await;
            }
            cluster.run(at, &format!("CLUSTER SET-CONFIG-EPOCH {}", at + 1)).await;
        }
        for (at, (bus, _)) in ports.iter().enumerate() {
            let port = cluster.urls[at].rsplit(':').next().unwrap();
            for other in 0..at {
                cluster.run(other, &format!("CLUSTER MEET 127.0.0.1 {port} {bus}")).await;
            }
        }
        cluster.all_say("CLUSTER NODES", |nodes| nodes.matches("master").count() == count).await;
        for replica in PRIMARIES..count {
            let primary = cluster.id(replica - PRIMARIES).await;
            cluster.run(replica, &format!("CLUSTER REPLICATE {primary}")).await;
        }
        let replicas = count - PRIMARIES;
        cluster.all_say("CLUSTER NODES", |nodes| nodes.matches("slave").count() == replicas).await;
        cluster.all_say("INFO replication", |info| !info.contains("link_status:down")).await;
        cluster.all_say("CLUSTER INFO", |info| info.contains("cluster_state:ok")).await;
        cluster
    }

    /// `words` are a command and its arguments.
    pub async fn ask<T: FromRedisValue>(&self, node: usize, words: &str) -> T {
        let mut command = redis::Cmd::new();
        command.arg(words.split(' ').collect::<Vec<_>>());
        command.query_async(&mut self.nodes[node].connection().await).await.expect(words)
    }

    pub async fn run(&self, node: usize, words: &str) {
        self.ask(node, words).await
    }

    pub async fn id(&self, node: usize) -> String {
        self.ask(node, "CLUSTER MYID").await
    }

    /// An agent's slot, and the node that served it at first.
    pub async fn home(&self, agent: &str) -> (usize, usize) {
        let slot: usize = self.ask(0, &format!("CLUSTER KEYSLOT {agent}")).await;
        (slot, (0..PRIMARIES).rfind(|at| at * SLOTS / PRIMARIES <= slot).unwrap())
    }

    async fn all_say(&self, question: &str, holds: impl Fn(&str) -> bool) {
        for node in 0..self.nodes.len() {
            eventually(question, async || holds(&self.ask::<String>(node, question).await)).await;
        }
    }
}
