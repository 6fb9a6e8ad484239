//! One call, made as an agent or its sidecar would make it.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use serde_json::{Value, json};

use super::{Exit, Failure, Target, client};
use crate::protocol::{
    self, Code, ContextId, Intent, MessageId, Problem, TaskBody, headers,
    signature::{self, KeyRing, Signed},
    timeout,
};

/// Added to the wait, so that it is the sidecar that reports a time-out: it knows more.
const SIDECAR_FIRST: Duration = Duration::from_secs(5);

/// What the user asked for.
pub struct CallSpec {
    pub method: Option<Method>,
    pub intent: Option<Intent>,
    pub context: Option<ContextId>,
    pub headers: HeaderMap,
    pub body: Option<Bytes>,
    pub timeout: Option<Duration>,
}

/// The request as it will be sent.
pub struct Prepared<'t> {
    target: &'t Target,
    pub method: Method,
    /// Path and query, as the agent sees them.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The text that was signed, if the call is.
    pub signed: Option<String>,
    timeout: Duration,
}

pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// The agent's answer, or a sidecar's refusal.
    pub body: Result<AnswerBody, Failure>,
}

pub struct AnswerBody(reqwest::Response);

impl CallSpec {
    /// Makes the checks that need no server. A body's `context_id` is the call's.
    pub fn check(mut self) -> Result<Self, Failure> {
        let usage = |problem: Problem| Exit::Usage.because(problem.detail);
        let reserved = headers::take_reserved(&mut self.headers).map_err(usage)?;
        self.intent = self.intent.or(headers::parse(&reserved, &headers::INTENT).map_err(usage)?);
        self.context =
            self.context.or(headers::parse(&reserved, &headers::CONTEXT_ID).map_err(usage)?);
        self.headers.extend(reserved);

        let Some(body) = self.body.as_mut().filter(|_| is_json(&self.headers)) else {
            return Ok(self);
        };
        if let (text, _, false) = encoding_rs::UTF_8.decode(body) {
            *body = text.into_owned().into();
        }
        serde_json::from_slice::<serde::de::IgnoredAny>(body).map_err(|error| {
            Exit::Usage.because(format!(
                "the body is not JSON ({error}): mend it, or name its type with -H 'Content-Type: ...'"
            ))
        })?;
        let in_body = TaskBody::parse(body).ok().and_then(|task| task.context_id?.parse().ok());
        if let Some((given, in_body)) = self.context.zip(in_body).filter(|(a, b)| a != b) {
            return Err(Exit::Usage.because(format!(
                "the context id is {given}, but the body's context_id is {in_body}: give one of them"
            )));
        }
        self.context = self.context.or(in_body);
        Ok(self)
    }

    /// Fills in what a sidecar would. `keys` sign a direct call.
    pub fn prepare<'t>(
        self,
        target: &'t Target,
        keys: Option<&KeyRing>,
    ) -> Result<Prepared<'t>, Failure> {
        let url = target.client.url(&format!("{}{}", target.route, path_for(target, self.intent)?));
        let path = &url[url::Position::BeforePath..url::Position::AfterQuery];
        let path = path.strip_prefix(&target.route).ok_or_else(|| {
            Exit::Usage.because("the path has a dot segment: give the resolved path")
        })?;
        let posts = self.intent.is_some() || self.body.is_some();
        let method = self.method.unwrap_or(if posts { Method::POST } else { Method::GET });
        let context = self.context.unwrap_or_else(ContextId::generate);
        let body = self.body.unwrap_or_else(|| match self.intent {
            Some(_) if !method.is_safe() => minimal_body(context),
            _ => Bytes::new(),
        });

        let mut fields = self.headers;
        fields.insert(headers::CONTEXT_ID, context.header());
        if let Some(intent) = self.intent {
            fields.insert(headers::INTENT, HeaderValue::from_static(intent.as_str()));
        }
        if let Some(limit) = self.timeout {
            fields.insert(headers::TIMEOUT_MS, (limit.as_millis() as u64).into());
        }
        if !body.is_empty() {
            let json = HeaderValue::from_static("application/json");
            fields.entry(header::CONTENT_TYPE).or_insert(json);
        }
        let timeout = self.timeout.unwrap_or(timeout::LONGEST);
        let mut call = Prepared {
            target,
            method,
            path: path.to_owned(),
            headers: fields,
            body,
            signed: None,
            timeout: if target.is_direct() { timeout } else { timeout + SIDECAR_FIRST },
        };
        if target.is_direct() {
            call.stand_in_for_sidecar(keys);
        }
        Ok(call)
    }
}

impl Prepared<'_> {
    pub fn url(&self) -> String {
        format!("{}{}", self.target.base(), self.path)
    }

    /// Returns with the answer's headers. As in the mesh, the time-out ends there.
    pub async fn send(&self) -> Result<Answer, Failure> {
        let Target { client, route, .. } = self.target;
        let request = client.request(self.method.clone(), &format!("{route}{}", self.path));
        let request = request.headers(self.headers.clone()).body(self.body.clone());
        let late = |_| {
            Exit::InDoubt.because(format!(
                "no answer within {}, and the call may have run: raise --timeout",
                humantime::format_duration(self.timeout)
            ))
        };
        let answer =
            tokio::time::timeout(self.timeout, client.send(request)).await.map_err(late)??;
        let (status, headers) = (answer.status(), answer.headers().clone());
        let body = match client::is_problem(&answer) {
            true => Err(client::problem(answer).await),
            false => Ok(AnswerBody(answer)),
        };
        Ok(Answer { status, headers, body })
    }

    fn stand_in_for_sidecar(&mut self, keys: Option<&KeyRing>) {
        let fields = &mut self.headers;
        fields.insert(headers::VERSION, HeaderValue::from_static(protocol::VERSION));
        fields.entry(headers::MESSAGE_ID).or_insert(MessageId::generate().header());
        if let Some(keys) = keys {
            fields.insert(headers::BODY_HASH, signature::body_hash(&self.body));
            let now = protocol::unix_seconds(SystemTime::now());
            let signed = Signed { method: &self.method, target: &self.path, headers: fields };
            self.signed = Some(String::from_utf8_lossy(&signed.signing_string(now)).into_owned());
            let signature = keys.sign(signed, now);
            fields.insert(headers::SIGNATURE, signature);
        }
        if self.target.document.as_ref().is_ok_and(|document| document.wants_legacy_headers()) {
            headers::add_legacy_spellings(fields);
        }
    }
}

impl AnswerBody {
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        client::next_chunk(&mut self.0).await
    }

    /// All of it: as JSON if it is that, else as text.
    pub async fn whole(self) -> Result<Value, Failure> {
        let body = client::whole(self.0).await?;
        Ok(serde_json::from_slice(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into()))
    }
}

/// The user's path, or else the intent's endpoint. Refuses an intent that the agent does not list.
fn path_for(target: &Target, intent: Option<Intent>) -> Result<String, Failure> {
    let Some(intent) = intent else { return Ok(target.path.clone()) };
    let endpoints = target.endpoints();
    let endpoint = match endpoints.iter().find(|(each, _)| *each == intent) {
        Some((_, endpoint)) => endpoint.clone(),
        None if target.document.is_err() && target.is_direct() => format!("/{intent}"),
        // The sidecar finds the endpoint in the registry.
        None if target.document.is_err() => "/".to_owned(),
        None => {
            let taken: Vec<_> = endpoints.iter().map(|(each, _)| *each).collect();
            let taken = if taken.is_empty() { "none".to_owned() } else { Intent::list(&taken) };
            let detail =
                format!("{} does not take the intent {intent}; it takes: {taken}", target.base());
            return Err(Problem::refusal(Code::IntentNotSupported, detail).into());
        }
    };
    Ok(match target.path.strip_prefix('/') {
        Some(query) if query.is_empty() || query.starts_with('?') => endpoint + query,
        _ => target.path.clone(),
    })
}

/// The least that a self-describing agent takes. The task is not empty, since many test its truth.
fn minimal_body(context: ContextId) -> Bytes {
    let task = json!({"description": "a test call from reach"});
    json!({"task_spec": task, "context_id": context.to_string()}).to_string().into()
}

fn is_json(fields: &HeaderMap) -> bool {
    let kind = headers::text(fields, &header::CONTENT_TYPE);
    kind.is_none_or(|kind| kind.to_ascii_lowercase().starts_with("application/json"))
}
