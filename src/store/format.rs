//! How keys are named and records are written, which every release must agree on.

use std::time::Duration;

use aws_lc_rs::digest;
use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::protocol::AgentName;

/// The version of every stored record. It changes only if an old reader would misread a new record.
const FORMAT: u32 = 1;

/// Every key that an observer reads.
pub const EDGE_KEYS: &str = "agent-reach:{*}:edges:*";
pub const USAGE_KEYS: &str = "agent-reach:{*}:usage:*";
pub const REPLAY_KEYS: &str = "agent-reach:{*}:replay:*";

/// What all of an agent's keys begin with. The braces keep them in one slot of a cluster.
pub fn key_prefix(agent: &AgentName) -> String {
    format!("agent-reach:{{{agent}}}:")
}

/// Names a list of texts. Going through JSON keeps `["a", "bc"]` apart from `["ab", "c"]`.
pub fn digest(parts: &[&str]) -> String {
    let (hash, mut text) = (digest::digest(&digest::SHA256, &json(&parts)), vec![0; 64]);
    hex::encode_to_slice(hash, &mut text).expect("two digits for each of 32 bytes");
    String::from_utf8(text).expect("digits are text")
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

pub fn encode(record: &impl Serialize) -> Bytes {
    json(&Versioned { format: FORMAT, record }).into()
}

fn json(value: &impl Serialize) -> Vec<u8> {
    // Room for a usual record, so that it is not moved as it grows.
    let mut json = Vec::with_capacity(640);
    serde_json::to_writer(&mut json, value).expect("records and texts are plain data");
    json
}

/// `None` for a record that is damaged or of another format. Unknown fields are ignored.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let stored: Versioned<T> = serde_json::from_slice(bytes).ok()?;
    (stored.format == FORMAT).then_some(stored.record)
}

pub fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}
