//! Threads for calls that may block: on a name server, a disk or a device.
//!
//! tokio's pool panics if it has no thread and cannot start one, as in a container at its limit of threads.
//! This one always keeps a thread, so at that limit calls only wait their turn.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::oneshot;

use super::numa::unconfined;
use crate::error::{Error, Result};

/// A thread ends after this long without a call, unless it is the last.
const LINGER: Duration = Duration::from_secs(10);
const UNPOISONED: &str = "no call runs under the lock";

/// The threads end once the last clone is gone and every call has run. Nobody waits for that.
///
/// The queue has no limit of its own, so each user bounds the calls that it starts.
#[derive(Clone)]
pub(crate) struct BlockingPool(Arc<ClosePoolOnDrop>);

struct ClosePoolOnDrop(Arc<PoolShared>);

struct PoolShared {
    name: String,
    most_threads: usize,
    state: Mutex<PoolState>,
    has_work: Condvar,
    is_idle: Condvar,
}

#[derive(Default)]
struct PoolState {
    queue: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    /// The calls that are queued or running.
    calls: usize,
    is_closed: bool,
}

impl BlockingPool {
    pub(crate) fn start(name: impl Into<String>, most_threads: usize) -> Result<Self> {
        let (name, (state, has_work, is_idle)) = (name.into(), Default::default());
        let shared = Arc::new(PoolShared { name, most_threads, state, has_work, is_idle });
        shared.add_thread(&mut shared.lock())?;
        Ok(Self(Arc::new(ClosePoolOnDrop(shared))))
    }

    pub(crate) fn spawn(&self, call: impl FnOnce() + Send + 'static) {
        let shared = &self.0.0;
        let mut state = shared.lock();
        state.queue.push_back(Box::new(call));
        state.calls += 1;
        if state.calls > state.threads
            && state.threads < shared.most_threads
            && let Err(error) = shared.add_thread(&mut state)
        {
            tracing::debug!(%error, "a blocking call waits for its turn");
        }
        drop(state);
        shared.has_work.notify_one();
    }

    /// Starts the call now. It runs to its end even if the future is dropped.
    pub(crate) fn run<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        call: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F> {
        let (sender, result) = oneshot::channel();
        self.spawn(move || drop(sender.send(call())));
        async { result.await.map_err(|_| Error::engine_stopped()) }
    }

    /// Blocks until no call is queued or running.
    pub(crate) fn wait_until_idle(&self) {
        let shared = &self.0.0;
        drop(shared.is_idle.wait_while(shared.lock(), |state| state.calls > 0));
    }
}

impl Drop for ClosePoolOnDrop {
    fn drop(&mut self) {
        self.0.lock().is_closed = true;
        self.0.has_work.notify_all();
    }
}

impl PoolShared {
    fn lock(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().expect(UNPOISONED)
    }

    fn add_thread(self: &Arc<Self>, state: &mut PoolState) -> Result<()> {
        let (thread, shared) = (std::thread::Builder::new().name(self.name.clone()), self.clone());
        thread.spawn(unconfined(move || shared.work())).map_err(Error::no_thread)?;
        state.threads += 1;
        Ok(())
    }

    fn work(&self) {
        let (mut state, mut has_lingered) = (self.lock(), false);
        loop {
            if let Some(call) = state.queue.pop_front() {
                drop(state);
                let _ = catch_unwind(AssertUnwindSafe(call));
                (state, has_lingered) = (self.lock(), false);
                state.calls -= 1;
                if state.calls == 0 {
                    self.is_idle.notify_all();
                }
            } else if state.is_closed || (has_lingered && state.threads > 1) {
                state.threads -= 1;
                return;
            } else if state.threads == 1 {
                (state, has_lingered) = (self.has_work.wait(state).expect(UNPOISONED), false);
            } else {
                let (guard, waited) = self.has_work.wait_timeout(state, LINGER).expect(UNPOISONED);
                (state, has_lingered) = (guard, waited.timed_out());
            }
        }
    }
}

#[test]
fn calls_that_wait_for_each_other_get_a_thread_each() {
    let pool = BlockingPool::start("pool", 8).unwrap();
    let barrier = Arc::new(std::sync::Barrier::new(8));
    let calls = vec![barrier; 8].into_iter().map(|barrier| pool.run(move || barrier.wait()));
    let ended = futures::executor::block_on(futures::future::try_join_all(calls)).unwrap();
    assert_eq!(ended.iter().filter(|it| it.is_leader()).count(), 1);
    pool.wait_until_idle();
}
