//! Protected-resource metadata (RFC 9728), from which a client with no token learns where to log in.

use http::{HeaderValue, Method, Request, Uri, header};
use serde_json::{Value, json};
use url::{Position, Url};

use crate::config::JwtSettings;

/// A resource's own path follows this one.
const WELL_KNOWN: &str = "/.well-known/oauth-protected-resource";

/// The document, if `request` asks for it. It is the same whether or not an agent is at that path.
pub fn document<B>(request: &Request<B>, jwt: &JwtSettings) -> Option<Value> {
    let path = request.uri().path().strip_prefix(WELL_KNOWN)?;
    if !matches!(*request.method(), Method::GET | Method::HEAD)
        || !(path.is_empty() || path.starts_with('/'))
    {
        return None;
    }
    let mut document = json!({
        "resource": resource(request.uri(), path, jwt)?,
        "authorization_servers": [jwt.issuer],
        "bearer_methods_supported": ["header"],
    });
    if !jwt.scopes.is_empty() {
        document["scopes_supported"] = json!(jwt.scopes);
    }
    Some(document)
}

/// The `WWW-Authenticate` of a 401. RFC 6750 names an error only where a token was sent.
pub fn challenge<B>(request: &Request<B>, jwt: &JwtSettings) -> HeaderValue {
    let sent = request.headers().contains_key(header::AUTHORIZATION);
    let error = sent.then(|| r#"error="invalid_token""#.to_owned());
    let resource = resource(request.uri(), request.uri().path(), jwt);
    let metadata = resource.and_then(|resource| Url::parse(&resource).ok()).map(|url| {
        let path = Some(url.path()).filter(|path| *path != "/").unwrap_or_default();
        format!(r#"resource_metadata="{}{WELL_KNOWN}{path}""#, &url[..Position::BeforePath])
    });
    let parameters = Vec::from_iter(error.into_iter().chain(metadata)).join(", ");
    HeaderValue::try_from(format!("Bearer {parameters}").trim_end())
        .unwrap_or(HeaderValue::from_static("Bearer"))
}

/// What a client should ask a token for. An issuer may copy that into `aud` (RFC 8707), so it is
/// the longest audience that is a URL at or above `path`, as written. Failing one, the URL itself.
fn resource(asked: &Uri, path: &str, jwt: &JwtSettings) -> Option<String> {
    let url = Url::parse(&format!("https://{}{path}", asked.authority()?)).ok()?;
    let covers = |audience: &&String| {
        Url::parse(audience).is_ok_and(|base| {
            let rest = url.as_str().strip_prefix(base.as_str().trim_end_matches('/'));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    };
    let own = if url.path() == "/" { &url[..Position::BeforePath] } else { url.as_str() };
    let audience = jwt.audience.iter().filter(covers).max_by_key(|audience| audience.len());
    Some(audience.map_or(own, String::as_str).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Follows the challenge for `url` to the document, as a client does.
    fn resource_of(url: &str, audience: &[&str]) -> Value {
        let audience = audience.iter().map(|&each| each.to_owned()).collect();
        let jwt = JwtSettings { audience, ..JwtSettings::default() };
        let get = |url: &str| Request::get(url).body(()).unwrap();
        let challenge = challenge(&get(url), &jwt);
        let [_, named, ""] = challenge.to_str().unwrap().split('"').collect::<Vec<_>>()[..] else {
            panic!("{challenge:?}")
        };
        document(&get(named), &jwt).unwrap()["resource"].take()
    }

    #[test]
    fn the_resource_is_the_nearest_audience_or_else_the_url() {
        let url = "https://G.example:443/agents/a/mcp?q=1";
        for (audience, resource) in [
            (&["agents"][..], "https://g.example/agents/a/mcp"),
            (&["agents", "https://g.example"], "https://g.example"),
            (&["https://g.example/"], "https://g.example/"),
            (&["https://g.example/agents/a", "https://g.example"], "https://g.example/agents/a"),
            (&["https://g.example/agents/a/m", "https://g.ex"], "https://g.example/agents/a/mcp"),
        ] {
            assert_eq!(resource_of(url, audience), resource, "{audience:?}");
        }
        assert_eq!(resource_of("https://[::1]:8443/", &[]), "https://[::1]:8443");
        assert_eq!(resource_of("https://g.example/a\"b", &[]), "https://g.example/a%22b");
    }
}
