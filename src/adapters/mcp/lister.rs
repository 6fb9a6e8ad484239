//! Lists a server's tools for the catalogue, again and again, without getting in its callers' way.
//! Some servers never forget a session, so one is kept for all listings. Some have room for only
//! one, so a lost one is not replaced at a caller's expense.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    client::{Client, Failure},
    tools::Tool,
};
use crate::transport::AgentClient;

/// A caller's session that has been unused for this long is taken to be over.
const QUIET: Duration = Duration::from_secs(600);

/// The first and the longest pause between sessions that give no list.
const PAUSES: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));

/// For one process of the agent.
#[derive(Default)]
pub struct Lister {
    /// With the time at which it was opened.
    session: Option<(Client, Instant)>,
    /// The server has been seen to keep this one's session beside a caller's.
    has_room: bool,
    /// A caller's session may have taken the place of the last one.
    was_pushed_out: bool,
    not_before: Option<Instant>,
    pause: Duration,
}

impl Lister {
    /// Whether to list now. `used` is when a caller last used a session.
    pub fn is_due(&self, used: Option<Instant>) -> bool {
        let gives_way = self.was_pushed_out && used.is_some_and(|used| used.elapsed() < QUIET);
        self.session.is_some() || (!gives_way && self.not_before <= Some(Instant::now()))
    }

    /// `None` if the session has been lost, and this is no time for another.
    pub async fn list(
        &mut self,
        agent: &AgentClient,
        path: &str,
        used: Option<Instant>,
    ) -> Result<Option<Vec<Tool>>, Failure> {
        if let Some((_, opened)) = self.session {
            match self.list_in_session(used).await {
                Err(_) if self.session.is_none() => {
                    self.was_pushed_out = !self.has_room && used > Some(opened);
                }
                listed => return listed,
            }
        }
        if !self.is_due(used) {
            return Ok(None);
        }
        let opened = Client::open(agent, path, Default::default()).await;
        if !matches!(opened, Err(Failure::Send(_))) {
            self.not_before = Some(Instant::now() + self.pause);
            self.pause = (self.pause * 2).clamp(PAUSES.0, PAUSES.1);
        }
        self.session = Some((opened?, Instant::now()));
        self.list_in_session(used).await
    }

    async fn list_in_session(
        &mut self,
        used: Option<Instant>,
    ) -> Result<Option<Vec<Tool>>, Failure> {
        let Some((client, opened)) = &mut self.session else { return Ok(None) };
        let listed = client.list_tools().await;
        if listed.is_ok() {
            self.has_room |= used > Some(*opened);
            self.pause = Duration::ZERO;
        } else if let Err(Failure::Rpc(_) | Failure::Refused(_)) = listed
            && let Some((client, _)) = self.session.take()
        {
            client.close().await;
        }
        listed.map(Some)
    }
}
