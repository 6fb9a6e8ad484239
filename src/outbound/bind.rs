//! Ties a follow-up to the replica that has its task, its server's session or its mesh session.

use super::{Affinity, Outbound, OutboundCall, Upstream};
use crate::{
    adapters::{self, session},
    protocol::{Code, Delivered, Problem, excerpt},
    registry::Members,
};

impl Outbound {
    pub(super) async fn bind(
        &self,
        call: &mut OutboundCall,
        members: &Members<Upstream>,
    ) -> Result<(), Problem> {
        self.follow_owner(call, members).await;
        follow_server_session(call, members)?;
        if call.keeps_state {
            Box::pin(self.join_session(call, members)).await;
        }
        Ok(())
    }
}

/// Holds a call in a server's session to its replica, whose sidecar gets back the id that it gave.
fn follow_server_session(
    call: &mut OutboundCall,
    members: &Members<Upstream>,
) -> Result<(), Problem> {
    let owner = if let Some((owner, target)) = session::unwrap_address(&call.to.target) {
        call.to.target = target;
        owner
    } else if let Some(name) = adapters::session_header(&call.headers)
        && let Some((owner, id)) = session::unwrap(&call.headers[&name])
    {
        call.headers.insert(name, id);
        owner
    } else {
        return Ok(());
    };
    if !members.instances.iter().any(|instance| instance.record.instance_id == owner) {
        return Err(session_over(&owner));
    }
    call.to.affinity = Affinity::Bound(owner);
    Ok(())
}

/// A server's session is over if its replica cannot be reached.
pub fn in_server_session(call: &OutboundCall, problem: Problem) -> Problem {
    match (&call.to.affinity, problem.code, call.delivered) {
        (Affinity::Bound(owner), Code::Unavailable, Delivered::No)
            if adapters::session_header(&call.headers).is_some() =>
        {
            session_over(owner)
        }
        _ => problem,
    }
}

fn session_over(owner: &str) -> Problem {
    session::over(format!("this session's instance {} is gone", excerpt(owner)))
}
