//! Combines the profile file and what the agent says of itself into the active profile.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    adapters::{Discovered, Observed},
    config::{self, Settings},
    inbound::ActiveProfile,
    policy::{Contracts, overlay},
    protocol::{AgentName, Capability, Profile},
};

pub struct ProfileSources {
    name: AgentName,
    pub observed: Arc<Observed>,
    sources: Mutex<Sources>,
    current: watch::Sender<Option<Arc<ActiveProfile>>>,
    file_watch: OnceLock<config::Watch>,
}

#[derive(Clone, PartialEq)]
pub struct Sources {
    /// The last good profile file; empty if there is none.
    pub file: Profile,
    /// Why a newer profile file is not in use.
    pub file_problem: Option<String>,
    /// What the agent has added with `PUT /v1/profile`.
    pub overlay: Profile,
    /// What the agent said, or why that is not known. `None` until it has been asked.
    pub described: Option<Result<Description, String>>,
}

/// A definite answer. With no capabilities, it says that the agent has no document.
#[derive(Clone, Default, PartialEq)]
pub struct Description {
    pub capabilities: Option<Vec<Capability>>,
    pub legacy_headers: bool,
    /// Its A2A card and MCP tools.
    pub discovered: Discovered,
}

impl ProfileSources {
    /// Reads the profile file, and follows it.
    pub fn start(settings: &Settings) -> anyhow::Result<Arc<Self>> {
        let sources = Sources {
            file: Profile::default(),
            file_problem: None,
            overlay: Profile::default(),
            described: None,
        };
        let profiles = Arc::new(Self {
            name: settings.agent.name()?,
            observed: Arc::default(),
            sources: Mutex::new(sources),
            current: watch::Sender::new(None),
            file_watch: OnceLock::new(),
        });
        let Some(path) = settings.agent.profile.clone() else { return Ok(profiles) };
        let (paths, name, limits) = ([path.clone()], profiles.name.clone(), settings.limits);
        let load = move || config::load_profile(&path, &name, &limits);
        let (weak, reload) = (Arc::downgrade(&profiles), load.clone());
        // Watched before it is read, so that no change falls between the two.
        let watch = config::watch(&paths, move || {
            if let Some(profiles) = weak.upgrade() {
                profiles.update(|sources| sources.reloaded(reload()));
            }
        })?;
        profiles.file_watch.get_or_init(|| watch);
        profiles.update(|sources| load().map(|profile| sources.file = profile))?;
        Ok(profiles)
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<Arc<ActiveProfile>>> {
        self.current.subscribe()
    }

    pub fn sources(&self) -> Sources {
        self.sources.lock().clone()
    }

    /// Changes the sources, and publishes the profile if that changed it.
    pub fn update<T>(&self, change: impl FnOnce(&mut Sources) -> T) -> T {
        let mut sources = self.sources.lock();
        let before = sources.clone();
        let result = change(&mut sources);
        if *sources != before {
            self.current.send_replace(sources.combine(&self.name, &self.observed).map(Arc::new));
        }
        result
    }
}

impl Sources {
    /// `None` while it is not known which paths are open: an agent that has yet to answer might
    /// be about to close all but a few.
    fn combine(&self, name: &AgentName, observed: &Arc<Observed>) -> Option<ActiveProfile> {
        let described = self.described.as_ref()?.as_ref().ok();
        let mut profile = overlay::merge(&self.file, &self.overlay);
        if profile.capabilities.is_none() {
            profile.capabilities = described?.capabilities.clone();
        }
        if let Some(described) = described {
            described.discovered.add_to(&mut profile, self.file.capabilities.is_some());
        }
        (profile.agent_id, profile.namespace) =
            (Some(name.id().to_owned()), Some(name.namespace().to_owned()));
        let legacy_headers = described.is_some_and(|described| described.legacy_headers);
        Some(ActiveProfile {
            contracts: Contracts::of(&profile),
            profile: Arc::new(profile),
            legacy_headers,
            is_closed: self.file.capabilities.is_some(),
            observed: observed.clone(),
        })
    }

    fn reloaded(&mut self, loaded: anyhow::Result<Profile>) {
        let problem = loaded.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(error) = problem.as_ref().filter(|_| problem != self.file_problem) {
            tracing::warn!(error, "cannot reload the profile: the last good version stays");
        }
        self.file_problem = problem;
        if let Some(profile) = loaded.ok().filter(|profile| *profile != self.file) {
            tracing::info!("profile reloaded");
            self.file = profile;
        }
    }
}
