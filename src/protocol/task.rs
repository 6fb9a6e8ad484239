//! The body that a self-describing agent's endpoints take.

use serde::{Deserialize, de::IgnoredAny};

use super::{Code, ContextId, Problem};

/// The two fields that the sidecar reads. The rest is skipped without being built.
#[derive(Deserialize)]
pub struct TaskBody {
    task_spec: Option<IgnoredAny>,
    pub context_id: Option<String>,
}

impl TaskBody {
    pub fn parse(body: &[u8]) -> Result<Self, Problem> {
        // serde would also read an array, as the fields in order.
        if !body.trim_ascii_start().starts_with(b"{") {
            return Err(violation(
                "the body must be a JSON object with a task_spec field".to_owned(),
            ));
        }
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(body))
            .map_err(|error| violation(format!("the body is not a valid task: {error}")))
    }

    pub fn check(&self, context: ContextId) -> Result<(), Problem> {
        if self.task_spec.is_none() {
            return Err(violation("the body has no task_spec: add that field".to_owned()));
        }
        let Some(text) = &self.context_id else { return Ok(()) };
        let in_body: ContextId = text
            .parse()
            .map_err(|bad: Problem| violation(format!("context_id: {}", bad.detail)))?;
        if in_body != context {
            return Err(violation(format!(
                "context_id in the body is {in_body}, but Agent-Reach-Context-ID is {context}: send one id in both"
            )));
        }
        Ok(())
    }
}

fn violation(detail: String) -> Problem {
    Problem::refusal(Code::SchemaViolation, detail)
}
