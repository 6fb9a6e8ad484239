//! What a card says of its agent, as a profile.

use super::{
    document::{INTERFACE_LISTS, list, parse},
    interface::{Interface, is_within, tails},
};
use crate::{
    adapters::json::Object,
    protocol::{Capability, Profile, Protocol, RoutePath, Skill},
};

/// Where servers of 0.3 and before have the extended card, beside their JSON-RPC endpoint.
const EXTENDED: &str = "/agent/authenticatedExtendedCard";

/// The name of the one capability that a card gives.
const CAPABILITY: &str = "a2a";

/// Whether this is the capability that a card gives.
pub fn is_endpoint(capability: &Capability) -> bool {
    capability.name == CAPABILITY && capability.protocol == Some(Protocol::A2a)
}

/// Adds what a card says to `profile`, whose own words win. If `is_closed`, the endpoint is exposed
/// only where the profile lists it: by path, or by the name `a2a` with no path.
pub fn add_to(profile: &mut Profile, card: &Profile, is_closed: bool) {
    profile.display_name = profile.display_name.take().or_else(|| card.display_name.clone());
    profile.version = profile.version.take().or_else(|| card.version.clone());
    if profile.skills.is_empty() {
        profile.skills.clone_from(&card.skills);
    }
    let Some(endpoint) = card.listed().first() else { return };
    let paths = endpoint.path.iter().chain(&endpoint.other_paths);
    let paths = paths.filter_map(|path| RoutePath::parse(path).ok());
    let covering: Vec<_> = paths.filter_map(|path| profile.capability_index_at(&path)).collect();
    let listed = profile.capabilities.get_or_insert_default();
    for (index, listed) in listed.iter_mut().enumerate() {
        if listed.name == CAPABILITY && listed.path.is_none() {
            let Capability { path, other_paths, protocol, long_running, .. } = endpoint.clone();
            *listed = Capability { path, other_paths, protocol, long_running, ..listed.clone() };
        } else if listed.name == CAPABILITY && listed.protocol.is_none() {
            (listed.protocol, listed.long_running) = (endpoint.protocol, endpoint.long_running);
        } else if covering.contains(&index) {
            listed.protocol.get_or_insert(Protocol::A2a);
        }
    }
    if !is_closed && listed.iter().all(|listed| listed.name != CAPABILITY) {
        listed.push(endpoint.clone());
    }
}

/// The profile of an agent that serves this card.
pub fn profile(card: &[u8]) -> Result<Profile, String> {
    let card = parse(card)?;
    let mut interfaces = Vec::new();
    for key in INTERFACE_LISTS {
        interfaces.extend(list(&card, key)?);
    }
    let main = card.text(&["url"]).map(|_| &card);
    let mut paths: Vec<String> = Vec::new();
    for interface in main.into_iter().chain(&interfaces) {
        for path in Interface::read(interface)?.paths() {
            RoutePath::parse(&path).map_err(|problem| problem.detail)?;
            if !paths.contains(&path) {
                paths.push(path);
            }
        }
    }
    let extended = ["supportsAuthenticatedExtendedCard", "supports_authenticated_extended_card"];
    if let Some(first) =
        paths.first().filter(|_| extended.iter().any(|key| card.get(key) == Some(true)))
    {
        let folder = first.rsplit_once('/').map_or("", |(folder, _)| folder);
        let mut places =
            ["", folder, first.trim_end_matches('/')].map(|at| format!("{at}{EXTENDED}")).to_vec();
        places.dedup();
        paths.extend(places);
    }
    let (path, other_paths) =
        paths.split_first().ok_or("it names no endpoint: give it supportedInterfaces or a url")?;
    let endpoint = Capability {
        name: CAPABILITY.to_owned(),
        description: card.text(&["description"]),
        path: Some(path.clone()),
        other_paths: other_paths.to_vec(),
        protocol: Some(Protocol::A2a),
        // A blocking send answers only when its task ends.
        long_running: true,
        ..Capability::default()
    };
    Ok(Profile {
        display_name: card.text(&["name"]),
        version: card.text(&["version"]),
        capabilities: Some(vec![endpoint]),
        skills: list(&card, "skills")?.iter().map(skill).collect(),
        ..Profile::default()
    })
}

/// The endpoint of an agent whose card is under `mount`. It may open no path outside of that.
pub fn mounted_profile(card: &[u8], mount: &str) -> Option<Profile> {
    let Capability { path, other_paths, .. } = profile(card).ok()?.capabilities?.pop()?;
    let inside = |path: &String| tails(path).find(|tail| is_within(tail, mount)).map(str::to_owned);
    let mut paths = path.iter().chain(&other_paths).filter_map(inside);
    let endpoint = Capability {
        path: Some(paths.next()?),
        other_paths: paths.collect(),
        ..Capability::default()
    };
    Some(Profile { capabilities: Some(vec![endpoint]), ..Profile::default() })
}

fn skill(skill: &Object<'_>) -> Skill {
    Skill {
        id: skill.get("id").unwrap_or_default(),
        name: skill.get("name").unwrap_or_default(),
        description: skill.get("description").unwrap_or_default(),
        tags: skill.get("tags").unwrap_or_default(),
        examples: skill.get("examples").unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn every_binding_is_the_same_capability_and_nothing_else_is_open() {
        let card = json!({"name": "A", "skills": [{"id": "sum", "examples": null}], "supportedInterfaces": [
            {"url": "http://0.0.0.0:80/rpc?x=1", "protocolBinding": "JSONRPC"},
            {"url": "http://0.0.0.0:80/", "protocolBinding": "HTTP+JSON", "tenant": "t"},
            {"url": "[::]:50051", "protocolBinding": "GRPC"},
        ]});
        let profile = profile(card.to_string().as_bytes()).unwrap();
        let open = |path| profile.capability_at(&RoutePath::parse(path).unwrap()).is_some();
        assert_eq!((profile.listed().len(), profile.listed()[0].call_path()), (1, "/rpc".into()));
        assert_eq!(profile.skills[0].id, "sum");
        let bindings = ["/tasks", "/t/tasks/1:cancel", "/lf.a2a.v1.A2AService/GetTask"];
        assert!(bindings.into_iter().all(open));
        assert!(!["/", "/admin", "/rpc/x"].into_iter().any(open));
    }

    #[test]
    fn a_profile_that_lists_capabilities_decides_what_is_open() {
        let card = profile(br#"{"url": "http://a/rpc", "name": "A"}"#).unwrap();
        let at_rpc = |listed: Value| {
            let mut own: Profile =
                serde_json::from_value(json!({"capabilities": [listed]})).unwrap();
            add_to(&mut own, &card, true);
            let found = own.capability_at(&RoutePath::parse("/rpc").unwrap())?;
            Some((found.protocol?, found.required_claims.len()))
        };
        assert_eq!(at_rpc(json!({"name": "other"})), None);
        assert_eq!(at_rpc(json!({"name": "rpc"})), Some((Protocol::A2a, 0)));
        assert_eq!(
            at_rpc(json!({"name": "a2a", "required_claims": ["x"]})),
            Some((Protocol::A2a, 1))
        );
    }

    #[test]
    fn a_mounted_card_opens_nothing_outside_its_mount() {
        let card = json!({"url": "https://x/public/b/rpc", "supportsAuthenticatedExtendedCard": true,
            "additionalInterfaces": [{"url": "/admin"}, {"url": "/*"}]});
        let profile = mounted_profile(card.to_string().as_bytes(), "/b").unwrap();
        let open = |path| profile.capability_at(&RoutePath::parse(path).unwrap()).is_some();
        assert!(["/b/rpc", "/b/agent/authenticatedExtendedCard"].into_iter().all(open));
        assert!(!["/admin", "/b/other", EXTENDED].into_iter().any(open));
    }

    #[test]
    fn a_malformed_card_says_what_is_wrong() {
        for (card, complaint) in [
            ("<html>", "not a JSON object"),
            ("{}", "names no endpoint"),
            (r#"{"supportedInterfaces": {}}"#, "supportedInterfaces is not a list"),
            (r#"{"supportedInterfaces": [{"url": 1}]}"#, "has no url"),
            (r#"{"url": "http://a/../other"}"#, "dot segment"),
        ] {
            let error = profile(card.as_bytes()).unwrap_err();
            assert!(error.contains(complaint), "{card}: {error}");
        }
    }
}
