//! Groups of tasks and blocking jobs that stop together. Ending a group is this layer's fence: afterwards its
//! transfers are dropped and its jobs have returned, so nothing of it touches the caller's memory.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::storage::Scratch;
use crate::runtime::{BlockingPool, wakers};
use crate::{Error, ErrorKind, Result};

#[derive(Clone)]
pub(super) struct TaskScope {
    runtime: Handle,
    pool: BlockingPool,
    threads: usize,
    stop: CancellationToken,
    /// Its own is last, after those of its ancestors.
    trackers: Vec<TaskTracker>,
}

fn stopped() -> Error {
    Error::new(ErrorKind::Cancelled, "it was stopped")
}

impl TaskScope {
    /// `threads` is how many share the work of one `map`.
    pub(super) fn new(runtime: Handle, pool: BlockingPool, threads: usize) -> Self {
        Self {
            runtime,
            pool,
            threads,
            stop: CancellationToken::new(),
            trackers: vec![TaskTracker::new()],
        }
    }

    pub(super) fn child(&self) -> Self {
        let trackers = self.trackers.iter().cloned().chain([TaskTracker::new()]).collect();
        Self {
            runtime: self.runtime.clone(),
            pool: self.pool.clone(),
            threads: self.threads,
            stop: self.stop.child_token(),
            trackers,
        }
    }

    fn tokens(&self) -> Vec<TaskTrackerToken> {
        self.trackers.iter().map(TaskTracker::token).collect()
    }

    /// Runs `work` in the present task, as a member of the group.
    pub(super) async fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        // The tokens come before the check for a stop. So either `end` waits for us, or we never begin.
        let _tokens = self.tokens();
        self.stop.run_until_cancelled(work).await.unwrap_or_else(|| Err(stopped()))
    }

    /// Starts `work` on this layer's thread. It goes on if the result is not awaited.
    pub(super) fn spawn<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (scope, tokens) = (self.clone(), self.tokens());
        let task = self.runtime.spawn(async move {
            let _tokens = tokens;
            scope.run(work).await
        });
        wakers::guarded(async { task.await.unwrap_or_else(|_| Err(stopped())) })
    }

    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (tokens, stop) = (self.tokens(), self.stop.clone());
        let task = self.pool.run(move || {
            let (_tokens, job) = (tokens, job);
            if stop.is_cancelled() { Err(stopped()) } else { job() }
        });
        task.await.unwrap_or_else(|_| Err(stopped()))
    }

    /// Runs `job` for each number below `count`, on several threads, and gives the results in order.
    pub(super) async fn map<T: Send + 'static>(
        &self,
        count: usize,
        job: impl Fn(usize, &mut Scratch) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        /// Each thread takes this many in a row, which keeps a file's reads and writes mostly in order.
        const TURN: usize = 16;
        let (shared, abandoned) = (Arc::new((job, AtomicUsize::new(0))), self.stop.child_token());
        let _on_failure = abandoned.clone().drop_guard();
        let threads = (0..self.threads.min(count.div_ceil(TURN))).map(|_| {
            let (shared, abandoned) = (Arc::clone(&shared), abandoned.clone());
            self.blocking(move || {
                let ((job, next), mut scratch, mut turns) =
                    (&*shared, Scratch::default(), Vec::new());
                while let first = next.fetch_add(TURN, Ordering::Relaxed)
                    && first < count
                {
                    if abandoned.is_cancelled() {
                        return Err(stopped());
                    }
                    let results =
                        (first..count.min(first + TURN)).map(|index| job(index, &mut scratch));
                    turns.push((first, results.collect::<Result<Vec<T>>>()?));
                }
                Ok(turns)
            })
        });
        let mut turns: Vec<_> =
            futures::future::try_join_all(threads).await?.into_iter().flatten().collect();
        turns.sort_unstable_by_key(|(first, _)| *first);
        Ok(turns.into_iter().flat_map(|(_, results)| results).collect())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.trackers.last().is_none_or(TaskTracker::is_empty)
    }

    /// Stops the group at the call. The future ends once it is quiet.
    pub(super) fn end(&self) -> impl Future<Output = ()> + Send + use<> {
        let tracker = self.trackers.last().expect("a scope has its own").clone();
        self.stop.cancel();
        tracker.close();
        wakers::guarded(async move { tracker.wait().await })
    }
}

/// Ends a scope when it is dropped, and blocks until that is quiet. Only callers hold one: this layer's own
/// thread would wait for itself.
pub(super) struct EndOnDrop(pub(super) TaskScope);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        crate::wait_for(&mut pin!(self.0.end()), Duration::MAX);
    }
}
