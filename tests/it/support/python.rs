//! Agents and clients that run in the virtual environments that `make test` installs.

use std::process::Command;

use super::{Process, command, free_port, repo};

/// `python ARGS`, run from the top of the checkout.
pub fn python(args: &[&str]) -> Command {
    python_in("venv", args)
}

/// Like [`python`], with version 1 of the MCP SDK, LangGraph and LangChain's MCP adapters.
pub fn python_mcp1(args: &[&str]) -> Command {
    python_in("venv-mcp1", args)
}

fn python_in(venv: &str, args: &[&str]) -> Command {
    let mut python = command(repo(&format!(".cache/{venv}/bin/python")).to_str().unwrap(), args);
    python.current_dir(repo("")).env("PYTHONUNBUFFERED", "1");
    python
}

pub struct PythonAgent {
    pub process: Process,
    pub port: u16,
}

impl PythonAgent {
    /// Runs a script that listens on `$PORT`, and waits until it does.
    pub async fn start(script: &str, env: &[(&str, &str)]) -> Self {
        Self::start_on(free_port(), script, env).await
    }

    pub async fn start_on(port: u16, script: &str, env: &[(&str, &str)]) -> Self {
        Self::launch(python(&[script]), port, script, env).await
    }

    /// Like [`Self::start`], in the environment of [`python_mcp1`].
    pub async fn start_mcp1(script: &str, env: &[(&str, &str)]) -> Self {
        Self::launch(python_mcp1(&[script]), free_port(), script, env).await
    }

    async fn launch(mut python: Command, port: u16, script: &str, env: &[(&str, &str)]) -> Self {
        python.env("PORT", port.to_string()).envs(env.iter().copied());
        let process = Process::spawn(script, python);
        process.wait_for_port(port).await;
        Self { process, port }
    }
}
