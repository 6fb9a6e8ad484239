//! Takes the result of a call that this agent made. That call permitted it, so neither policy nor
//! capabilities are asked; nothing without a permit comes this way.

use std::{sync::Arc, time::Duration};

use http::{Method, Response};

use super::{Inbound, InboundCall, audit::AuditEntry, lookup};
use crate::{
    protocol::{Code, Problem, excerpt, headers, stateful},
    store::PermitState,
    transport::Body,
};

/// Added to a delivery's time-out, so that it is over before another may begin.
const LEASE_MARGIN: Duration = Duration::from_secs(2);

impl Inbound {
    pub(super) async fn take_callback(
        self: &Arc<Self>,
        mut call: Box<InboundCall>,
        body: Body,
        audit: &mut AuditEntry<'_>,
    ) -> Result<Response<Body>, Problem> {
        if call.method != Method::POST {
            return Err(self.not_permitted(&call));
        }
        let mut permit =
            self.store.callback_permit(&call.caller, call.message.as_str(), call.target.as_str());
        let taken = match permit.take(call.context, call.timeout + LEASE_MARGIN).await? {
            PermitState::Taken(taken) => taken,
            PermitState::Missing => return Err(self.not_permitted(&call)),
            PermitState::Spent => {
                audit.allowed();
                return Ok(lookup::replayed(Response::new(Body::empty())));
            }
            PermitState::Busy => {
                let detail = "this callback is being delivered already: try again";
                return Err(Problem::refusal(Code::ContextLocked, detail));
            }
        };
        let verified = self.verify_body(&mut call, body).await;
        if verified.is_ok() {
            audit.allowed();
        }
        // A result is no use of whatever capability has the same path, and vouches for nobody.
        for name in [headers::INTENT, headers::CAPABILITY, headers::CLAIMS] {
            call.headers.remove(name);
        }
        self.sign_again(&mut call);
        // In a task, so that an accepted result is recorded as such even if its sender dies.
        let inbound = self.clone();
        let delivery = self.detached.tasks.spawn(async move {
            let result = match verified {
                Ok(()) => inbound.deliver_in_time(call).await,
                Err(problem) => Err(problem),
            };
            let done =
                result.as_ref().is_ok_and(|answer| !stateful::asks_to_repeat(answer.status()));
            permit.close(taken, done).await;
            result
        });
        delivery.await.unwrap_or_else(|_| Err(self.stopping()))
    }

    fn not_permitted(&self, call: &InboundCall) -> Problem {
        let detail = format!(
            "{} asked {} for no callback to {} with this message id: if another replica did, give its replicas one store.redis",
            self.name,
            call.caller,
            excerpt(call.target.path())
        );
        Problem::refusal(Code::Forbidden, detail)
    }
}
