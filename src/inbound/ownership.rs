//! Whose sessions, tasks and conversations these are: which replica has one, and which caller may
//! use it. To a stock server, all of a caller's subjects are one anonymous user.

use http::{HeaderMap, HeaderValue, Response};

use super::{Inbound, InboundCall};
use crate::{
    adapters::{self, References, session},
    protocol::{Code, Problem, stateful::Owner},
    transport::{Body, json_response},
};

impl Inbound {
    /// Refuses a caller what is another's, and gives the server back its own session id.
    pub(super) async fn check_ownership(&self, call: &mut InboundCall) -> Result<(), Problem> {
        self.open_session(call)?;
        let Some(named) = call.operation.references.as_ref().filter(|_| call.is_for_user()) else {
            return Ok(());
        };
        named.unbounded.clone().map_or(Ok(()), Err)?;
        let keys = named.minted.iter().chain(&named.mentioned);
        let holders = Box::pin(self.store.holders(keys)).await?;
        if may_use(&call.scope(), named, &holders) {
            return Ok(());
        }
        let detail = format!(
            "{} has no such task or context of yours: use an id from one of your own answers",
            self.name
        );
        Err(Problem::refusal(Code::NotFound, detail))
    }

    fn open_session(&self, call: &mut InboundCall) -> Result<(), Problem> {
        let Some(name) = adapters::session_header(&call.headers) else { return Ok(()) };
        let open = |holder: &str| self.seal.open(holder, &call.headers[&name]);
        let own = open(&call.scope());
        // An agent may serve all its users through a session that it opened for itself.
        let callers = (own.is_none() && call.claims.is_none()).then(|| open(call.caller.as_str()));
        let callers = callers.flatten();
        call.is_in_callers_session = callers.is_some();
        match own.or(callers) {
            Some(id) => {
                call.active.observed.note_session();
                call.headers.insert(name, id);
            }
            // A server may have copied the header into a call to an agent of another kind.
            None if call.adapter.session_header().is_none() => drop(call.headers.remove(name)),
            None => {
                return Err(session::over(format!("{} has no such session of yours", self.name)));
            }
        }
        Ok(())
    }

    pub(super) fn seal_session(&self, call: &InboundCall, answer: &mut HeaderMap) {
        let Some(name) = adapters::session_header(answer) else { return };
        call.active.observed.note_session();
        let holder = if call.is_in_callers_session { call.direct_caller() } else { call.scope() };
        let seal = |id: &HeaderValue| self.seal.close(&holder, id.as_bytes());
        if let Some(sealed) = answer.get(&name).and_then(seal) {
            answer.insert(name, sealed);
        }
    }

    /// Tells a peer which replica has a task. The agent is not asked, and only a name is told.
    pub(super) async fn owner(&self, call: &InboundCall) -> Response<Body> {
        let owner = self.store.owner(call.target.query().unwrap_or_default()).await;
        let shared = owner.is_ok() && self.store.id().is_some();
        json_response(&Owner { instance: owner.ok().flatten(), shared })
    }
}

/// What a server minted must be known to be the caller's, so that no other spelling of an id gets
/// by as unknown. `holders` has an entry for each of `named`.
fn may_use(scope: &str, named: &References, holders: &[Option<String>]) -> bool {
    let (minted, mentioned) = holders.split_at(named.minted.len());
    minted.iter().all(|holder| holder.as_deref() == Some(scope))
        && mentioned.iter().flatten().all(|holder| holder == scope)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_must_be_the_callers_and_a_context_nobody_elses() {
        let named = References { minted: vec!["task".into()], ..References::default() };
        let allowed = |holders: [Option<&str>; 2]| {
            may_use("alice", &named, &holders.map(|holder| holder.map(str::to_owned)))
        };
        assert!(allowed([Some("alice"), None]) && allowed([Some("alice"), Some("alice")]));
        assert!(!allowed([None, None]) && !allowed([Some("bob"), None]));
        assert!(!allowed([Some("alice"), Some("bob")]));
    }
}
