//! Delivers a call that the store has admitted, and records how it ended.
//!
//! The record is written before the caller sees the end of the answer, so the caller's next call
//! finds the key settled, the context unlocked and the turn ended.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, Response, header, response};
use http_body::Frame;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    Inbound, InboundCall,
    capture::{self, Capture, Shape},
    lookup, outcome,
    report::Deferred,
};
use crate::{
    adapters::{self, Conclusion, Form},
    protocol::{AgentName, Code, Delivered, Problem, Profile, RetryOn, baggage, headers, timeout},
    store::{Answer, Entry, Message, Outcome, Reservation, Transcript, TurnState},
    transport::{Body, BoxError},
};

/// How long an async call's 202 waits. An agent that is not listening shows well within it, and
/// the caller's sidecar can then still try another instance.
const REFUSAL_SHOWS_IN: Duration = Duration::from_millis(25);

/// How long a document is waited for, so as to send it in one piece. After that it is relayed.
const GATHER: Duration = Duration::from_millis(20);

/// A caller that keeps a context locked may stop reading for its call's time-out, or for this long.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);

/// The way to a caller, until it has been answered or told to poll.
pub struct Reply(Option<oneshot::Sender<Result<Response<Body>, Problem>>>);

impl Reply {
    pub fn to(caller: oneshot::Sender<Result<Response<Body>, Problem>>) -> Self {
        Self(Some(caller))
    }

    /// A caller that has left finds the result in the store.
    pub fn send(&mut self, result: Result<Response<Body>, Problem>) {
        if let Some(caller) = self.0.take() {
            drop(caller.send(result));
        }
    }

    pub fn is_sent(&self) -> bool {
        self.0.is_none()
    }

    /// Resolves if it leaves unanswered.
    pub async fn caller_left(&mut self) {
        match &mut self.0 {
            Some(caller) => caller.closed().await,
            None => std::future::pending().await,
        }
    }
}

pub struct Run {
    inbound: Arc<Inbound>,
    reservation: Reservation,
    caller: AgentName,
    profile: Arc<Profile>,
    reply: Reply,
    /// The call goes on when its caller leaves, so that a resend finds the answer.
    runs_on: bool,
    /// Its answer is worth nothing until it ends, whatever its shape.
    is_tool_call: bool,
    /// Set for a keyed call.
    form: Option<Form>,
    retry_on: Vec<RetryOn>,
    target: String,
    timeout: Duration,
    deadline: Instant,
    /// The call is cancelled, or the process is about to end.
    stop: CancellationToken,
    /// The session and turn, for the answer's head.
    turn_headers: HeaderMap,
    transcript: Option<Transcript>,
    keeps_payloads: bool,
}

impl Run {
    pub fn new(
        inbound: &Arc<Inbound>,
        call: &InboundCall,
        entry: &Entry,
        reservation: Reservation,
        reply: Reply,
    ) -> Self {
        let sensitive = call.capabilities().any(|capability| capability.sensitive);
        let mut run = Self {
            inbound: inbound.clone(),
            caller: call.caller.clone(),
            profile: call.active.profile.clone(),
            runs_on: entry.key.is_some() && call.payload.bytes().is_some(),
            is_tool_call: call.operation.tool.is_some(),
            form: entry
                .key
                .as_ref()
                .map(|_| Form::of(call.adapter, &call.operation, &call.headers)),
            retry_on: call.idempotency().retry_on.unwrap_or_default(),
            target: call.target.to_string(),
            timeout: call.timeout,
            deadline: call.deadline,
            stop: inbound.detached.interrupt.child_token(),
            turn_headers: HeaderMap::new(),
            transcript: None,
            keeps_payloads: inbound.settings.replay.payloads && !sensitive,
            reply,
            reservation,
        };
        if let Some((id, _)) = &entry.session {
            let turn = run.reservation.turn().map(|turn| (headers::TURN, HeaderValue::from(turn)));
            run.turn_headers.extend([(headers::SESSION_ID, id.header())].into_iter().chain(turn));
            // A query is payload too.
            let target = if sensitive { call.target.path() } else { call.target.as_str() };
            let request = run.message(&call.headers, call.payload.bytes().map(|body| &body[..]));
            run.transcript = Some(Transcript::new(&call.method, target, request));
        }
        run
    }

    pub async fn serve(mut self, mut call: InboundCall, is_async: bool) {
        call.headers.extend(self.turn_headers.clone());
        // After the transcript was made, which the caller may read.
        call.headers.extend(self.reservation.state().map(|state| (headers::SESSION_STATE, state)));
        if is_async || call.headers.contains_key(headers::CALLBACK) {
            // Whoever gets the result later may not be able to decompress it.
            call.headers.remove(header::ACCEPT_ENCODING);
        } else if self.form.is_some() {
            adapters::accept_only_known(&mut call.headers);
        }
        let (cancelled, stop) = (self.reservation.keep_alive(), self.stop.clone());
        let run = async {
            let deferred = is_async.then(|| Deferred::of(&call));
            let result = self.deliver(call, is_async).await;
            if let Some(call) = deferred.filter(|_| self.reply.is_sent()) {
                self.inbound.report_end(&call, &result);
            }
            match result {
                Ok(response) => self.answer(response).await,
                Err(problem) => self.fail(problem).await,
            }
        };
        tokio::pin!(run);
        tokio::select! {
            () = &mut run => return,
            () = cancelled => stop.cancel(),
        }
        run.await;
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
        let mut delivery = Box::pin(inbound.deliver_in_time(Box::new(call)));
        if let Some(mut pending) = pending {
            let early = timeout(REFUSAL_SHOWS_IN, &mut delivery).await.ok();
            if !matches!(early, Some(Err(Problem { delivered: Delivered::No, .. }))) {
                pending.headers_mut().extend(self.turn_headers.clone());
                self.reply.send(Ok(pending));
            }
            if let Some(result) = early {
                return result;
            }
        }
        tokio::select! {
            biased;
            result = delivery => return result,
            () = self.reply.caller_left(), if !self.runs_on => {}
            () = self.stop.cancelled() => {}
        }
        Err(match self.stop.is_cancelled() && !inbound.detached.interrupt.is_cancelled() {
            true => Problem::new(
                Code::OutcomeUnknown,
                "this call was cancelled, and may have run: do not repeat it",
            ),
            false => inbound.stopping(),
        })
    }

    async fn fail(self, problem: Problem) {
        let outcome = match problem.delivered {
            Delivered::No => {
                Outcome::NotDelivered(self.reply.is_sent().then(|| problem.clone().into()))
            }
            Delivered::Unknown | Delivered::Yes => Outcome::Unknown,
        };
        self.finish(&outcome).await.send(Err(problem));
    }

    /// `body` keeps the call open, so each way through here holds it until all is recorded.
    async fn answer(mut self, response: Response<Body>) {
        let (mut head, mut body) = response.into_parts();
        head.headers.extend(self.turn_headers.clone());
        self.reservation.change_session(self.inbound.session_changes(&mut head, &self.profile));
        let share = self.inbound.answers.share(self.caller.as_str());
        let (shape, mut capture) =
            (Shape::of(&head.headers), Capture::of(&head.headers, &body, share));
        let read = match shape {
            _ if self.reply.is_sent() => self.read_out(&mut capture, &mut body).await,
            Shape::Document => timeout(GATHER, capture.fill(&mut body)).await.unwrap_or(Ok(())),
            Shape::Unstated | Shape::Stream => Ok(()),
        };
        if let Err(error) = read {
            let problem = self.inbound.broke_off(&error);
            return self.fail(problem).await;
        }
        if !(self.reply.is_sent() || (capture.ended && capture.is_kept)) {
            return self.relay(head, body, shape, capture).await;
        }
        let (answer, _) = capture.finish(&head);
        let outcome = self.answered(&head, answer.clone()).await;
        let mut reply = self.finish(&outcome).await;
        if let Some(answer) = answer {
            reply.send(Ok(lookup::response(answer).map(|whole| whole.holding(body))));
        }
    }

    /// Reads the answer of an async call. Too large a one is read to its end too, since the agent
    /// may be working as it writes.
    async fn read_out(&self, capture: &mut Capture, body: &mut Body) -> Result<(), BoxError> {
        let read = async {
            let halfway = Instant::now() + self.deadline.duration_since(Instant::now()) / 2;
            capture.fill_patiently(body, halfway).await?;
            while !capture.ended {
                capture.take_unsent();
                capture.read(body).await?;
            }
            Ok(())
        };
        self.stop.run_until_cancelled(timeout_at(self.deadline, read)).await.ok_or("stopping")??
    }

    /// Passes an answer on as it comes, and keeps it if it turns out small and ends in time.
    async fn relay(
        mut self,
        head: response::Parts,
        mut body: Body,
        shape: Shape,
        mut capture: Capture,
    ) {
        // The caller may take its next turn as soon as it has the head.
        self.reservation.save_session().await;
        let not_kept = self.answered(&head, None).await;
        if shape == Shape::Stream {
            self.reservation.settle(&not_kept).await;
            // An answer that is all head must end with its head, or gRPC finds no status in it.
            if self.reservation.is_spent() || capture.ended {
                return self.finish(&not_kept).await.send(Ok(Response::from_parts(head, body)));
            }
        }
        let (frames, relayed) = capture::relay();
        self.reply.send(Ok(Response::from_parts(head.clone(), relayed)));
        self.runs_on &= shape == Shape::Document || self.is_tool_call;
        let (patience, mut is_late) = (self.timeout.max(LEAST_PATIENCE), false);
        let end = loop {
            if capture.ended {
                break Ok(());
            }
            if !capture.is_kept {
                self.reservation.settle(&not_kept).await;
            }
            let (is_kept, has_unsent) = (capture.is_kept, capture.has_unsent());
            let is_blocked = has_unsent && !is_kept;
            tokio::select! {
                biased;
                () = self.stop.cancelled() => break Err("stopping".into()),
                () = frames.closed(), if !(self.runs_on && is_kept && !is_late) => break Ok(()),
                Ok(room) = frames.reserve(), if has_unsent => room.send(Ok(Some(Frame::data(capture.take_unsent())))),
                read = capture.read(&mut body), if !is_blocked => if read.is_err() { break read },
                // A tool's result may yet come, and until then its outcome is not known.
                () = sleep_until(self.deadline), if !is_late => (is_late, capture.is_kept) = (true, is_kept && self.is_tool_call),
                () = sleep(patience), if has_unsent && self.reservation.holds_lock() && (is_late || !is_kept) => {
                    break Err("the caller stopped reading".into());
                }
            }
        };
        let lacks_result = self.is_tool_call && capture.is_kept && !capture.ended;
        let (answer, unsent) = capture.finish(&head);
        // The agent must have stopped before its context is unlocked.
        let open = capture.ended.then_some(body);
        let outcome = match end {
            Ok(()) if !lacks_result => self.answered(&head, answer).await,
            _ => Outcome::Unknown,
        };
        self.finish(&outcome).await;
        drop(outcome);
        let unsent = (!unsent.is_empty()).then(|| Frame::data(unsent));
        let trailers = (!capture.trailers.is_empty()).then(|| Frame::trailers(capture.trailers));
        let rest = unsent.into_iter().chain(trailers).map(|frame| Ok(Some(frame)));
        for next in rest.chain([end.map(|()| None)]) {
            drop(frames.send(next).await);
        }
        frames.closed().await;
        drop(open);
    }

    /// Also puts the answer in the turn's transcript.
    async fn answered(&mut self, head: &response::Parts, answer: Option<Answer>) -> Outcome {
        if let Some(transcript) = self.transcript.take() {
            let said = self.message(&head.headers, answer.as_ref().map(|answer| &answer.body[..]));
            self.transcript = Some(Transcript { response: Some(said), ..transcript });
        }
        let conclusion = match self.form.as_ref().zip(answer.as_ref()) {
            Some((form, answer)) => form.conclude(answer).await,
            None => Conclusion::Result,
        };
        outcome::of(head, answer, conclusion, &self.retry_on, &self.target)
    }

    fn message(&self, fields: &HeaderMap, body: Option<&[u8]>) -> Message {
        let readable = self.keeps_payloads && !fields.contains_key(header::CONTENT_ENCODING);
        match body.filter(|_| readable) {
            Some(body) => Message::new(fields)
                .with_payload(&baggage::mask_handles(body), &self.inbound.settings.replay.redact),
            None => Message::new(fields),
        }
    }

    async fn finish(self, outcome: &Outcome) -> Reply {
        if self.transcript.is_some() {
            let help = "Turns of this agent's sessions, by how they ended.";
            for state in TurnState::ENDINGS {
                let labels = [("state", state.as_str())];
                let turns =
                    self.inbound.metrics.counter("reach_session_turns_total", help, &labels);
                turns.increment((state == outcome.turn_state()).into());
            }
        }
        self.reservation.finish(outcome, self.transcript).await;
        self.reply
    }
}
