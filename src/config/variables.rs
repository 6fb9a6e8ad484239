//! `REACH_*` variables, which override the settings file.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::{
    coerce::Fitter,
    document::{Document, parse_yaml},
    shape::{Shape, leaves, nearest},
};

pub const PREFIX: &str = "REACH_";

pub type Variables = BTreeMap<String, String>;

pub fn from_environment() -> Variables {
    let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
}

/// `agent.id` is set by `REACH_AGENT_ID`.
pub fn variable_for(setting: &str) -> String {
    format!("{PREFIX}{}", setting.replace('.', "_").to_uppercase())
}

/// Writes the variables over the document's tree. An empty one counts as not set.
pub fn apply(document: &mut Document, schema: &Value, variables: &Variables) {
    let known: BTreeMap<_, _> =
        leaves(schema).into_iter().map(|leaf| (variable_for(&leaf.0.join(".")), leaf)).collect();
    for (name, text) in variables.iter().filter(|(name, _)| name.starts_with(PREFIX)) {
        let text = text.trim();
        if text.is_empty() || is_service_link(name, text) {
            continue;
        }
        match known.get(name) {
            Some((path, shape)) => {
                document.blame(path, name);
                let value = read(text, *shape);
                if let Some(value) = (Fitter { document, root: schema }).fit(value, *shape, path) {
                    set(&mut document.tree, path, value);
                }
            }
            None => {
                let names = known.keys().map(String::as_str);
                let (edits, near) = nearest(name, names).unwrap_or_default();
                let section = |name: &str| name.split('_').nth(1).map(str::to_owned);
                // Other programs may use the prefix too, so only a near miss stops the start.
                let fatal = edits <= 2 || known.keys().any(|known| section(known) == section(name));
                let message = format!("no such setting: the nearest is {near}");
                document.blame(std::slice::from_ref(name), name);
                document.record(vec![name.clone()], message, fatal);
            }
        }
    }
}

/// Kubernetes gives every pod variables for each Service in its namespace, so a Service named
/// `reach-agent` sets `REACH_AGENT_PORT=tcp://10.0.0.7:80` and `REACH_AGENT_SERVICE_HOST`.
fn is_service_link(name: &str, value: &str) -> bool {
    let is_address = ["tcp://", "udp://", "sctp://"].iter().any(|scheme| value.starts_with(scheme));
    let is_numbered = |rest: &str| rest.starts_with(|c: char| c.is_ascii_digit());
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || (name.ends_with("_PORT") && is_address)
        || name.split("_PORT_").skip(1).any(is_numbered)
}

/// Only lists and mappings are YAML, so other values need no quoting.
fn read(text: &str, shape: Shape<'_>) -> Value {
    let is_yaml = match shape {
        Shape::List(_) => text.starts_with('[') || text.starts_with("- "),
        Shape::Map(_) | Shape::Any => true,
        _ => false,
    };
    // What does not parse becomes a value that fits nothing, and is reported as such.
    if is_yaml { parse_yaml(text).unwrap_or(Value::Bool(false)) } else { text.into() }
}

fn set(tree: &mut Value, path: &[String], value: Value) {
    let Some((key, rest)) = path.split_first() else { return *tree = value };
    if let Value::Object(section) = tree {
        set(section.entry(key).or_insert_with(|| Value::Object(Map::new())), rest, value);
    }
}
