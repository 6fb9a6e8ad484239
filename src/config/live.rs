//! A value that follows the file it was read from, and keeps its last good version.

use std::{path::Path, sync::Arc};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::{Watch, watch::Seen};

pub struct Live<T> {
    shared: Arc<Shared<T>>,
    _watch: Option<Watch>,
}

struct Shared<T> {
    value: ArcSwap<T>,
    problem: Mutex<Option<String>>,
}

impl<T: Send + Sync + 'static> Live<T> {
    /// For a value that came from no file.
    pub fn fixed(value: T) -> Self {
        let shared = Shared { value: ArcSwap::from_pointee(value), problem: Mutex::default() };
        Self { shared: Arc::new(shared), _watch: None }
    }

    /// Fails if the first version is bad. `what` names the value in the log.
    pub fn follow(
        what: &'static str,
        path: &Path,
        read: impl Fn(&Path) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<Self> {
        // Recorded before it is read, so that no change falls between the two.
        let seen = Seen::now(&[path.to_owned()])?;
        let first = Self::fixed(read(path)?);
        let (shared, path) = (first.shared.clone(), path.to_owned());
        let watch = seen.watch(move || match read(&path) {
            Ok(value) => {
                shared.problem.lock().take();
                shared.value.store(Arc::new(value));
                tracing::info!(path = %path.display(), "{what} reloaded");
            }
            Err(error) => {
                let error = format!("{error:#}");
                shared.problem.lock().replace(error.clone());
                tracing::warn!(error, "cannot reload the {what}: the last good version stays");
            }
        })?;
        Ok(Self { _watch: Some(watch), ..first })
    }

    pub fn get(&self) -> Arc<T> {
        self.shared.value.load_full()
    }

    /// Why the file's newest version is not in use.
    pub fn problem(&self) -> Option<String> {
        self.shared.problem.lock().clone()
    }
}
