//! Tells a caller whose read is open here when the agent stalls, so that it can send the read to
//! another instance too.
//!
//! An agent with one thread is just as silent while it works on a long call. The two are told apart
//! by the outcome: if the agent spoke again before the second send had won, that was wasted, and
//! for a while silences of such a length are not reported.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::Response;
use http_body::Frame;
use http_body_util::StreamBody;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Inbound, call::InboundCall};
use crate::{
    protocol::{Delivered, Problem, timeout},
    transport::{AgentClient, Body, BoxError},
};

/// A silent agent is checked this often while a caller asks.
const CHECK_EVERY: Duration = Duration::from_millis(100);

/// The shortest silence that is a stall.
const STALL: Duration = Duration::from_millis(200);

/// How long a wasted second send is remembered.
const REMEMBERED_FOR: Duration = Duration::from_secs(300);

/// The last silence that a second send did not beat, and when it ended.
#[derive(Clone, Default)]
pub struct UsualSilence(Arc<Mutex<Option<(Duration, Instant)>>>);

/// A stall that has been reported. It is dropped when the caller has its answer, from either send.
struct Report {
    agent: AgentClient,
    last_sign: Option<Instant>,
    usual: UsualSilence,
}

impl Inbound {
    /// Answers once the agent has stalled. Like a reservation, the question is no open call.
    pub(super) async fn report_stall(&self, call: InboundCall) -> Result<Response<Body>, Problem> {
        let InboundCall { deadline, timeout, open, .. } = call;
        drop(open);
        let (agent, usual) = (self.agent.client.clone(), self.usual_silence.clone());
        let stall = async {
            while !self.is_quiet_for(CHECK_EVERY) || agent.is_running(usual.patience()).await {
                sleep(CHECK_EVERY).await;
            }
        };
        timeout_at(deadline, stall).await.map_err(|_| timeout::exceeded(timeout, Delivered::No))?;
        let report = Report { last_sign: agent.last_sign_of_life(), agent, usual };
        let open = StreamBody::new(stream::pending::<Result<Frame<Bytes>, BoxError>>());
        Ok(Response::new(Body::wrap(open).holding(report)))
    }
}

impl UsualSilence {
    /// How long a silence must last to be a stall.
    fn patience(&self) -> Duration {
        let recent = self.0.lock().filter(|(_, ended)| ended.elapsed() < REMEMBERED_FOR);
        recent.map_or(STALL, |(silence, _)| STALL.max(silence * 3 / 2))
    }

    fn note(&self, began: Instant, ended: Instant) {
        *self.0.lock() = Some((ended - began, ended));
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        if let Some((before, now)) = self.last_sign.zip(self.agent.last_sign_of_life())
            && before < now
        {
            self.usual.note(before, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silence_that_no_second_send_beat_is_tolerated_for_a_while() {
        let (usual, now) = (UsualSilence::default(), Instant::now());
        assert_eq!(usual.patience(), STALL);
        usual.note(now - Duration::from_secs(2), now);
        assert_eq!(usual.patience(), Duration::from_secs(3));
        tokio::time::advance(REMEMBERED_FOR).await;
        assert_eq!(usual.patience(), STALL);
    }
}
