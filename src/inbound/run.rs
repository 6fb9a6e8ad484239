//! Delivers a call that the store has admitted, and records how it ended.
//!
//! The record is written before the caller sees the end of the answer, so the caller's next call
//! finds the claim settled, the context unlocked and the turn ended.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, Response, header, response};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::{
    Inbound, InboundCall,
    capture::{self, Capture, Frames, Shape},
    deduplicate::Reply,
    lookup,
};
use crate::{
    protocol::{Delivered, Problem, headers, timeout},
    store::{Answer, Entry, Message, Outcome, Reservation, Transcript, TurnState},
    transport::{Body, BoxError},
};

/// How long an async call's 202 waits. An agent that is not listening shows well within it, and
/// the caller's sidecar can then still try another instance.
const REFUSAL_SHOWS_IN: Duration = Duration::from_millis(25);

/// How long a document is waited for, so as to send it in one piece. After that it is relayed.
const GATHER: Duration = Duration::from_millis(20);

pub struct Run {
    inbound: Arc<Inbound>,
    reservation: Reservation,
    /// `None` once the caller has been told to poll.
    reply: Option<Reply>,
    /// The call goes on when its caller leaves, so that a resend finds the answer.
    runs_on: bool,
    deadline: Instant,
    /// The session and turn, for the answer's head.
    turn_headers: HeaderMap,
    replay: Option<Transcript>,
    keeps_payloads: bool,
}

impl Run {
    pub fn new(
        inbound: Arc<Inbound>,
        call: &InboundCall,
        entry: &Entry,
        reservation: Reservation,
        reply: Reply,
    ) -> Self {
        let sensitive = call.capability().is_some_and(|capability| capability.sensitive);
        let mut run = Self {
            runs_on: entry.fingerprint.is_some() && call.payload.bytes().is_some(),
            deadline: call.deadline,
            turn_headers: HeaderMap::new(),
            replay: None,
            keeps_payloads: inbound.settings.replay.payloads && !sensitive,
            reply: Some(reply),
            reservation,
            inbound,
        };
        if let Some((id, _)) = &entry.session {
            run.turn_headers.insert(headers::SESSION_ID, id.header());
            run.turn_headers.extend(
                run.reservation.turn().map(|turn| (headers::TURN, HeaderValue::from(turn))),
            );
            // A query is payload too.
            let target = if sensitive { call.target.path() } else { call.target.as_str() };
            let request = run.message(&call.headers, call.payload.bytes().map(|body| &body[..]));
            run.replay = Some(Transcript::new(&call.method, target, request));
        }
        run
    }

    pub async fn serve(mut self, mut call: InboundCall, is_async: bool) {
        call.headers.extend(self.turn_headers.clone());
        if is_async || call.headers.contains_key(headers::CALLBACK) {
            // Whoever gets the result later may not be able to decompress it.
            call.headers.remove(header::ACCEPT_ENCODING);
        }
        let keep_locked = self.reservation.keep_locked();
        let run = async {
            match self.deliver(call, is_async).await {
                Ok(response) => self.answer(response).await,
                Err(problem) => self.fail(problem).await,
            }
        };
        tokio::select! {
            () = run => {}
            never = keep_locked => match never {},
        }
    }

    async fn deliver(
        &mut self,
        call: InboundCall,
        is_async: bool,
    ) -> Result<Response<Body>, Problem> {
        if Instant::now() >= self.deadline {
            return Err(timeout::exceeded(call.timeout, Delivered::No));
        }
        let inbound = self.inbound.clone();
        let pending = is_async.then(|| lookup::pending(&inbound.name, &call.message));
        let mut delivery = Box::pin(inbound.deliver_in_time(call));
        if let Some(mut pending) = pending {
            let early = timeout(REFUSAL_SHOWS_IN, &mut delivery).await.ok();
            if !matches!(early, Some(Err(Problem { delivered: Delivered::No, .. }))) {
                pending.headers_mut().extend(self.turn_headers.clone());
                send(self.reply.take(), Ok(pending));
            }
            if let Some(result) = early {
                return result;
            }
        }
        let caller_left = async {
            match self.reply.as_mut().filter(|_| !self.runs_on) {
                Some(reply) => reply.closed().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            result = delivery => result,
            () = caller_left => Err(inbound.stopping()),
            () = inbound.owned.interrupt.cancelled() => Err(inbound.stopping()),
        }
    }

    async fn fail(mut self, problem: Problem) {
        let reply = self.reply.take();
        let outcome = match problem.delivered {
            Delivered::No => Outcome::NotDelivered(reply.is_none().then(|| problem.clone().into())),
            Delivered::Unknown | Delivered::Yes => Outcome::Unknown,
        };
        self.finish(&outcome).await;
        send(reply, Err(problem));
    }

    /// `body` keeps the call open, so each way through here holds it until all is recorded.
    async fn answer(mut self, response: Response<Body>) {
        let (mut head, mut body) = response.into_parts();
        head.headers.extend(self.turn_headers.clone());
        // An async call's answer waits for no caller, and the store is its only way out.
        let share = self.reply.is_some().then(|| self.inbound.answers.share());
        let (shape, mut capture) = (Shape::of(&head.headers), Capture::of(&body, share));
        let mut ahead = Frames::new();
        let read = match shape {
            _ if self.reply.is_none() => self.read_out(&mut capture, &mut body).await,
            Shape::Document => {
                timeout(GATHER, capture.read_ahead(&mut body, &mut ahead)).await.unwrap_or(Ok(()))
            }
            Shape::Unstated | Shape::Stream => Ok(()),
        };
        if let Err(error) = read {
            let problem = self.inbound.broke_off(&error);
            return self.fail(problem).await;
        }
        if self.reply.is_some() && !(capture.ended && capture.is_kept()) {
            return self.relay(head, body, shape, capture, ahead).await;
        }
        let (reply, answer) = (self.reply.take(), capture.into_answer(&head));
        let outcome = self.answered(&head, answer.clone());
        self.finish(&outcome).await;
        if let Some(answer) = answer {
            send(reply, Ok(lookup::response(answer).map(|whole| whole.holding(body))));
        }
    }

    /// Reads the answer of an async call. Too large a one is read to its end too, since the agent
    /// may be working as it writes.
    async fn read_out(&self, capture: &mut Capture, body: &mut Body) -> Result<(), BoxError> {
        let read = async {
            while !capture.ended {
                capture.next(body).await?;
            }
            Ok(())
        };
        let read = timeout_at(self.deadline, read);
        self.inbound.owned.interrupt.run_until_cancelled(read).await.ok_or("stopping")??
    }

    /// Passes an answer on as it comes, and keeps it if it turns out small and ends in time.
    async fn relay(
        mut self,
        head: response::Parts,
        mut body: Body,
        shape: Shape,
        mut capture: Capture,
        ahead: Frames,
    ) {
        let (reply, not_kept) = (self.reply.take(), self.answered(&head, None));
        if shape == Shape::Stream {
            capture.discard();
            self.reservation.settle(&not_kept).await;
            if self.reservation.is_spent() {
                self.finish(&not_kept).await;
                return send(reply, Ok(Response::from_parts(head, body)));
            }
        }
        let (frames, mut relayed) = capture::relay(ahead);
        if !capture.is_kept() {
            relayed = relayed.holding(capture.share.take());
        }
        send(reply, Ok(Response::from_parts(head.clone(), relayed)));
        let last = loop {
            if capture.ended {
                break Ok(None);
            }
            if !capture.is_kept() {
                capture.discard();
                self.reservation.settle(&not_kept).await;
            }
            let runs_on = self.runs_on && shape == Shape::Document && capture.is_kept();
            tokio::select! {
                frame = capture.next(&mut body) => match frame {
                    Ok(Some(frame)) if !capture.ended => drop(frames.send(Ok(Some(frame))).await),
                    last => break last,
                },
                () = sleep_until(self.deadline), if capture.is_kept() => capture.discard(),
                () = frames.closed(), if !runs_on => break Ok(None),
                () = self.inbound.owned.interrupt.cancelled() => break Err("stopping".into()),
            }
        };
        let outcome = match last {
            Ok(_) => self.answered(&head, capture.into_answer(&head)),
            Err(_) => Outcome::Unknown,
        };
        self.finish(&outcome).await;
        for item in [last, Ok(None)] {
            drop(frames.send(item).await);
        }
        frames.closed().await;
    }

    /// Also turn_headers the answer in the turn's replay record.
    fn answered(&mut self, head: &response::Parts, answer: Option<Answer>) -> Outcome {
        if let Some(replay) = self.replay.take() {
            let said = self.message(&head.headers, answer.as_ref().map(|answer| &answer.body[..]));
            self.replay = Some(Transcript { response: Some(said), ..replay });
        }
        Outcome::Answered { status: head.status.as_u16(), answer }
    }

    fn message(&self, fields: &HeaderMap, body: Option<&[u8]>) -> Message {
        let readable = self.keeps_payloads && !fields.contains_key(header::CONTENT_ENCODING);
        match body.filter(|_| readable) {
            Some(body) => {
                Message::new(fields).with_payload(body, &self.inbound.settings.replay.redact)
            }
            None => Message::new(fields),
        }
    }

    async fn finish(self, outcome: &Outcome) {
        if self.replay.is_some() {
            let help = "Turns of this agent's sessions, by how they ended.";
            for state in TurnState::ENDINGS {
                let labels = [("state", state.as_str())];
                let turns =
                    self.inbound.metrics.counter("reach_session_turns_total", help, &labels);
                turns.increment((state == outcome.turn_state()).into());
            }
        }
        self.reservation.finish(outcome, self.replay).await;
    }
}

/// A caller that has left finds the result in the store.
fn send(reply: Option<Reply>, result: Result<Response<Body>, Problem>) {
    if let Some(reply) = reply {
        drop(reply.send(result));
    }
}
