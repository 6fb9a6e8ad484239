//! What an agent offers and asks of its callers. Profiles travel in registry records, where a newer
//! sidecar may have added fields, so these types ignore unknown keys; the file loader refuses them.

use std::sync::OnceLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Code, Intent, Problem, RoutePath};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Profile {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub display_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// Paths such as `buying/eu`, matched by prefix.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<String>,
    /// With this key, only the listed paths can be called. Without it, the agent is asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capabilities: Option<Vec<Capability>>,
    /// What an A2A agent is good at. For the catalogue only: a call names no skill.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skills: Vec<Skill>,
    #[serde(skip_serializing_if = "is_default")]
    pub auth: Auth,
    #[serde(skip_serializing_if = "is_default")]
    pub rate_limit: RateLimit,
    /// Accepted and unused: the sidecar knows its own addresses.
    #[serde(skip_serializing)]
    pub endpoints: Option<Value>,
    /// Accepted and unused.
    #[serde(skip_serializing)]
    pub status_hook: Option<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Auth {
    /// Claims that every caller needs.
    pub required_claims: Vec<String>,
    /// Accepted and unused: every call is mTLS.
    #[serde(rename = "type", skip_serializing)]
    pub kind: Option<Value>,
    /// Accepted and unused: the sidecar knows its own roots.
    #[serde(skip_serializing)]
    pub ca: Option<Value>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RateLimit {
    /// Calls a second to one instance.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rps: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burst: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_context_per_minute: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Read,
    #[default]
    Write,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Skill {
    pub id: String,
    pub name: String,
    pub description: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub examples: Vec<String>,
}

/// An agent protocol whose messages the sidecars read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    A2a,
    /// An MCP endpoint, for every message but a tool call.
    Mcp,
    /// One tool at the MCP endpoint, chosen by a call's body and never by its path.
    McpTool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Capability {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// Default `/<name>`. A trailing `/*` covers a subtree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// More paths that lead to the same capability.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_paths: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    /// None listed means any intent, or none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub intents: Vec<Intent>,
    /// Only a `read` is resent after a lost connection.
    #[serde(default)]
    pub effect: Effect,
    /// JSON Schema of the request body.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_schema: Option<Value>,
    /// JSON Schema of the answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_format: Option<Value>,
    /// Turn a plain-text table in an answer into JSON.
    #[serde(default, skip_serializing_if = "is_default")]
    pub convert_tables: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub llm_hint: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required_claims: Vec<String>,
    /// Raises the default time-out to the longest one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub long_running: bool,
    /// One call at a time in each context.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exclusive: bool,
    /// One `execute` for each caller and context.
    #[serde(default, skip_serializing_if = "is_default")]
    pub execute_once: bool,
    /// Payloads are never kept for replay.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sensitive: bool,
    /// A POST body needs `task_spec`, and its `context_id` is the call's. Set for the endpoints of
    /// a self-describing agent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub task_spec: bool,
    /// `input_schema` came from an MCP server, which enforces it itself.
    #[serde(skip)]
    pub(crate) schema_is_advisory: bool,
    #[serde(skip)]
    pub(crate) scope: Scope,
}

impl Profile {
    /// The capability that `path` belongs to: an exact path, else the deepest subtree.
    pub fn capability_at(&self, path: &RoutePath) -> Option<&Capability> {
        self.capability_index_at(path).map(|index| &self.listed()[index])
    }

    /// The same, as a position in [`Self::listed`].
    pub fn capability_index_at(&self, path: &RoutePath) -> Option<usize> {
        // `max_by_key` takes the last of equals, and the first listed should win.
        let ranked = self.listed().iter().enumerate().rev();
        let fits = ranked.filter_map(|(index, capability)| Some((index, capability.fit(path)?)));
        fits.max_by_key(|(_, fit)| *fit).map(|(index, _)| index)
    }

    pub fn capability_named(&self, name: &str) -> Option<&Capability> {
        self.listed().iter().find(|capability| capability.name == name)
    }

    /// The position of the MCP tool with this name.
    pub fn tool_index(&self, name: &str) -> Option<usize> {
        self.listed().iter().position(|each| each.is_tool() && each.name == name)
    }

    /// Where a call to `/` with this intent goes: the only capability that lists it.
    pub fn endpoint_for(&self, intent: Intent) -> Option<&Capability> {
        let mut offers =
            self.listed().iter().filter(|capability| capability.intents.contains(&intent));
        offers.next().filter(|_| offers.next().is_none())
    }

    pub fn listed(&self) -> &[Capability] {
        self.capabilities.as_deref().unwrap_or_default()
    }
}

impl Capability {
    /// The path to call, without a subtree's `/*`.
    pub fn call_path(&self) -> String {
        match self.path.as_deref().map(|path| path.strip_suffix("/*").unwrap_or(path)) {
            Some("") => "/".to_owned(),
            Some(path) => path.to_owned(),
            None => format!("/{}", self.name),
        }
    }

    /// `None` for a name from another writer's record that no header can hold.
    pub fn header(&self) -> Option<http::HeaderValue> {
        self.name.as_str().try_into().ok()
    }

    pub fn is_tool(&self) -> bool {
        self.protocol == Some(Protocol::McpTool)
    }

    pub fn is_subtree(&self) -> bool {
        self.path.as_ref().is_some_and(|path| path.ends_with("/*"))
    }

    /// The intent that a caller need not name.
    pub fn only_intent(&self) -> Option<Intent> {
        (self.intents.len() == 1).then(|| self.intents[0])
    }

    pub fn check_intent(&self, intent: Option<Intent>) -> Result<(), Problem> {
        if self.intents.is_empty() || intent.is_some_and(|intent| self.intents.contains(&intent)) {
            return Ok(());
        }
        let detail = format!(
            "capability {} does not take {}: set Agent-Reach-Intent to one of: {}",
            self.name,
            intent.map_or("a call without an intent".to_owned(), |intent| format!(
                "the intent {intent}"
            )),
            Intent::list(&self.intents)
        );
        Err(Problem::refusal(Code::IntentNotSupported, detail))
    }

    /// How specifically this capability covers `path`, if at all.
    fn fit(&self, path: &RoutePath) -> Option<(bool, usize)> {
        let bases = self.scope.0.get_or_init(|| self.bases()).iter();
        let covering =
            bases.filter(|(base, exact)| if *exact { path == base } else { path.is_within(base) });
        covering.map(|(base, exact)| (*exact, base.as_str().len())).max()
    }

    fn bases(&self) -> Vec<(RoutePath, bool)> {
        if self.is_tool() {
            return Vec::new();
        }
        let main = self.path.clone().unwrap_or_else(|| self.call_path());
        let base = |path: &String| {
            let subtree = path.strip_suffix("/*");
            Some((RoutePath::parse(subtree.unwrap_or(path)).ok()?, subtree.is_none()))
        };
        std::iter::once(&main).chain(&self.other_paths).filter_map(base).collect()
    }
}

/// A capability's paths in matching form, and whether each is exact, worked out on first use.
#[derive(Debug, Default)]
pub(crate) struct Scope(OnceLock<Vec<(RoutePath, bool)>>);

/// A clone may be given another path, so it starts empty.
impl Clone for Scope {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl PartialEq for Scope {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_capability_wins_in_any_spelling() {
        let profile: Profile = serde_json::from_value(serde_json::json!({"capabilities": [
            {"name": "all", "path": "/*"}, {"name": "files", "path": "/files/*"},
            {"name": "index", "path": "/files"}, {"name": "Admin"},
        ]}))
        .unwrap();
        let at =
            |path| profile.capability_at(&RoutePath::parse(path).unwrap()).unwrap().name.as_str();
        assert_eq!([at("/"), at("/filesx"), at("/admin/x")], ["all"; 3]);
        assert_eq!([at("//ADMIN/"), at("/%61dmin"), at("/admin;x")], ["Admin"; 3]);
        assert_eq!([at("/files/"), at("/files/a/b")], ["index", "files"]);
    }
}
