//! A job is one operation on a connection: a transfer, a query or a flush.
//!
//! The caller's handle, the protocol and the job's slices all share it. Any of them may decide its
//! outcome, and the first to do so wins. The caller wakes when the job's gate is closed and quiet.

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::shared::{ConnectionShared, Event, JobId};
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::limits;
use crate::memory::Plan;
use crate::sync::{Counter, Gate, Watch};
use crate::wire::{Access, Page, Query};

#[derive(Debug)]
pub(crate) enum Work {
    Write,
    Read,
    Send,
    Receive,
    Notify,
    Query(Query, Arc<OnceLock<Page>>),
    Flush,
    /// Ends once there is a link.
    Connect,
}

impl Work {
    /// Whether the statistics count it.
    fn is_transfer(&self) -> bool {
        !matches!(self, Self::Query(..) | Self::Flush | Self::Connect)
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Timeouts {
    pub(crate) stall: Option<Duration>,
    pub(crate) deadline: Option<Instant>,
    /// The protocol has read both, and must be told if they change.
    pub(crate) is_known: bool,
}

pub(crate) struct Job {
    pub(crate) id: JobId,
    pub(crate) work: Work,
    pub(crate) plan: Arc<Plan>,
    pub(crate) notification: Option<Vec<u8>>,
    pub(crate) moved: Arc<AtomicU64>,
    /// The plan's length, until a receive learns its message's.
    pub(crate) total: AtomicU64,
    pub(crate) timeouts: Mutex<Timeouts>,
    /// The time of the last `note_progress`.
    pub(crate) progress_at: Mutex<Option<Instant>>,
    pub(crate) shared: Arc<ConnectionShared>,
    counter: Counter<Error>,
    started: Instant,
}

impl Job {
    pub(crate) fn new(
        id: JobId,
        work: Work,
        plan: Plan,
        notification: Option<Vec<u8>>,
        shared: Arc<ConnectionShared>,
        now: Instant,
    ) -> Self {
        shared.meter.begun.fetch_add(work.is_transfer().into(), Ordering::Relaxed);
        // Any other job needs more than its bytes to end. So its counter has one unit that no slice takes.
        let ends_with_data = matches!(work, Work::Write | Work::Read) && notification.is_none();
        Self {
            id,
            work,
            counter: Counter::new(plan.bytes() + u64::from(!ends_with_data)),
            total: plan.bytes().into(),
            plan: Arc::new(plan),
            notification,
            moved: Arc::default(),
            timeouts: Mutex::default(),
            progress_at: Mutex::default(),
            shared,
            started: now,
        }
    }

    /// Checks all that can be checked without the peer.
    pub(crate) fn check(&self, engine: EngineId) -> Result<()> {
        let len = self.notification.as_ref().map_or(0, Vec::len);
        let limit = limits::NOTIFICATION_BYTES;
        if len > limit {
            let message = format!("a notification of {len} bytes is above the limit of {limit}");
            return Err(Error::over_limit(message));
        }
        self.plan.check_local(engine, matches!(self.work, Work::Read | Work::Receive))
    }

    pub(crate) fn remote_access(&self) -> Access {
        if matches!(self.work, Work::Write) { Access::Write } else { Access::Read }
    }

    /// Local memory is touched only under this gate.
    pub(crate) fn gate(&self) -> &Arc<Gate> {
        self.counter.gate()
    }

    /// Says that the job waits in a data path's own queue, and that this queue is moving.
    pub(crate) fn note_progress(&self, now: Instant) {
        *self.progress_at.lock() = Some(now);
    }

    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        self.counter.outcome()
    }

    pub(crate) fn poll(&self, watch: &mut Watch, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.counter.poll(watch, cx)
    }

    /// Fixes the outcome without waking the caller, and returns the one that stands.
    pub(crate) fn decide(&self, proposed: Result<()>, now: Instant) -> Result<()> {
        let proposed = proposed.map_err(|error| error.with_peer(&self.shared.peer));
        self.counter.decide(proposed, |outcome| self.account(outcome, now))
    }

    /// Counts bytes that are in place. The last of them end the job and wake its caller.
    pub(super) fn count_down(&self, bytes: u64, now: Instant) {
        self.counter.advance(bytes, |outcome| self.account(outcome, now));
    }

    pub(crate) fn cancel(&self) {
        if !self.gate().is_closed() {
            let _ = self.decide(
                Err(Error::new(ErrorKind::Cancelled, "the transfer was cancelled")),
                self.started,
            );
            // The actor must hear first, or the caller's retry could overtake slices in flight.
            self.shared.tell(Event::Cancelled(self.id));
            self.gate().close_urgently();
        }
    }

    /// Only a success needs the time, for its latency.
    fn account(&self, outcome: &Result<()>, now: Instant) {
        let Self { id, work, shared, .. } = self;
        if !work.is_transfer() {
            return;
        }
        let (peer, elapsed) = (&shared.peer, now - self.started);
        if let Err(error) = outcome {
            tracing::debug!(id, ?work, %error, "transfer failed");
            *shared.meter.counters.lock().errors.entry(error.kind()).or_default() += 1;
            return;
        }
        tracing::trace!(%peer, id, ?work, bytes = self.total.load(Ordering::Relaxed), ?elapsed, "transfer done");
        let mut counters = shared.meter.counters.lock();
        counters.transfers += 1;
        if !matches!(work, Work::Receive) {
            counters.record_latency(elapsed);
        }
    }
}

/// Makes sure that a job ends. Wherever it is dropped, even in a panic, the job's caller wakes.
pub(crate) struct CompletionGuard(pub(crate) Arc<Job>);

impl CompletionGuard {
    /// Fails a job that the protocol will never hear of.
    pub(crate) fn refuse(self, error: Error) {
        let error = error.with_peer(&self.shared.peer);
        self.counter.end(Err(error), |outcome| self.account(outcome, self.started));
    }
}

impl Deref for CompletionGuard {
    type Target = Arc<Job>;

    fn deref(&self) -> &Arc<Job> {
        &self.0
    }
}

impl Drop for CompletionGuard {
    fn drop(&mut self) {
        if !self.gate().is_closed() {
            self.counter
                .end(Err(self.shared.end_reason()), |outcome| self.account(outcome, self.started));
        }
    }
}
