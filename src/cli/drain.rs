//! `reach drain`.

use anyhow::ensure;

use super::{
    flags::{ClusterFlags, SidecarFlags},
    output,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  reach drain
  reach drain --config sidecar.yaml
  reach drain --pod shop/bank-0
  reach drain --pod shop/bank-0 --undo

Exit codes:
  1 calls were still open at drain.timeout    2 bad flag or file    3 no sidecar answers")]
pub struct Args {
    /// Put a drained instance back into service.
    #[arg(long)]
    undo: bool,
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
    let sidecar = args.cluster.sidecar_of(None, &args.sidecar).await?;
    if args.undo {
        let resumed = sidecar.resume().await?;
        return Ok(if args.json { output::json(&resumed) } else { output::line("serving") }?);
    }
    let drained = sidecar.drain().await?;
    if args.json {
        output::json(&drained)?;
    } else if drained.open_calls == 0 {
        output::line("drained")?;
    }
    let open = drained.open_calls;
    ensure!(open == 0, "{open} calls were still open at drain.timeout");
    Ok(())
}
