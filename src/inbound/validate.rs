//! Checks a call's body against what its capability takes.

use http::Method;

use super::{Inbound, InboundCall};
use crate::protocol::{Code, Problem, TaskBody};

impl Inbound {
    pub(super) async fn validate(&self, call: &InboundCall) -> Result<(), Problem> {
        for capability in call.capabilities() {
            if capability.task_spec && call.method == Method::POST {
                check_task(call)?;
            }
            // A server's own schema is left to the server, which may well coerce what does not fit.
            let is_servers = capability.schema_is_advisory && call.operation.arguments.is_some();
            if let Some(contract) = call.active.contracts.get(capability).filter(|_| !is_servers) {
                let arguments = call.payload.bytes().map(|body| call.operation.arguments_in(body));
                // Boxed, so that the future of every call does not carry this.
                Box::pin(contract.check_input(arguments.as_ref(), &self.json)).await?;
            }
        }
        Ok(())
    }
}

/// A POST to a self-describing agent's endpoint must be a task of this call's context.
fn check_task(call: &InboundCall) -> Result<(), Problem> {
    let body = call.payload.bytes().ok_or_else(|| {
        Problem::refusal(
            Code::TooLarge,
            "a task must fit limits.buffered_body to be checked: send less, or raise that",
        )
    })?;
    TaskBody::parse(body)?.check(call.context)
}
