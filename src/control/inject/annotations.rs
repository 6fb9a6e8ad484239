//! Reads what a pod asks of its sidecar. Settings pass through the sidecar's own loader, so that a
//! mistake is refused at admission instead of crashing the pod later.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    pod::{EXPOSED, items, tcp_ports},
    resources::{Resources, memory_budget},
    template::Template,
};
use crate::{
    config::{self, Settings},
    protocol::{AgentName, CONTAINER, excerpt},
};

const PREFIX: &str = "agent-reach.io/";
/// Followed by any setting's path, as in `config.agent-reach.io/drain.timeout`.
pub const SETTING: &str = "config.agent-reach.io/";

const NAMES: [&str; 13] = [
    "allow",
    "cpu-limit",
    "cpu-request",
    "exposed",
    "health-path",
    "inject",
    "issuer-roots",
    "memory-limit",
    "memory-request",
    "policy",
    "port",
    "profile",
    "user-id",
];

/// The image's user, repeated here because a pod may ask for root on behalf of all its containers.
const USER: u32 = 65532;

const PORT_VARIABLE: &str = "REACH_AGENT_PORT";

#[derive(Default)]
pub struct Choices {
    /// The `REACH_*` variables whose values are known before the pod runs.
    pub variables: BTreeMap<String, String>,
    /// What the sidecar will make of them.
    pub settings: Settings,
    /// The ConfigMap that holds the profile, and the key in it.
    pub profile: Option<(String, String)>,
    /// The ConfigMap of Rego files.
    pub policy: Option<String>,
    pub resources: Value,
    /// `None` leaves it to the cluster.
    pub user: Option<u32>,
    pub exposed: bool,
    /// The pod has said that it has no port.
    pub only_calls: bool,
}

impl Choices {
    /// The pod's annotations, over the mesh's defaults.
    pub fn read(pod: &Value, template: &Template) -> Result<Self, String> {
        let choices = Self { variables: template.variables(), user: Some(USER), ..Self::default() };
        let mut reader = Reader { pod, choices, resources: Resources::default() };
        if let Some((_, port)) = reader.ports().next() {
            reader.choices.variables.insert(PORT_VARIABLE.to_owned(), port.to_string());
        }
        for (key, value) in &template.sidecar.annotations {
            reader.annotation(key, value)?;
        }
        for (key, value) in pod["metadata"]["annotations"].as_object().into_iter().flatten() {
            if key.starts_with(PREFIX) || key.starts_with(SETTING) {
                let unquoted = || format!("the annotation {key} is not text: put it in quotes");
                reader.annotation(key, value.as_str().ok_or_else(unquoted)?)?;
            }
        }
        reader.finish()
    }
}

impl Template {
    /// Finds a bad default now, instead of refusing every pod for it.
    pub fn check(&self) -> anyhow::Result<()> {
        Choices::read(&Value::Null, self).map(drop).map_err(anyhow::Error::msg)
    }
}

struct Reader<'a> {
    pod: &'a Value,
    choices: Choices,
    resources: Resources,
}

impl<'a> Reader<'a> {
    fn annotation(&mut self, key: &str, value: &str) -> Result<(), String> {
        let value = value.trim();
        let read = match (key.strip_prefix(SETTING), key.strip_prefix(PREFIX)) {
            (Some(setting), _) => self.setting(setting, value),
            (_, Some(name)) => self.named(name, value),
            _ => Err(format!("does not begin with {PREFIX} or {SETTING}")),
        };
        read.map_err(|why| format!("the annotation {key} {why}"))
    }

    fn named(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "port" if value == "none" => {
                self.choices.only_calls = true;
                self.choices.variables.remove(PORT_VARIABLE);
            }
            "port" => self.setting("agent.port", &self.port(value)?.to_string())?,
            "health-path" => self.setting("agent.health.path", value)?,
            "allow" => self.setting("policy.allow", value)?,
            "profile" => {
                let (name, file) = value.split_once('/').unwrap_or((value, "profile.yaml"));
                self.choices.profile = Some((config_map(name)?, config_map_key(file)?));
            }
            "policy" => self.choices.policy = Some(config_map(value)?),
            "cpu-request" => self.resources.cpu_request = Some(value.to_owned()),
            "cpu-limit" => self.resources.cpu_limit = Some(value.to_owned()),
            "memory-request" => self.resources.memory_request = Some(value.to_owned()),
            "memory-limit" => self.resources.memory_limit = Some(value.to_owned()),
            "user-id" => self.choices.user = user(value)?,
            "exposed" => self.choices.exposed = flag(value)?,
            "inject" | "issuer-roots" => {}
            _ => return Err(unknown(name)),
        }
        Ok(())
    }

    fn setting(&mut self, setting: &str, value: &str) -> Result<(), String> {
        let section = setting.split('.').next().unwrap_or_default();
        match (section, setting) {
            ("identity" | "signing", _)
            | (_, "agent.id" | "agent.namespace" | "agent.instance") => {
                Err("sets identity, which comes from the ServiceAccount: remove it".to_owned())
            }
            (_, "agent.profile") => Err(format!("names a file: use {PREFIX}profile")),
            (_, "policy.rego") => Err(format!("names a file: use {PREFIX}policy")),
            _ => {
                let variable = config::setting_variable(setting, value)
                    .map_err(|fault| format!("is wrong: {fault}"))?;
                // Either way to name a Redis takes the place of the mesh's other one.
                match setting {
                    "store.sentinel.urls" => self.choices.variables.remove("REACH_STORE_REDIS"),
                    "store.redis" => self.choices.variables.remove("REACH_STORE_SENTINEL_URLS"),
                    _ => None,
                };
                self.choices.variables.insert(variable, value.to_owned());
                Ok(())
            }
        }
    }

    fn ports(&self) -> impl Iterator<Item = (Option<&'a str>, u16)> + use<'a> {
        items(&self.pod["spec"]["containers"]).flat_map(tcp_ports)
    }

    fn port(&self, value: &str) -> Result<u16, String> {
        let named = || self.ports().find(|(name, _)| *name == Some(value)).map(|(_, port)| port);
        value.parse().ok().filter(|port| *port != 0).or_else(named).ok_or_else(|| {
            let shown = excerpt(value);
            format!("is {shown}: write a number from 1 to 65535, a container port's name, or none")
        })
    }

    fn finish(mut self) -> Result<Choices, String> {
        if let Some(label) = self.pod["metadata"]["labels"][EXPOSED].as_str() {
            flag(label).map_err(|why| format!("the label {EXPOSED} {why}"))?;
        }
        self.choices.resources = self.resources.to_json(&self.pod["spec"])?;
        if let Some(budget) = memory_budget(&self.choices.resources) {
            self.choices.variables.entry("REACH_LIMITS_MEMORY".to_owned()).or_insert(budget);
        }
        // The kubelet supplies the real id. A port that clashes is explained later, in a pod's terms.
        let mut variables = self.choices.variables.clone();
        variables.insert("REACH_AGENT_ID".to_owned(), CONTAINER.to_owned());
        let port = variables.remove(PORT_VARIABLE).and_then(|port| port.parse().ok());
        self.choices.settings = config::preview_settings(&variables).map_err(|error| {
            format!("the sidecar would not start with these settings: {error:#}")
        })?;
        self.choices.settings.agent.port = port;
        // The preStop hook reads this one too, and knows no short form.
        if let Some(local) = self.choices.variables.get_mut("REACH_LISTEN_LOCAL") {
            *local = self.choices.settings.listen.local.to_string();
        }
        Ok(self.choices)
    }
}

fn flag(value: &str) -> Result<bool, String> {
    value
        .to_ascii_lowercase()
        .parse()
        .map_err(|_| format!("is {}: write \"true\" or \"false\"", excerpt(value)))
}

fn user(value: &str) -> Result<Option<u32>, String> {
    match value.parse::<i32>() {
        Ok(id @ 1..) => Ok(Some(id.cast_unsigned())),
        _ if value == "auto" => Ok(None),
        _ => Err(format!("is {}: write a number above 0, or auto", excerpt(value))),
    }
}

fn config_map(name: &str) -> Result<String, String> {
    // ConfigMaps and the mesh's namespaces both have DNS subdomains for names.
    AgentName::check_namespace(name).map(|()| name.to_owned()).map_err(|_| {
        format!("is {}: write the name of a ConfigMap in the pod's namespace", excerpt(name))
    })
}

fn config_map_key(key: &str) -> Result<String, String> {
    if key.is_empty() || !key.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b)) {
        return Err(format!("names the key {}: write CONFIGMAP or CONFIGMAP/KEY", excerpt(key)));
    }
    Ok(key.to_owned())
}

fn unknown(name: &str) -> String {
    let nearest = NAMES.into_iter().min_by_key(|known| strsim::damerau_levenshtein(known, name));
    format!(
        "is unknown: the nearest is {PREFIX}{}, and other settings are written {SETTING}<section>.<key>",
        nearest.unwrap_or_default()
    )
}
