//! `concurrency`: gives each call a slot before it reaches the agent.
//!
//! A call that could go elsewhere does not wait here itself. Its caller asks several instances to
//! reserve a slot, sends the call to the first that does, and hangs up on the others.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::Response;
use http_body::Frame;
use http_body_util::StreamBody;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Inbound, call::InboundCall, hand_back::MOMENT, routing::Limited};
use crate::{
    policy::{Demand, Overload, Slot, Wait},
    protocol::{AgentName, Code, Problem, headers, routing::WIDEST_SPREAD, timeout},
    transport::{Body, BoxError},
};

/// How long a reserved slot waits for its call. One that comes later is first in the queue.
const HELD_FOR: Duration = Duration::from_secs(2);

/// The slots that are reserved, by caller and number.
#[derive(Clone, Default)]
pub struct Reserved(Arc<Mutex<HashMap<(AgentName, u64), Slot>>>);

/// Frees a reserved slot that its call has not come for.
struct Hold(Reserved, (AgentName, u64));

impl Inbound {
    /// Gives the call the slot that was reserved for it, or one that is free. False if it must wait.
    pub(super) fn take_free_slot(&self, call: &mut InboundCall) -> bool {
        let demand = Demand::of(&call.active.profile, call.capability());
        let Some(demand) = demand.filter(|_| call.operation.is_work()) else { return true };
        let key = call.routing.reservation.map(|number| (call.caller.clone(), number));
        let reserved = key.and_then(|key| self.reserved.0.lock().remove(&key));
        let slot = reserved.filter(|slot| slot.serves(&demand));
        let slot = slot.or_else(|| self.slots.try_take(&demand));
        let has_slot = slot.is_some();
        call.routing.limited = Some(Box::new(Limited { demand, slot: Mutex::new(slot) }));
        has_slot
    }

    pub(super) async fn wait_for_slot(&self, call: &InboundCall) -> Result<(), Problem> {
        let Some(limited) = &call.routing.limited else { return Ok(()) };
        if limited.slot.lock().is_none() {
            let slot = Box::pin(self.queue(&limited.demand, call.routing.waited, call.deadline, 1));
            let slot = slot.await?;
            *limited.slot.lock() = Some(slot);
        }
        Ok(())
    }

    /// Answers once a slot is reserved. A reservation is no open call: it adds no backlog, and a
    /// drain does not wait for it.
    pub(super) async fn reserve_slot(&self, call: InboundCall) -> Result<Response<Body>, Problem> {
        let profile = &call.active.profile;
        let named = call.headers.get(headers::CAPABILITY);
        let named = named.and_then(|name| str::from_utf8(name.as_bytes()).ok());
        let capability = named.and_then(|name| profile.capability_named(name));
        self.access.get().check_claims(call.attempt_at(capability), profile)?;
        let Some(demand) = Demand::of(profile, capability) else {
            return Ok(Response::new(Body::empty()));
        };
        let spread = call.target.query().and_then(|count| count.parse().ok()).unwrap_or(1);
        let InboundCall { caller, deadline, routing, open, .. } = call;
        drop(open);
        let slot = self.queue(&demand, routing.waited, deadline, WIDEST_SPREAD.min(spread)).await?;
        // A paused agent's slots are all free. Its caller is waiting at the others too.
        let runs = timeout_at(deadline, self.agent.client.is_running(timeout::LONGEST));
        if self.is_quiet_for(MOMENT) && runs.await != Ok(true) {
            return Err(self.unavailable("is paused: try again"));
        }
        Ok(self.reserved.hold(caller, slot))
    }

    async fn queue(
        &self,
        demand: &Demand,
        waited: Option<Duration>,
        deadline: Instant,
        spread: u8,
    ) -> Result<Slot, Problem> {
        let now = Instant::now();
        let since = now.checked_sub(waited.unwrap_or_default()).unwrap_or(now);
        self.slots.take(demand, Wait { since, deadline, spread }).await.map_err(|overload| {
            let why = match overload {
                Overload::QueueFull(queue) => format!("its queue of {queue} calls is full"),
                Overload::TooLate => "none came free in time for an answer".to_owned(),
            };
            let detail = format!(
                "every slot of {} is taken, and {why}: try later, or add instances",
                self.name
            );
            // An older sidecar would pass an unknown code on, though an earlier attempt may have run.
            let code = if waited.is_some() { Code::Overloaded } else { Code::Unavailable };
            Problem::refusal(code, detail).with_retry_after(self.slots.turnover(demand))
        })
    }
}

impl Reserved {
    /// The answer that names the slot. It is held until the answer's body ends or is dropped.
    fn hold(&self, caller: AgentName, slot: Slot) -> Response<Body> {
        let number = fastrand::u64(..);
        self.0.lock().insert((caller.clone(), number), slot);
        let nothing = |()| stream::empty::<Result<Frame<Bytes>, BoxError>>();
        let body = Body::wrap(StreamBody::new(sleep(HELD_FOR).into_stream().flat_map(nothing)));
        let mut response = Response::new(body.holding(Hold(self.clone(), (caller, number))));
        response.headers_mut().insert(headers::SLOT, number.into());
        response
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _slot = self.0.0.lock().remove(&self.1);
    }
}
