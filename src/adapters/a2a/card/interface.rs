//! One of a card's interfaces: a binding, and the paths at which it is served.

use crate::{adapters::json::Object, protocol::excerpt};

/// The keys that name an interface's binding. A 0.3 card is itself its first interface.
const BINDING_KEYS: [&str; 5] = [
    "protocolBinding",
    "protocol_binding",
    "transport",
    "preferredTransport",
    "preferred_transport",
];

/// The routes of the HTTP+JSON binding. Listing them keeps the agent's other routes closed.
pub const REST_ROUTES: [&str; 8] = [
    "/message:send",
    "/message:stream",
    "/tasks/*",
    "/extendedAgentCard",
    "/v1/message:send",
    "/v1/message:stream",
    "/v1/tasks/*",
    "/v1/card",
];

const GRPC_SERVICES: [&str; 2] = ["/lf.a2a.v1.A2AService/*", "/a2a.v1.A2AService/*"];

pub struct Interface {
    pub binding: String,
    tenant: Option<String>,
    pub has_scheme: bool,
    /// The URL from its path on.
    pub rest: String,
}

impl Interface {
    pub fn read(interface: &Object<'_>) -> Result<Self, String> {
        let url = interface.text(&["url"]).ok_or("one of its interfaces has no url")?;
        if url.contains(|c: char| c.is_control()) {
            return Err(format!("{} is not a URL", excerpt(&url)));
        }
        // By hand, since cards hold what URL parsers refuse: `:8000`, `[::]:50051`, `/rpc`.
        let after_scheme = url.split_once("://").filter(|(scheme, _)| !scheme.contains('/'));
        let address = after_scheme.map_or(url.as_str(), |(_, address)| address);
        Ok(Self {
            binding: interface.text(&BINDING_KEYS).unwrap_or_default().to_ascii_uppercase(),
            tenant: interface.text(&["tenant"]),
            has_scheme: after_scheme.is_some_and(|(scheme, _)| scheme.starts_with("http")),
            rest: address.find(['/', '?', '#']).map_or("", |start| &address[start..]).to_owned(),
        })
    }

    pub fn paths(&self) -> Vec<String> {
        let path = self.rest.split(['?', '#']).next().unwrap_or_default();
        match self.binding.as_str() {
            "GRPC" => GRPC_SERVICES.map(str::to_owned).to_vec(),
            "HTTP+JSON" => {
                let path = path.trim_end_matches('/');
                let tenant = self.tenant.iter().map(|tenant| format!("{path}/{tenant}"));
                let prefixes = tenant.chain([path.to_owned()]);
                prefixes.flat_map(|prefix| REST_ROUTES.map(|to| format!("{prefix}{to}"))).collect()
            }
            _ if path.is_empty() => vec!["/".to_owned()],
            _ => vec![path.to_owned()],
        }
    }
}

/// `path`, and what is left of it as one segment after another is stripped from its start.
pub fn tails(path: &str) -> impl Iterator<Item = &str> {
    /// No ingress strips more, and each tail costs a look at the profile.
    const MOST_STRIPPED: usize = 8;
    path.match_indices('/').map(|(start, _)| &path[start..]).chain([""]).take(MOST_STRIPPED + 1)
}

pub fn is_within(path: &str, mount: &str) -> bool {
    path.strip_prefix(mount).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}
