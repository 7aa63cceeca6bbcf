//! The caller's handle to one job. It shares the job with the connection actor and the job's slices.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::blocking;
use crate::actors::{Command, ConnectionHandle};
use crate::error::Result;
use crate::protocol::{Job, Timeouts};
use crate::runtime::{fence, wakers};
use crate::sync::Watch;
use crate::transport::InlinePath;

/// A started transfer. It runs whether or not it is polled, and gives the number of bytes moved.
///
/// `Ok` means that the bytes are in place. After `Err` nothing touches the local blocks any more,
/// and the contents of the destination's blocks are unspecified. The one exception is
/// [`FenceFailed`](crate::ErrorKind::FenceFailed).
///
/// Dropping it, as a timeout or an aborted task does, cancels it, and returns once the local blocks
/// are quiet. For that it may block while a copy ends, or while queue pairs are cut off. To wait
/// without blocking, [`cancel`](Self::cancel) it and await it.
///
/// Awaiting `&mut transfer` is cancel-safe, and awaiting again gives the same result.
#[must_use = "dropping a transfer cancels it; await it, or call `detach`"]
pub struct Transfer {
    job: Arc<Job>,
    watch: Watch,
    connection: Arc<ConnectionHandle>,
    /// Where a caller that blocks can poll for the answer itself.
    inline: Option<Weak<dyn InlinePath>>,
    detached: bool,
}

/// How far a [`Transfer`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes in place; for a send, the bytes that the peer has begun to take.
    pub done: u64,
    /// The bytes to move; for a receive with no message yet, the room for them.
    pub total: u64,
}

impl Transfer {
    pub(crate) fn new(
        job: Arc<Job>,
        inline: Option<Weak<dyn InlinePath>>,
        connection: Arc<ConnectionHandle>,
    ) -> Self {
        Self { watch: job.gate().watch(), job, connection, inline, detached: false }
    }

    /// Fails the transfer once it has made no progress for this long, in place of
    /// [`Config::timeout`](crate::Config::timeout).
    pub fn timeout(self, without_progress: Duration) -> Self {
        self.retime(|timeouts| timeouts.stall = Some(without_progress))
    }

    /// Fails the transfer if it has not ended by `at`, however well it is going.
    pub fn deadline(self, at: Instant) -> Self {
        self.retime(|timeouts| timeouts.deadline = Some(at))
    }

    fn retime(self, change: impl FnOnce(&mut Timeouts)) -> Self {
        let is_known = {
            let mut timeouts = self.job.timeouts.lock();
            change(&mut timeouts);
            timeouts.is_known
        };
        if is_known {
            self.connection.retime(self.job.id);
        }
        self
    }

    /// Ends the transfer, whatever the peer does. Awaiting it then gives
    /// [`Cancelled`](crate::ErrorKind::Cancelled), or its result if that was already decided.
    pub fn cancel(&self) {
        self.job.cancel();
    }

    /// How far it has come.
    pub fn progress(&self) -> Progress {
        let total = self.job.total.load(Ordering::Relaxed);
        Progress { done: self.job.moved.load(Ordering::Relaxed).min(total), total }
    }

    /// The result, if the transfer has ended. It never blocks.
    pub fn result(&self) -> Option<Result<u64>> {
        let outcome = self.job.gate().is_quiet().then(|| self.job.outcome())??;
        Some(self.conclude(outcome))
    }

    fn conclude(&self, outcome: Result<()>) -> Result<u64> {
        let fenced = fence::check(self.job.gate());
        let fenced = fenced.map_err(|error| error.with_peer(&self.job.shared.peer));
        fenced.and(outcome).map(|()| self.progress().total)
    }

    /// Blocks this thread until the transfer ends.
    pub fn wait(mut self) -> Result<u64> {
        loop {
            if let Some(result) = self.wait_for(Duration::MAX) {
                return result;
            }
        }
    }

    /// Blocks this thread until the transfer ends, or gives `None` after `limit` and lets it go on.
    pub fn wait_for(&mut self, limit: Duration) -> Option<Result<u64>> {
        blocking::wait_for(self, limit)
    }

    /// Lets the transfer go on without a handle. If it fails, the next
    /// [`flush`](crate::Connection::flush) says so.
    ///
    /// It waits while 4,096 detached transfers of the connection are unfinished.
    ///
    /// Not cancel-safe: dropping the future cancels the transfer.
    pub async fn detach(mut self) {
        let room = Arc::clone(&self.connection.detached).acquire_owned();
        if let Ok(permit) = wakers::guarded(room).await {
            self.detached = true;
            self.connection.send(Command::Adopt(
                Arc::clone(&self.job),
                permit,
                Arc::clone(&self.connection),
            ));
        }
    }
}

impl Future for Transfer {
    type Output = Result<u64>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let polled = wakers::poll_guarded(cx, |cx| this.job.poll(&mut this.watch, cx));
        if let (Poll::Pending, Some(path)) = (&polled, &this.inline) {
            blocking::offer(|| Some((Arc::clone(&this.connection), path.upgrade()?, this.job.id)));
        }
        polled.map(|outcome| this.conclude(outcome))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if !self.detached {
            self.job.cancel();
            fence::block(self.job.gate());
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("progress", &self.progress())
            .field("result", &self.result())
            .finish()
    }
}
