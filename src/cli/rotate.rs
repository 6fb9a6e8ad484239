//! `reach rotate`: replaces the mesh's root, its signing key or its agents' passwords.

use std::{cell::RefCell, time::Duration};

use anyhow::Context;

use super::output;
use crate::control::{
    rotation::{Rotation, Subject},
    sidecars::Sidecars,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  kubectl -n agent-reach exec deployment/agent-reach-control -- reach rotate key
  kubectl -n agent-reach exec deployment/agent-reach-control -- reach rotate root --timeout 10m

A rotation that stops halfway goes on when the command is run again.")]
pub struct Args {
    #[command(subcommand)]
    subject: What,

    /// The namespace that `reach control` runs in [default: the current one]
    #[arg(long, global = true, env = "REACH_CONTROL_NAMESPACE")]
    namespace: Option<String>,

    /// How long to wait for the sidecars at each step
    #[arg(long, global = true, default_value = "5m", value_parser = humantime::parse_duration)]
    #[arg(value_name = "DURATION")]
    timeout: Duration,

    /// A pod not to wait for. Its calls fail until it reaches the issuer again
    #[arg(long, global = true, value_name = "NAMESPACE/POD", value_delimiter = ',')]
    skip: Vec<String>,

    /// Print the steps as JSON at the end. Progress then goes to standard error
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum What {
    /// Replace the root, and with it every agent's certificate.
    Root {
        /// A Secret with the new CA (tls.crt, tls.key, optionally ca.crt) [default: make one]
        #[arg(long, env = "REACH_CONTROL_CA_SECRET", value_name = "NAME")]
        ca_secret: Option<String>,

        /// The trust domain that the new CA must be able to issue for
        #[arg(long, env = "REACH_CONTROL_TRUST_DOMAIN", default_value = "cluster.local")]
        #[arg(value_name = "DOMAIN")]
        trust_domain: String,
    },
    /// Replace the key that calls are signed with.
    Key,
    /// Replace every agent's passwords for Redis and etcd.
    Passwords,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = kube::Client::try_default().await.context(
        "cannot find the cluster: run this in a pod of `reach control`, with `kubectl exec`",
    )?;
    let namespace = args.namespace.unwrap_or_else(|| client.default_namespace().to_owned());
    let rotation = Rotation {
        sidecars: Sidecars { client, namespace, timeout: args.timeout, skip: args.skip },
        subject: match args.subject {
            What::Root { ca_secret, trust_domain } => Subject::Root { ca_secret, trust_domain },
            What::Key => Subject::Key,
            What::Passwords => Subject::Passwords,
        },
    };
    if !args.json {
        // A terminal that has gone away is no reason to stop halfway.
        return rotation.run(|line| drop(output::line(line))).await;
    }
    let steps = RefCell::new(Vec::new());
    let keep = |line: &str| {
        output::note(line);
        steps.borrow_mut().push(line.trim().to_owned());
    };
    rotation.run(keep).await?;
    Ok(output::json(&serde_json::json!({"ok": true, "steps": steps.take()}))?)
}
