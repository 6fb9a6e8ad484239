//! `reach agents`.

use serde_json::Value;

use super::{
    flags::SidecarFlags,
    output::{self, cell},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  reach agents                      the sidecar's own namespace
  reach agents --namespace buying --capability supplier.evaluate
  reach agents planner --json       one agent, with its whole profile

Exit codes:
  2 bad flag    3 no sidecar answers    4 no such agent, or etcd is away")]
pub struct Args {
    /// Only this agent: ID, ID.NAMESPACE or NAMESPACE/ID.
    #[arg(conflicts_with_all = ["group", "capability"])]
    agent: Option<String>,
    /// Default: the sidecar's own.
    #[arg(long, short)]
    namespace: Option<String>,
    /// Only agents in this group, or in one below it.
    #[arg(long)]
    group: Option<String>,
    /// Only agents that offer this.
    #[arg(long, value_name = "NAME")]
    capability: Option<String>,
    /// Print the catalogue as JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> anyhow::Result<()> {
    let filters =
        [("namespace", &args.namespace), ("group", &args.group), ("capability", &args.capability)];
    let filters = filters.iter().filter_map(|(name, value)| Some((*name, value.as_deref()?)));
    let filters: Vec<_> = filters.collect();
    let catalogue = args.sidecar.local()?.agents(args.agent.as_deref(), &filters).await?;
    if args.json {
        return Ok(output::json(&catalogue)?);
    }
    if catalogue.agents.is_empty() {
        let namespace = catalogue.namespace;
        output::note(format!("no such agent is registered in {namespace}: try --namespace"));
        return Ok(());
    }
    let rows = catalogue.agents.iter().flat_map(|agent| {
        agent["instances"].as_array().into_iter().flatten().map(|instance| row(agent, instance))
    });
    let heading =
        ["AGENT", "INSTANCE", "STATE", "WEIGHT", "BACKLOG", "LAST PAUSE", "CAPABILITIES", "NOTE"];
    Ok(output::table(heading, rows)?)
}

fn row(agent: &Value, instance: &Value) -> [String; 8] {
    let in_service = matches!(instance["state"].as_str(), Some("ready" | "degraded"));
    let ejected = instance["ejected"].as_str().filter(|_| in_service);
    let note = match instance["last_resort"] == true {
        true => "its record has gone from etcd",
        false => ejected.or(instance["reason"].as_str()).unwrap_or_default(),
    };
    [
        cell(&agent["name"]),
        cell(&instance["instance_id"]),
        ejected.map_or_else(|| cell(&instance["state"]), |_| "ejected".to_owned()),
        cell(&instance["weight"]),
        cell(&instance["backlog"]),
        output::millis(&instance["last_pause_ms"]),
        cell(&instance["capabilities"]),
        note.to_owned(),
    ]
}
