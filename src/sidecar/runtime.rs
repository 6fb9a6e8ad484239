//! What a process that carries calls needs from the system: threads, descriptors and signals.

use std::{io, num::NonZeroU8, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    runtime::{Builder, Handle},
    signal::unix::{Signal, SignalKind, signal},
};

use crate::transport::Memory;

/// The threads that carry calls. They run until the process ends.
pub struct DataRuntime(Handle);

impl DataRuntime {
    pub fn start(workers: Option<NonZeroU8>) -> io::Result<Self> {
        // Every open call holds a socket, and the usual soft limit is 1,024.
        let most = getrlimit(Resource::Nofile).maximum;
        if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }) {
            tracing::warn!(%error, "cannot raise the limit on open files");
        }
        // One thread needs no work stealing, and is much cheaper without it.
        let runtime = match workers.map_or(1, NonZeroU8::get) {
            1 => Builder::new_current_thread().enable_all().build(),
            many => Builder::new_multi_thread()
                .worker_threads(many.into())
                .thread_name("data")
                .enable_all()
                .build(),
        }?;
        let handle = runtime.handle().clone();
        thread::Builder::new()
            .name("data".into())
            .spawn(move || runtime.block_on(Memory::give_back()))?;
        Ok(Self(handle))
    }

    pub fn handle(&self) -> &Handle {
        &self.0
    }
}

/// SIGTERM and SIGINT. Listen before anything slow: as process 1, a signal with no handler is lost.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }

    /// SIGINT alone: a person who will not wait. Supervisors repeat SIGTERM without meaning that.
    pub async fn next_interrupt(&mut self) {
        self.interrupt.recv().await;
    }
}
