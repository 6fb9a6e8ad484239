//! The calls that this sidecar's agent is serving. Every delivery has an entry, so entries are
//! reused, and a handle finds its own by position.

use std::{
    collections::{BTreeSet, VecDeque},
    num::NonZeroUsize,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use http::{Extensions, HeaderMap};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::delegations::Held;
use crate::protocol::{
    AgentName, ContextId, Problem, TraceId, Traceparent,
    handle::Handle,
    lineage::{CallId, Lineage, Position},
    stateful,
    stop::Initiator,
};

/// This many calls end before an entry is reused, so a call that is made just after its parent's
/// answer still learns who came before.
const LINGERING: usize = 256;

/// How many ids of cancelled calls are remembered.
const CANCELLED: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

/// For this long, a call with only the trace or context of a cancelled one is taken for its child.
const CANCELLED_FOR: Duration = Duration::from_secs(60);

/// For how many contexts the initiator is remembered, since an agent may answer first and call later.
const CONTEXTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// A call that could be the child of more than this many is cancelled with none.
const MOST_PARENTS: usize = 64;

/// A call that is being delivered.
pub struct Call {
    pub position: Position,
    pub context: ContextId,
    pub initiator: Initiator,
    pub trace: Traceparent,
    pub started: Instant,
    pub deadline: Instant,
    /// It is async, or its capability is `long_running`.
    pub may_be_slow: bool,
    pub is_keyed: bool,
    pub delegation: Option<Arc<Held>>,
}

/// What a call takes over from the one that it is made for.
#[derive(Clone)]
pub struct Parent {
    /// The child's.
    pub lineage: Lineage,
    pub context: ContextId,
    /// Of its context, if its entry is still there.
    pub initiator: Option<Initiator>,
    pub trace: Traceparent,
    /// Whether the child has its handle. Only then are the next two set.
    is_named: bool,
    /// While it owes its answer's headers.
    pub(super) deadline: Option<Instant>,
    pub delegation: Option<Arc<Held>>,
    /// Under `chain.cancel_with_parent`, one for each call that may be the parent.
    cancellations: Vec<CancellationToken>,
}

pub struct Table {
    /// `chain.cancel_with_parent`.
    pub cancels_children: bool,
    state: Mutex<State>,
}

struct State {
    entries: Vec<Entry>,
    /// Those whose calls have ended, oldest first.
    free: VecDeque<u32>,
    by_context: Index,
    by_trace: Index,
    /// Calls that were cancelled, under each of their ids.
    cancelled: LruCache<u128, (Parent, Instant)>,
    /// The first that was seen of each recent context.
    initiators: LruCache<u128, Initiator>,
}

struct Entry {
    call: Call,
    owes_headers: bool,
    stopped: Option<Box<Problem>>,
    waker: Option<Waker>,
    /// Made for the first child that asks.
    cancellation: Option<CancellationToken>,
}

/// Open calls in the order of id, depth and position.
#[derive(Default)]
struct Index(BTreeSet<(u128, u16, u32)>);

impl Table {
    pub(super) fn new(cancels_children: bool) -> Self {
        let (entries, free, by_context, by_trace) = Default::default();
        let (cancelled, initiators) = (LruCache::sparse(CANCELLED), LruCache::sparse(CONTEXTS));
        let state =
            Mutex::new(State { entries, free, by_context, by_trace, cancelled, initiators });
        Self { cancels_children, state }
    }

    /// The deepest open call with either id.
    pub fn matching(&self, context: Option<ContextId>, trace: Option<TraceId>) -> Option<Parent> {
        let state = &mut *self.state.lock();
        let (context, trace) = (context.map(context_key), trace.map(trace_key));
        let by_context =
            context.and_then(|id| Some((&state.by_context, id, state.by_context.of(id).next()?)));
        let by_trace =
            trace.and_then(|id| Some((&state.by_trace, id, state.by_trace.of(id).next()?)));
        // The last of equals wins, and a context is shared by fewer calls than a trace.
        let deepest = by_trace.into_iter().chain(by_context).max_by_key(|(.., (depth, _))| *depth);
        let Some((calls, id, (depth, index))) = deepest else {
            let known = context.into_iter().chain(trace).find_map(|id| state.cancelled.peek(&id));
            return known.filter(|(_, at)| at.elapsed() < CANCELLED_FOR).map(|(it, _)| it.clone());
        };
        let mut parent = state.entries[index as usize].parent();
        if self.cancels_children {
            let equals = calls.of(id).take_while(|(other, _)| *other == depth);
            let equals = Vec::from_iter(equals.take(MOST_PARENTS + 1));
            if equals.len() <= MOST_PARENTS {
                let of = |(_, index): (u16, u32)| state.entries[index as usize].cancellation();
                parent.cancellations = equals.into_iter().map(of).collect();
            }
        }
        Some(parent)
    }

    /// Who began `context`, if this sidecar has lately seen it.
    pub fn initiator(&self, context: ContextId) -> Option<Initiator> {
        self.state.lock().initiator(context_key(context))
    }

    /// The same for a call that `me` makes, which begins a context that has not been seen.
    pub fn initiator_or(&self, context: ContextId, me: &AgentName) -> Initiator {
        let (mut state, context) = (self.state.lock(), context_key(context));
        state.initiator(context).unwrap_or_else(|| {
            state.initiators.get_or_insert(context, || Initiator::new(me.clone(), None)).clone()
        })
    }

    /// Ends the open calls of `context` that have no key, where `may` allows it. Those that have
    /// not been answered get `why`. Gives their number.
    pub(super) fn cancel(
        &self,
        context: ContextId,
        why: &Problem,
        may: impl Fn(&Call) -> bool,
    ) -> usize {
        let State { entries, by_context, .. } = &mut *self.state.lock();
        let stop = |(_, index): &(u16, u32)| {
            let entry = &mut entries[*index as usize];
            let stops = !entry.call.is_keyed && entry.stopped.is_none() && may(&entry.call);
            if stops {
                entry.stopped = Some(Box::new(why.clone()));
                entry.waker.take().into_iter().for_each(Waker::wake);
            }
            stops
        };
        by_context.of(context_key(context)).filter(stop).count()
    }

    /// Visits the calls that still owe their answer's headers.
    pub fn each_unanswered(&self, visit: impl FnMut(&Call)) {
        let entries = &self.state.lock().entries;
        entries.iter().filter(|entry| entry.owes_headers).map(|entry| &entry.call).for_each(visit);
    }

    /// Its `delegation` is the open call's, whatever secret the handle has.
    pub(super) fn named_by(&self, handle: &Handle) -> Parent {
        let state = &mut *self.state.lock();
        if let Some((parent, _)) = state.cancelled.peek(&call_key(handle.call)) {
            return Parent { is_named: true, ..parent.clone() };
        }
        let entry = state.entries.get_mut(handle.index as usize);
        let Some(entry) = entry.filter(|entry| entry.call.position.id == handle.call) else {
            return Parent::forgotten(handle);
        };
        Parent {
            is_named: true,
            deadline: entry.owes_headers.then_some(entry.call.deadline),
            delegation: entry.call.delegation.clone(),
            cancellations: Vec::from_iter(self.cancels_children.then(|| entry.cancellation())),
            ..entry.parent()
        }
    }

    pub(super) fn open(&self, call: Call) -> u32 {
        let (context, trace) = (context_key(call.context), trace_key(call.trace.trace));
        let depth = call.position.depth();
        let state = &mut *self.state.lock();
        state.initiators.get_or_insert(context, || call.initiator.clone());
        let entry =
            Entry { call, owes_headers: true, stopped: None, waker: None, cancellation: None };
        let index = match (state.free.len() > LINGERING).then(|| state.free.pop_front()).flatten() {
            Some(index) => {
                state.entries[index as usize] = entry;
                index
            }
            None => {
                state.entries.push(entry);
                state.entries.len() as u32 - 1
            }
        };
        state.by_context.0.insert((context, depth, index));
        state.by_trace.0.insert((trace, depth, index));
        if self.cancels_children {
            // Its caller is trying again.
            state.cancelled.pop(&context);
            state.cancelled.pop(&trace);
        }
        index
    }

    pub(super) fn answered(&self, index: u32) {
        self.state.lock().entries[index as usize].owes_headers = false;
    }

    pub(super) fn poll_stopped(&self, index: u32, cx: &Context<'_>) -> Poll<Problem> {
        let entry = &mut self.state.lock().entries[index as usize];
        if let Some(why) = &entry.stopped {
            return Poll::Ready(Problem::clone(why));
        }
        if !entry.waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            entry.waker = Some(cx.waker().clone());
        }
        Poll::Pending
    }

    pub(super) fn close(&self, index: u32, is_cancelled: bool) {
        let state = &mut *self.state.lock();
        let entry = &mut state.entries[index as usize];
        (entry.owes_headers, entry.waker, entry.call.delegation) = (false, None, None);
        let (context, trace) = (context_key(entry.call.context), trace_key(entry.call.trace.trace));
        state.by_context.0.remove(&(context, entry.call.position.depth(), index));
        state.by_trace.0.remove(&(trace, entry.call.position.depth(), index));
        state.free.push_back(index);
        if is_cancelled && self.cancels_children {
            let cancellation = entry.cancellation();
            cancellation.cancel();
            let mut parent = Parent { cancellations: vec![cancellation], ..entry.parent() };
            // No child of it is sent, so these would only take up room.
            parent.lineage.callers = Vec::new();
            for id in [call_key(entry.call.position.id), context, trace] {
                state.cancelled.put(id, (parent.clone(), Instant::now()));
            }
        }
    }
}

impl State {
    fn initiator(&mut self, context: u128) -> Option<Initiator> {
        self.initiators.get(&context).cloned().or_else(|| {
            let (_, index) = self.by_context.of(context).next()?;
            Some(self.entries[index as usize].call.initiator.clone())
        })
    }
}

impl Parent {
    /// The context that a request continues, unless it names its own.
    pub fn context_in(extensions: &Extensions) -> Option<ContextId> {
        extensions.get::<Self>().filter(|parent| parent.is_named).map(|parent| parent.context)
    }

    /// The most time that a child with these headers gets. One whose result is fetched later is
    /// meant to outlast its parent.
    pub fn time_left(&self, fields: &HeaderMap) -> Option<Duration> {
        let left = self.deadline?.saturating_duration_since(Instant::now());
        (!stateful::is_deferred(fields)).then_some(left.max(Duration::from_millis(1)))
    }

    pub fn is_cancelled(&self) -> bool {
        self.can_be_cancelled() && self.cancellations.iter().all(CancellationToken::is_cancelled)
    }

    pub fn can_be_cancelled(&self) -> bool {
        !self.cancellations.is_empty()
    }

    /// Resolves once every call that may be the parent has been cancelled.
    pub fn cancelled(&self) -> impl Future<Output = ()> + use<> {
        let cancellations = self.cancellations.clone();
        async move {
            if cancellations.is_empty() {
                std::future::pending::<()>().await;
            }
            for cancellation in cancellations {
                cancellation.cancelled().await;
            }
        }
    }

    fn new(lineage: Lineage, context: ContextId, trace: Traceparent) -> Self {
        let (initiator, deadline, delegation, cancellations) = Default::default();
        Self {
            lineage,
            context,
            initiator,
            trace,
            is_named: false,
            deadline,
            delegation,
            cancellations,
        }
    }

    /// A call of which only the handle is left.
    fn forgotten(handle: &Handle) -> Self {
        let (depth, id) = (handle.depth.saturating_add(1), handle.call);
        let lineage = Lineage { depth, chain: id, parent: id, callers: Vec::new() };
        Self { is_named: true, ..Self::new(lineage, handle.context, handle.trace) }
    }
}

impl Entry {
    fn parent(&self) -> Parent {
        let Call { position, context, initiator, trace, .. } = &self.call;
        let parent = Parent::new(position.child(), *context, *trace);
        Parent { initiator: Some(initiator.clone()), ..parent }
    }

    fn cancellation(&mut self) -> CancellationToken {
        self.cancellation.get_or_insert_default().clone()
    }
}

impl Index {
    /// The depth and position of each call with `id`, deepest first.
    fn of(&self, id: u128) -> impl Iterator<Item = (u16, u32)> {
        let calls = self.0.range((id, 0, 0)..=(id, u16::MAX, u32::MAX));
        calls.rev().map(|(_, depth, index)| (*depth, *index))
    }
}

fn call_key(id: CallId) -> u128 {
    id.0.into()
}

fn context_key(id: ContextId) -> u128 {
    u128::from_ne_bytes(id.bytes())
}

fn trace_key(id: TraceId) -> u128 {
    u128::from_ne_bytes(id.0)
}
