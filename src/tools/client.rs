//! The tools' HTTP client. It tells a request that never left from one that may have run, and a
//! sidecar's refusal from an agent's answer.

use std::{error::Error, path::Path, time::Duration};

use http::Method;
use reqwest::{Certificate, RequestBuilder, Response};
use serde::de::DeserializeOwned;
use url::Url;

use super::{Exit, Failure};
use crate::{
    config::read_text,
    protocol::{Problem, excerpt, headers},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// For a question, as against a call. It outlasts a sidecar's own retries, whose error says more.
const ASK_TIMEOUT: Duration = Duration::from_secs(20);

/// The most that is read whole: ample for a large catalogue, and an end to an endless answer.
const LARGEST_ANSWER: usize = 64 << 20;

/// A client of one server.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: Url,
    /// What to do if nothing answers there.
    remedy: &'static str,
}

/// Whose certificate is believed, for `https`.
#[derive(Clone, Copy)]
pub enum Trust<'p> {
    System,
    Roots(&'p Path),
    Anyone,
}

/// Reads a URL as people type one: `127.0.0.1:5000` is taken for `http://`.
pub fn parse_url(text: &str) -> Result<Url, String> {
    let text = text.trim();
    let whole = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let is_http = |url: &Url| matches!(url.scheme(), "http" | "https") && !text.starts_with('/');
    Url::parse(&whole)
        .ok()
        .filter(is_http)
        .ok_or_else(|| "write a URL such as http://127.0.0.1:5000".to_owned())
}

impl Client {
    pub fn new(url: &Url, trust: Trust<'_>, remedy: &'static str) -> Result<Self, Failure> {
        let mut builder = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .http1_title_case_headers()
            .user_agent(concat!("reach/", env!("CARGO_PKG_VERSION")));
        if url.host_str().is_some_and(headers::is_loopback_host) {
            builder = builder.no_proxy();
        }
        let builder = match trust {
            Trust::Roots(file) => builder.tls_certs_only(read_roots(file)?),
            Trust::Anyone => builder.tls_danger_accept_invalid_certs(true),
            // An image may have no system roots to load, and plain HTTP needs none.
            Trust::System if url.scheme() == "http" => builder.tls_certs_only([]),
            Trust::System => builder,
        };
        let http = builder.build().map_err(|error| {
            Exit::Usage.because(format!("cannot set up TLS ({}): give --roots", cause(&error)))
        })?;
        Ok(Self { http, url: url.clone(), remedy })
    }

    /// Scheme, host and port, without any password that the URL held.
    pub fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// `target` is a path with an optional query.
    pub fn url(&self, target: &str) -> Url {
        let (path, query) = target.split_once('?').map_or((target, None), |(p, q)| (p, Some(q)));
        let mut url = self.url.clone();
        url.set_path(path);
        url.set_query(query);
        url
    }

    pub fn request(&self, method: Method, target: &str) -> RequestBuilder {
        self.http.request(method, self.url(target))
    }

    /// A GET that changes nothing, so that silence means only that the server is out of reach.
    pub async fn ask(&self, target: &str, fields: &http::HeaderMap) -> Result<Response, Failure> {
        let request = self.request(Method::GET, target).headers(fields.clone());
        request.timeout(ASK_TIMEOUT).send().await.map_err(|error| self.unreachable(&error))
    }

    /// A request that may change something.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        request.send().await.map_err(|error| match error.is_connect() {
            true => self.unreachable(&error),
            false => Exit::InDoubt.because(format!(
                "{} gave no answer ({}), and may have acted on the request: see its log",
                self.origin(),
                cause(&error)
            )),
        })
    }

    /// The JSON at `target`. A sidecar's refusal is the error.
    pub async fn json<T: DeserializeOwned>(&self, target: &str) -> Result<T, Failure> {
        self.read_json(self.ask(target, &http::HeaderMap::new()).await?).await
    }

    pub async fn read_json<T: DeserializeOwned>(&self, answer: Response) -> Result<T, Failure> {
        if is_problem(&answer) {
            return Err(problem(answer).await);
        }
        let (status, path) = (answer.status(), answer.url().path().to_owned());
        let json = serde_json::from_slice(&whole(answer).await?);
        json.ok().filter(|_| status.is_success()).ok_or_else(|| {
            Exit::Failed.because(format!(
                "{}{path} answered {status}, and not with what was expected: {}",
                self.origin(),
                self.remedy
            ))
        })
    }

    fn unreachable(&self, error: &reqwest::Error) -> Failure {
        let (origin, cause) = (self.origin(), cause(error));
        Exit::Unreachable.because(format!("cannot reach {origin} ({cause}): {}", self.remedy))
    }
}

/// Whether a sidecar made this answer, and not an agent.
pub fn is_problem(answer: &Response) -> bool {
    answer.headers().contains_key(headers::ERROR)
}

/// Reads an answer for which [`is_problem`] holds.
pub async fn problem(answer: Response) -> Failure {
    let from_head = Problem::from_head(answer.status(), answer.headers());
    let body = whole(answer).await.unwrap_or_default();
    // A JSON-RPC request is refused with 200 and an error of that protocol.
    let from_head = from_head.map(|problem| {
        let answer: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        match answer["error"]["message"].as_str().and_then(|text| text.split_once(": ")) {
            Some((_, detail)) => Problem { detail: detail.to_owned(), ..problem.clone() }
                .with_status(problem.code.status()),
            None => problem,
        }
    });
    serde_json::from_slice(&body).ok().or(from_head).map_or_else(
        // A newer sidecar's code, which says nothing to this build about delivery.
        || Exit::InDoubt.because(format!("refused: {}", excerpt(&String::from_utf8_lossy(&body)))),
        Failure::from,
    )
}

pub async fn whole(mut answer: Response) -> Result<Vec<u8>, Failure> {
    let mut body = Vec::new();
    while let Some(chunk) = next_chunk(&mut answer).await? {
        body.extend_from_slice(&chunk);
        if body.len() > LARGEST_ANSWER {
            return Err(Exit::Failed.because(format!(
                "the answer is over {} MiB: only `reach call` without --json takes more",
                LARGEST_ANSWER >> 20
            )));
        }
    }
    Ok(body)
}

pub async fn next_chunk(answer: &mut Response) -> Result<Option<bytes::Bytes>, Failure> {
    answer.chunk().await.map_err(|error| {
        let cause = cause(&error);
        Exit::InDoubt.because(format!("the answer broke off ({cause}): see the agent's log"))
    })
}

fn read_roots(file: &Path) -> Result<Vec<Certificate>, Failure> {
    let text = read_text(file).map_err(|error| Exit::Usage.because(error))?;
    let roots = Certificate::from_pem_bundle(text.as_bytes()).ok();
    roots.filter(|roots| !roots.is_empty()).ok_or_else(|| {
        Exit::Usage.because(format!("{} holds no certificate: give a PEM file", file.display()))
    })
}

/// The innermost error: those around it only repeat the URL.
fn cause(error: &reqwest::Error) -> String {
    let chain = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    chain.last().map(ToString::to_string).unwrap_or_default()
}
