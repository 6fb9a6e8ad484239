//! Leaving the mesh without losing a call: publish `draining`, take stragglers for a moment,
//! refuse the rest as not delivered, and let open calls finish until the deadline. Until the process
//! is told to stop, a drained instance stays listed and can be put back.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout, timeout_at},
};

use super::{Serving, Sidecar};

/// For connections with no open call to say goodbye and send their last bytes.
const CLOSING: Duration = Duration::from_secs(2);

/// For the last outcomes to reach a store that is failing over. Those that do not stay unknown.
const RECORDING: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct Drain(watch::Sender<Progress>);

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub phase: Phase,
    /// Of the last drain that ended.
    result: Drained,
    deadline: Option<Instant>,
    /// The process is stopping.
    is_final: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Phase {
    #[default]
    Serving,
    Draining,
    Drained,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Drained {
    /// Calls that were still open at `drain.timeout`.
    pub open_calls: usize,
}

impl Drain {
    /// Makes `/readyz` fail, and starts the clock of `drain.timeout`.
    pub fn begin(&self) {
        self.0.send_if_modified(|now| {
            let serves = now.phase == Phase::Serving;
            now.phase = if serves { Phase::Draining } else { now.phase };
            serves
        });
    }

    pub fn has_begun(&self) -> bool {
        self.0.borrow().phase != Phase::Serving
    }

    pub fn follow(&self) -> watch::Receiver<Progress> {
        self.0.subscribe()
    }

    pub async fn begun(&self) {
        let _ = self.follow().wait_for(|now| now.phase != Phase::Serving).await;
    }

    pub async fn ended(&self) -> Drained {
        let _ = self.follow().wait_for(|now| now.phase != Phase::Draining).await;
        self.0.borrow().result
    }
}

impl Sidecar {
    /// Begins a drain that cannot be undone.
    pub fn begin_drain(&self) {
        self.drain.0.send_modify(|now| now.is_final = true);
        self.drain.begin();
    }

    /// Takes calls again, once any drain has ended. False if the process is stopping.
    pub(super) async fn resume(&self) -> bool {
        let _ =
            self.drain.follow().wait_for(|now| now.phase != Phase::Draining || now.is_final).await;
        self.drain.0.send_if_modified(|now| {
            let resumes = now.phase == Phase::Drained && !now.is_final;
            if resumes {
                self.serving.iter().for_each(|serving| serving.inbound.reopen());
                now.phase = Phase::Serving;
                tracing::info!("back in service");
            }
            resumes
        });
        !self.drain.has_begun()
    }

    /// Drains, lets the agent's own calls finish, and closes every port.
    pub async fn shut_down(&self) {
        self.begin_drain();
        self.drain.ended().await;
        if let Some(serving) = &self.serving {
            serving.leave().await;
        }
        let deadline = self.drain.0.borrow().deadline.unwrap_or_else(Instant::now);
        if timeout_at(deadline, self.outbound.open.finished()).await.is_err() {
            tracing::warn!(
                open_calls = self.outbound.open.count(),
                "the agent's own calls outlasted drain.timeout"
            );
        }
        if let Some(Serving { inbound, .. }) = &self.serving {
            inbound.interrupt();
            let _ = timeout(RECORDING, inbound.recorded()).await;
        }
        self.stop.cancel();
        self.ports.close();
        let _ = timeout(CLOSING, self.ports.wait()).await;
        if let Some(tracer) = &self.outbound.tracer {
            tracer.flush().await;
        }
    }

    /// The local and admin ports stay open afterwards: the agent may still call others.
    pub(super) async fn drain_when_asked(self: Arc<Self>) {
        let mut progress = self.drain.follow();
        while progress.wait_for(|now| now.phase == Phase::Draining).await.is_ok() {
            tracing::info!("draining");
            let (begun, settings) = (Instant::now(), self.settings.drain);
            let deadline = begun + settings.timeout;
            let open_calls = match &self.serving {
                Some(serving) => {
                    serving.drain(deadline.min(begun + settings.grace), deadline).await
                }
                None => 0,
            };
            tracing::info!(open_calls, "drained");
            self.drain.0.send_modify(|now| {
                (now.phase, now.result, now.deadline) =
                    (Phase::Drained, Drained { open_calls }, Some(deadline));
            });
        }
    }
}

impl Serving {
    async fn drain(&self, stragglers_until: Instant, deadline: Instant) -> usize {
        sleep_until(stragglers_until).await;
        self.inbound.close();
        let open = &self.inbound.agent.open;
        let left =
            timeout_at(deadline, open.finished()).await.map_or_else(|_| open.count(), |()| 0);
        if left == 0 {
            // So that the last results' callbacks are due before they stop being posted.
            let _ = timeout(CLOSING, self.inbound.recorded()).await;
        }
        left
    }

    async fn leave(&self) {
        // A GOAWAY tells callers exactly which of their streams were not taken; a reset would not.
        self.stop.cancel();
        self.port.close();
        let _ = tokio::join!(self.registration.withdraw(), timeout(CLOSING, self.port.wait()));
    }
}
