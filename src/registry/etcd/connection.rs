//! The one connection to etcd. Whoever finds it broken ends it for everyone, and the next request
//! dials again, beginning with another member.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use etcd_client::{Client, Error};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    dial::Dialler,
    reply::{explain, is_refusal},
    watches::Watches,
};
use crate::{
    config::{EtcdLogin, RegistrySettings, StoreAddress},
    registry::backoff::Backoff,
};

/// Bounds on the wait for an answer. Between them it is a quarter of a lease, which leaves time to
/// give up on a silent member and renew through another.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(5));

pub fn patience(settings: &RegistrySettings) -> Duration {
    (settings.lease_ttl / 4).clamp(PATIENCE.0, PATIENCE.1)
}

pub struct Connection {
    pub settings: RegistrySettings,
    patience: Duration,
    /// Held while dialling, so that everyone waits for the same attempt.
    state: Mutex<State>,
    moves: AtomicU64,
}

struct State {
    login: Option<watch::Receiver<EtcdLogin>>,
    session: Option<Arc<Session>>,
    /// Those that were last dialled with success.
    members: Option<StoreAddress>,
    next_member: usize,
    backoff: Backoff,
    /// Why the last attempt failed, and until when that answers for a new one.
    failure: Option<(String, Instant)>,
}

pub struct Session {
    pub client: Client,
    pub watches: Watches,
    member: String,
    ended: CancellationToken,
}

impl Connection {
    pub fn new(
        settings: &RegistrySettings,
        login: Option<watch::Receiver<EtcdLogin>>,
    ) -> Result<Self> {
        let patience = patience(settings);
        let mut state = State {
            login,
            session: None,
            members: None,
            // Spreads the sidecars over the members.
            next_member: fastrand::u16(..).into(),
            backoff: Backoff::new(settings.lease_ttl),
            failure: None,
        };
        Dialler::new(settings, state.login(), patience)?;
        Ok(Self { settings: settings.clone(), patience, state: Mutex::new(state), moves: 0.into() })
    }

    /// How often the issuer has led to another etcd, whose revisions have nothing to do with the last's.
    pub fn moves(&self) -> u64 {
        self.moves.load(Relaxed)
    }

    /// Runs a request that is safe to repeat; if the connection fails it, once more on a new one.
    pub async fn request<T, F>(&self, request: impl Fn(Arc<Session>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut repeated = false;
        loop {
            let session = self.session().await?;
            let reply = timeout(self.patience, request(session.clone()));
            let why = match session.ended.run_until_cancelled(reply).await {
                Some(Ok(Ok(reply))) => return Ok(reply),
                Some(Ok(Err(error))) if is_refusal(&error) => bail!(explain(&error)),
                Some(Ok(Err(error))) => explain(&error),
                Some(Err(_)) => "no answer".to_owned(),
                None => "the connection was lost".to_owned(),
            };
            session.ended.cancel();
            if repeated {
                bail!("etcd member {}: {why}", session.member);
            }
            repeated = true;
        }
    }

    async fn session(&self) -> Result<Arc<Session>> {
        let mut state = self.state.lock().await;
        let new_login = state.login.as_ref().is_some_and(|l| l.has_changed().unwrap_or(false));
        if let Some(session) = &state.session {
            if !new_login && !session.ended.is_cancelled() {
                return Ok(session.clone());
            }
            session.ended.cancel();
            state.session = None;
        }
        match &state.failure {
            Some((why, until)) if !new_login && Instant::now() < *until => bail!(why.clone()),
            _ => {}
        }
        match self.dial(&mut state).await {
            Ok(session) => {
                tracing::info!(member = session.member, "connected to etcd");
                state.backoff.reset();
                state.failure = None;
                Ok(state.session.insert(session).clone())
            }
            Err(error) => {
                let why = format!("{error:#}");
                if state.failure.as_ref().is_none_or(|(last, _)| *last != why) {
                    tracing::warn!(error = why, "etcd is away");
                }
                state.failure = Some((why.clone(), Instant::now() + state.backoff.next()));
                Err(anyhow!(why))
            }
        }
    }

    async fn dial(&self, state: &mut State) -> Result<Arc<Session>> {
        let login = state.login();
        let (settings, moved) = (self.settings.following(&login), login.moved.clone());
        let dialler = Dialler::new(&settings, login, self.patience)?;
        let (member, client) = dialler.dial(state.next_member).await?;
        state.next_member = member + 1;
        let members = StoreAddress::new(settings.etcd.clone(), None);
        if state.members.replace(members.clone()).is_some_and(|last| last != members) {
            tracing::info!(%members, "etcd has moved");
            self.moves.fetch_add(1, Relaxed);
        }
        let ended = CancellationToken::new();
        // A sidecar that only watches makes no request by which it would notice a move.
        if let Some(mut logins) = state.login.clone() {
            let end = ended.clone();
            tokio::spawn(ended.clone().run_until_cancelled_owned(async move {
                if logins.wait_for(|login| login.moved != moved).await.is_ok() {
                    end.cancel();
                }
            }));
        }
        let watches = Watches::start(client.watch_client(), ended.clone());
        Ok(Arc::new(Session { client, watches, member: settings.etcd[member].clone(), ended }))
    }
}

impl State {
    fn login(&mut self) -> EtcdLogin {
        self.login.as_mut().map(|login| login.borrow_and_update().clone()).unwrap_or_default()
    }
}
