//! The admission webhook and the certificate issuer.

pub mod inject;
mod installation;
pub mod issuer;
mod metrics;
pub mod moves;
mod reconcile;
pub mod rotation;
mod secrets;
mod server;
pub mod services;
pub mod sidecars;
pub mod stores;
mod trust;
mod webhook;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use self::{
    inject::{SidecarArgs, Template},
    installation::Installation,
    issuer::{Issuer, IssuerArgs},
    metrics::MetricsPage,
    reconcile::Reconciler,
    server::Server,
    services::Services,
    webhook::Webhook,
};
use crate::{protocol::AgentName, telemetry::Metrics, transport::Listener};

/// Enough for an admission or a certificate.
const LAST_REQUESTS: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct ControlArgs {
    /// Where the webhook and the issuer are served, over TLS
    #[arg(
        long,
        env = "REACH_CONTROL_LISTEN",
        value_name = "ADDRESS",
        default_value = "0.0.0.0:8443"
    )]
    listen: SocketAddr,
    /// Where /metrics is served, without TLS [default: nowhere]
    #[arg(long, env = "REACH_CONTROL_METRICS_LISTEN", value_name = "ADDRESS")]
    metrics_listen: Option<SocketAddr>,
    /// The namespace that holds the mesh's Secrets and Services [default: the current one]
    #[arg(long, env = "REACH_CONTROL_NAMESPACE")]
    namespace: Option<String>,
    #[command(flatten, next_help_heading = "Webhook")]
    sidecar: SidecarArgs,
    #[command(flatten, next_help_heading = "Issuer")]
    issuer: IssuerArgs,
}

/// Serves until SIGTERM or SIGINT.
pub async fn run(args: ControlArgs) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = CancellationToken::new();
    let stopped = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        stop.cancel();
        tokio::time::sleep(LAST_REQUESTS).await;
    };
    tokio::select! {
        served = serve(args, stop.clone()) => served,
        () = stopped => Ok(()),
    }
}

async fn serve(args: ControlArgs, stop: CancellationToken) -> anyhow::Result<()> {
    anyhow::ensure!(
        !args.issuer.stores.etcd.is_empty(),
        "name etcd with --etcd: the Helm chart runs this command with all that it needs"
    );
    let client = kube::Client::try_default()
        .await
        .context("cannot find the cluster: the Helm chart runs this command in a pod")?;
    let namespace = args.namespace.unwrap_or_else(|| client.default_namespace().to_owned());
    let services = Arc::new(Services::load_or_create(client.clone(), &namespace).await?);
    let template = template(args.sidecar, &args.issuer, &namespace, &services);
    template.check()?;
    let name = AgentName::new(&namespace, services::CONTROL).map_err(anyhow::Error::msg)?;
    let metrics = Metrics::new(&name)?;
    let tls = services.control_tls(&namespace)?;
    let installation = Installation::start(client.clone(), namespace.clone(), &services.roots);
    let issuer = Issuer::start(
        args.issuer,
        client.clone(),
        &namespace,
        services,
        metrics.clone(),
        stop.clone(),
    )
    .await?;

    let reconciler = Reconciler {
        client: client.clone(),
        namespace,
        image: template.sidecar.image.clone(),
        installation: installation.clone(),
        metrics: metrics.clone(),
    };
    tokio::spawn(reconciler.run());
    if let Some(address) = args.metrics_listen {
        let (metrics, installation) = (metrics.clone(), installation.clone());
        let page = MetricsPage { metrics, installation, issuer: issuer.clone() };
        tokio::spawn(page.serve(Listener::bind(address, "--metrics-listen")?, stop.clone()));
    }
    let listener = Listener::bind(args.listen, "--listen")?;
    tracing::info!(address = %listener.address()?, "serving the webhook and the issuer");
    let webhook = Webhook { client, template, installation, metrics };
    Server::new(webhook, issuer, tls.into()).serve(listener, stop).await;
    Ok(())
}

/// Sidecars use the stores in which the issuer makes their accounts.
fn template(
    sidecar: SidecarArgs,
    issuer: &IssuerArgs,
    namespace: &str,
    services: &Services,
) -> Template {
    Template {
        sidecar,
        mesh_namespace: namespace.to_owned(),
        trust_domain: issuer.trust_domain.clone(),
        etcd: issuer.stores.etcd.clone(),
        redis: issuer.stores.redis().map(|place| place.address),
        roots: Some(services.roots.clone()),
    }
}
