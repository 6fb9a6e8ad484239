//! MCP over streamable HTTP, in the revisions with sessions and in the one without. Each tool is a
//! capability, and the body says which one a call is.

mod classify;
pub mod client;
mod endpoint;
mod lister;
mod listing;
mod references;
pub mod tools;

use std::collections::HashSet;

use bytes::Bytes;
pub use classify::Mcp;
use classify::SESSION_HEADER;
use client::{Failure, VERSION_HEADER};
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, header};
pub use lister::Lister;
use serde_json::{Value, json};

use super::{
    adapter::{Adapter, AgentStatus, AnswerSummary, Caller, Conclusion, Refused},
    address::{Own, Translation},
    json::{self, Object},
    jsonrpc, rewrite, session,
};
use crate::{
    protocol::{Capability, Code, Delivered, Problem, headers},
    transport::{AgentClient, Body, SMALL, SendError},
};

/// The error by which a server asks that the user first visit a URL.
const URL_ELICITATION_REQUIRED: i64 = -32042;

const HEADER_MISMATCH: i32 = -32020;

impl Adapter for Mcp {
    fn session_header(&self) -> Option<HeaderName> {
        Some(SESSION_HEADER)
    }

    fn is_client(&self, fields: &HeaderMap) -> bool {
        fields.contains_key(VERSION_HEADER)
    }

    /// Many clients end their session on an HTTP error, so a request's own error comes with 200.
    /// The status stays where MCP gives it a meaning, and where there is no request to answer.
    fn word_refusal(&self, problem: &Problem, refused: Refused<'_>) -> Option<(StatusCode, Value)> {
        let takes_events = headers::has_token(refused.fields, &header::ACCEPT, "text/event-stream");
        if !takes_events && !self.is_client(refused.fields) {
            return None;
        }
        // At an agent with no `mcp_path`, the request was not read as MCP.
        let unread = || {
            let message = Object::parse(refused.body.filter(|body| body.len() <= SMALL)?).ok()?;
            message.raw("jsonrpc").and(jsonrpc::id(&message))
        };
        let id = refused.operation.request_id.clone().or_else(unread);
        let is_mismatch = problem.detail.starts_with(classify::MISMATCH);
        let code = if is_mismatch { HEADER_MISMATCH } else { jsonrpc::code(problem) };
        let mut body = jsonrpc::error(id.as_deref(), code, problem, json!(problem));
        // A client of the older transport takes no events here, and reads no answer to a POST.
        if id.is_some()
            && takes_events
            && problem.code != Code::BadRequest
            && !session::is_over(problem)
        {
            return Some((StatusCode::OK, body));
        }
        json_patch::merge(&mut body, &json!(problem));
        Some((problem.status(), body))
    }

    fn recognises_answer(&self, response: &Response<Body>, _: Own) -> bool {
        response.status() == StatusCode::OK
            && headers::is_event_stream(response.headers())
            && !response.headers().contains_key(header::CONTENT_LENGTH)
    }

    /// The address in the older transport's first event, or in the page that says how to log in.
    fn translate_answer<'a>(
        &self,
        mut response: Response<Body>,
        Caller { translation, .. }: Caller<'a>,
    ) -> BoxFuture<'a, Result<Response<Body>, Problem>> {
        Box::pin(async move {
            if Self.recognises_answer(&response, translation.own) {
                let instance = response.headers().get(headers::INSTANCE).cloned();
                let translate =
                    move |address: &str| message_address(address, &translation, instance.as_ref());
                return Ok(response.map(|body| endpoint::translated(body, translate)));
            }
            if rewrite::is_plain_json(&response)
                && let Some(page) = rewrite::peek(response.body_mut(), SMALL).await
                && let Some(page) = login_page(&page, &translation)
            {
                return Ok(rewrite::replace(response, page));
            }
            Ok(response)
        })
    }

    /// A call with bare arguments gets the bare result.
    fn read_answer(&self, message: &[u8]) -> AnswerSummary {
        let message = Object::parse(message).unwrap_or_default();
        let result = message.get::<Object<'_>>("result");
        let result =
            result.as_ref().filter(|_| message.raw("jsonrpc").is_some()).unwrap_or(&message);
        let has_error = message.get::<Object<'_>>("error").is_some();
        AnswerSummary {
            named: references::created(result),
            is_tool_error: has_error || result.get("isError") == Some(true),
        }
    }

    fn tools_in(&self, message: &[u8]) -> Vec<String> {
        listing::names(message)
    }

    fn hide_tools(&self, message: &[u8], hidden: &HashSet<String>) -> Option<Bytes> {
        listing::without(message, hidden)
    }

    /// A round that only asks for input is not the result.
    fn conclude(&self, result: &Object<'_>, error: Option<i64>) -> Conclusion {
        let kind = result.text(&["resultType"]);
        if kind.as_deref() == Some("input_required") || error == Some(URL_ELICITATION_REQUIRED) {
            Conclusion::NothingHappened
        } else if result.get("isError") == Some(true) {
            Conclusion::ToolError
        } else {
            Conclusion::Result
        }
    }

    /// Calls a tool with bare arguments, and answers with its result.
    fn deliver<'a>(
        &self,
        request: Request<Body>,
        agent: &'a AgentClient,
        tool: Option<&'a Capability>,
    ) -> BoxFuture<'a, Result<Response<Body>, SendError>> {
        Box::pin(async move {
            let tool = tool.ok_or_else(|| SendError::NotSent("the call names no tool".into()))?;
            let (head, body) = request.into_parts();
            // It has been classified, so it is in memory.
            let arguments = body.bytes(usize::MAX).await.map_err(SendError::NotSent)?;
            let arguments = if arguments.is_empty() { Bytes::from("{}") } else { arguments };
            match client::call_tool(agent, tool, arguments, head.headers).await {
                Ok((result, meant)) => {
                    let mut response = Response::new(json::into_bytes(result).into());
                    if let Some(meant) = meant {
                        response.extensions_mut().insert(meant);
                    }
                    let kind = HeaderValue::from_static("application/json");
                    response.headers_mut().insert(header::CONTENT_TYPE, kind);
                    Ok(response)
                }
                Err(Failure::Send(error)) => Err(error),
                Err(failure) => {
                    let detail = format!("the tool {} failed: {failure}", tool.name);
                    let problem =
                        Problem::new(Code::AgentFailed, detail).with_delivered(Delivered::Yes);
                    let error = match failure {
                        Failure::Rpc(error) => error,
                        Failure::Declined(status, _) => {
                            return Ok(problem.with_status(status).into_response());
                        }
                        _ => return Ok(problem.into_response()),
                    };
                    // With the server's own error, by which a keyed call is concluded.
                    let mut body = serde_json::json!(problem);
                    (body["jsonrpc"], body["id"], body["error"]) = ("2.0".into(), ().into(), error);
                    let mut response: Response<Bytes> = problem.into_response();
                    response.extensions_mut().insert(AgentStatus(StatusCode::OK));
                    Ok(response.map(|_| Bytes::from(body.to_string()).into()))
                }
            }
        })
    }
}

/// It leads to the replica that has the stream.
fn message_address(address: &str, to: &Translation, instance: Option<&HeaderValue>) -> String {
    // Other streams have events of this name too.
    if !address.contains(['/', '?']) || address.contains([' ', '"', '{', '<']) {
        return address.to_owned();
    }
    let address = match to.url(address) {
        Some(url) => url,
        None if address.contains("//") => return address.to_owned(),
        None => address.to_owned(),
    };
    let instance = instance.and_then(|instance| instance.to_str().ok());
    instance.map(|instance| session::wrap_address(instance, &address)).unwrap_or(address)
}

/// A client checks that the page speaks of the URL that it called.
fn login_page(page: &[u8], to: &Translation) -> Option<Bytes> {
    let mut page = Object::parse(page).ok()?;
    let resource = to.url(&page.text(&["resource"])?)?;
    page.replace("resource", &json::raw(&resource));
    // It covers the old address, and would take precedence.
    page.remove("signed_metadata");
    Some(json::into_bytes(json::raw(&page)))
}
