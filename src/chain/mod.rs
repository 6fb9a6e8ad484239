//! What joins the calls that an agent makes to those that it serves. The inbound pipeline enters
//! each delivery here, and the outbound one looks for a call's parent.

mod delegations;
mod delivery;
mod limits;
mod stops;
mod table;

use std::{pin::pin, sync::Arc, time::SystemTime};

pub use delegations::{Delegations, Held};
pub use delivery::Delivery;
use futures_util::{Stream, StreamExt};
use limits::Limits;
use stops::Stops;
use table::Table;
pub use table::{Call, Parent};

use crate::{
    config::ChainSettings,
    identity::Identity,
    protocol::{AgentName, Problem, handle::Handle, stop::Stop},
};

pub struct Chains {
    pub open: Arc<Table>,
    pub limits: Limits,
    pub stops: Stops,
    pub delegations: Delegations,
}

impl Chains {
    pub fn new(
        name: &AgentName,
        settings: ChainSettings,
        identity: Arc<Identity>,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            open: Arc::new(Table::new(settings.cancel_with_parent)),
            limits: Limits::new(name.clone(), settings),
            stops: Stops::default(),
            delegations: Delegations::new(name.clone(), settings, identity)?,
        }))
    }

    /// Enters a call that is about to be delivered, and gives the handle for its agent.
    pub fn deliver(&self, call: Call) -> (Delivery, Handle) {
        if let Some(held) = &call.delegation {
            self.delegations.keep(held);
        }
        Delivery::begin(&self.open, call)
    }

    /// Applies each stop as it comes. A delivery asks `stops` after it has entered the table, so
    /// none slips between the two steps here.
    pub async fn obey(self: Arc<Self>, stops: impl Stream<Item = Stop>) {
        let mut stops = pin!(stops);
        while let Some(stop) = stops.next().await {
            if !self.stops.add(&stop, SystemTime::now()) {
                continue;
            }
            let applies = |call: &Call| stop.by.as_ref().is_none_or(|by| *by == call.initiator);
            let calls = self.open.cancel(stop.context, &stop.refusal(), applies);
            if calls > 0 {
                tracing::info!(context = %stop.context, calls, "cancelled the calls of a stopped context");
            }
        }
    }

    /// The call that `handle` names. A delegation that is over is an error, since a call that went
    /// on without its subject would have the agent's own rights, keys and sessions.
    pub fn parent(&self, handle: &Handle) -> Result<Parent, Problem> {
        let mut parent = self.open.named_by(handle);
        let own = parent.delegation.take();
        let find = |secret| self.delegations.find(&secret, own);
        parent.delegation = handle.secret.map(find).transpose()?;
        Ok(parent)
    }
}
