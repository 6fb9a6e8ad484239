//! Whether the agent is running right now, known sooner than a health probe could tell.
//!
//! Every answer is a sign of life. When there has been none for a moment, the agent is checked with
//! a connection that is closed without a request. The kernel accepts it even for a stopped process,
//! but only a running server closes its own end. No route runs, so nothing is logged, and a slow
//! health route makes no difference.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Notify,
    time::{Instant, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

/// A server that answers a probe sent this long after an open check is ignoring the check.
const OVERTAKEN_BY: Duration = Duration::from_millis(500);

/// How long such a server is taken to be running, without being checked.
const UNCHECKED_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Liveness {
    state: Mutex<State>,
    signs: Notify,
}

#[derive(Default)]
struct State {
    last_sign: Option<Instant>,
    /// When someone first asked, since the last sign.
    asked: Option<Instant>,
    /// At most one is open, since each takes a place in a stopped agent's short accept queue.
    check: Option<(Instant, AbortOnDropHandle<()>)>,
    unchecked_until: Option<Instant>,
}

impl Liveness {
    pub(super) fn note_sign(&self) {
        let mut state = self.state.lock();
        state.last_sign = Some(Instant::now());
        if state.asked.take().is_some() {
            self.signs.notify_waiters();
        }
    }

    /// Notes the answer to a probe that was `sent` on a connection of its own.
    pub(super) fn note_probe(&self, sent: Instant) {
        let mut state = self.state.lock();
        if state.check.take_if(|(began, _)| *began + OVERTAKEN_BY < sent).is_some() {
            state.unchecked_until = Some(Instant::now() + UNCHECKED_FOR);
        }
        drop(state);
        self.note_sign();
    }

    pub(super) fn last_sign(&self) -> Option<Instant> {
        self.state.lock().last_sign
    }

    /// Waits for a sign of life, until the agent has been silent for `patience` since it was first
    /// asked. So once a check is overdue, later callers learn it at once.
    pub(super) async fn confirm<F>(
        self: &Arc<Self>,
        patience: Duration,
        connect: impl FnOnce() -> F,
    ) -> bool
    where
        F: Future<Output = std::io::Result<TcpStream>> + Send + 'static,
    {
        let (sign, now) = (self.signs.notified(), Instant::now());
        let asked = {
            let mut state = self.state.lock();
            if state.unchecked_until.is_some_and(|until| now < until) {
                return true;
            }
            if state.check.is_none() {
                let (liveness, connection) = (self.clone(), connect());
                let task = tokio::spawn(async move {
                    // A refusal ends the wait too: delivery then finds out what is wrong.
                    let _ = async { closed_by_server(connection.await?).await }.await;
                    let _finished = liveness.state.lock().check.take();
                    liveness.note_sign();
                });
                state.check = Some((now, AbortOnDropHandle::new(task)));
            }
            *state.asked.get_or_insert(now)
        };
        timeout_at(asked + patience, sign).await.is_ok()
    }
}

/// Ends when the server closes or says anything, as an HTTP/2 server does unasked.
async fn closed_by_server(mut stream: TcpStream) -> std::io::Result<usize> {
    stream.shutdown().await?;
    stream.read(&mut [0; 256]).await
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::net::TcpListener;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);
    const SHORT: Duration = Duration::from_millis(20);

    #[tokio::test]
    async fn a_server_that_does_not_accept_is_silent_and_gets_one_check() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, liveness) = (listener.local_addr().unwrap(), Arc::<Liveness>::default());
        let confirm = |patience| liveness.confirm(patience, move || TcpStream::connect(address));
        for _ in 0..3 {
            assert!(!confirm(SHORT).await);
        }
        let wake = async { drop(listener.accept().await) };
        assert!(tokio::join!(confirm(LONG), wake).0);
        assert!(listener.accept().now_or_never().is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_answers_probes_but_not_checks_is_left_unchecked() {
        let liveness = Arc::<Liveness>::default();
        let confirm = || liveness.confirm(SHORT, std::future::pending);
        assert!(!confirm().await);
        liveness.note_probe(Instant::now());
        assert!(!confirm().await);
        tokio::time::advance(OVERTAKEN_BY).await;
        liveness.note_probe(Instant::now());
        assert!(confirm().await);
        tokio::time::advance(UNCHECKED_FOR).await;
        assert!(!confirm().await);
    }
}
