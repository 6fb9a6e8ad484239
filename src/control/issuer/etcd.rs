//! Each agent's etcd user, which reads the whole registry and writes only its own records.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::bail;
use etcd_client::{Client, Error, Permission, UserAddOptions};
use rcgen::SubjectPublicKeyInfo;

use super::{
    IssuerArgs,
    accounts::{Admin, Keeper, user},
};
use crate::{
    config::{EtcdLogin, RegistrySettings},
    control::{secrets::SecretStore, services::Services, trust::Seed},
    identity::{Authority, grant::StoreGrant},
    protocol::AgentName,
    registry::{self, HEALTH, MARKS, PREFIX, STOPS},
};

/// etcd's name for its administrator, and for that user's role.
const ROOT: &str = "root";

/// Agents log in the way that the administrator does: by certificate, by password, or by both.
pub struct EtcdAccounts {
    /// None for an etcd that has no logins.
    pub keeper: Option<Arc<Keeper>>,
    roots: Option<String>,
    certificates: Option<Authority>,
    passwords: Option<Seed>,
}

impl EtcdAccounts {
    pub async fn start(
        args: &IssuerArgs,
        secrets: &SecretStore,
        services: &Services,
        seed: &Seed,
        console: &AgentName,
    ) -> anyhow::Result<Option<Self>> {
        if args.etcd.is_empty() {
            return Ok(None);
        }
        let login = admin_login(&args.etcd, args.etcd_secret.as_deref(), secrets, services).await?;
        let bundled = args.etcd_secret.is_none() && login.certificate.is_some();
        let authority = || Authority::from_pem(&services.roots, &services.ca_key);
        let mut accounts = Self {
            keeper: None,
            roots: login.roots.clone(),
            certificates: login.certificate.is_some().then(authority).transpose()?,
            passwords: login.user.is_some().then(|| seed.clone()),
        };
        if login.certificate.is_none() && login.user.is_none() {
            tracing::warn!("no login to etcd: any agent can write any record; give --etcd-secret");
            return Ok(Some(accounts));
        }
        accounts.keeper = Some(Keeper::start(EtcdAdmin {
            settings: RegistrySettings { etcd: args.etcd.clone(), ..RegistrySettings::default() },
            login,
            bundled,
            passwords: accounts.passwords.clone(),
            console: console.clone(),
            client: None,
        }));
        Ok(Some(accounts))
    }

    pub fn grant(
        &self,
        agent: &AgentName,
        key: &SubjectPublicKeyInfo,
        lifetime: Duration,
    ) -> anyhow::Result<StoreGrant> {
        let user = user(agent);
        let certificate = self.certificates.as_ref().map(|ca| ca.issue_login(&user, key, lifetime));
        Ok(StoreGrant {
            roots: self.roots.clone(),
            password: self.passwords.as_ref().map(|seed| password(seed, agent)),
            certificate: certificate.transpose()?,
            user,
        })
    }
}

/// The administrator's login, for a command that runs in a pod of `reach control`.
pub async fn etcd_login(
    client: kube::Client,
    namespace: &str,
    urls: &[String],
    secret: Option<&str>,
) -> anyhow::Result<EtcdLogin> {
    let services = Services::load_or_create(client.clone(), namespace).await?;
    admin_login(urls, secret, &SecretStore::new(client, namespace), &services).await
}

async fn admin_login(
    urls: &[String],
    secret: Option<&str>,
    secrets: &SecretStore,
    services: &Services,
) -> anyhow::Result<EtcdLogin> {
    Ok(match secret {
        Some(name) => external_login(secrets, name).await?,
        None if urls.first().is_some_and(|url| url.starts_with("https://")) => EtcdLogin {
            roots: Some(services.roots.clone()),
            certificate: Some(services.client_certificate(ROOT)?),
            user: None,
        },
        None => EtcdLogin::default(),
    })
}

async fn external_login(secrets: &SecretStore, name: &str) -> anyhow::Result<EtcdLogin> {
    let entries = secrets.entries(name).await?;
    let pair = |one: &str, other: &str| match (entries.get(one), entries.get(other)) {
        (Some(one), Some(other)) => Ok(Some((one.clone(), other.clone()))),
        (None, None) => Ok(None),
        _ => bail!("the Secret {name} has only one of {one} and {other}: give both"),
    };
    Ok(EtcdLogin {
        roots: entries.get("ca.crt").cloned(),
        certificate: pair("tls.crt", "tls.key")?,
        user: pair("username", "password")?,
    })
}

fn password(seed: &Seed, agent: &AgentName) -> String {
    seed.derive("etcd", agent)
}

struct EtcdAdmin {
    settings: RegistrySettings,
    login: EtcdLogin,
    /// Only in our own etcd is authentication turned on from here: in another, that would lock out
    /// its other clients.
    bundled: bool,
    passwords: Option<Seed>,
    /// Has no records, and so only reads.
    console: AgentName,
    /// Taken for each use and put back only after a success, so any fault leads to a new connection.
    client: Option<Client>,
}

impl EtcdAdmin {
    async fn client(&mut self) -> anyhow::Result<Client> {
        if let Some(client) = self.client.take() {
            return Ok(client);
        }
        let mut client = registry::connect(&self.settings, self.login.clone()).await?;
        if self.bundled {
            enable_auth(&mut client).await?;
        }
        Ok(client)
    }
}

impl Admin for EtcdAdmin {
    const STORE: &str = "etcd";

    async fn users(&mut self) -> anyhow::Result<HashSet<String>> {
        let mut client = self.client().await?;
        let users: HashSet<String> = client.user_list().await?.users().iter().cloned().collect();
        // An etcd that has lost its data is back with authentication off.
        if self.bundled && !users.contains(ROOT) {
            enable_auth(&mut client).await?;
        }
        self.client = Some(client);
        Ok(users)
    }

    async fn make(&mut self, agent: &AgentName) -> anyhow::Result<()> {
        let mut client = self.client().await?;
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
        self.client = Some(client);
        Ok(())
    }
}

async fn enable_auth(client: &mut Client) -> Result<(), Error> {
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
