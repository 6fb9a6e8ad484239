//! Leads a card's URLs through a sidecar. Left alone, they would send a client straight to the
//! agent, past every check.

use bytes::Bytes;
use serde_json::value::RawValue;

use super::{
    document::{INTERFACE_LISTS, list, parse},
    interface::{Interface, REST_ROUTES, is_within, tails},
};
use crate::{
    adapters::json::{self, Object},
    protocol::{Capability, Profile, Protocol, RoutePath},
};

/// What is known of an agent's real paths. A card may name public ones, whose prefix an ingress strips.
#[derive(Default)]
pub enum RealPaths {
    #[default]
    Unknown,
    /// They are under the same prefix as the card.
    Mount(String),
    Listed(std::sync::Arc<Profile>),
}

impl RealPaths {
    /// The real path for an interface's `path`, if it can be told.
    fn real(&self, path: &str, binding: &str) -> Option<String> {
        let profile = match self {
            Self::Unknown => return None,
            Self::Mount(mount) => {
                return tails(path).find(|tail| is_within(tail, mount)).map(str::to_owned);
            }
            Self::Listed(profile) => profile,
        };
        let is_rest = binding == "HTTP+JSON";
        let at = |path: &str| {
            let routes = if is_rest { &REST_ROUTES[..] } else { &[""] };
            let path = |route| RoutePath::parse(&format!("{path}{route}")).ok();
            routes.iter().find_map(|route| profile.capability_at(&path(route)?))
        };
        if at(path).is_some() {
            return None;
        }
        let speaks = |listed: &Capability| listed.protocol == Some(Protocol::A2a);
        let mut endpoints = profile.listed().iter().filter(|listed| speaks(listed));
        let only = endpoints
            .next()
            .filter(|only| !is_rest && !only.is_subtree() && endpoints.next().is_none());
        let stripped = tails(path).find(|tail| at(tail).is_some_and(speaks));
        stripped.map(str::to_owned).or_else(|| only.map(Capability::call_path))
    }
}

/// Leads every routing URL of a card, or of a JSON-RPC answer that holds one, through `base`,
/// as in `http://127.0.0.1:8910/agents/planner`.
pub fn reroute(body: &[u8], base: &str, paths: &RealPaths) -> Result<Bytes, String> {
    let mut outer = parse(body)?;
    if let Some(result) = outer.raw("result").filter(|_| outer.raw("jsonrpc").is_some()) {
        let card = reroute_card(parse(result.get().as_bytes())?, base, paths)?;
        outer.replace("result", &card);
    }
    // Also where it looks like an answer: the client may read it as a card all the same.
    reroute_card(outer, base, paths).map(json::into_bytes)
}

fn reroute_card(
    mut card: Object<'_>,
    base: &str,
    paths: &RealPaths,
) -> Result<Box<RawValue>, String> {
    let reroute = |interface: &mut Object<'_>| {
        let url = url_under(&Interface::read(interface)?, base, paths);
        interface.replace("url", &json::raw(&url));
        Ok::<_, String>(())
    };
    if card.text(&["url"]).is_some() {
        reroute(&mut card)?;
    }
    for key in INTERFACE_LISTS {
        let mut interfaces = list(&card, key)?;
        interfaces.iter_mut().try_for_each(reroute)?;
        let interfaces = json::raw(&interfaces);
        card.replace(key, &interfaces);
    }
    // They cover the old URLs, and a signature that fails looks like an attack.
    card.remove("signatures");
    Ok(json::raw(&card))
}

fn url_under(interface: &Interface, base: &str, paths: &RealPaths) -> String {
    if interface.binding != "GRPC" {
        let (path, query) = interface
            .rest
            .split_at(interface.rest.find(['?', '#']).unwrap_or(interface.rest.len()));
        return format!(
            "{base}{}{query}",
            paths.real(path, &interface.binding).as_deref().unwrap_or(path)
        );
    }
    // A gRPC address has no path; the client names the agent in its metadata.
    let (scheme, address) = base.split_once("://").unwrap_or(("http", base));
    let host = address.split('/').next().unwrap_or_default();
    if interface.has_scheme { format!("{scheme}://{host}") } else { host.to_owned() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    const BASE: &str = "http://127.0.0.1:8910/agents/a";

    fn reroute(card: &[u8], base: &str) -> Result<Bytes, String> {
        super::reroute(card, base, &RealPaths::Unknown)
    }

    fn rerouted(card: &Value) -> Value {
        serde_json::from_slice(&reroute(card.to_string().as_bytes(), BASE).unwrap()).unwrap()
    }

    #[test]
    fn a_repeated_key_does_not_multiply_its_value() {
        let card = reroute(br#"{"url":"","name":"a","url":"","url":"/rpc"}"#, BASE).unwrap();
        assert_eq!(card, format!(r#"{{"url":"{BASE}/rpc","name":"a"}}"#));
    }

    #[test]
    fn a_card_that_looks_like_an_answer_is_rerouted_too() {
        let card = json!({"jsonrpc": "2.0", "result": {}, "url": "http://agent/rpc"});
        assert_eq!(rerouted(&card)["url"], format!("{BASE}/rpc"));
    }

    #[test]
    fn a_0_3_card_is_rerouted_and_loses_only_its_signatures() {
        let card = br#"{"z":1e400,"url":"http://0.0.0.0:1","signatures":[{}],"provider":{ "url": "http://p" },
            "additionalInterfaces":[{"transport":"GRPC","url":"0.0.0.0:2"},{"url":"/rest/"}]}"#;
        let expected = format!(
            r#"{{"z":1e400,"url":"{BASE}","provider":{{ "url": "http://p" }},"additionalInterfaces":[{{"transport":"GRPC","url":"127.0.0.1:8910"}},{{"url":"{BASE}/rest/"}}]}}"#
        );
        assert_eq!(reroute(card, BASE).unwrap(), expected);
    }

    #[test]
    fn an_extended_card_is_rerouted_inside_its_answer() {
        let answer = json!({"jsonrpc": "2.0", "id": 1, "result": {"url": "https://x/rpc"}});
        assert_eq!(rerouted(&answer)["result"]["url"], format!("{BASE}/rpc"));
        let error = json!({"jsonrpc": "2.0", "id": 1, "error": {"code": -32007}});
        assert_eq!(rerouted(&error), error);
    }

    #[test]
    fn a_public_path_leads_to_the_real_one() {
        let listed = |capabilities: Value| {
            RealPaths::Listed(
                serde_json::from_value(json!({"capabilities": capabilities})).unwrap(),
            )
        };
        let at = |name: &str, path: &str| json!({"name": name, "path": path, "protocol": "a2a"});
        let (one, two) = (
            listed(json!([at("a", "/rpc")])),
            listed(json!([at("a", "/rpc"), at("b", "/b/rpc"), at("c", "/rest/*")])),
        );
        for (paths, binding, public, real) in [
            (&one, "JSONRPC", "/public/rpc", Some("/rpc")),
            (&one, "JSONRPC", "/public", Some("/rpc")),
            (&one, "HTTP+JSON", "/public/rest", None),
            (&two, "JSONRPC", "/public/b/rpc", Some("/b/rpc")),
            (&two, "JSONRPC", "/b/rpc", None),
            (&two, "JSONRPC", "/public", None),
            (&two, "HTTP+JSON", "/public/rest/", Some("/rest/")),
            (&RealPaths::Mount("/b".into()), "JSONRPC", "/public/b/rpc", Some("/b/rpc")),
            (&RealPaths::Mount("/b".into()), "JSONRPC", "/bb/rpc", None),
        ] {
            assert_eq!(paths.real(public, binding).as_deref(), real, "{public}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_url_escapes_the_base(url in "(https?://)?[a-z0-9:@.\\[\\]é]{1,12}([/?#][ -~]{0,12})?") {
            let card = rerouted(&json!({"url": url, "supportedInterfaces": [{"url": url}]}));
            for url in [&card["url"], &card["supportedInterfaces"][0]["url"]] {
                let rest = url.as_str().unwrap().strip_prefix(BASE).unwrap();
                prop_assert!(rest.is_empty() || rest.starts_with(['/', '?', '#']));
            }
        }
    }
}
