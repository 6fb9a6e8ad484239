//! The dialer for the issuer's latest login, which may have a new password or name another Redis.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::dial::Dialer;
use crate::config::{RedisLogin, StoreSettings};

pub struct Dialers {
    settings: StoreSettings,
    latest: Mutex<(Option<watch::Receiver<RedisLogin>>, Arc<Dialer>)>,
    /// Of the store's first address, so that it stays the same through every move.
    pub id: String,
}

impl Dialers {
    pub fn new(
        settings: &StoreSettings,
        mut logins: Option<watch::Receiver<RedisLogin>>,
    ) -> anyhow::Result<Arc<Self>> {
        let login = logins.as_mut().map(|logins| logins.borrow_and_update().clone());
        let first = login.as_ref().and_then(|login| login.move_of(settings)?.former.first());
        let first = first.map(|first| Dialer::new(&settings.at(first), None)).transpose()?;
        let dialer = Arc::new(Dialer::new(settings, login)?);
        let id = first.as_ref().unwrap_or(&dialer).id();
        let latest = Mutex::new((logins, dialer));
        Ok(Arc::new(Self { settings: settings.clone(), latest, id }))
    }

    /// The same one until the login changes.
    pub fn latest(&self) -> Arc<Dialer> {
        let (logins, dialer) = &mut *self.latest.lock();
        if let Some(logins) = logins.as_mut().filter(|it| it.has_changed().unwrap_or(false)) {
            let login = logins.borrow_and_update().clone();
            match Dialer::new(&self.settings, Some(login)) {
                Ok(next) => *dialer = Arc::new(next),
                Err(error) => {
                    tracing::warn!(error = format!("{error:#}"), "cannot use the new Redis login");
                }
            }
        }
        dialer.clone()
    }
}
