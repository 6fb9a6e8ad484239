//! An output that never blocks its writers. Lines gather in a bounded buffer that a thread of its
//! own empties; when the reader stops reading, new lines are dropped and counted.

use std::{
    io::Write,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

/// Several thousand audit lines.
const CAPACITY: usize = 2 << 20;

/// The pause between writes, so that a busy sidecar makes one system call for many lines.
const GATHER: Duration = Duration::from_millis(10);

/// A write that takes longer means that the reader has stopped reading.
const STUCK_AFTER: Duration = Duration::from_secs(1);

pub struct Sink {
    queue: Mutex<Queue>,
    filled: Condvar,
    awaited: Condvar,
    emptied: Condvar,
    dropped: AtomicU64,
}

struct Queue {
    lines: Vec<u8>,
    writing_since: Option<Instant>,
    /// Each is dropped once the lines so far have been written.
    waiting: Vec<oneshot::Sender<()>>,
}

impl Sink {
    pub const fn new() -> Self {
        Self {
            queue: Mutex::new(Queue {
                lines: Vec::new(),
                writing_since: None,
                waiting: Vec::new(),
            }),
            filled: Condvar::new(),
            awaited: Condvar::new(),
            emptied: Condvar::new(),
            dropped: AtomicU64::new(0),
        }
    }

    /// Queues the whole line that `write` appends.
    pub fn line(&self, write: impl FnOnce(&mut Vec<u8>)) {
        let mut queue = self.queue.lock();
        if queue.lines.len() >= CAPACITY {
            self.dropped.fetch_add(1, Relaxed);
            return;
        }
        write(&mut queue.lines);
        self.filled.notify_one();
    }

    /// Resolves once the lines so far have left the process, or the reader proves to be stuck.
    pub async fn written(&self) {
        let (sender, written) = oneshot::channel();
        {
            let mut queue = self.queue.lock();
            if queue.writing_since.is_some_and(|since| since.elapsed() > STUCK_AFTER) {
                return;
            }
            queue.waiting.push(sender);
        }
        self.filled.notify_one();
        self.awaited.notify_one();
        let _ = tokio::time::timeout(STUCK_AFTER, written).await;
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// Copies queued lines to `output` for ever.
    pub fn run(&self, mut output: impl Write) {
        let mut batch = Vec::new();
        loop {
            let mut queue = self.queue.lock();
            queue.writing_since = None;
            self.emptied.notify_all();
            self.awaited.wait_while_for(&mut queue, |queue| queue.waiting.is_empty(), GATHER);
            self.filled
                .wait_while(&mut queue, |queue| queue.lines.is_empty() && queue.waiting.is_empty());
            std::mem::swap(&mut queue.lines, &mut batch);
            let _waiting = std::mem::take(&mut queue.waiting);
            queue.writing_since = Some(Instant::now());
            drop(queue);
            if output.write_all(&batch).and_then(|()| output.flush()).is_err() {
                self.dropped
                    .fetch_add(batch.iter().filter(|b| **b == b'\n').count() as u64, Relaxed);
            }
            batch.clear();
            batch.shrink_to(CAPACITY / 16);
        }
    }

    /// Waits until all is written, or for `patience`.
    pub fn flush(&self, patience: Duration) {
        let busy = |queue: &mut Queue| queue.writing_since.is_some() || !queue.lines.is_empty();
        self.emptied.wait_while_for(&mut self.queue.lock(), busy, patience);
    }
}

/// The log formatter writes each event in one call.
impl Write for &Sink {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.line(|lines| lines.extend_from_slice(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
