//! `reach accept-loss`.

use super::{
    flags::{ClusterFlags, SidecarFlags},
    output,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  reach accept-loss --config sidecar.yaml
  reach accept-loss --pod shop/bank-0

Ask any one sidecar of the agent: it holds for all its replicas. A keyed call whose idempotency
record was lost then runs again if it is resent.")]
pub struct Args {
    /// Print the result as JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sidecar: SidecarFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> anyhow::Result<()> {
    let result = args.cluster.sidecar_of(None, &args.sidecar).await?.accept_loss().await?;
    match result["noticed_at"].as_str() {
        _ if args.json => output::json(&result)?,
        Some(at) => output::line(format!("accepted the loss that was noticed at {at}"))?,
        None => output::line("there is no loss to accept")?,
    }
    Ok(())
}
