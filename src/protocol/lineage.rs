//! A call's position in its chain, and `Agent-Reach-Lineage`, in which a sidecar tells the next one.
//! Nothing here is proven, so it serves limits and diagnosis and grants nothing.

use std::{fmt, sync::Arc};

use http::HeaderValue;

use super::{
    AgentName, Code, Problem,
    ids::{ascii, random},
};

/// How many of a chain's latest callers are carried along, to show a loop.
const CALLERS: usize = 16;

/// Holds that many of the longest names.
const LONGEST: usize = 6 << 10;

/// One arrival of a call at a sidecar. `Display` gives 16 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId(pub u64);

/// Where a call that has a parent comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lineage {
    pub depth: u16,
    /// The chain's first call.
    pub chain: CallId,
    pub parent: CallId,
    /// The latest callers before its own, oldest first.
    pub callers: Vec<AgentName>,
}

/// A call that has arrived.
#[derive(Clone, Debug)]
pub struct Position {
    pub id: CallId,
    pub caller: AgentName,
    /// `None` for a call with no parent.
    pub lineage: Option<Arc<Lineage>>,
}

impl Position {
    pub fn read(caller: AgentName, header: Option<&HeaderValue>) -> Result<Self, Problem> {
        let lineage = header.map(Lineage::read).transpose()?.map(Arc::new);
        Ok(Self { id: CallId(u64::from_ne_bytes(random())), caller, lineage })
    }

    pub fn depth(&self) -> u16 {
        self.lineage.as_ref().map_or(1, |lineage| lineage.depth)
    }

    pub fn chain(&self) -> CallId {
        self.lineage.as_ref().map_or(self.id, |lineage| lineage.chain)
    }

    /// The lineage of a call that is made while this one is served.
    pub fn child(&self) -> Lineage {
        let callers: Vec<_> = self.callers().collect();
        Lineage {
            depth: self.depth().saturating_add(1),
            chain: self.chain(),
            parent: self.id,
            callers: callers[callers.len().saturating_sub(CALLERS)..]
                .iter()
                .map(|&name| name.clone())
                .collect(),
        }
    }

    fn callers(&self) -> impl Iterator<Item = &AgentName> {
        self.lineage.iter().flat_map(|lineage| &lineage.callers).chain([&self.caller])
    }

    /// The way by which the call came to `me`, in words.
    pub fn route_to(&self, me: &AgentName) -> String {
        describe_route(self.callers().chain([me]))
    }
}

/// The last loop among `agents`, or else all of them.
pub fn describe_route<'n>(agents: impl Iterator<Item = &'n AgentName>) -> String {
    let names: Vec<_> = agents.map(AgentName::as_str).collect();
    let closes = |end: usize| Some(names[..end].iter().rposition(|it| *it == names[end])?..=end);
    match (0..names.len()).rev().find_map(closes) {
        Some(round) => format!("it loops through {}", names[round].join(" -> ")),
        None => format!("it came through {}", names.join(" -> ")),
    }
}

impl Lineage {
    /// `<depth> <chain> <parent> <callers>`, with `-` for no caller.
    pub fn header(&self) -> HeaderValue {
        let Self { depth, chain, parent, .. } = self;
        let callers = Vec::from_iter(self.callers.iter().map(AgentName::as_str)).join(",");
        let callers = if callers.is_empty() { "-" } else { &callers };
        ascii(format!("{depth} {chain} {parent} {callers}").as_bytes())
    }

    /// Further fields are skipped, so that a later release can add some.
    pub fn read(header: &HeaderValue) -> Result<Self, Problem> {
        let parse = || {
            let mut fields = header.to_str().ok().filter(|text| text.len() <= LONGEST)?.split(' ');
            let depth = fields.next()?.parse().ok().filter(|depth| *depth > 1)?;
            let mut id = || u64::from_str_radix(fields.next()?, 16).ok().map(CallId);
            let (chain, parent) = (id()?, id()?);
            let callers = match fields.next()? {
                "-" => Some(Vec::new()),
                list => list.splitn(CALLERS, ',').map(|name| name.parse().ok()).collect(),
            };
            Some(Self { depth, chain, parent, callers: callers? })
        };
        parse().ok_or_else(|| {
            let detail = "Agent-Reach-Lineage is malformed: send the call through a sidecar";
            Problem::refusal(Code::BadRequest, detail)
        })
    }
}

impl fmt::Display for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(callers: &[&str]) -> Position {
        let arrive = |parent: Option<Position>, caller: &&str| {
            let header = parent.map(|parent| parent.child().header());
            Position::read(caller.parse().unwrap(), header.as_ref()).ok()
        };
        callers.iter().fold(None, arrive).unwrap()
    }

    #[test]
    fn a_long_chain_keeps_its_depth_and_shows_its_loop() {
        let last = after(&[&["n/you"][..], &["n/a", "n/b"].repeat(50)].concat());
        assert_eq!(last.depth(), 101);
        assert_eq!(last.route_to(&"n/a".parse().unwrap()), "it loops through n/a -> n/b -> n/a");
        assert_eq!(last.route_to(&"n/c".parse().unwrap()), "it loops through n/b -> n/a -> n/b");
        let straight = after(&["n/you", "n/a"]).route_to(&"n/b".parse().unwrap());
        assert_eq!(straight, "it came through n/you -> n/a -> n/b");
    }

    #[test]
    fn only_a_sound_header_is_read() {
        let read = |text: &str| Lineage::read(&text.parse().unwrap());
        assert!(read("2 1 1 -").is_ok() && read("2 1 1 n/a,n/b more").is_ok());
        let many = format!("2 1 1 {}n/a", "n/a,".repeat(CALLERS));
        for bad in ["", "1 1 1 -", "65536 1 1 -", "2 x 1 -", "2 1 1 n", "2 1 1", &many] {
            assert!(read(bad).is_err(), "{bad}");
        }
    }
}
