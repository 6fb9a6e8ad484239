//! Checks a call's body against what its capability takes.

use http::Method;

use super::{
    Inbound, InboundCall,
    mcp::{self, ToolCall},
};
use crate::protocol::{Code, Problem, TaskBody};

impl Inbound {
    pub(super) async fn validate(&self, call: &InboundCall) -> Result<(), Problem> {
        task(call)?;
        let Some(contract) = call.contract() else { return Ok(()) };
        let body = match call.tool {
            Some(ToolCall::Rpc) => match mcp::arguments_to_check(call) {
                None => return Ok(()),
                arguments => arguments,
            },
            _ => call.payload.bytes().cloned(),
        };
        // Boxed, so that the future of every call does not carry this.
        Box::pin(async move { contract.check_input(body.as_ref(), &self.json).await }).await
    }
}

/// A POST to a self-describing agent's endpoint must be a task of this call's context.
fn task(call: &InboundCall) -> Result<(), Problem> {
    if call.method != Method::POST
        || !call.capability().is_some_and(|capability| capability.task_spec)
    {
        return Ok(());
    }
    let body = call.payload.bytes().ok_or_else(|| {
        Problem::refusal(
            Code::TooLarge,
            "a task must fit limits.buffered_body to be checked: send less, or raise that",
        )
    })?;
    TaskBody::parse(body)?.check(call.context)
}
