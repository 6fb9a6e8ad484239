//! `reach dev`.

use std::{net::SocketAddr, path::PathBuf};

use crate::{
    dev::{self, MeshFile},
    telemetry::logs,
};

const EXAMPLE: &str = "\
Example file:
  settings: {log: {audit: true}}   # any setting of a sidecar
  agents:
    - id: you                      # only calls: point curl at its sidecar
    - id: planner
      command: python3 planner.py  # gets PORT and AGENT_REACH_URL
      replicas: 2
      restart: on-failure
    - {id: search, port: 5000}     # already running";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub struct Args {
    /// The agents to run. Default: two built-in ones.
    file: Option<PathBuf>,
    /// The console's port or loopback address. Default: the file's, else 8914 if that is free.
    #[arg(long, value_name = "PORT", value_parser = |text: &str| dev::loopback(text).ok_or(dev::WRITE_AN_ADDRESS))]
    console: Option<SocketAddr>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut file = args.file.as_deref().map_or_else(MeshFile::builtin, MeshFile::load)?;
    file.console_address = args.console.or(file.console_address);
    let _flush = logs::start(&file.process_settings().log)?;
    dev::run(file)
}
