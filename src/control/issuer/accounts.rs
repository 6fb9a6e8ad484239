//! Keeps an account in a store for each agent that has a live sidecar.
//!
//! A store may lose its accounts at any time: Redis does on each restart. So they are compared with
//! what is wanted again and again, and sidecars keep the logins that they have.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

use crate::{identity::grant::HOLD, protocol::AgentName};

/// How soon lost accounts are back. A look is one small request.
const INTERVAL: Duration = Duration::from_secs(1);

/// Time for one exchange with the store, in which etcd may have to hash a password.
const EXCHANGE: Duration = Duration::from_secs(10);

/// A grant waits this long for its account, so that the sidecar's first login usually works.
const FIRST_LOGIN: Duration = Duration::from_secs(3);

/// A live sidecar shows itself to one replica or another once in each [`HOLD`].
const FORGOTTEN_AFTER: Duration = HOLD.saturating_mul(4);

/// Accounts of agents with no live sidecar that one pass sets right, so that the others do not wait.
const IDLE_IN_A_PASS: usize = 16;

pub const USER_PREFIX: &str = "agent-reach:";

/// The account's name, in either store.
pub fn user(agent: &AgentName) -> String {
    format!("{USER_PREFIX}{agent}")
}

pub fn agent_of(user: &str) -> Option<AgentName> {
    user.strip_prefix(USER_PREFIX)?.parse().ok()
}

/// An administrator's view of a store. Two are equal if they would make the same accounts in it.
pub trait Admin: Clone + PartialEq + Send + Sync + 'static {
    const STORE: &str;
    /// What is kept from one request to the next.
    type Connection: Default + Send;

    /// If not, [`Self::users`] only shows whether the store can be used.
    fn keeps_accounts(&self) -> bool;

    /// The accounts that exist. Each pass begins with this.
    fn users(
        &self,
        kept: &mut Self::Connection,
    ) -> impl Future<Output = anyhow::Result<HashSet<String>>> + Send;

    /// Makes the agent's account, or sets it right if it exists.
    fn make(
        &self,
        kept: &mut Self::Connection,
        agent: &AgentName,
    ) -> impl Future<Output = anyhow::Result<()>> + Send;
}

pub struct Keeper<A> {
    admin: watch::Sender<A>,
    /// When each agent's sidecars last showed themselves.
    wanted: Mutex<HashMap<AgentName, Instant>>,
    news: Notify,
    progress: watch::Sender<Progress>,
}

#[derive(Default)]
struct Progress {
    /// Accounts that this process has set. One that merely exists may be half made, or have the
    /// password of an earlier installation.
    made: HashSet<AgentName>,
    failure: Option<String>,
}

/// What the passes of one [`Admin`] share.
struct Passes<A: Admin> {
    admin: A,
    connection: A::Connection,
    /// Accounts that still have an earlier admin's passwords. `None` until they have been listed.
    outdated: Option<Vec<AgentName>>,
}

impl<A: Admin> Keeper<A> {
    pub fn start(admin: A) -> Arc<Self> {
        let (admin, progress) = (watch::Sender::new(admin), watch::Sender::default());
        let keeper =
            Arc::new(Self { admin, wanted: Mutex::default(), news: Notify::new(), progress });
        tokio::spawn(keeper.clone().run());
        keeper
    }

    /// After a change of store, of login or of the agents' passwords, every account is set anew.
    pub fn follow(&self, admin: &A) {
        if *self.admin.borrow() != *admin {
            self.progress.send_modify(|progress| progress.made.clear());
            self.admin.send_replace(admin.clone());
        }
    }

    pub fn works(&self) -> bool {
        self.progress.borrow().failure.is_none()
    }

    pub fn want(&self, agent: &AgentName) {
        if self.wanted.lock().insert(agent.clone(), Instant::now()).is_none() {
            self.news.notify_one();
        }
    }

    /// Waits briefly for a wanted account, and not at all while the store is away.
    pub async fn made(&self, agent: &AgentName) {
        let settled =
            |progress: &Progress| progress.made.contains(agent) || progress.failure.is_some();
        if self.admin.borrow().keeps_accounts() {
            let _ = timeout(FIRST_LOGIN, self.progress.subscribe().wait_for(settled)).await;
        }
    }

    async fn run(self: Arc<Self>) {
        let mut admins = self.admin.subscribe();
        let mut outdated = Some(Vec::new());
        loop {
            let admin = admins.borrow_and_update().clone();
            let connection = A::Connection::default();
            self.progress.send_modify(|progress| progress.made.clear());
            tokio::select! {
                biased;
                _ = admins.changed() => {}
                () = self.keep(Passes { admin, connection, outdated: outdated.take() }) => {}
            }
        }
    }

    async fn keep(&self, mut passes: Passes<A>) {
        loop {
            let failure = self.pass(&mut passes).await.err().map(|error| format!("{error:#}"));
            if failure != self.progress.borrow().failure {
                match &failure {
                    Some(error) => tracing::warn!(store = A::STORE, error, "cannot keep accounts"),
                    None => tracing::info!(store = A::STORE, "accounts are in order"),
                }
                self.progress.send_modify(|progress| progress.failure = failure);
            }
            let _ = timeout(INTERVAL, self.news.notified()).await;
        }
    }

    async fn pass(&self, passes: &mut Passes<A>) -> anyhow::Result<()> {
        let Passes { admin, connection, outdated } = passes;
        let wanted: HashSet<AgentName> = {
            let mut wanted = self.wanted.lock();
            wanted.retain(|_, seen| seen.elapsed() < FORGOTTEN_AFTER);
            wanted.keys().cloned().collect()
        };
        let users = timeout(EXCHANGE, admin.users(connection)).await.context("no answer")??;
        if !admin.keeps_accounts() {
            return Ok(());
        }
        let outdated = outdated.get_or_insert_with(|| {
            let all = users.iter().filter_map(|user| agent_of(user));
            all.filter(|agent| !wanted.contains(agent)).collect()
        });
        self.progress.send_modify(|progress| {
            progress.made.retain(|agent| wanted.contains(agent) && users.contains(&user(agent)));
        });
        let missing = &wanted - &self.progress.borrow().made;
        let idle = outdated.len().saturating_sub(IDLE_IN_A_PASS);
        for agent in missing.into_iter().chain(outdated[idle..].to_vec()) {
            let made = timeout(EXCHANGE, admin.make(connection, &agent)).await;
            let made = made.context("no answer").flatten();
            made.with_context(|| format!("cannot make the account of {agent}"))?;
            self.progress.send_modify(|progress| progress.made.extend([agent]));
        }
        outdated.truncate(idle);
        Ok(())
    }
}
