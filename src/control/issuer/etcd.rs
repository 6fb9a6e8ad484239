//! Each agent's etcd user, which reads the whole registry and writes only its own records.

use std::{collections::HashSet, time::Duration};

use etcd_client::{Client, Error, Permission, UserAddOptions};
use rcgen::SubjectPublicKeyInfo;

use super::accounts::{Admin, user};
use crate::{
    config::{EtcdLogin, RegistrySettings},
    control::{moves::Place, services::Services, trust::Seed},
    identity::{Authority, grant::StoreGrant},
    protocol::AgentName,
    registry::{self, HEALTH, MARKS, PREFIX, STOPS},
};

/// etcd's name for its administrator, and for that user's role.
pub const ROOT: &str = "root";

/// Agents log in the way that the administrator does: by certificate, by password, or by both.
#[derive(Clone, PartialEq)]
pub struct EtcdAdmin {
    pub place: Place,
    pub login: EtcdLogin,
    /// Only in our own etcd is authentication turned on from here: in another, that would lock out
    /// its other clients.
    pub bundled: bool,
    pub passwords: Option<Seed>,
    /// Has no records, and so only reads.
    pub console: AgentName,
}

impl EtcdAdmin {
    pub fn grant(
        &self,
        agent: &AgentName,
        key: &SubjectPublicKeyInfo,
        lifetime: Duration,
        services: &Services,
    ) -> anyhow::Result<StoreGrant> {
        let user = user(agent);
        let issue = || {
            let authority = Authority::from_pem(&services.roots, &services.ca_key)?;
            authority.issue_login(&user, key, lifetime)
        };
        Ok(StoreGrant {
            roots: self.login.roots.clone(),
            password: self.passwords.as_ref().map(|seed| password(seed, agent)),
            certificate: self.login.certificate.is_some().then(issue).transpose()?,
            user,
            sentinel: None,
            moved: None,
        })
    }

    pub async fn connect(&self) -> anyhow::Result<Client> {
        let settings = RegistrySettings::default().at(&self.place.address);
        let mut client = registry::connect(&settings, self.login.clone()).await?;
        if self.bundled {
            enable_auth(&mut client).await?;
        }
        Ok(client)
    }

    async fn client(&self, kept: &mut Option<Client>) -> anyhow::Result<Client> {
        match kept.take() {
            Some(client) => Ok(client),
            None => self.connect().await,
        }
    }
}

fn password(seed: &Seed, agent: &AgentName) -> String {
    seed.derive("etcd", agent)
}

impl Admin for EtcdAdmin {
    const STORE: &str = "etcd";
    /// Taken for each use and put back only after a success, so any fault leads to a new connection.
    type Connection = Option<Client>;

    fn keeps_accounts(&self) -> bool {
        self.login.certificate.is_some() || self.login.user.is_some()
    }

    async fn users(&self, kept: &mut Option<Client>) -> anyhow::Result<HashSet<String>> {
        let mut client = self.client(kept).await?;
        let users: HashSet<String> = client.user_list().await?.users().iter().cloned().collect();
        // An etcd that has lost its data, and has no gate, is back with authentication off.
        if self.bundled && !users.contains(ROOT) {
            enable_auth(&mut client).await?;
        }
        *kept = Some(client);
        Ok(users)
    }

    async fn make(&self, kept: &mut Option<Client>, agent: &AgentName) -> anyhow::Result<()> {
        let mut client = self.client(kept).await?;
        let name = user(agent);
        is_new(client.role_add(&name).await)?;
        // The last slash keeps `plan` out of the records of `plan-b`.
        let own = (*agent != self.console).then(|| {
            [
                Permission::write(format!("{PREFIX}{agent}/")),
                Permission::write(format!("{HEALTH}{agent}/")),
                Permission::read_write(format!("{MARKS}{agent}/")),
                Permission::read(STOPS),
                Permission::write(format!("{STOPS}{agent}/")),
            ]
        });
        for access in
            [PREFIX, HEALTH].map(Permission::read).into_iter().chain(own.into_iter().flatten())
        {
            client.role_grant_permission(&name, access.with_prefix()).await?;
        }
        match self.passwords.as_ref().map(|seed| password(seed, agent)) {
            Some(password) => {
                if !is_new(client.user_add(&name, &password, None).await)? {
                    client.user_change_password(&name, password).await?;
                }
            }
            None => add_certificate_user(&mut client, &name).await?,
        }
        client.user_grant_role(&name, &name).await?;
        *kept = Some(client);
        Ok(())
    }
}

pub async fn enable_auth(client: &mut Client) -> Result<(), Error> {
    is_new(client.role_add(ROOT).await)?;
    add_certificate_user(client, ROOT).await?;
    client.user_grant_role(ROOT, ROOT).await?;
    client.auth_enable().await.map(drop)
}

async fn add_certificate_user(client: &mut Client, name: &str) -> Result<(), Error> {
    is_new(client.user_add(name, "", Some(UserAddOptions::new().with_no_pwd())).await).map(drop)
}

/// False if the user or role was there already, as it is when another replica came first.
fn is_new<T>(added: Result<T, Error>) -> Result<bool, Error> {
    match added {
        Err(Error::GRpcStatus(status)) if status.message().ends_with("already exists") => Ok(false),
        other => other.map(|_| true),
    }
}
