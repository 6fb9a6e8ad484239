//! How a command ends: one line for each fault, and an exit code that a script can branch on.

use std::{io, process::ExitCode};

use clap::error::ErrorKind;
use serde_json::json;

use super::output;
use crate::tools::{Exit, Failure};

pub const CODES: &str = "Exit codes:
  0  done
  1  failed: a check found faults, or the agent answered with an error
  2  a flag is wrong, or a file cannot be read
  3  the server cannot be reached; nothing was sent
  4  a sidecar refused; the agent did not get the call
  5  no whole answer came, and the call may have run";

pub fn with(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let failure = error.downcast_ref::<Failure>();
    let exit = match (failure, error.downcast_ref::<io::Error>().map(io::Error::kind)) {
        (Some(failure), _) => failure.exit,
        // Whoever read the output has seen enough, as `head` does. The result is not known.
        (None, Some(io::ErrorKind::BrokenPipe)) => return ExitCode::FAILURE,
        (None, Some(io::ErrorKind::NotFound | io::ErrorKind::IsADirectory)) => Exit::Usage,
        (None, _) => Exit::Failed,
    };
    let message = format!("{error:#}");
    for (index, line) in message.lines().enumerate() {
        output::note(if index == 0 { format!("error: {line}") } else { line.to_owned() });
    }
    // The flags may be what failed to parse.
    if std::env::args_os().any(|arg| arg == "--json") && !output::has_printed_json() {
        let problem = failure.and_then(|failure| failure.problem.as_ref());
        let _ = output::json(&json!({"ok": false, "error": message, "problem": problem}));
    }
    ExitCode::from(exit as u8)
}

/// Prints help where that was asked for, and otherwise puts clap's paragraphs on one line.
pub fn usage(error: clap::Error, reach: &clap::Command) -> anyhow::Result<()> {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let said = (text.trim_start_matches("error: ").split("\n\n"))
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
        .flat_map(|part| part.split("tip: "))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .filter(|part| !part.is_empty() && !part.starts_with("to pass "));
    let command = std::env::args_os()
        .nth(1)
        .and_then(|name| reach.find_subcommand(name).map(|found| format!(" {}", found.get_name())));
    let help = format!("see `reach{} --help`", command.unwrap_or_default());
    Err(Exit::Usage.because(said.chain([help]).collect::<Vec<_>>().join("; ")).into())
}
