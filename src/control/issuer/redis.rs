//! Each agent's Redis user, which reaches only the keys under its own prefix.

use std::collections::HashSet;

use super::accounts::{Admin, user};
use crate::{
    config::{RedisLogin, StoreSettings},
    control::{moves::Place, trust::Seed},
    identity::grant::StoreGrant,
    protocol::AgentName,
    store::{self, Keyspace, Rights},
};

#[derive(Clone, PartialEq)]
pub struct RedisAdmin {
    pub place: Place,
    pub login: RedisLogin,
    /// A user has a password from each, and is given the one from the first.
    pub seeds: Vec<Seed>,
    /// A move has shut the agents out.
    pub closed: bool,
    pub console: AgentName,
}

impl RedisAdmin {
    pub fn grant(&self, agent: &AgentName) -> StoreGrant {
        let RedisLogin { user: admin, password, roots, sentinel, .. } = self.login.clone();
        let (user, password) = match self.place.shared_login {
            true => (admin, Some(password)),
            false => (user(agent), self.passwords(agent).next()),
        };
        StoreGrant { roots, user, password, sentinel, certificate: None, moved: None }
    }

    pub async fn keyspace(&self) -> anyhow::Result<Keyspace> {
        Keyspace::open(&self.settings(), self.login.clone()).await
    }

    fn passwords(&self, agent: &AgentName) -> impl Iterator<Item = String> {
        self.seeds.iter().map(|seed| seed.derive("redis", agent))
    }

    fn settings(&self) -> StoreSettings {
        StoreSettings::default().at(&self.place.address)
    }
}

impl Admin for RedisAdmin {
    const STORE: &str = "Redis";
    type Connection = ();

    fn keeps_accounts(&self) -> bool {
        !self.place.shared_login && !self.closed
    }

    async fn users(&self, (): &mut ()) -> anyhow::Result<HashSet<String>> {
        match self.place.shared_login {
            true => self.keyspace().await.map(|_| HashSet::new()),
            false => store::users(&self.settings(), Some(self.login.clone())).await,
        }
    }

    async fn make(&self, (): &mut (), agent: &AgentName) -> anyhow::Result<()> {
        let rights = if *agent == self.console { Rights::Observer } else { Rights::Agent(agent) };
        let (admin, passwords) = (Some(self.login.clone()), Vec::from_iter(self.passwords(agent)));
        store::grant(&self.settings(), admin, rights, &user(agent), &passwords).await
    }
}
