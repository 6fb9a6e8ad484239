//! `reach completions`.

use std::io::Write;

use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(reach completions bash)
  reach completions zsh > ~/.zfunc/_reach
  reach completions fish > ~/.config/fish/completions/reach.fish")]
pub struct Args {
    /// The shell to complete in.
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: Args, mut reach: clap::Command) -> anyhow::Result<()> {
    // The generator panics on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut reach, "reach", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
