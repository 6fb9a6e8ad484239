//! The HTTP/1 connections to the agent that wait for their next request.
//!
//! A request written to a connection that the agent is just closing is lost in a way that cannot
//! be told from a crash, so it could never be resent. The pool therefore avoids the race: it reuses
//! connections only for an agent seen to keep them, and only within a second of their last answer.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::connection::Connection;

/// Half the shortest idle time-out in common servers, gunicorn's 2 s.
pub const IDLE_LIMIT: Duration = Duration::from_secs(1);

/// How long nothing is reused after the agent has closed a connection without saying it would.
const DISTRUST: Duration = Duration::from_secs(30);

/// `B` is the requests' body.
pub struct IdlePool<B>(Arc<Mutex<Idle<B>>>);

struct Idle<B> {
    /// Oldest first.
    connections: VecDeque<(Instant, Connection<B>)>,
    /// `None` for an agent that is not known to keep connections.
    reuse_from: Option<Instant>,
    sweeping: bool,
}

/// A connection that may be used again once its answer has been read to the end.
pub struct Reusable<B>(Connection<B>, Arc<Mutex<Idle<B>>>);

impl<B> IdlePool<B> {
    pub fn new() -> Self {
        let idle = Idle { connections: VecDeque::new(), reuse_from: None, sweeping: false };
        Self(Arc::new(Mutex::new(idle)))
    }

    /// Closes what waits, and says whether connections are kept from now on.
    pub fn reset(&self, reuse: bool) {
        let mut idle = self.0.lock();
        idle.connections.clear();
        idle.reuse_from = reuse.then(Instant::now);
    }

    pub fn reusable(&self, connection: Connection<B>) -> Reusable<B> {
        Reusable(connection, self.0.clone())
    }

    /// The connection that answered last, so that spare ones age and close.
    pub fn take(&self) -> Option<Connection<B>> {
        let mut idle = self.0.lock();
        let newest = idle
            .connections
            .iter()
            .rposition(|(_, Connection { sender, .. })| sender.is_ready() || sender.is_closed())?;
        let (since, connection) = idle.connections.remove(newest)?;
        if since.elapsed() >= IDLE_LIMIT {
            return None;
        }
        if connection.sender.is_closed() {
            idle.connections.clear();
            idle.reuse_from = Some(Instant::now() + DISTRUST);
            return None;
        }
        Some(connection)
    }
}

impl<B: Send + 'static> Reusable<B> {
    pub fn give_back(connection: &mut Option<Self>) {
        let Some(Self(connection, pool)) = connection.take() else { return };
        let (now, mut idle) = (Instant::now(), pool.lock());
        if idle.reuse_from.is_some_and(|from| from <= now) {
            idle.connections.push_back((now, connection));
            if !std::mem::replace(&mut idle.sweeping, true) {
                tokio::spawn(sweep(Arc::downgrade(&pool)));
            }
        }
    }
}

/// Closes connections that are too old to reuse, for as long as there are any.
async fn sweep<B>(pool: Weak<Mutex<Idle<B>>>) {
    loop {
        sleep(IDLE_LIMIT / 2).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut idle = pool.lock();
        idle.connections.retain(|(since, _)| since.elapsed() < IDLE_LIMIT);
        if idle.connections.is_empty() {
            idle.sweeping = false;
            return;
        }
    }
}
