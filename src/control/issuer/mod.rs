//! Turns a pod's ServiceAccount token into a certificate, the roots, the signing keys and logins to
//! the stores. Replicas share nothing but one Secret.

mod accounts;
mod args;
mod etcd;
mod redis;
mod token;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
pub use args::IssuerArgs;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use rcgen::SubjectPublicKeyInfo;
use serde::de::DeserializeOwned;
pub use token::AUDIENCE;
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

pub use self::etcd::etcd_login;
use self::{etcd::EtcdAccounts, redis::RedisAccounts};
use super::{
    secrets::SecretStore,
    services::Services,
    trust::{Ca, Seed, Trust},
};
use crate::{
    identity::grant::{CHANGES_PATH, Grant, GrantRequest, GrantStatus, HOLD, IDENTITY_PATH},
    protocol::{AgentName, Code, Problem, unix_seconds},
};

/// How often a replica reads the Secret. However many sidecars wait, that is all the API server sees.
const POLL: Duration = Duration::from_secs(1);

/// A rotation makes every sidecar ask at once; the API server sees only this many at a time.
const API_CALLS: usize = 16;

/// Below the time that a sidecar waits for an answer.
const API_TIME: Duration = Duration::from_secs(10);

/// The ServiceAccount, in the mesh's own namespace, that may read the stores and do nothing else.
pub const CONSOLE: &str = "agent-reach-console";

pub struct Issuer {
    console: AgentName,
    client: kube::Client,
    secrets: SecretStore,
    trust_domain: String,
    lifetime: Duration,
    seed: Seed,
    /// The newest revision of the Secret that this replica has seen.
    revision: watch::Sender<u64>,
    api_calls: Semaphore,
    etcd: Option<EtcdAccounts>,
    redis: Option<RedisAccounts>,
    /// Ends the requests that wait for changes, so that no sidecar takes an upgrade for a fault.
    stop: CancellationToken,
}

impl Issuer {
    /// Makes the CA and signing key on first start. Never waits for etcd or Redis.
    pub async fn start(
        args: IssuerArgs,
        client: kube::Client,
        namespace: &str,
        services: &Services,
        stop: CancellationToken,
    ) -> anyhow::Result<Arc<Self>> {
        let secrets = SecretStore::new(client.clone(), namespace);
        let ca = async || match &args.ca_secret {
            Some(name) => secrets.users_ca(name, &args.trust_domain).await,
            None => Ca::generate(),
        };
        let trust = secrets.open(ca).await?.trust;
        if args.ca_secret.is_some() && ca().await.ok().as_ref() != Some(trust.authority.newest()) {
            tracing::warn!(
                "--ca-secret does not hold the CA in use: `reach rotate root` moves to it"
            );
        }
        let console = AgentName::new(namespace, CONSOLE).map_err(anyhow::Error::msg)?;
        let issuer = Arc::new(Self {
            etcd: EtcdAccounts::start(&args, &secrets, services, &trust.seed, &console).await?,
            redis: RedisAccounts::start(&args, &secrets, services, &trust.seed, &console).await?,
            console,
            client,
            secrets,
            trust_domain: args.trust_domain,
            lifetime: args.certificate_lifetime,
            seed: trust.seed,
            revision: watch::Sender::new(trust.revision),
            api_calls: Semaphore::new(API_CALLS),
            stop,
        });
        tokio::spawn(issuer.clone().follow_secret());
        Ok(issuer)
    }

    pub async fn handle(&self, request: Request<Bytes>) -> Response<Bytes> {
        let answer = match (request.method(), request.uri().path()) {
            (&Method::POST, IDENTITY_PATH) => self.identity(&request).await,
            (&Method::POST, CHANGES_PATH) => self.changes(&request).await,
            _ => Err(Problem::refusal(
                Code::NotFound,
                format!("the issuer serves POST {IDENTITY_PATH} and POST {CHANGES_PATH}"),
            )),
        };
        answer.unwrap_or_else(|problem| {
            tracing::warn!(code = problem.code.as_str(), detail = problem.detail, "issuer refused");
            problem.into_response()
        })
    }

    async fn identity(&self, request: &Request<Bytes>) -> Result<Response<Bytes>, Problem> {
        let token = token::bearer(request.headers())?;
        let GrantRequest { public_key } = json(request)?;
        let key = SubjectPublicKeyInfo::from_pem(&public_key).map_err(|_| {
            Problem::refusal(Code::BadRequest, "public_key must be PEM text with BEGIN PUBLIC KEY")
        })?;
        let ask = async {
            let _turn = self.api_calls.acquire().await;
            let agent = token::review(&self.client, token).await?;
            // Never a cached copy: a rotation counts on each new grant having its latest step.
            Ok::<_, Problem>((agent, self.secrets.read().await.map_err(unavailable)?.trust))
        };
        let asked = timeout(API_TIME, ask).await.context("the API server is too slow");
        let (agent, trust) = asked.map_err(unavailable)??;
        self.saw(trust.revision);
        let grant = self.grant(&agent, &key, &trust).await.map_err(unavailable)?;
        tracing::info!(%agent, revision = trust.revision, "issued a certificate");

        let body = serde_json::to_vec(&grant).map_err(|error| unavailable(error.into()))?;
        let mut response = Response::new(body.into());
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Ok(response)
    }

    async fn grant(
        &self,
        agent: &AgentName,
        key: &SubjectPublicKeyInfo,
        trust: &Trust,
    ) -> anyhow::Result<Grant> {
        self.want_accounts(agent);
        futures_util::future::join_all(self.keepers().map(|keeper| keeper.made(agent))).await;
        let authority = trust.authority.current.open()?;
        let etcd = self.etcd.as_ref().map(|etcd| etcd.grant(agent, key, self.lifetime));
        let expires = unix_seconds(SystemTime::now() + self.lifetime);
        let ticket = self.ticket(agent, expires);
        let (certificate, signing_keys) = match *agent == self.console {
            true => Default::default(),
            false => (
                authority.issue(agent, &self.trust_domain, key, self.lifetime)?,
                trust.signing_keys(),
            ),
        };
        Ok(Grant {
            certificate,
            roots: trust.roots(),
            signing_keys,
            signing_key_created: trust.signing_key.current.created,
            etcd: etcd.transpose()?,
            redis: self.redis.as_ref().map(|redis| redis.grant(agent)),
            standing: GrantStatus {
                agent: agent.clone(),
                revision: trust.revision,
                expires,
                ticket,
            },
        })
    }

    async fn changes(&self, request: &Request<Bytes>) -> Result<Response<Bytes>, Problem> {
        let GrantStatus { agent, revision, expires, ticket } = json(request)?;
        let mut response = Response::default();
        // The holder of a bad ticket is told, like that of any stale grant, to ask anew.
        let genuine = self.ticket(&agent, expires);
        if verify_slices_are_equal(ticket.as_bytes(), genuine.as_bytes()).is_err()
            || expires < unix_seconds(SystemTime::now())
        {
            return Ok(response);
        }
        self.want_accounts(&agent);
        let mut seen = self.revision.subscribe();
        if *seen.borrow() < revision {
            // Either another replica is a moment ahead, or the Secret was restored from a backup.
            let _ = timeout(3 * POLL, seen.wait_for(|seen| *seen >= revision)).await;
        }
        let changed = timeout(HOLD, seen.wait_for(|seen| *seen != revision));
        if !matches!(self.stop.run_until_cancelled(changed).await, Some(Ok(_))) {
            *response.status_mut() = StatusCode::NO_CONTENT;
        }
        Ok(response)
    }

    async fn follow_secret(self: Arc<Self>) {
        let mut failing = false;
        loop {
            sleep(POLL).await;
            let read = timeout(API_TIME, self.secrets.read()).await;
            let read = read.context("the API server is too slow").flatten();
            match &read {
                Ok(held) => self.saw(held.trust.revision),
                Err(_) if failing => {}
                Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot issue"),
            }
            failing = read.is_err();
        }
    }

    fn saw(&self, revision: u64) {
        self.revision.send_if_modified(|seen| std::mem::replace(seen, revision) != revision);
    }

    fn ticket(&self, agent: &AgentName, expires: u64) -> String {
        self.seed.derive(&format!("ticket {expires}"), agent)
    }

    fn want_accounts(&self, agent: &AgentName) {
        self.keepers().for_each(|keeper| keeper.want(agent));
    }

    fn keepers(&self) -> impl Iterator<Item = &Arc<accounts::Keeper>> {
        let etcd = self.etcd.iter().flat_map(|etcd| &etcd.keeper);
        etcd.chain(self.redis.iter().flat_map(|redis| &redis.keeper))
    }
}

fn json<T: DeserializeOwned>(request: &Request<Bytes>) -> Result<T, Problem> {
    serde_json::from_slice(request.body()).map_err(|error| {
        let error = crate::protocol::excerpt(&error.to_string());
        Problem::refusal(
            Code::BadRequest,
            format!("the body is not the JSON that this route takes: {error}"),
        )
    })
}

fn unavailable(error: anyhow::Error) -> Problem {
    Problem::refusal(Code::Unavailable, format!("{error:#}"))
}
