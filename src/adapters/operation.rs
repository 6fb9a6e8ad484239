//! What a request turned out to be. It is worked out once, and the later steps read nothing else,
//! so no two of them can disagree. There is no I/O here, nor in any adapter's `classify.rs`.

use std::ops::Range;

use bytes::Bytes;
use http::{HeaderMap, Method, uri::PathAndQuery};
use serde_json::value::RawValue;

use crate::protocol::{Capability, Effect, MessageId, Problem, Profile, Protocol, RoutePath};

#[derive(Clone, Copy)]
pub struct Request<'r> {
    pub method: &'r Method,
    pub target: &'r PathAndQuery,
    pub path: &'r RoutePath,
    pub fields: &'r HeaderMap,
    /// `None` when it is streamed, and so cannot be read before the agent gets it.
    pub body: Option<&'r Bytes>,
    pub profile: &'r Profile,
}

/// The half of an adapter that reads requests.
pub trait Classifier: Sync {
    /// How the body travels, if the head alone shows that it is not as a document.
    fn framing(&self, _method: &Method, _fields: &HeaderMap) -> Option<Framing> {
        None
    }

    /// Whether a server might take the request for this protocol's. The body is not looked at.
    fn recognises(&self, request: Request<'_>, _routed: &Operation) -> bool {
        self.framing(request.method, request.fields).is_some()
    }

    /// Adds what the request says to `operation`. What was read before an error stays there.
    fn classify(&self, request: Request<'_>, operation: &mut Operation) -> Result<(), Problem>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// Messages in both directions, with no end to wait for and no limit on their sum.
    Stream,
    /// The same, on a connection that is first upgraded.
    Tunnel,
}

#[derive(Debug, Default)]
pub struct Operation {
    pub endpoint: Endpoint,
    /// The capabilities that a stricter server would take the path for. Their rules apply too.
    pub other_readings: Vec<usize>,
    /// The tool that the body names.
    pub tool: Option<String>,
    /// Where the arguments are, if the body is a message around them. The answer is then one too.
    pub arguments: Option<Range<usize>>,
    /// The id that the body gives the message, which is the same in a resend.
    pub message_id: Option<MessageId>,
    /// The id that the answer must bear, which is not.
    pub request_id: Option<Box<RawValue>>,
    /// Set if the call is keyed.
    pub key: Option<Box<Key>>,
    /// The protocol gives this message no side effect to guard, whatever its HTTP method.
    pub is_inert: bool,
    pub cancels: Option<Cancel>,
    pub references: Option<Box<References>>,
    /// The server may send no headers until it has something to say.
    pub is_long_running: bool,
    /// The answer may name a new task or conversation.
    pub creates: bool,
    /// The adapter delivers the request itself.
    pub translates_request: bool,
    /// The adapter rewrites the answer for the caller.
    pub translates_answer: bool,
}

/// What tells a keyed call's resend from another call.
#[derive(Debug)]
pub struct Key {
    /// A digest of what the request means.
    pub fingerprint: String,
    /// A digest of the arguments that the profile names as its key.
    pub declared: Option<String>,
    /// What format 1's fingerprint has for the body, where that is not its hash.
    pub format_1: Option<String>,
}

/// What a client gives up on.
#[derive(Debug)]
pub enum Cancel {
    /// The one with this id, in the same session.
    Request(Box<RawValue>),
    Session,
}

/// What a request leads to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Endpoint {
    /// A position in the profile's list.
    Capability(usize),
    Health,
    Discovery,
    /// A page in which a protocol has its servers describe themselves.
    Description,
    /// Open only at an agent that declares no capabilities.
    #[default]
    Unlisted,
}

/// The tasks and conversations that a request names, each as a digest that is safe in a URL.
#[derive(Debug, Default, PartialEq)]
pub struct References {
    /// Those that the server minted, so that whoever may use one has been seen to get it.
    pub minted: Vec<String>,
    /// Those that a client may make up, and whatever else some server might take for an id.
    pub mentioned: Vec<String>,
    /// The one whose replica should get the request.
    pub follows: Option<String>,
    /// Why the request may touch more than these.
    pub unbounded: Option<Problem>,
}

impl Operation {
    /// Decides the endpoint from the path alone.
    pub fn route(&mut self, profile: &Profile, path: &RoutePath, spelled: &str) {
        let mut readings = profile.readings(path, spelled);
        self.endpoint = readings.next().map_or(Endpoint::Unlisted, Endpoint::Capability);
        self.other_readings = readings.collect();
    }

    /// Routes a GET of `page` to `endpoint`, which needs no capability. A subtree such as `/*`
    /// does not swallow the page, but a capability at that very path does.
    pub fn route_page(&mut self, request: Request<'_>, page: &str, endpoint: Endpoint) {
        if !matches!(*request.method, Method::GET | Method::HEAD)
            || !request.path.is_spelled(page)
            || self.capability(request.profile).is_some_and(|found| !found.is_subtree())
        {
            return;
        }
        match std::mem::replace(&mut self.endpoint, endpoint) {
            _ if request.target.path() == page => self.other_readings.clear(),
            Endpoint::Capability(subtree) => self.other_readings.push(subtree),
            _ => {}
        }
    }

    pub fn capability<'p>(&self, profile: &'p Profile) -> Option<&'p Capability> {
        match self.endpoint {
            Endpoint::Capability(index) => profile.listed().get(index),
            _ => None,
        }
    }

    /// Its capability, and then those of the other readings.
    pub fn capabilities<'p>(&self, profile: &'p Profile) -> impl Iterator<Item = &'p Capability> {
        let others = self.other_readings.iter().filter_map(|index| profile.listed().get(*index));
        self.capability(profile).into_iter().chain(others)
    }

    pub fn speaks(&self, profile: &Profile, protocol: Protocol) -> bool {
        self.capabilities(profile).any(|capability| capability.protocol == Some(protocol))
    }

    /// A read only if every reading is one.
    pub fn effect(&self, profile: &Profile) -> Effect {
        self.capabilities(profile).map(|capability| capability.effect).max().unwrap_or_default()
    }

    /// Whether a key that the profile declares applies to it.
    pub fn has_side_effect(&self, method: &Method) -> bool {
        self.tool.is_some() || !(self.is_inert || method.is_safe())
    }

    pub fn arguments_in(&self, body: &Bytes) -> Bytes {
        self.arguments.clone().map_or_else(|| body.clone(), |range| body.slice(range))
    }
}
