//! How a request names the agent that it is for.

use http::{Request, header, uri::PathAndQuery};

use super::{AgentName, Code, Problem, headers};

pub struct Route {
    pub agent: AgentName,
    /// Path and query, as the called agent will see them.
    pub target: PathAndQuery,
    /// What came before the target; empty when the host or a header names the agent.
    pub prefix: String,
}

impl Route {
    /// The agent that a request names, if any: by a `.reach` host, by `/agents/<name>`, or, for
    /// clients that control neither, by `Agent-Reach-Target`.
    pub fn of<B>(request: &Request<B>, home_namespace: &str) -> Option<Result<Self, Problem>> {
        let whole = request.uri().path_and_query().map_or("/", PathAndQuery::as_str);
        let (name, prefix, target) = match named_beside_path(request) {
            Some(name) => (name, "", whole),
            None => {
                let rest = whole.strip_prefix("/agents/")?;
                let (name, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
                (name, &whole[..whole.len() - target.len()], target)
            }
        };
        let build = || {
            if name == ".well-known" {
                let remedy = "end the client's base URL with a slash, as in /agents/<name>/";
                return Err(format!("the path names no agent: {remedy}"));
            }
            let target =
                if target.starts_with('/') { target.parse() } else { format!("/{target}").parse() };
            Ok(Self {
                agent: AgentName::from_route(name, home_namespace)?,
                target: target.map_err(|error| format!("the path is not valid: {error}"))?,
                prefix: prefix.to_owned(),
            })
        };
        Some(build().map_err(|detail: String| Problem::refusal(Code::BadRequest, detail)))
    }
}

/// The name in a request's host or target header. The whole path is then that agent's.
pub fn named_beside_path<B>(request: &Request<B>) -> Option<&str> {
    let by_host = host_of(request).and_then(headers::reach_host);
    by_host.or_else(|| headers::text(request.headers(), &headers::TARGET))
}

/// The host that a request is for, without its port.
pub fn host_of<B>(request: &Request<B>) -> Option<&str> {
    request.uri().host().or_else(|| {
        let host = headers::text(request.headers(), &header::HOST)?;
        Some(
            host.rsplit_once(':')
                .filter(|(_, port)| !port.ends_with(']'))
                .map_or(host, |(host, _)| host),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(uri: &str, host: &str) -> Option<[String; 3]> {
        let request = Request::get(uri).header("host", host).body(()).unwrap();
        let to = Route::of(&request, "demo")?.unwrap();
        Some([to.agent.into(), to.target.to_string(), to.prefix])
    }

    #[test]
    fn the_target_is_what_follows_the_name_byte_for_byte() {
        let local = "[::1]:8910";
        assert_eq!(
            read("/agents/a/t/x%2Fy/?q=a%20b", local).unwrap(),
            ["demo/a", "/t/x%2Fy/?q=a%20b", "/agents/a"]
        );
        assert_eq!(read("/agents/a.x.y?q=/", local).unwrap(), ["x.y/a", "/?q=/", "/agents/a.x.y"]);
        assert_eq!(read("http://A.x.Reach:80/agents/b", local).unwrap(), ["x/a", "/agents/b", ""]);
        assert_eq!(read("//x", "a.reach:8910").unwrap(), ["demo/a", "//x", ""]);
        assert_eq!(read("/agents", local), None);
    }
}
