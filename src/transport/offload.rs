//! Keeps work on a large body off the data thread, where it would hold up every other call.

use tokio::sync::Semaphore;

/// Work on a body up to this size is shorter than a trip to another thread is worth.
pub const SMALL: usize = 16 << 10;

/// More threads would only take the processor from the data thread.
static THREADS: Semaphore = Semaphore::const_new(2);

/// Does `work`, which grows with `size` bytes: at once if that is small, else on another thread.
pub async fn offload<T: Send + 'static>(
    size: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if size <= SMALL {
        return work();
    }
    let turn = THREADS.acquire().await;
    let done = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work()
    });
    match done.await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and will drop this future too.
        Err(Err(_)) => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[tokio::test]
    async fn only_large_work_leaves_the_thread() {
        let here = thread::current().id();
        assert_eq!(offload(SMALL, || thread::current().id()).await, here);
        assert_ne!(offload(SMALL + 1, || thread::current().id()).await, here);
    }
}
