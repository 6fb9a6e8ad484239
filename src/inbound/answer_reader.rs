//! Reads an answer on its way out, for the tasks that it names and for a tool's error.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http::Response;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};

use super::{ActiveProfile, Inbound, InboundCall};
use crate::{
    adapters::{Adapter, Messages, References},
    protocol::Problem,
    store::Store,
    telemetry::Metrics,
    transport::{Body, BoxError, FREE, Share, offload},
};

impl Inbound {
    /// Records this replica as the owner of what `response` names, and a subject as its holder.
    /// A tool's error is counted on the way.
    pub(super) fn read_answer(
        &self,
        call: &InboundCall,
        response: Response<Body>,
    ) -> Response<Body> {
        let tool = call.operation.tool.as_ref().map(|name| Tool {
            name: name.clone(),
            active: call.active.clone(),
            metrics: self.metrics.clone(),
        });
        if response.status().is_server_error() {
            tool.iter().for_each(Tool::count_error);
        }
        if response.body().is_end_stream() || response.extensions().get::<Problem>().is_some() {
            return response;
        }
        let reader = AnswerReader {
            messages: Messages::new(response.headers()),
            share: self.buffers.share(call.caller.as_str()),
            largest: self.settings.limits.buffered_body.as_u64(),
            adapter: call.adapter,
            store: self.store.clone(),
            instance: self.settings.agent.instance.clone(),
            holder: call.is_for_user().then(|| call.scope()),
            recorded: References::default(),
            tool: tool.filter(|_| !response.status().is_server_error()),
        };
        let pass = |(mut body, mut reader): (Body, Option<AnswerReader>)| async move {
            let frame = body.frame().await.transpose()?;
            let data = frame.as_ref().and_then(Frame::data_ref);
            let has_ended = data.is_none() || body.size_hint().exact() == Some(0);
            if let Some(reading) = reader.take() {
                reader = Box::pin(reading.read(data, has_ended)).await;
            }
            Ok::<_, BoxError>(frame.map(|frame| (frame, (body, reader))))
        };
        response
            .map(|body| Body::wrap(StreamBody::new(stream::try_unfold((body, Some(reader)), pass))))
    }
}

/// The part that names a task waits until that is recorded, so no follow-up can get ahead of it.
struct AnswerReader {
    messages: Messages,
    share: Share,
    largest: u64,
    adapter: &'static dyn Adapter,
    store: Store,
    instance: String,
    holder: Option<String>,
    recorded: References,
    tool: Option<Tool>,
}

/// The tool that a call is for.
struct Tool {
    name: String,
    active: Arc<ActiveProfile>,
    metrics: Arc<Metrics>,
}

impl Tool {
    /// A caller may name any tool, so only those that are listed have a label of their own.
    fn count_error(&self) {
        let label = match self.active.profile.tool_index(&self.name) {
            Some(_) => self.active.observed.tool_label(&self.name),
            None => "other",
        };
        let help = "Calls of this agent's tools that it answered with an error.";
        self.metrics.counter("reach_tool_errors_total", help, &[("tool", label)]).increment(1);
    }
}

impl AnswerReader {
    /// Ends once it has found a task, or the budget has no room for what it has read.
    async fn read(mut self, data: Option<&Bytes>, has_ended: bool) -> Option<Self> {
        let data = data.map_or(&[][..], |data| data);
        let size = self.messages.bytes_read() + data.len();
        if size as u64 > self.largest || (size > FREE && !self.share.cover(size)) {
            return None;
        }
        let (adapter, mut messages) = (self.adapter, self.messages.push(data));
        messages.extend(has_ended.then(|| self.messages.finish()).flatten());
        for message in messages {
            let summary = offload(message.len(), move || adapter.read_answer(&message)).await;
            if let Some(tool) = self.tool.take_if(|_| summary.is_tool_error) {
                tool.count_error();
            }
            let named = summary.named;
            if named == self.recorded {
                continue;
            }
            let keys = named.minted.iter().chain(&named.mentioned);
            let held = self.store.set_owner(keys, &self.instance, self.holder.as_deref()).await;
            let placed = self.store.set_owner(named.follows.iter(), &self.instance, None).await;
            if let Err(error) = held.and(placed) {
                tracing::debug!(%error, "a task's replica and holder were not recorded");
            }
            if !named.minted.is_empty() {
                return None;
            }
            self.recorded = named;
        }
        (!has_ended).then_some(self)
    }
}
