//! What an agent says of itself in A2A and MCP, and how that adds to its profile.

use std::time::Duration;

use tokio::time::timeout;

use super::{
    a2a::card,
    mcp::{self, Lister, client::Failure, tools::Tool},
    observed::Observed,
};
use crate::{
    config::Settings,
    protocol::{Profile, is_failure},
    transport::{AgentClient, SendError},
};

/// As long as the agent's own document is waited for.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Default, PartialEq)]
pub struct Discovered {
    card: LastGood<Option<Profile>>,
    tools: LastGood<Vec<Tool>>,
    mcp_path: Option<String>,
    largest_profile: usize,
}

/// The last good answer stands while newer ones are faulty.
#[derive(Clone, Default, PartialEq)]
struct LastGood<T> {
    last_good: T,
    fault: Option<Fault>,
}

#[derive(Clone, PartialEq)]
enum Fault {
    /// Nothing listens. That is for the health probe to report.
    Down(String),
    Unanswered(String),
    Unusable(String),
}

impl Discovered {
    /// An agent that was found to have no card is asked for one again only if `afresh`.
    pub async fn renew_card(&mut self, agent: &AgentClient, settings: &Settings, afresh: bool) {
        self.largest_profile = settings.limits.profile.as_u64().try_into().unwrap_or(usize::MAX);
        if afresh || self.card != LastGood::default() {
            let card = read_card(agent, self.largest_profile);
            self.card.renew(card, "the agent's A2A card cannot be used").await;
        }
    }

    pub async fn renew_tools(
        &mut self,
        agent: &AgentClient,
        settings: &Settings,
        lister: &mut Lister,
        observed: &Observed,
    ) {
        self.mcp_path.clone_from(&settings.agent.mcp_path);
        let used = observed.last_session();
        let Some(path) = self.mcp_path.as_ref().filter(|_| lister.is_due(used)) else { return };
        let last = self.tools.last_good.clone();
        let tools = async {
            let listed = lister.list(agent, path, used).await;
            let fault = |why: Failure| match why {
                Failure::Send(SendError::Connect(_)) => Fault::Down(why.to_string()),
                _ => Fault::Unusable(why.to_string()),
            };
            Ok(listed.map_err(fault)?.unwrap_or(last))
        };
        self.tools.renew(tools, "cannot list the tools at agent.mcp_path").await;
    }

    /// Why it is not known whether the agent has a card.
    pub fn doubt(&self) -> Option<&str> {
        match &self.card.fault {
            Some(Fault::Down(why) | Fault::Unanswered(why)) => Some(why),
            _ => None,
        }
    }

    /// Whether this alone says which paths the agent exposes.
    pub fn is_conclusive(&self) -> bool {
        self.card.last_good.is_some() || self.mcp_path.is_some()
    }

    /// `is_closed` says that a profile file lists the capabilities, so a card opens no other path.
    pub fn add_to(&self, profile: &mut Profile, is_closed: bool) {
        if let Some(found) = &self.card.last_good {
            card::add_to(profile, found, is_closed);
        }
        if let Some(path) = &self.mcp_path {
            mcp::tools::add_to(profile, path, &self.tools.last_good, self.largest_profile);
        }
    }
}

impl<T> LastGood<T> {
    async fn renew(&mut self, asking: impl Future<Output = Result<T, Fault>>, complaint: &str) {
        let silent = |_| Err(Fault::Unanswered("the agent does not answer".to_owned()));
        match timeout(TIMEOUT, asking).await.unwrap_or_else(silent) {
            Ok(last_good) => *self = Self { last_good, fault: None },
            Err(fault) if self.fault.as_ref() == Some(&fault) => {}
            Err(fault) => {
                if let Fault::Unanswered(error) | Fault::Unusable(error) = &fault {
                    tracing::warn!(error, "{complaint}");
                }
                self.fault = Some(fault);
            }
        }
    }
}

async fn read_card(agent: &AgentClient, largest: usize) -> Result<Option<Profile>, Fault> {
    for path in card::PATHS {
        let unanswered = |why: String| Fault::Unanswered(format!("GET {path}: {why}"));
        let page = agent.fetch(path).await.map_err(|error| match error {
            SendError::Connect(_) => Fault::Down(format!("GET {path}: {error}")),
            _ => unanswered(error.to_string()),
        })?;
        if is_failure(page.status()) {
            return Err(unanswered(format!("the answer is {}", page.status())));
        }
        if page.status().is_success() && card::is_meant_as_one(page.body()) {
            let profile = card::profile(page.body()).map_err(Fault::Unusable)?;
            if serde_json::to_vec(&profile).is_ok_and(|json| json.len() > largest) {
                return Err(Fault::Unusable(format!("it is over limits.profile, {largest} bytes")));
            }
            return Ok(Some(profile));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpSocket;

    use super::*;

    #[tokio::test]
    async fn an_agent_that_is_not_listening_is_down_and_not_at_fault() {
        let silent = TcpSocket::new_v4().unwrap();
        silent.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let mut settings = Settings::default();
        settings.agent.mcp_path = Some("/mcp".to_owned());
        let agent = AgentClient::new(silent.local_addr().unwrap().port(), &settings.limits);

        let (mut found, observed) = (Discovered::default(), Observed::default());
        found.renew_card(&agent, &settings, true).await;
        found.renew_tools(&agent, &settings, &mut Lister::default(), &observed).await;
        assert!(matches!(found.card.fault, Some(Fault::Down(_))));
        assert!(matches!(found.tools.fault, Some(Fault::Down(_))));
        assert!(found.doubt().unwrap().contains("cannot connect"));
    }
}
