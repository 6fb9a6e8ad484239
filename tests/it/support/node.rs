//! Agents and clients that run on Node, with the packages that `make test` installs. Their scripts
//! use `require`, since `import` does not look in `NODE_PATH`.

use std::process::Command;

use super::{Process, command, free_port, repo};

/// `node ARGS`, run from the top of the checkout.
pub fn node(args: &[&str]) -> Command {
    // It is there only if the system's is too old.
    let installed = repo(".cache/tools/bin/node");
    let program = if installed.exists() { installed.to_str().unwrap() } else { "node" };
    let mut node = command(program, args);
    node.current_dir(repo("")).env("NODE_PATH", repo(".cache/node/node_modules"));
    node
}

pub struct NodeAgent {
    pub port: u16,
    _process: Process,
}

impl NodeAgent {
    /// Runs a script that listens on `$PORT`, and waits until it does.
    pub async fn start(script: &str, env: &[(&str, &str)]) -> Self {
        let port = free_port();
        let mut node = node(&[script]);
        node.env("PORT", port.to_string()).envs(env.iter().copied());
        let process = Process::spawn(script, node);
        process.wait_for_port(port).await;
        Self { port, _process: process }
    }
}
