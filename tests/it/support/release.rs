//! The last release beside the current build: its binary, and samples of what it stores.

use std::{fs, path::Path, process::Command};

use serde_json::Value;

use super::{repo, write_file};

#[derive(Clone, Copy, Debug)]
pub enum Release {
    /// Only for tests that `make test-upgrade` runs.
    Last,
    Current,
}

impl Release {
    /// The same `reach` command, with this release's binary.
    pub fn runs(self, reach: Command) -> Command {
        let Self::Last = self else { return reach };
        let binary = std::env::var_os("LAST_REACH_BIN");
        let mut last = Command::new(binary.expect("`make test-upgrade` sets LAST_REACH_BIN"));
        last.args(reach.get_args());
        for (name, value) in reach.get_envs() {
            match value {
                Some(value) => last.env(name, value),
                None => last.env_remove(name),
            };
        }
        last
    }
}

/// What the last release stored, as it was captured.
pub fn fixture(name: &str) -> Value {
    let path = repo(&format!("tests/it/upgrade/fixtures/{name}.json"));
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Leaves a new capture in `target/tmp/fixtures`, from where it is copied after a release.
pub fn save_capture(name: &str, capture: &Value) {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("fixtures/{name}.json"));
    write_file(path, format!("{capture:#}\n"));
}
