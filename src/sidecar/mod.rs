//! Wires one sidecar together, and runs it until it is told to stop.
//!
//! Calls run on the data runtime. Probes, etcd, reloads and scrapes run on the runtime that calls
//! [`Sidecar::start`], so that none of them delays a call.

mod admin;
mod announce;
mod describe;
mod drain;
mod durability;
mod edges;
mod gauges;
mod local;
mod profile;
mod runtime;
mod status;

use std::{net::SocketAddr, sync::Arc};

use drain::Drain;
pub use drain::Drained;
use futures_util::StreamExt;
use http::{Request, Response};
use profile::ProfileSources;
pub use runtime::{DataRuntime, StopSignals};
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    config::Settings,
    health,
    identity::Identity,
    inbound::{Inbound, Served},
    outbound::Outbound,
    registry::{Directory, Registration, Registry},
    store::Store,
    telemetry::Metrics,
    transport::{
        AgentClient, Body, HeaderTimeout, Lingering, Listener, Memory, OpenCalls, Socket,
        serve_http,
    },
};

/// What `reach sidecar` builds from its settings, and `reach dev` in memory.
pub struct Parts {
    pub settings: Settings,
    pub identity: Arc<Identity>,
    pub registry: Registry,
    pub store: Store,
}

impl Parts {
    /// With the registry and the store that the settings name.
    pub fn on_etcd(settings: Settings, identity: Arc<Identity>) -> anyhow::Result<Self> {
        let registry = Registry::etcd(&settings.registry, identity.etcd_login())?;
        let store = Store::start(&settings.store, &settings.agent.name()?, identity.redis_login())?;
        Ok(Self { settings, identity, registry, store })
    }
}

pub struct Sidecar {
    /// With the addresses that were bound, where the settings said port 0.
    pub settings: Arc<Settings>,
    identity: Arc<Identity>,
    metrics: Arc<Metrics>,
    store: Store,
    pub outbound: Arc<Outbound>,
    /// `None` for an agent that only calls.
    serving: Option<Serving>,
    drain: Drain,
    /// Stops the local and admin ports.
    stop: CancellationToken,
    ports: TaskTracker,
}

/// The half of a sidecar that takes calls for its agent.
struct Serving {
    inbound: Arc<Inbound>,
    profiles: Arc<ProfileSources>,
    registration: Registration,
    stop: CancellationToken,
    port: TaskTracker,
}

/// Runs `reach sidecar`: until a signal, and then through the drain.
#[tokio::main(flavor = "current_thread")]
pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let mut signals = StopSignals::listen()?;
    let data = DataRuntime::start(settings.workers)?;
    let identity = tokio::select! {
        identity = Identity::start(&settings) => identity?,
        () = signals.next() => return Ok(()),
    };
    let sidecar = Sidecar::start(Parts::on_etcd(settings, identity)?, data.handle())?;
    signals.next().await;
    tokio::select! {
        () = sidecar.shut_down() => {}
        () = signals.next_interrupt() => tracing::warn!("interrupted while draining: stopping at once"),
    }
    Ok(())
}

impl Sidecar {
    /// Binds the ports and starts serving. It waits for neither the agent nor etcd.
    pub fn start(parts: Parts, data: &Handle) -> anyhow::Result<Arc<Self>> {
        let Parts { mut settings, identity, registry, store } = parts;
        let name = settings.agent.name()?;
        Memory::keep_within(&settings.limits);
        store.keep_sessions_for(settings.sessions.idle);
        // A gateway has no port that serves without a token.
        let local =
            settings.gateway.is_none().then(|| bind(&mut settings.listen.local, "listen.local"));
        let local = local.transpose()?;
        let admin = bind(&mut settings.listen.admin, "listen.admin")?;
        let mesh = settings
            .agent
            .port
            .map(|port| anyhow::Ok((port, bind(&mut settings.listen.mesh, "listen.mesh")?)));
        let (mesh, settings) = (mesh.transpose()?, Arc::new(settings));

        let (metrics, drain) = (Metrics::new(&name)?, Drain::default());
        let directory = Directory::new(registry.clone());
        let outbound =
            Outbound::new(&settings, identity.clone(), directory, store.clone(), metrics.clone())?;
        let mut sidecar = Self {
            settings,
            identity,
            metrics,
            store,
            outbound: Arc::new(outbound),
            serving: None,
            drain,
            stop: CancellationToken::new(),
            ports: TaskTracker::new(),
        };
        sidecar.serving = mesh
            .map(|(port, mesh)| sidecar.serve_agent(port, mesh, &registry, data))
            .transpose()?;

        let sidecar = Arc::new(sidecar);
        sidecar.serve_port(admin, &Handle::current(), HeaderTimeout::Bounded, Self::serve_admin);
        tokio::spawn(sidecar.clone().drain_when_asked());
        sidecar.report_edges(data);
        let listen = &sidecar.settings.listen;
        if let Some(local) = local {
            sidecar.serve_port(local, data, HeaderTimeout::None, Self::serve_local);
            tracing::info!(agent = %name, local = %listen.local, admin = %listen.admin, "sidecar started");
        }
        Ok(sidecar)
    }

    fn serve_agent(
        &self,
        port: u16,
        mesh: Listener,
        registry: &Registry,
        data: &Handle,
    ) -> anyhow::Result<Serving> {
        let settings = &self.settings;
        let grpc_port = settings.agent.grpc_port.unwrap_or(port);
        let client = AgentClient::with_grpc_port(port, grpc_port, &settings.limits);
        let open = OpenCalls::new(settings.limits.open_calls);
        let health = health::start(&settings.agent.health, client.clone(), open.clone());
        let profiles = ProfileSources::start(settings)?;
        tokio::spawn(describe::follow(
            settings.clone(),
            client.clone(),
            health.clone(),
            profiles.clone(),
        ));
        let served =
            Served { client, open, health, failures: Arc::default(), active: profiles.subscribe() };
        let registration = registry.announce(self.records(&served)?);
        let (identity, store) = (self.identity.clone(), self.store.clone());
        let (metrics, tracer) = (self.metrics.clone(), self.outbound.tracer.clone());
        let chains = self.outbound.chains.clone();
        let obey = chains.clone().obey(registry.stops());
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(obey));
        let inbound =
            Inbound::new(settings.clone(), identity, store, chains, metrics, tracer, served)?;
        let restricted = inbound.clone();
        let restrict = registry.restrictions(&self.outbound.name).for_each(move |all| {
            restricted.restrictions.replace(all);
            std::future::ready(())
        });
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(restrict));

        let (stop, port) = (CancellationToken::new(), TaskTracker::new());
        let (accepting, stopping) = (inbound.clone(), stop.clone());
        port.spawn_on(
            mesh.serve(stop.clone(), move |stream| {
                accepting.clone().accept(stream, stopping.clone())
            }),
            data,
        );
        port.spawn_on(self.outbound.clone().post_callbacks(stop.clone()), data);
        self.watch_store(registry, data);
        data.spawn(stop.clone().run_until_cancelled_owned(inbound.clone().count_unknown()));
        Ok(Serving { inbound, profiles, registration, stop, port })
    }

    fn serve_port<F>(
        self: &Arc<Self>,
        listener: Listener,
        runtime: &Handle,
        patience: HeaderTimeout,
        handle: impl Fn(Arc<Self>, Request<Body>) -> F + Copy + Send + Sync + 'static,
    ) where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let sidecar = self.clone();
        let connection = move |stream| {
            let (sidecar, stop) = (sidecar.clone(), sidecar.stop.child_token().cancelled_owned());
            serve_http(
                Lingering::new(Socket::local(stream)),
                sidecar.settings.limits,
                patience,
                stop,
                move |request| handle(sidecar.clone(), request),
            )
        };
        self.ports.spawn_on(listener.serve(self.stop.clone(), connection), runtime);
    }
}

/// Binds `address`, and writes back the port that was bound.
fn bind(address: &mut SocketAddr, setting: &str) -> anyhow::Result<Listener> {
    let listener = Listener::bind(*address, setting)?;
    *address = listener.address()?;
    Ok(listener)
}
