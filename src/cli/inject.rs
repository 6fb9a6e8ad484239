//! `reach inject`: the webhook's work, done on a file.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Context;
use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::{
    config::{StoreAddress, read_text},
    control::{
        inject::{SidecarArgs, Template, inject_manifests},
        services::{ETCD, REDIS, bundled},
    },
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  reach inject deployment.yaml | kubectl apply -f -
  helm template my-agent ./chart | reach inject - --mesh-namespace mesh")]
pub struct Args {
    /// Kubernetes manifests in YAML or JSON, or - for standard input.
    file: PathBuf,
    #[command(flatten)]
    sidecar: SidecarArgs,
    /// The namespace that the chart is installed in.
    #[arg(long, value_name = "NAMESPACE", default_value = "agent-reach")]
    mesh_namespace: String,
    /// The chart's trustDomain.
    #[arg(long, value_name = "NAME", default_value = "cluster.local")]
    trust_domain: String,
    /// The chart's highAvailability.
    #[arg(long)]
    high_availability: bool,
    /// The members of an external etcd. Default: the chart's own.
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    etcd: Vec<String>,
    /// An external Redis. Default: the chart's own.
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// The issuer's roots, as PEM. Without them the pods are labelled for the webhook to add them.
    #[arg(long, value_name = "FILE")]
    roots: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let bundled = |service| bundled(service, args.high_availability, &args.mesh_namespace);
    let template = Template {
        sidecar: args.sidecar,
        trust_domain: args.trust_domain,
        etcd: match args.etcd.is_empty() {
            true => bundled(ETCD).urls().to_vec(),
            false => args.etcd,
        },
        redis: Some(
            args.redis.map_or_else(|| bundled(REDIS), |url| StoreAddress::new(vec![url], None)),
        ),
        roots: args.roots.as_deref().map(read_roots).transpose()?,
        mesh_namespace: args.mesh_namespace,
    };
    template.check()?;
    let path = if args.file == Path::new("-") { Path::new("/dev/stdin") } else { &args.file };
    let (manifests, warnings) = inject_manifests(&read_text(path)?, &template)
        .with_context(|| format!("cannot inject {}", path.display()))?;
    for warning in warnings {
        eprintln!("warning: {warning}");
    }
    Ok(std::io::stdout().write_all(manifests.as_bytes())?)
}

/// The text goes into an annotation for all to read, so it must hold no key.
fn read_roots(path: &Path) -> anyhow::Result<String> {
    let text = read_text(path)?;
    anyhow::ensure!(
        CertificateDer::from_pem_slice(text.as_bytes()).is_ok() && !text.contains("PRIVATE KEY"),
        "{} must hold PEM certificates alone: give ca.crt of the Secret agent-reach-services",
        path.display()
    );
    Ok(text)
}
