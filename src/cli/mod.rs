//! The command line. Each command's flags and output live in a file of its own.

mod accept_loss;
mod agents;
mod call;
mod calls;
mod check;
mod completions;
mod configure;
mod console;
mod control;
mod debug_sign;
mod dev;
mod discover;
mod doctor;
mod drain;
mod exit;
mod flags;
mod gateway;
mod inject;
mod output;
mod replay;
mod restrict;
mod rotate;
mod sidecar;
mod stop;
mod stores;

use std::{process::ExitCode, sync::LazyLock};

use clap::{ArgAction, CommandFactory, Parser, Subcommand};

static VERSION: LazyLock<String> = LazyLock::new(|| {
    format!("{} (protocol {})", env!("CARGO_PKG_VERSION"), crate::protocol::VERSION)
});

/// A light sidecar that lets AI agents find and call each other over signed mTLS.
#[derive(Parser)]
#[command(name = "reach", version = VERSION.as_str(), disable_version_flag = true, after_help = exit::CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the program's and the protocol's versions
    #[arg(long, short = 'v', short_alias = 'V', action = ArgAction::Version)]
    version: (),
}

// Deferred, so that a sidecar never maps the code that builds the other commands' flags.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a whole mesh on this machine, with nothing to set up.
    Dev(dev::Args),
    /// Call an agent, through a sidecar or directly, and print its answer.
    Call(Box<call::Args>),
    /// Show the intents that an agent takes, and their endpoints.
    Discover(discover::Args),
    /// List the agents, and the health of their instances.
    Agents(agents::Args),
    /// List, settle or cancel the keyed calls whose outcome is not known.
    Calls(calls::Args),
    /// Stop a runaway: end the calls of one context, across the mesh.
    Stop(stop::Args),
    /// Deny one of an agent's callers, or limit its rate, with no restart.
    Restrict(restrict::Args),
    /// Show every turn of a session, with its timing.
    Replay(replay::Args),
    /// Check a sidecar and all that it depends on, and give the remedy for each fault.
    Doctor(doctor::Args),
    /// Show the text that is signed for a call, and the signature.
    DebugSign(Box<debug_sign::Args>),
    /// Name the variable that holds the key with which `call` and `debug-sign` sign.
    Configure(configure::Args),
    /// Find the faults in settings, a profile or a policy, without starting anything.
    Check(check::Args),
    /// Run the admission webhook and the certificate issuer. The Helm chart does this.
    Control(Box<control::Args>),
    /// Run the sidecar beside an agent.
    Sidecar(sidecar::Args),
    /// Let callers that have no sidecar into the mesh, over HTTPS and with a JWT.
    Gateway(gateway::Args),
    /// Serve a page that shows who calls whom, what is failing and why.
    Console(console::Args),
    /// Make a running sidecar stop taking calls, and wait for its open calls; or put it back.
    Drain(drain::Args),
    /// Accept that Redis has lost an agent's data, so that its keyed calls run again.
    AcceptLoss(accept_loss::Args),
    /// Add the sidecar to Kubernetes manifests, as the webhook would, and print them.
    Inject(inject::Args),
    /// Replace the root, the signing key or the store passwords of a mesh on Kubernetes.
    Rotate(rotate::Args),
    /// Check, move, back up or restore the stores of a mesh on Kubernetes.
    Stores(Box<stores::Args>),
    /// Print the script that completes commands and flags in a shell.
    Completions(completions::Args),
}

/// Runs the `reach` command line with this process's arguments.
pub fn run() -> ExitCode {
    exit::with(match Cli::try_parse() {
        Ok(cli) => dispatch(cli.command),
        Err(error) => exit::usage(error, &Cli::command()),
    })
}

fn dispatch(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Call(args) => call::run(*args),
        Command::Discover(args) => discover::run(args),
        Command::Agents(args) => agents::run(args),
        Command::Calls(args) => calls::run(args),
        Command::Stop(args) => stop::run(args),
        Command::Restrict(args) => restrict::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::DebugSign(args) => debug_sign::run(*args),
        Command::Configure(args) => configure::run(args),
        Command::Check(args) => check::run(args),
        Command::Control(args) => control::run(*args),
        Command::Sidecar(args) => sidecar::run(args),
        Command::Gateway(args) => gateway::run(args),
        Command::Console(args) => console::run(args),
        Command::Dev(args) => dev::run(args),
        Command::Drain(args) => drain::run(args),
        Command::AcceptLoss(args) => accept_loss::run(args),
        Command::Inject(args) => inject::run(args),
        Command::Rotate(args) => rotate::run(args),
        Command::Stores(args) => stores::run(*args),
        Command::Completions(args) => completions::run(args, Cli::command()),
    }
}
