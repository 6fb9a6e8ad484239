//! `context.plan_before_execute`: this agent executes only in a context that has seen a plan.

use super::{Outbound, OutboundCall, Terms};
use crate::protocol::{Code, Intent, Problem, claim, headers};

impl Outbound {
    pub(super) async fn require_plan(
        &self,
        call: &OutboundCall,
        terms: &Terms,
    ) -> Result<(), Problem> {
        if own_intent(call, terms) != Some(Intent::Execute)
            || self.store.has_plan(call.context.id).await?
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
    pub(super) async fn record_plan(&self, call: &OutboundCall, terms: &Terms) {
        if own_intent(call, terms) == Some(Intent::Plan) {
            self.store.record_plan(call.context.id).await;
        }
    }
}

/// A lookup or a callback may fall under a capability's path, but does not have its intent.
fn own_intent(call: &OutboundCall, terms: &Terms) -> Option<Intent> {
    let is_ours = claim::is_lookup(&call.path) || call.headers.contains_key(headers::RESULT_STATUS);
    terms.intent.filter(|_| !is_ours)
}
