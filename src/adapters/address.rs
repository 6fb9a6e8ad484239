//! Addresses on their way across the mesh. An agent is called at its own port and root, and a caller
//! dials its sidecar and a prefix, so an address that one of them writes is false for the other.
//!
//! Each sidecar knows its own end, and tells the other in `Agent-Reach-Base` where that is needed.
//! The one that gets the message translates it.

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};

use crate::protocol::{headers, stateful};

/// Beside `Location`, the headers of an answer that hold addresses.
static WITH_URLS: [HeaderName; 3] =
    [header::LINK, header::CONTENT_LOCATION, header::WWW_AUTHENTICATE];

/// Where the agent listens. An older sidecar does not tell the port, and then any will do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Own(pub Option<u16>);

impl Own {
    /// Takes it from the answer that a peer has marked with [`Self::mark`].
    pub fn take(fields: &mut HeaderMap) -> Self {
        let port = |base: HeaderValue| base.to_str().ok()?.rsplit(':').next()?.parse().ok();
        Self(fields.remove(headers::BASE).and_then(port))
    }

    /// Says that an answer holds addresses, and which of them are the agent's.
    pub fn mark(port: u16, fields: &mut HeaderMap) {
        if let Ok(base) = own_origin(port).try_into() {
            fields.insert(headers::BASE, base);
        }
    }

    /// The path and query of a URL at this address.
    pub fn target_of(self, url: &str) -> Option<String> {
        let (authority, rest) = split(url.strip_prefix("http:").unwrap_or(url).strip_prefix("//")?);
        let (host, port) = authority.rsplit_once(':')?;
        let is_local = headers::is_loopback_host(host) || matches!(host, "0.0.0.0" | "[::]");
        let port: u16 = port.parse().ok()?;
        (is_local && self.0.is_none_or(|own| own == port))
            .then(|| format!("/{}", rest.trim_start_matches('/')))
    }
}

/// From the agent's addresses to a caller's.
#[derive(Clone, Debug)]
pub struct Translation {
    pub own: Own,
    /// The scheme and authority that the caller dialled.
    pub origin: String,
    /// What the caller puts before the agent's paths; empty when the host names the agent.
    pub route: String,
}

impl Translation {
    /// The URL by which the caller reaches the agent.
    pub fn base(&self) -> String {
        format!("{}{}", self.origin, self.route)
    }

    /// The caller's URL for `address`. `None` if it is relative, and so true already, or is
    /// somebody else's.
    pub fn url(&self, address: &str) -> Option<String> {
        match self.own.target_of(address) {
            Some(target) => Some(self.base() + &target),
            None => Some(format!("{}{}", self.origin, self.routed(as_path(address)?))),
        }
    }

    /// An agent may have been told its prefix, and write it itself.
    fn routed(&self, path: &str) -> String {
        let has_prefix =
            path.strip_prefix(&self.route).is_some_and(|rest| split(rest).0.is_empty());
        format!("{}{path}", if has_prefix { "" } else { &self.route })
    }

    /// Translates the headers of an answer for which [`has_addresses`] holds.
    pub fn apply(&self, status: StatusCode, fields: &mut HeaderMap) {
        // Where to poll is a route of this sidecar, and not a path of the agent.
        if fields.get(headers::CALL_STATE) != Some(&stateful::RUNNING) && !self.route.is_empty() {
            // A redirect is resolved as HTTP says. Elsewhere, a client with a base URL would put
            // that before a path, and so have the prefix twice.
            let before = if status.is_redirection() { self.route.clone() } else { self.base() };
            change(fields, &header::LOCATION, |to| Some(format!("{before}{}", as_path(to)?)));
        }
        change(fields, &header::CONTENT_LOCATION, |address| self.url(address));
        change(fields, &header::LINK, |links| Some(self.between(links, "<", '>')));
        change(fields, &header::WWW_AUTHENTICATE, |challenge| {
            Some(self.between(challenge, "resource_metadata=\"", '"'))
        });
        change(fields, &header::SET_COOKIE, |cookie| Some(self.cookie(cookie)));
    }

    /// `text` with each address that stands between `open` and `close` translated.
    fn between(&self, text: &str, open: &str, close: char) -> String {
        let mut parts = text.split(open);
        let first = parts.next().unwrap_or_default().to_owned();
        parts.fold(first, |done, part| {
            let translated = |(address, rest)| Some(format!("{}{close}{rest}", self.url(address)?));
            done + open + part.split_once(close).and_then(translated).as_deref().unwrap_or(part)
        })
    }

    /// One for the root already comes back, and a `__Host-` cookie may have no other path.
    fn cookie(&self, cookie: &str) -> String {
        let attribute = |(index, text): (usize, &str)| match text.split_once('=') {
            Some((name, path)) if index > 0 && name.trim().eq_ignore_ascii_case("path") => {
                let below_root = as_path(path.trim()).filter(|path| *path != "/");
                below_root.map_or(text.to_owned(), |path| format!("{name}={}", self.routed(path)))
            }
            _ => text.to_owned(),
        };
        cookie.split(';').enumerate().map(attribute).collect::<Vec<_>>().join(";")
    }
}

/// Whether an answer's headers may need [`Translation::apply`].
pub fn has_addresses(fields: &HeaderMap) -> bool {
    fields.keys().any(|name| {
        name == header::LOCATION || name == header::SET_COOKIE || WITH_URLS.contains(name)
    })
}

/// At the called sidecar, for the agent's answer. `Location` is cut down to its path here, which is
/// all that an older caller's sidecar can translate.
pub fn answer_leaves(fields: &mut HeaderMap, port: u16) {
    if !has_addresses(fields) {
        return;
    }
    change(fields, &header::LOCATION, |url| Own(Some(port)).target_of(url));
    if WITH_URLS.iter().any(|name| fields.contains_key(name)) {
        Own::mark(port, fields);
    }
}

/// At the caller's sidecar: tells the peer the `base` that was dialled, if the request may name it.
pub fn request_leaves(fields: &mut HeaderMap, base: impl FnOnce() -> String) {
    if names_its_source(fields) {
        fields.extend(base().try_into().ok().map(|base| (headers::BASE, base)));
    }
}

/// At the called sidecar. A server compares `Origin` with `Host`, which is its own address here, so
/// a request from where the caller dialled comes from there too. Any other stays foreign.
pub fn request_arrives(fields: &mut HeaderMap, port: u16) {
    let Some(base) = names_its_source(fields).then(|| fields.remove(headers::BASE)).flatten()
    else {
        return;
    };
    let Some((dialled, route)) = base.to_str().ok().and_then(site) else { return };
    for name in [header::ORIGIN, header::REFERER] {
        change(fields, &name, |url| {
            let (_, rest) = site(url).filter(|(named, _)| *named == dialled)?;
            let below = rest.strip_prefix(route).filter(|below| split(below).0.is_empty());
            Some(own_origin(port) + below.or(rest.is_empty().then_some(""))?)
        });
    }
}

/// For a path such as `/.well-known/<page>/agents/a/mcp`, in which RFC 8615 has a client ask about
/// a URL with a path, the route that leads to the agent's own page: `/agents/a/.well-known/<page>/mcp`.
pub fn well_known_route(target: &str) -> Option<String> {
    let (page, route) = target.strip_prefix("/.well-known/")?.split_once('/')?;
    let (agent, rest) = split(route.strip_prefix("agents/")?);
    Some(format!("/agents/{agent}/.well-known/{page}{rest}"))
}

fn names_its_source(fields: &HeaderMap) -> bool {
    fields.contains_key(header::ORIGIN) || fields.contains_key(header::REFERER)
}

/// As the agent finds it in `Host`.
fn own_origin(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

/// A URL's origin, in one spelling, and what follows it.
fn site(url: &str) -> Option<(String, &str)> {
    let (scheme, address) = url.split_once("://")?;
    let (authority, rest) = split(address);
    let (scheme, default_port) = match scheme.to_ascii_lowercase().as_str() {
        "http" | "ws" => ("http", ":80"),
        "https" | "wss" => ("https", ":443"),
        _ => return None,
    };
    let host = authority.strip_suffix(default_port).unwrap_or(authority).to_ascii_lowercase();
    Some((format!("{scheme}://{host}"), rest))
}

/// At the start of a path, query or fragment.
fn split(address: &str) -> (&str, &str) {
    address.split_at(address.find(['/', '?', '#']).unwrap_or(address.len()))
}

fn as_path(address: &str) -> Option<&str> {
    Some(address).filter(|path| path.starts_with('/') && !path.starts_with("//"))
}

/// Gives each value of a header what `translate` makes of it, if anything.
fn change(fields: &mut HeaderMap, name: &HeaderName, translate: impl Fn(&str) -> Option<String>) {
    let header::Entry::Occupied(mut values) = fields.entry(name) else { return };
    for value in values.iter_mut() {
        let translated = str::from_utf8(value.as_bytes()).ok().and_then(&translate);
        if let Some(translated) = translated.and_then(|text| text.try_into().ok()) {
            *value = translated;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `value` as the caller gets it from an agent on port 80. `@` stands for the caller's base.
    fn answered(status: u16, name: &str, value: &str) -> String {
        let name: HeaderName = name.parse().unwrap();
        let mut fields = HeaderMap::from_iter([(name.clone(), value.parse().unwrap())]);
        answer_leaves(&mut fields, 80);
        let (own, origin, route) = (Own::take(&mut fields), "https://g".into(), "/agents/a".into());
        Translation { own, origin, route }.apply(status.try_into().unwrap(), &mut fields);
        assert_eq!(fields.len(), 1);
        fields[name].to_str().unwrap().replace("https://g/agents/a", "@")
    }

    #[test]
    fn only_a_location_on_the_agents_own_port_is_translated() {
        for (given, expected) in [
            ("http://127.0.0.1:80/a?b", "/agents/a/a?b"),
            ("//[::]:80", "/agents/a/"),
            ("http://localhost:80//elsewhere.test", "/agents/a/elsewhere.test"),
            ("http://127.0.0.1:8080/a", "http://127.0.0.1:8080/a"),
            ("http://elsewhere.test:80/a", "http://elsewhere.test:80/a"),
        ] {
            assert_eq!(answered(307, "location", given), expected);
        }
    }

    #[test]
    fn every_standard_header_leads_back_through_the_sidecar() {
        for (name, given, expected) in [
            ("location", "/runs/7", "@/runs/7"),
            ("location", "7", "7"),
            ("content-location", "http://0.0.0.0:80/a", "@/a"),
            (
                "link",
                "</b?p=2>; rel=next, <http://localhost:80/c>, <http://localhost:81/d>, <e>",
                "<@/b?p=2>; rel=next, <@/c>, <http://localhost:81/d>, <e>",
            ),
            (
                "www-authenticate",
                r#"Bearer realm="/x", resource_metadata="http://127.0.0.1:80/m""#,
                r#"Bearer realm="/x", resource_metadata="@/m""#,
            ),
            ("set-cookie", "path=/x; Path=/api; Secure", "path=/x; Path=/agents/a/api; Secure"),
            ("set-cookie", "a=1; path=/agents/a", "a=1; path=/agents/a"),
            ("set-cookie", "__Host-a=1; Path=/", "__Host-a=1; Path=/"),
        ] {
            assert_eq!(answered(200, name, given), expected);
        }
    }

    #[test]
    fn only_the_dialled_origin_becomes_the_agents_own() {
        for (name, given, expected) in [
            (header::ORIGIN, "https://G:443", "http://127.0.0.1:80"),
            (header::ORIGIN, "wss://g", "http://127.0.0.1:80"),
            (header::ORIGIN, "http://g", "http://g"),
            (header::ORIGIN, "https://g.test", "https://g.test"),
            (header::ORIGIN, "null", "null"),
            (header::REFERER, "https://g/agents/a/page?q", "http://127.0.0.1:80/page?q"),
            (header::REFERER, "https://g/agents/ab", "https://g/agents/ab"),
        ] {
            let mut fields = HeaderMap::from_iter([(name.clone(), given.parse().unwrap())]);
            request_leaves(&mut fields, || "https://g/agents/a".to_owned());
            request_arrives(&mut fields, 80);
            assert_eq!(fields, HeaderMap::from_iter([(name, expected.parse().unwrap())]));
        }
    }
}
