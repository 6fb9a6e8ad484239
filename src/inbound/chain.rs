//! What a call brings of its chain, and what its agent is given to continue that.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::{Inbound, InboundCall};
use crate::{
    chain::{Call, Delivery},
    policy::Access,
    protocol::{
        Problem, Traceparent, baggage,
        delegation::{Delegation, invalid},
        headers, stateful,
        stop::Initiator,
        vouched::{Vouched, subject},
    },
};

/// Takes out a peer's lineage, initiator and delegation token, and drops what only this sidecar may say.
pub fn take_headers(fields: &mut HeaderMap) -> [Option<HeaderValue>; 3] {
    static NAMES: [HeaderName; 8] = [
        headers::LINEAGE,
        headers::INITIATOR,
        headers::DELEGATION_TOKEN,
        headers::DELEGATION,
        headers::DEPTH,
        headers::ON_BEHALF_OF,
        headers::CHAIN,
        baggage::BAGGAGE,
    ];
    let [ours @ .., has_baggage] = headers::pick(fields, &NAMES).map(|value| value.is_some());
    if has_baggage {
        baggage::take_handles(fields);
    }
    let mut take = |index: usize| ours[index].then(|| fields.remove(&NAMES[index])).flatten();
    let [lineage, initiator, token, _, _, _, _] = std::array::from_fn(&mut take);
    [lineage, initiator, token]
}

impl Inbound {
    /// Verifies on whose behalf the call is made. `call.claims` have been checked.
    pub(super) async fn accept_delegation(
        &self,
        call: &mut InboundCall,
        access: &Access,
    ) -> Result<(), Problem> {
        if let Some(claims) = &call.claims {
            call.initiator = Initiator::new(call.caller.clone(), subject(claims));
        }
        let (claims, chain) = match call.token.take() {
            Some(token) => {
                let verified = self.chains.delegations.verify(&token, &call.caller).await;
                let (held, claims, chain) = verified?;
                match &call.claims {
                    None => held.check_time()?,
                    // The gateway has just checked the token's time, with its own leeway.
                    Some(own)
                        if chain.len() == 1
                            && claims.as_ref().and_then(subject) == subject(own) => {}
                    Some(_) => {
                        return Err(invalid("the delegation is not for the gateway's claims"));
                    }
                }
                call.held = Some(held);
                (claims, chain)
            }
            // An older gateway signs nothing, so its subject goes no further than this agent.
            None => (call.claims.clone(), vec![call.caller.clone()]),
        };
        let is_gateway = chain.first().is_some_and(|first| access.is_gateway(first));
        let delegation = Delegation::new(claims, chain, is_gateway);
        if let Some(Vouched(claims)) = delegation.subject().map(Vouched::new) {
            call.headers.insert(headers::ON_BEHALF_OF, claims);
        }
        call.headers.insert(headers::CHAIN, delegation.chain_header());
        call.delegation = Some(Arc::new(delegation));
        Ok(())
    }

    /// A cancellation gets through, since a server may go on working until it has one.
    pub(super) fn check_stops(&self, call: &InboundCall) -> Result<(), Problem> {
        match call.operation.cancels {
            Some(_) => Ok(()),
            None => self.chains.stops.admit(call.context, &call.initiator),
        }
    }

    /// Enters the call in the table of those being served, and gives it its trace and its handle.
    pub(super) fn begin_delivery(&self, call: &mut InboundCall) -> Result<Delivery, Problem> {
        let may_be_slow = call.capability().is_some_and(|capability| capability.long_running)
            || (call.operation.key.is_some() && stateful::is_deferred(&call.headers));
        let fields = &mut call.headers;
        let given = fields.remove(headers::TRACE_ID);
        let trace = Traceparent::join(fields, given.as_ref());
        fields.insert(headers::TRACE_ID, trace.trace.header());
        let (delivery, handle) = self.chains.deliver(Call {
            position: call.position.clone(),
            context: call.context,
            initiator: call.initiator.clone(),
            trace,
            started: call.deadline - call.timeout,
            deadline: call.deadline,
            may_be_slow,
            is_keyed: call.operation.key.is_some(),
            delegation: call.held.take(),
        });
        // Again, since it may have waited for a slot or for the store.
        self.check_stops(call)?;
        let (fields, header) = (&mut call.headers, handle.header());
        if handle.secret.is_some() {
            baggage::put_handle(fields, &header);
        }
        fields.insert(headers::DELEGATION, header);
        fields.insert(headers::DEPTH, depth_header(handle.depth));
        Ok(delivery)
    }
}

fn depth_header(depth: u16) -> HeaderValue {
    if depth == 1 { HeaderValue::from_static("1") } else { depth.into() }
}
