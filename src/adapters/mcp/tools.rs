//! An MCP server's tools as capabilities.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::classify::header_text;
use crate::{
    adapters::{
        json::Object,
        operation::{LONGEST_TOOL_NAME, is_tool_name},
    },
    protocol::{Capability, Effect, Profile, Protocol, excerpt},
};

/// The capability of every message that is not a tool call.
const ENDPOINT: &str = "mcp";

/// One entry of `tools/list`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tool {
    name: String,
    description: Option<String>,
    input_schema: Option<Value>,
    #[serde(default)]
    annotations: Value,
}

impl Tool {
    pub fn read(entry: Value) -> Result<Self, String> {
        let tool = Self::deserialize(entry).map_err(|error| excerpt(&error.to_string()))?;
        if !is_tool_name(&tool.name) {
            let name = excerpt(&tool.name);
            return Err(format!("its name {name} is not 1 to {LONGEST_TOOL_NAME} characters"));
        }
        Ok(tool)
    }
}

/// Adds the endpoint at `path` and its tools to `profile`. A capability that the profile already
/// lists under such a name, with no other path, keeps its settings: that is how a tool gets
/// `required_claims`, beside the endpoint's. Past `largest` bytes, schemas and then descriptions are left out.
pub fn add_to(profile: &mut Profile, path: &str, tools: &[Tool], largest: usize) {
    let size = |profile: &Profile| serde_json::to_vec(profile).map_or(0, |json| json.len());
    let declared = profile.clone();
    for (schemas, descriptions) in [(true, true), (false, true), (false, false)] {
        *profile = declared.clone();
        let listed = profile.capabilities.get_or_insert_default();
        let endpoint = entry(listed, ENDPOINT, Protocol::Mcp, path).clone();
        for tool in tools {
            let is_declared = declared.capability_named(&tool.name).is_some();
            let capability = entry(listed, &tool.name, Protocol::McpTool, path);
            if descriptions && capability.description.is_none() {
                capability.description.clone_from(&tool.description);
            }
            if schemas && capability.input_schema.is_none() {
                capability.input_schema.clone_from(&tool.input_schema);
                capability.schema_is_advisory = true;
            }
            if !is_declared && tool.annotations["readOnlyHint"] == true {
                capability.effect = Effect::Read;
            }
        }
        // A tool that the server lists only for some callers can be declared in the profile.
        for tool in listed.iter_mut().filter(|listed| listed.protocol == Some(Protocol::McpTool)) {
            tool.path = Some(path.to_owned());
            tool.required_claims.extend_from_slice(&endpoint.required_claims);
            if let Some(claims) = &endpoint.on_behalf_of {
                tool.on_behalf_of.get_or_insert_default().extend_from_slice(claims);
            }
            // A server may send no headers until the tool has finished.
            tool.long_running = true;
        }
        if size(profile) <= largest {
            return;
        }
    }
}

fn entry<'l>(
    listed: &'l mut Vec<Capability>,
    name: &str,
    protocol: Protocol,
    path: &str,
) -> &'l mut Capability {
    let is_it = |listed: &Capability| {
        let is_here = listed
            .path
            .as_deref()
            .map(|own| own.trim_end_matches('/') == path.trim_end_matches('/'));
        listed.protocol.is_none_or(|own| own == protocol)
            && if listed.name == name {
                is_here != Some(false)
            } else {
                protocol == Protocol::Mcp && is_here == Some(true)
            }
    };
    // The profile may have its own name for the endpoint.
    let index = listed.iter().position(is_it).unwrap_or_else(|| {
        listed.push(Capability { name: name.to_owned(), ..Capability::default() });
        listed.len() - 1
    });
    // Cloned, since a capability remembers the path that it was first matched with.
    listed[index] = Capability {
        path: Some(path.to_owned()),
        protocol: Some(protocol),
        ..listed[index].clone()
    };
    &mut listed[index]
}

/// The arguments that `schema` asks to have repeated as `Mcp-Param-*` headers.
pub(super) fn mirrored(schema: &Value, arguments: &RawValue) -> Vec<(String, String)> {
    let Some(properties) = schema["properties"].as_object() else { return Vec::new() };
    let (arguments, mut found) = (Object::deserialize(arguments).unwrap_or_default(), Vec::new());
    for (key, property) in properties {
        let Some(value) = arguments.raw(key).filter(|value| value.get() != "null") else {
            continue;
        };
        match property["x-mcp-header"].as_str() {
            Some(name) => {
                let text = arguments.get(key).unwrap_or_else(|| value.get().to_owned());
                found.push((format!("mcp-param-{name}"), header_text(&text)));
            }
            None => found.extend(mirrored(property, value)),
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::protocol::RoutePath;

    fn tool(name: &str) -> Tool {
        let schema = json!({"title": "x".repeat(1000)});
        Tool::read(json!({"name": name, "description": "d", "inputSchema": schema})).unwrap()
    }

    #[test]
    fn a_declared_tool_keeps_its_claims_and_loses_its_default_path() {
        let mut profile: Profile = serde_json::from_value(json!({"capabilities": [
            {"name": "wipe", "required_claims": ["admin"]}, {"name": "add", "path": "/sum"},
        ]}))
        .unwrap();
        add_to(&mut profile, "/mcp", &["wipe", "add", "mcp"].map(tool), usize::MAX);
        let summary: Vec<_> = profile
            .listed()
            .iter()
            .map(|c| (&*c.name, c.protocol, c.required_claims.len()))
            .collect();
        let (endpoint, tool) = (Some(Protocol::Mcp), Some(Protocol::McpTool));
        let expected = [
            ("wipe", tool, 1),
            ("add", None, 0),
            ("mcp", endpoint, 0),
            ("add", tool, 0),
            ("mcp", tool, 0),
        ];
        assert_eq!(summary, expected);
        let at = |path| profile.capability_index_at(&RoutePath::parse(path).unwrap());
        assert_eq!([at("/mcp/"), at("/wipe")], [Some(2), None]);
    }

    #[test]
    fn the_claims_of_the_endpoint_guard_every_tool() {
        let listed = json!({"capabilities": [{"name": "mcp", "required_claims": ["staff"]}]});
        let mut profile: Profile = serde_json::from_value(listed).unwrap();
        add_to(&mut profile, "/mcp", &[tool("add")], usize::MAX);
        assert_eq!(profile.capability_named("add").unwrap().required_claims, ["staff"]);
    }

    #[test]
    fn a_long_list_loses_its_schemas_before_any_tool() {
        let mut profile = Profile::default();
        add_to(&mut profile, "/mcp", &["a", "b"].map(tool), 1500);
        let last = &profile.listed()[2];
        assert_eq!(
            (&*last.name, last.description.as_deref(), &last.input_schema),
            ("b", Some("d"), &None)
        );
    }

    #[test]
    fn marked_arguments_are_mirrored_at_any_depth() {
        let marked = |name: &str| json!({"x-mcp-header": name});
        let schema = json!({"properties": {"a": marked("A"), "b": {"properties": {"c": marked("C")}}, "d": marked("D")}});
        let found =
            mirrored(&schema, &crate::adapters::json::raw(&json!({"a": 1, "b": {"c": "é"}})));
        assert_eq!(
            found,
            [("mcp-param-A".into(), "1".into()), ("mcp-param-C".into(), "=?base64?w6k=?=".into())]
        );
    }
}
