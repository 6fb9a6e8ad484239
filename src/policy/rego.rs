//! Rego, evaluated in this process but off the data thread. Only `allow` being `true`, in time and
//! without an error, lets a call through.

use std::{ffi::OsStr, num::NonZeroU32, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;
use regorus::{Engine, utils::limits::ExecutionTimerConfig};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::arguments;
use crate::{
    config::{self, Live},
    protocol::excerpt,
    transport::SMALL,
};

const ALLOW: &str = "data.agent_reach.allow";
const REASON: &str = "data.agent_reach.reason";

/// Decisions under way at once: one slow decision does not hold up the rest, and a policy that is
/// slow for all cannot take more threads than this.
const AT_ONCE: usize = 4;

/// The interpreter's own timer cannot see the wait for a turn, nor into one long built-in call.
/// Those get this much beyond the time limit.
const SLACK: Duration = Duration::from_secs(2);

/// Interpreter steps between two looks at the clock.
const STEPS: NonZeroU32 = NonZeroU32::new(32).unwrap();

pub struct Rego {
    program: Live<Program>,
    turns: Arc<Semaphore>,
    /// Parsed arguments are many times the size of their text, so large ones take turns.
    large: Semaphore,
    limit: Duration,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Denial {
    #[error("{ALLOW} is not true{}", .0.as_ref().map_or(String::new(), |why| format!(" ({why})")))]
    Refused(Option<String>),
    /// The cause stays in the log: it quotes the policy, which is not the caller's to read.
    #[error("the policy failed, and the called sidecar's log says why")]
    Failed,
    #[error("the policy took longer than policy.rego_timeout")]
    TimedOut,
}

/// Reads and compiles the policy at `path`, as a sidecar would.
pub fn check_rego(path: &Path) -> anyhow::Result<()> {
    Program::read(path, Duration::MAX).map(drop)
}

impl Rego {
    pub fn load(path: &Path, limit: Duration) -> anyhow::Result<Self> {
        let program = Live::follow("Rego policy", path, move |path| Program::read(path, limit))?;
        Ok(Self {
            program,
            turns: Arc::new(Semaphore::new(AT_ONCE)),
            large: Semaphore::new(1),
            limit,
        })
    }

    /// Why newer files are not in use.
    pub fn problem(&self) -> Option<String> {
        self.program.problem()
    }

    /// The version in use.
    pub fn program(&self) -> Arc<Program> {
        self.program.get()
    }

    /// To be held for as long as arguments of `size` bytes are in parsed form.
    pub async fn room_for(&self, size: usize) -> Option<SemaphorePermit<'_>> {
        if size <= SMALL { None } else { self.large.acquire().await.ok() }
    }

    pub async fn decide(&self, program: Arc<Program>, input: Value) -> Result<(), Denial> {
        let decision = async {
            let turn = self.turns.clone().acquire_owned().await;
            let decide = move || {
                let _turn = turn;
                program.decide(input)
            };
            tokio::task::spawn_blocking(decide).await.unwrap_or(Err(Denial::Failed))
        };
        tokio::time::timeout(self.limit + SLACK, decision).await.unwrap_or(Err(Denial::TimedOut))
    }
}

/// One version of the policy.
pub struct Program {
    pub reads_arguments: bool,
    compiled: Engine,
    /// Evaluating needs an engine to oneself, so copies are kept for reuse.
    idle: Mutex<Vec<Engine>>,
}

impl Program {
    /// Loads what `opa eval --data path` would: modules, and JSON or YAML data under its folder's name.
    fn read(path: &Path, limit: Duration) -> anyhow::Result<Self> {
        let (mut engine, mut reads_arguments) = (Engine::new(), false);
        engine.set_execution_timer_config(ExecutionTimerConfig { limit, check_interval: STEPS });
        for file in config::files_within(path) {
            let name = file.display().to_string();
            match file.extension().and_then(OsStr::to_str).map(str::to_lowercase).as_deref() {
                Some("json" | "yaml" | "yml") if file != path => {
                    let folders = file.strip_prefix(path)?.iter().rev().skip(1);
                    let data = folders.fold(
                        config::load_yaml::<Value>(&file)?,
                        |data, folder| json!({folder.to_string_lossy(): data}),
                    );
                    engine
                        .add_data(data.into())
                        .with_context(|| format!("{name}: unusable data"))?;
                }
                kind if kind == Some("rego") || file == path => {
                    let text = config::read_text(&file)?;
                    reads_arguments |= arguments::are_named_in(&text);
                    engine
                        .add_policy(name, text)
                        .map_err(|error| anyhow!("not valid Rego v1:{error}"))?;
                }
                _ => {}
            }
        }
        let path = path.display();
        ensure!(
            engine.get_packages()?.iter().any(|package| package == "data.agent_reach"),
            "{path}: no .rego file has `package agent_reach`: add one that defines `allow`"
        );
        engine
            .compile_with_entrypoint(&ALLOW.into())
            .with_context(|| format!("{path}: cannot compile {ALLOW}: define or mend that rule"))?;
        Ok(Self { reads_arguments, compiled: engine, idle: Mutex::default() })
    }

    fn decide(&self, input: Value) -> Result<(), Denial> {
        let idle = self.idle.lock().pop();
        let mut engine = idle.unwrap_or_else(|| self.compiled.clone());
        engine.set_input(input.into());
        let decision = match engine.eval_rule(ALLOW.to_owned()) {
            Ok(regorus::Value::Bool(true)) => Ok(()),
            Ok(_) => {
                let reason = engine.eval_rule(REASON.to_owned()).ok();
                Err(Denial::Refused(reason.and_then(|why| Some(excerpt(why.as_string().ok()?)))))
            }
            // An engine that stopped halfway is not used again.
            Err(error) => {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "the policy failed, which denies the call"
                );
                let is_limit = error.chain().any(|cause| cause.is::<regorus::LimitError>());
                return Err(if is_limit { Denial::TimedOut } else { Denial::Failed });
            }
        };
        self.idle.lock().push(engine);
        decision
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn program(rules: &str, limit: Duration) -> anyhow::Result<Program> {
        let folder = tempfile::tempdir()?;
        let text = format!("\u{feff}package agent_reach\r\n{rules}\r\n");
        std::fs::write(folder.path().join("a.rego"), text)?;
        std::fs::create_dir(folder.path().join("lists"))?;
        std::fs::write(folder.path().join("lists/data.yaml"), "good: [1]")?;
        Program::read(folder.path(), limit)
    }

    #[test]
    fn only_true_allows_and_a_reused_engine_remembers_nothing() {
        let rules = "allow if input.n in data.lists.good\nallow := \"yes\" if input.n == 2\n\
                     allow if 1 / (input.n - 3) > 9\nreason := \"two\" if input.n == 2";
        let program = program(rules, Duration::MAX).unwrap();
        let decide = |n: u8| program.decide(json!({"n": n}));
        assert_eq!([decide(1), decide(0), decide(1)], [Ok(()), Err(Denial::Refused(None)), Ok(())]);
        assert_eq!(decide(2), Err(Denial::Refused(Some("\"two\"".to_owned()))));
        assert_eq!([decide(3), decide(1)], [Err(Denial::Failed), Ok(())]);
    }

    #[test]
    fn running_out_of_time_denies_even_under_a_negation() {
        let rules = "allow if not bad\nbad if { r := numbers.range(1, 2000); \
                     some a in r; some b in r; some c in r; a + b + c < 0 }";
        let program = program(rules, Duration::from_millis(20)).unwrap();
        assert_eq!(program.decide(json!({})), Err(Denial::TimedOut));
    }

    #[test]
    fn a_missing_or_failing_built_in_never_allows_even_under_a_negation() {
        for call in ["http.send({})", "io.jwt.decode(\"a\")", "to_number(\"x\")", "lower(1)"] {
            let program = program(&format!("allow if not bad\nbad if {call}"), Duration::MAX);
            assert_eq!(program.unwrap().decide(json!({})), Err(Denial::Failed), "{call}");
        }
    }

    #[test]
    fn a_policy_without_allow_is_refused_at_once() {
        for rules in ["alow := true", "allow if {", "allow if x > 1"] {
            assert!(program(rules, Duration::MAX).is_err(), "{rules}");
        }
    }

    /// Every mix of the values that the examples look at.
    fn inputs() -> Vec<Value> {
        let mut inputs = vec![json!({"caller": {"id": "a"}, "method": "POST", "path": "/"})];
        for (outer, key, values) in [
            (Some("caller"), "namespace", json!(["demo", "buying", "finance", "other"])),
            (Some("caller"), "roles", json!([[], ["read-only", "x"]])),
            (
                Some("caller"),
                "claims",
                json!([
                    {}, {"sub": "u"}, {"email_verified": true},
                    {"email_verified": true, "scope": "openid orders:write"},
                ]),
            ),
            (
                Some("capability"),
                "name",
                json!([null, "supplier.evaluate", "supplier.a", "supplier.a.b"]),
            ),
            (Some("capability"), "effect", json!(["read", "write"])),
            (None, "intent", json!([null, "delegate"])),
        ] {
            let with = |input: &Value, value: &Value| {
                let mut input = input.clone();
                match outer {
                    Some(outer) => input[outer][key] = value.clone(),
                    None => input[key] = value.clone(),
                }
                input
            };
            let values = values.as_array().unwrap();
            inputs =
                inputs.iter().flat_map(|input| values.iter().map(|v| with(input, v))).collect();
        }
        inputs
    }

    #[test]
    fn opa_gives_the_same_decisions_for_every_example() {
        let (repo, inputs) = (Path::new(env!("CARGO_MANIFEST_DIR")), inputs());
        let input_file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
        std::fs::write(&input_file, json!(inputs).to_string()).unwrap();
        let tools =
            format!("{}:{}/.cache/tools/bin", std::env::var("PATH").unwrap(), repo.display());
        for example in std::fs::read_dir(repo.join("config/policy")).unwrap() {
            let example = example.unwrap().path();
            let query =
                format!("[allowed | some one in input; allowed := {ALLOW} with input as one]");
            let output = std::process::Command::new("opa")
                .env("PATH", &tools)
                .args(["eval", "--strict-builtin-errors", "--format=raw", &query, "--input"])
                .args([input_file.path(), "--data".as_ref(), &example])
                .output()
                .expect("opa is missing: `make test` installs it");
            let theirs: Vec<bool> =
                serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
            assert!(
                theirs.contains(&true) && theirs.contains(&false) && theirs.len() == inputs.len()
            );
            let program = Program::read(&example, Duration::MAX).unwrap();
            for (input, allowed) in inputs.iter().zip(theirs) {
                let ours = program.decide(input.clone());
                assert_ne!(ours, Err(Denial::Failed), "{example:?} {input}");
                assert_eq!(ours.is_ok(), allowed, "{example:?} {input}");
            }
        }
    }
}
