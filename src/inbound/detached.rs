//! The calls that have tasks of their own, so that they outlive their callers.
//!
//! A client that times out on a tool says so, or ends its session, and the server then stops the
//! tool at any point. For a keyed call that word is held back until the call has ended, so that the
//! retry gets its result.

use std::{
    collections::HashMap,
    sync::{Arc, Once},
};

use futures_util::future::join_all;
use http::{HeaderValue, Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use super::{Inbound, InboundCall};
use crate::{
    adapters::Cancel,
    protocol::{Code, ContextId, Problem},
    transport::Body,
};

pub struct Detached {
    pub tasks: TaskTracker,
    /// The process is about to end, so what still runs will never be answered.
    pub interrupt: CancellationToken,
    pub warned_of_memory: Once,
    shielded: Mutex<HashMap<ContextId, Shielded>>,
    /// What was held back goes one at a time. A stock server fails on a cancellation that comes
    /// together with the end of its session, and drops a connection that other calls use.
    releasing: tokio::sync::Mutex<()>,
}

/// A keyed tool call that is under way.
struct Shielded {
    session: (String, Option<HeaderValue>),
    request_id: String,
    ended: CancellationToken,
}

/// Keeps its client from cancelling a call, until this is dropped.
pub struct Shield<'o> {
    detached: &'o Detached,
    name: ContextId,
    _ended: DropGuard,
}

impl Default for Detached {
    fn default() -> Self {
        let tasks = TaskTracker::new();
        // A closed tracker still takes tasks; closing only lets `wait` return when none is left.
        tasks.close();
        let (interrupt, shielded, releasing) = Default::default();
        Self { tasks, interrupt, warned_of_memory: Once::new(), shielded, releasing }
    }
}

impl Detached {
    pub fn shield(&self, call: &InboundCall) -> Option<Shield<'_>> {
        call.operation.key.as_ref().and(call.operation.tool.as_ref())?;
        let request_id = call.operation.request_id.as_ref()?.get().to_owned();
        let (name, ended) = (ContextId::generate(), CancellationToken::new());
        let shielded = Shielded { session: session(call), request_id, ended: ended.clone() };
        self.shielded.lock().insert(name, shielded);
        Some(Shield { detached: self, name, _ended: ended.drop_guard() })
    }

    /// The ends of the shielded calls that `call` would cancel, if there are any.
    pub fn would_cancel(&self, call: &InboundCall) -> Option<Vec<CancellationToken>> {
        let (cancels, session) = (call.operation.cancels.as_ref()?, session(call));
        let is_hit = |running: &&Shielded| match cancels {
            Cancel::Request(id) => running.session == session && running.request_id == id.get(),
            Cancel::Session => running.session == session && session.1.is_some(),
            Cancel::Task => false,
        };
        let hit = Vec::from_iter(
            self.shielded.lock().values().filter(is_hit).map(|each| each.ended.clone()),
        );
        Some(hit).filter(|hit| !hit.is_empty())
    }
}

impl Drop for Shield<'_> {
    fn drop(&mut self) {
        self.detached.shielded.lock().remove(&self.name);
    }
}

fn session(call: &InboundCall) -> (String, Option<HeaderValue>) {
    let id = call.adapter.session_header().and_then(|name| call.headers.get(name).cloned());
    (call.scope(), id)
}

impl Inbound {
    /// Acknowledges a client's cancellation now, and delivers it once those calls have `ended`.
    pub(super) fn deliver_after(
        self: &Arc<Self>,
        ended: Vec<CancellationToken>,
        mut call: Box<InboundCall>,
    ) -> Response<Body> {
        let mut response = Response::new(Body::empty());
        if matches!(call.operation.cancels, Some(Cancel::Request(_))) {
            *response.status_mut() = StatusCode::ACCEPTED;
        }
        let inbound = self.clone();
        tokio::spawn(async move {
            join_all(ended.iter().map(CancellationToken::cancelled)).await;
            let _turn = inbound.detached.releasing.lock().await;
            call.deadline = Instant::now() + call.timeout;
            // Nobody is left to hear how it went.
            drop(inbound.deliver_in_time(call).await);
        });
        response
    }

    /// Waits until every outcome is in the store.
    pub async fn recorded(&self) {
        self.detached.tasks.wait().await;
        self.store.flushed().await;
    }

    /// Cancels the calls that still run, so that their duplicates need not wait for their leases.
    pub fn interrupt(&self) {
        self.detached.interrupt.cancel();
    }

    pub(super) fn stopping(&self) -> Problem {
        let detail = format!(
            "an instance of {} stopped while the call ran: check before you repeat it, and raise its drain.timeout",
            self.name
        );
        Problem::new(Code::AgentFailed, detail)
    }
}
