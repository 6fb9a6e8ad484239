//! Each agent's Redis user, which reaches only the keys under its own prefix.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Context, ensure};

use super::{
    IssuerArgs,
    accounts::{Admin, Keeper, user},
};
use crate::{
    config::{RedisLogin, SentinelSettings, StoreSettings},
    control::{secrets::SecretStore, services::Services, trust::Seed},
    identity::grant::StoreGrant,
    protocol::AgentName,
    store::{self, Rights},
};

/// The user that `requirepass` sets the password of.
const DEFAULT_USER: &str = "default";

pub struct RedisAccounts {
    /// None when all agents share the administrator's login.
    pub keeper: Option<Arc<Keeper>>,
    admin: RedisAdmin,
}

impl RedisAccounts {
    pub async fn start(
        args: &IssuerArgs,
        secrets: &SecretStore,
        services: &Services,
        seed: &Seed,
        console: &AgentName,
    ) -> anyhow::Result<Option<Self>> {
        let Some(first) = args.redis.as_ref().or(args.redis_sentinel.first()) else {
            return Ok(None);
        };
        ensure!(
            !args.redis.iter().chain(&args.redis_sentinel).any(|url| url.contains('@')),
            "a Redis URL holds a login, which every pod would be given: move it to --redis-secret"
        );
        let login = match &args.redis_secret {
            Some(name) => external_login(secrets, name).await?,
            None if first.starts_with("rediss://") => RedisLogin {
                user: DEFAULT_USER.to_owned(),
                password: services.redis_password.clone(),
                roots: Some(services.roots.clone()),
            },
            None => {
                tracing::warn!(
                    "no login to Redis: any agent can read any key; give --redis-secret"
                );
                return Ok(None);
            }
        };
        let sentinel = SentinelSettings {
            urls: args.redis_sentinel.clone(),
            name: args.redis_sentinel_name.clone(),
            ..SentinelSettings::default()
        };
        let settings = StoreSettings { redis: args.redis.clone(), sentinel, ..Default::default() };
        let admin = RedisAdmin { settings, login, seed: seed.clone(), console: console.clone() };
        let keeper = (!args.redis_shared_login).then(|| Keeper::start(admin.clone()));
        Ok(Some(Self { keeper, admin }))
    }

    pub fn grant(&self, agent: &AgentName) -> StoreGrant {
        let RedisLogin { user, password, roots } = match self.keeper {
            Some(_) => self.admin.login_of(agent),
            None => self.admin.login.clone(),
        };
        StoreGrant { roots, user, password: Some(password), certificate: None }
    }
}

async fn external_login(secrets: &SecretStore, name: &str) -> anyhow::Result<RedisLogin> {
    let mut entries = secrets.entries(name).await?;
    let password = entries.remove("password");
    Ok(RedisLogin {
        user: entries.remove("username").unwrap_or_else(|| DEFAULT_USER.to_owned()),
        password: password
            .with_context(|| format!("the Secret {name} has no password: add one"))?,
        roots: entries.remove("ca.crt"),
    })
}

#[derive(Clone)]
struct RedisAdmin {
    settings: StoreSettings,
    login: RedisLogin,
    seed: Seed,
    console: AgentName,
}

impl RedisAdmin {
    fn login_of(&self, agent: &AgentName) -> RedisLogin {
        let password = self.seed.derive("redis", agent);
        RedisLogin { user: user(agent), password, roots: self.login.roots.clone() }
    }
}

impl Admin for RedisAdmin {
    const STORE: &str = "Redis";

    async fn users(&mut self) -> anyhow::Result<HashSet<String>> {
        store::users(&self.settings, Some(self.login.clone())).await
    }

    async fn make(&mut self, agent: &AgentName) -> anyhow::Result<()> {
        let rights = if *agent == self.console { Rights::Observer } else { Rights::Agent(agent) };
        store::grant(&self.settings, Some(self.login.clone()), rights, &self.login_of(agent)).await
    }
}
