//! Which servers there are, and which of them takes an agent's writes.

use std::ops::RangeInclusive;

use redis::ConnectionAddr;

/// Where to write, and how many acknowledgements make a write safe there.
#[derive(Clone, Debug, PartialEq)]
pub struct Topology {
    pub primary: ConnectionAddr,
    pub replicas: Vec<ConnectionAddr>,
    pub acks: u32,
}

/// What one node of a cluster believes of them all.
#[derive(Clone, Debug)]
pub struct Layout(pub Vec<Node>);

#[derive(Clone, Debug)]
pub struct Node {
    pub id: String,
    pub address: ConnectionAddr,
    /// This is the node that was asked.
    pub myself: bool,
    /// A majority of the primaries found it silent. One node's suspicion does not count.
    pub failed: bool,
    /// The id of its primary, if it is a replica.
    pub follows: Option<String>,
    /// Of two nodes that say they serve a slot, the one with the higher epoch does.
    pub epoch: u64,
    slots: Vec<RangeInclusive<u16>>,
}

impl Layout {
    /// Reads the answer to `CLUSTER NODES`. `CLUSTER SLOTS` would leave some replicas out.
    pub fn parse(text: &str, uses_tls: bool) -> Self {
        Self(text.lines().filter_map(|line| Node::parse(line, uses_tls)).collect())
    }

    pub fn primary(&self, slot: u16) -> Option<&Node> {
        self.0.iter().find(|node| node.slots.iter().any(|slots| slots.contains(&slot)))
    }
}

impl Node {
    /// `id ip:port@bus[,hostname] flags primary ping pong epoch link slots...`
    fn parse(line: &str, uses_tls: bool) -> Option<Self> {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let [id, address, flags, follows, _, _, epoch, _, slots @ ..] = &fields[..] else {
            return None;
        };
        let has = |flag| flags.split(',').any(|each| each == flag);
        let (endpoint, rest) = address.split_once('@')?;
        let (ip, port) = endpoint.rsplit_once(':')?;
        // A certificate is likelier to hold a node's name than its address.
        let name = rest.split(',').nth(1).filter(|name| !name.is_empty() && uses_tls);
        // A slot that is on its way is listed again, in brackets, and that entry is no number.
        let range = |slots: &&str| {
            let (first, last) = slots.split_once('-').unwrap_or((slots, slots));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        let node = Self {
            id: (*id).to_owned(),
            address: self::address(name.unwrap_or(ip), port.parse().ok()?, uses_tls),
            myself: has("myself"),
            failed: has("fail"),
            follows: has("slave").then(|| (*follows).to_owned()),
            epoch: epoch.parse().ok()?,
            slots: slots.iter().filter_map(range).collect(),
        };
        (!has("handshake")).then_some(node)
    }

    /// `None` unless it is a live primary that serves some.
    pub fn first_slot(&self) -> Option<u16> {
        self.slots.first().filter(|_| !self.failed).map(|slots| *slots.start())
    }
}

pub fn address(host: &str, port: u16, uses_tls: bool) -> ConnectionAddr {
    let host = host.to_owned();
    match uses_tls {
        true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        false => ConnectionAddr::Tcp(host, port),
    }
}
