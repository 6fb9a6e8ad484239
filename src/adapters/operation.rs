//! What a request turned out to be. It is worked out once, and the later steps read nothing else,
//! so no two of them can disagree. There is no I/O here, nor in any adapter's `classify.rs`.

use std::{borrow::Cow, ops::Range};

use bytes::Bytes;
use http::{HeaderMap, Method, uri::PathAndQuery};
use serde_json::value::RawValue;

use crate::protocol::{
    Capability, Code, Effect, MessageId, Problem, Profile, Protocol, RoutePath, excerpt,
};

/// In bytes, which is MCP's own limit.
pub const LONGEST_TOOL_NAME: usize = 128;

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

    /// Whether a request that it recognised has turned out to be none of this protocol's.
    fn disowns(&self, _read: &Operation) -> bool {
        false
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
    /// The protocol that the agent has been found to speak here, of which its profile says nothing.
    pub found: Option<Protocol>,
    /// It changes nothing, though other messages to its endpoint may. This is for policy alone.
    pub only_reads: bool,
    /// The answer lists tools.
    pub lists_tools: bool,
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
    Task,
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
    /// The one whose replica should get the request. In an answer, one that has only a replica.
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

    /// Routes a call of the tool `name` at an endpoint of tools. One that is not listed stays
    /// with the endpoint, unless a lax server might take it for something that policy knows.
    pub fn route_tool(&mut self, profile: &Profile, name: &str) -> Result<(), Problem> {
        let refuse = |why: String| {
            let detail = format!("the agent lists no tool {}: {why}", excerpt(name));
            Problem::refusal(Code::CapabilityNotFound, detail)
        };
        let is_endpoint = |index: &usize| profile.listed()[*index].protocol == Some(Protocol::Mcp);
        let routed = match self.endpoint {
            Endpoint::Capability(index) => Some(index).filter(is_endpoint),
            _ => None,
        };
        let unlisted = || {
            if !is_tool_name(name) {
                return Err(refuse(format!("a name is 1 to {LONGEST_TOOL_NAME} bytes of text")));
            }
            match profile.listed().iter().find(|listed| look_alike(&listed.name, name)) {
                Some(tool) if tool.is_tool() => Err(refuse(format!("write {:?}", tool.name))),
                Some(other) => Err(refuse(format!(
                    "if the capability {} is that tool, give it protocol: mcp-tool in the profile",
                    other.name
                ))),
                None => (routed.or_else(|| (0..profile.listed().len()).find(is_endpoint)))
                    .ok_or_else(|| refuse("see GET /v1/agents".to_owned())),
            }
        };
        let called = profile.tool_index(name).map_or_else(unlisted, Ok)?;
        // A tool stands in for its own endpoint only. Another endpoint's rules still apply.
        let path = |index: usize| profile.listed()[index].call_path();
        let is_own =
            |at: usize| profile.listed()[called].path.is_none() || path(at) == path(called);
        self.other_readings.extend(routed.filter(|at| !is_own(*at)));
        self.endpoint = Endpoint::Capability(called);
        self.tool = Some(name.to_owned());
        Ok(())
    }

    /// Whether it leads to a path that the agent keeps closed.
    pub fn is_refused(&self, profile: &Profile) -> bool {
        self.endpoint == Endpoint::Unlisted && profile.capabilities.is_some()
    }

    /// Its capability as policy sees it, where the message says more than the endpoint does.
    pub fn for_policy<'p>(&self, profile: &'p Profile) -> Option<Cow<'p, Capability>> {
        let listed = self.capability(profile)?;
        Some(match self.unlisted_tool(profile) {
            Some(name) => Cow::Owned(Capability {
                name: name.to_owned(),
                effect: Effect::Write,
                ..listed.clone()
            }),
            None if self.only_reads => {
                Cow::Owned(Capability { effect: Effect::Read, ..listed.clone() })
            }
            None => Cow::Borrowed(listed),
        })
    }

    pub fn unlisted_tool(&self, profile: &Profile) -> Option<&str> {
        self.tool.as_deref().filter(|_| !self.capability(profile).is_some_and(Capability::is_tool))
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

    /// Whether it takes a slot. A handshake or a cancellation must never wait behind work.
    pub fn is_work(&self) -> bool {
        !self.is_inert && matches!(self.endpoint, Endpoint::Capability(_) | Endpoint::Unlisted)
    }

    pub fn speaks(&self, profile: &Profile, protocol: Protocol) -> bool {
        self.found == Some(protocol)
            || self.capabilities(profile).any(|capability| capability.protocol == Some(protocol))
    }

    /// A read only if every reading is one.
    pub fn effect(&self, profile: &Profile) -> Effect {
        let listed = self.capabilities(profile).map(|capability| capability.effect).max();
        listed.filter(|_| self.unlisted_tool(profile).is_none()).unwrap_or_default()
    }

    /// Whether a key that the profile declares applies to it.
    pub fn has_side_effect(&self, method: &Method) -> bool {
        self.tool.is_some() || !(self.is_inert || method.is_safe())
    }

    pub fn arguments_in(&self, body: &Bytes) -> Bytes {
        self.arguments.clone().map_or_else(|| body.clone(), |range| body.slice(range))
    }
}

pub fn is_tool_name(name: &str) -> bool {
    (1..=LONGEST_TOOL_NAME).contains(&name.len()) && !name.contains(char::is_control)
}

/// Whether two names differ only in letter case, and in what stands between their words.
fn look_alike(one: &str, other: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        let lower = name.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase);
        lower.filter(|letter| letter.is_alphanumeric())
    }
    letters(one).eq(letters(other))
}
