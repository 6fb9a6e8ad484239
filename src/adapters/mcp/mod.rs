//! MCP over streamable HTTP, in the revisions with sessions and in the one without. Each tool is a
//! capability, and the body says which one a call is.

mod classify;
mod client;
pub mod tools;

use bytes::Bytes;
pub use classify::Mcp;
pub use client::list_tools;
use client::{Failure, SESSION_HEADER, VERSION_HEADER};
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, header};

use super::{
    adapter::{Adapter, Conclusion, Refused},
    json::{self, Object},
    jsonrpc,
};
use crate::{
    protocol::{Capability, Code, Delivered, Problem, headers},
    transport::{AgentClient, Body, SMALL, SendError},
};

/// The error by which a server asks that the user first visit a URL.
const URL_ELICITATION_REQUIRED: i64 = -32042;

impl Adapter for Mcp {
    fn session_header(&self) -> Option<HeaderName> {
        Some(SESSION_HEADER)
    }

    fn is_client(&self, fields: &HeaderMap) -> bool {
        fields.contains_key(VERSION_HEADER)
    }

    fn word_refusal(&self, problem: Problem, refused: Refused<'_>) -> Response<Body> {
        if !self.is_client(refused.fields)
            && !headers::has_token(refused.fields, &header::ACCEPT, "text/event-stream")
        {
            return problem.into_response();
        }
        // At an agent with no `mcp_path`, the request was not read as MCP.
        let unread =
            || jsonrpc::id(&Object::parse(refused.body.filter(|body| body.len() <= SMALL)?).ok()?);
        jsonrpc::error(problem, refused.operation.request_id.clone().or_else(unread).as_deref())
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
                Ok(result) => {
                    let mut response = Response::new(json::into_bytes(result).into());
                    let kind = HeaderValue::from_static("application/json");
                    response.headers_mut().insert(header::CONTENT_TYPE, kind);
                    Ok(response)
                }
                Err(Failure::Send(error)) => Err(error),
                Err(failure) => {
                    let detail = format!("the tool {} failed: {failure}", tool.name);
                    let problem =
                        Problem::new(Code::AgentFailed, detail).with_delivered(Delivered::Yes);
                    let Failure::Rpc(error) = failure else { return Ok(problem.into_response()) };
                    // With the server's own error, by which a keyed call is concluded.
                    let mut body = serde_json::json!(problem);
                    (body["jsonrpc"], body["id"], body["error"]) = ("2.0".into(), ().into(), error);
                    Ok(problem.into_response().map(|_: Bytes| Bytes::from(body.to_string()).into()))
                }
            }
        })
    }
}
