//! `reach check`: finds a file's faults without starting anything or using the network.

use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::{Value, json};

use super::output;
use crate::{
    config::{self, FileKind, Limits, Settings},
    dev::MeshFile,
    identity::Identity,
    policy,
    protocol::{AgentName, NamePattern, Profile},
    tools::Exit,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  reach check reach.yaml      settings, with the profile, policy, keys and certificates they name
  reach check profile.yaml
  reach check policy/
  reach check --json reach.yaml

Exit codes:
  0 no fault, though there may be warnings    1 faults    2 bad flag, or no such file")]
pub struct Args {
    /// Settings, a profile, a file for `reach dev`, or a Rego file or folder.
    file: PathBuf,
    /// What the file is. Default: told from its keys.
    #[arg(long, value_enum)]
    kind: Option<FileKind>,
    /// Print the errors, the warnings and what was read, as JSON.
    #[arg(long)]
    json: bool,
}

#[derive(Default)]
struct Report {
    errors: Vec<String>,
    warnings: Vec<String>,
    /// What is no fault, but could be safer.
    advice: Vec<String>,
}

pub fn run(Args { file, kind, json }: Args) -> anyhow::Result<()> {
    let mut report = Report::default();
    let checked = report.file(&file, kind);
    let (summary, read) = report.collect_error(checked).unwrap_or_default();
    let Report { errors, warnings, advice } = report;
    if json {
        let report = json!({"ok": errors.is_empty(), "errors": errors, "warnings": warnings, "advice": advice, "read": read});
        output::json(&report)?;
    } else {
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        if errors.is_empty() {
            output::line(format!("ok: {summary}"))?;
            advice.iter().for_each(|advice| eprintln!("advice: {advice}"));
        }
    }
    if !errors.is_empty() {
        let exit = if file.exists() { Exit::Failed } else { Exit::Usage };
        bail!(exit.because(errors.join("\nerror: ")));
    }
    Ok(())
}

impl Report {
    /// A line that sums the file up, and what was read from it.
    fn file(&mut self, file: &Path, kind: Option<FileKind>) -> anyhow::Result<(String, Value)> {
        Ok(match kind.map_or_else(|| FileKind::of(file), Ok)? {
            FileKind::Settings => {
                let settings = config::load_settings(Some(file))?;
                (format!("settings for {}", settings.agent.name()?), self.settings(&settings)?)
            }
            FileKind::Profile => {
                let profile = self.profile(file, None, &Limits::default())?;
                let names: Vec<_> =
                    profile.listed().iter().map(|each| each.name.as_str()).collect();
                let summary = match profile.capabilities {
                    Some(_) => format!("a profile with the capabilities [{}]", names.join(", ")),
                    None => "a profile that leaves its capabilities to the agent".to_owned(),
                };
                (summary, json!(profile))
            }
            FileKind::Dev => {
                let mesh = MeshFile::load(file)?;
                let agents = mesh.agents.iter().map(|entry| self.settings(&entry.settings(0)));
                let agents: Vec<Value> = agents.collect::<Result<_, _>>()?;
                let names: Vec<_> =
                    agents.iter().filter_map(|read| read["agent"].as_str()).collect();
                (format!("a mesh of {} for reach dev", names.join(", ")), agents.into())
            }
            FileKind::Policy => {
                policy::check_rego(file)?;
                ("a Rego policy".to_owned(), Value::Null)
            }
        })
    }

    /// Checks the files that the settings name. Nothing that it returns can hold a secret.
    fn settings(&mut self, settings: &Settings) -> anyhow::Result<Value> {
        let Settings { agent, listen, registry, identity, store, policy, limits, .. } = settings;
        let name = agent.name()?;
        self.warnings.extend_from_slice(&settings.warnings);
        let profile = agent.profile.as_ref().and_then(|file| {
            let profile = self.profile(file, Some(&name), limits);
            self.collect_error(profile)
        });
        if let Some(path) = &policy.rego {
            self.collect_error(policy::check_rego(path));
        }
        if let Some(gateway) = &settings.gateway {
            self.collect_error(crate::gateway::check(gateway));
        }
        if identity.files.is_some() {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            self.collect_error(runtime.block_on(Identity::start(settings)));
        }
        let issuer_roots = identity.issuer.as_ref().map(|issuer| issuer.roots.clone());
        let certificates = [
            &issuer_roots,
            &registry.tls.roots,
            &registry.tls.cert,
            &store.tls.roots,
            &store.tls.cert,
            &settings.tracing.roots,
        ];
        for file in certificates.into_iter().flatten() {
            self.collect_error(holds_pem::<CertificateDer>(file, "certificate"));
        }
        for file in [&registry.tls.key, &store.tls.key].into_iter().flatten() {
            self.collect_error(holds_pem::<PrivateKeyDer>(file, "private key"));
        }
        Ok(json!({
            "agent": name,
            "instance": agent.instance,
            "port": agent.port,
            "listen": {"local": listen.local, "mesh": listen.mesh, "admin": listen.admin},
            "lease_ttl": humantime::format_duration(registry.lease_ttl).to_string(),
            "trust_domain": identity.trust_domain,
            "store": if store.names_redis() { "redis" } else { "memory" },
            "allow": policy.allow.clone().unwrap_or_else(|| vec![NamePattern::neighbours_of(&name)]),
            "roles": policy.roles,
            "profile": profile,
        }))
    }

    fn profile(
        &mut self,
        file: &Path,
        name: Option<&AgentName>,
        limits: &Limits,
    ) -> anyhow::Result<Profile> {
        let (source, text) = (file.display().to_string(), config::read_text(file)?);
        let (profile, warnings) = config::parse_profile(&source, text, name, limits)?;
        self.warnings.extend(warnings);
        let unkeyed = profile.unkeyed_writes();
        self.advice.extend(unkeyed.map(|found| format!("{source}: {found}: set idempotency.key")));
        Ok(profile)
    }

    /// Keeps an error for the end, so that one run shows the faults of every file.
    fn collect_error<T>(&mut self, checked: anyhow::Result<T>) -> Option<T> {
        checked.map_err(|error| self.errors.push(format!("{error:#}"))).ok()
    }
}

fn holds_pem<T: PemObject>(file: &Path, what: &str) -> anyhow::Result<()> {
    // The parser's own message may quote a line of a private key.
    let found = T::from_pem_slice(config::read_text(file)?.as_bytes()).is_ok();
    ensure!(found, "{} holds no {what} in PEM form: give the file that does", file.display());
    Ok(())
}
