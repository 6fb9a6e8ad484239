//! Between an agent and what it keeps with a session: the grants that a call holds, and the changes
//! that an answer asks for.

use http::response;

use super::{Inbound, InboundCall};
use crate::protocol::{
    Problem, Profile, SessionId,
    headers::{self, ForSidecar},
    session::{Ignored, SessionChanges},
};

impl Inbound {
    pub(super) async fn read_grants(&self, call: &mut InboundCall) -> Result<(), Problem> {
        let grantable = &call.active.profile.auth.grantable;
        if grantable.is_empty() {
            return Ok(());
        }
        if let Some(id) = headers::parse::<SessionId>(&call.headers, &headers::SESSION_ID)? {
            match Box::pin(self.store.grants(&call.scope(), &id, grantable)).await {
                Ok(held) => call.grants.held = held,
                Err(error) => call.grants.unread = Some(Box::new(error)),
            }
        }
        Ok(())
    }

    /// The call has run, so a faulty header cannot refuse it. The agent's owner is told instead.
    pub(super) fn session_changes(
        &self,
        answer: &mut response::Parts,
        profile: &Profile,
    ) -> SessionChanges {
        let Some(ForSidecar(fields)) = answer.extensions.remove() else {
            return SessionChanges::default();
        };
        SessionChanges::read(&fields, &profile.auth.grantable, |ignored: Ignored| {
            tracing::warn!(error = %ignored, "a header of the agent's answer is ignored");
            let help = "Grants and session states in this agent's answers that had no effect.";
            let labels = [("reason", ignored.reason())];
            self.metrics.counter("reach_session_headers_ignored_total", help, &labels).increment(1);
        })
    }
}
