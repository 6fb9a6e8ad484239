//! `context.plan_before_execute`: this agent executes only in a context that has seen a plan.

use super::{CallOptions, Outbound, OutboundCall};
use crate::protocol::{Code, Intent, Problem, headers, stateful};

impl Outbound {
    pub(super) async fn require_plan(
        &self,
        call: &OutboundCall,
        options: &CallOptions,
    ) -> Result<(), Problem> {
        if !self.plans_first
            || own_intent(call, options) != Some(Intent::Execute)
            || Box::pin(self.store.has_plan(call.context.id)).await?
        {
            return Ok(());
        }
        let detail = format!(
            "{} has sent and received no plan in context {}, and context.plan_before_execute is set: send a plan first, with the same Agent-Reach-Context-ID",
            self.name, call.context.id
        );
        Err(Problem::refusal(Code::PlanRequired, detail))
    }

    /// For a call that an agent has answered.
    pub(super) async fn record_plan(&self, call: &OutboundCall, options: &CallOptions) {
        if self.plans_first && own_intent(call, options) == Some(Intent::Plan) {
            Box::pin(self.store.record_plan(call.context.id)).await;
        }
    }
}

/// A lookup or a callback may fall under a capability's path, but does not have its intent.
fn own_intent(call: &OutboundCall, options: &CallOptions) -> Option<Intent> {
    let is_ours =
        stateful::is_lookup(&call.path) || call.headers.contains_key(headers::RESULT_STATUS);
    options.intent.filter(|_| !is_ours)
}
