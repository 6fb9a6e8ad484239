//! A read that is open at a stalled instance is also sent to another, and the first success wins.

use std::{pin::pin, time::Duration};

use http::{Response, uri::PathAndQuery};
use tokio::time::sleep;

use super::{
    Outbound,
    attempts::Attempts,
    call::OutboundCall,
    options::CallOptions,
    pick::Instance,
    placement::Placement,
    retry::{self, Sent},
    upstream::Fault,
};
use crate::{
    protocol::{
        Delivered, Effect,
        routing::{HandBack, STALL_PATH},
    },
    transport::Body,
};

/// A read that is answered within this costs nothing more than a write does.
pub const WATCHED_AFTER: Duration = Duration::from_millis(100);

/// How often it is asked whether the instance's sidecar, too, has gone silent.
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Instances that are offered the second send, until one takes it.
const OFFERS: usize = 3;

/// Whether running the call twice would do no harm, and leave no trace in a store.
pub fn is_allowed(call: &OutboundCall, options: &CallOptions, placement: &Placement) -> bool {
    let capability = || call.operation.capability(placement.profile()?);
    let declares_key = || capability().is_some_and(|it| it.idempotency.key.is_some());
    options.effect == Effect::Read
        && placement.has_alternative
        && call.payload.bytes().is_some()
        && !call.keeps_state
        && !retry::is_keyed(call, options)
        && !declares_key()
}

impl Outbound {
    /// Waits for the `first` send, which went to `instance`.
    pub(super) async fn with_second_send(
        &self,
        mut first: impl Future<Output = Sent> + Unpin,
        call: &mut OutboundCall,
        options: &CallOptions,
        instance: &Instance,
        attempts: &Attempts,
    ) -> Sent {
        let stall = self.stall(call, options, instance);
        let report = tokio::select! {
            biased;
            sent = &mut first => return sent,
            report = stall => report,
            never = self.give_back(&mut call.payload) => match never {},
        };
        let mut second = pin!(async {
            // Held until either send has won, which is how that sidecar learns what a stall is.
            let _report = report;
            self.send_again(call, instance, attempts).await
        });
        tokio::select! {
            biased;
            sent = &mut first => match sent {
                Ok(response) if is_success(&response) => Ok(response),
                failed => second.await.map_or(failed, Ok),
            },
            won = &mut second => match won {
                Some(response) => Ok(response),
                None => first.await,
            },
        }
    }

    /// Resolves if the instance stalls, with its sidecar's report if that said so.
    fn stall<'s>(
        &'s self,
        call: &OutboundCall,
        options: &CallOptions,
        instance: &'s Instance,
    ) -> impl Future<Output = Option<Response<Body>>> + use<'s> {
        let (agent, target) = (call.to.agent.clone(), PathAndQuery::from_static(STALL_PATH));
        let question = instance
            .record
            .hands_back
            .then(|| self.sign_question(call, target, None, options.deadline));
        async move {
            let reported = async { self.ask(&agent, instance, question?).await.ok() };
            let silent = async {
                while !instance.local.links.is_silent() {
                    sleep(LOOK_EVERY).await;
                }
            };
            tokio::select! {
                Some(report) = reported => Some(report),
                () = silent => None,
            }
        }
    }

    /// A success from another instance. One that is paused or busy hands the call back, so a second
    /// send never joins a queue.
    async fn send_again(
        &self,
        call: &mut OutboundCall,
        stalled: &Instance,
        attempts: &Attempts,
    ) -> Option<Response<Body>> {
        let members = self.directory.agent(&call.to.agent).await.ok()?;
        let others = self.choice(&members, call, attempts).fit().into_iter();
        let is_other = |it: &&Instance| it.record.instance_id != stalled.record.instance_id;
        let others: Vec<_> = others.filter(is_other).take(OFFERS).cloned().collect();
        if others.is_empty() || call.payload.is_spent() || !self.may_repeat(&members) {
            return None;
        }
        let help = "Reads that were also sent to a second instance, since the first had stalled.";
        self.metrics.counter("reach_second_sends_total", help, &[]).increment(1);
        for instance in others {
            let hand_back = instance.record.hands_back.then_some(HandBack::Readily);
            let placement =
                Placement { has_alternative: true, hand_back, ..Placement::at(instance) };
            let options = CallOptions::at(call, placement.profile()).ok()?;
            if !is_allowed(call, &options, &placement) {
                continue;
            }
            let Ok(link) = self.link(&call.to.agent, &placement.instance, true).await else {
                continue;
            };
            let outstanding = placement.instance.local.begin(placement.at);
            let request = self.sign(call, &options, &placement);
            let before = std::mem::replace(&mut call.delivered, Delivered::Unknown);
            match self.exchange(link, request, &placement, outstanding).await {
                Ok(response) => return Some(response).filter(is_success),
                Err(failure) if failure.problem.delivered == Delivered::No => {
                    call.delivered = before
                }
                Err(_) => break,
            }
        }
        None
    }
}

fn is_success(response: &Response<Body>) -> bool {
    Fault::of(response.status()).is_none()
}
