//! One operation on a connection, as its handle, the connection actor and the shards share it.

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::detour::Leg;
use crate::descriptor::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{EngineId, GrantId};
use crate::limits;
use crate::memory::{Plan, Scatter};
use crate::stats::Tally;
use crate::sync::{Counter, Gate, Watch};
use crate::wire::control::{Page, Query};
use crate::wire::frame::{self, Kind};
use crate::wire::slicing::Cut;

pub(crate) type JobId = u64;

/// What a connection's jobs and shards share with it.
pub(crate) struct Ledger {
    /// The peer's address, as errors and logs name it.
    pub(crate) peer: Arc<str>,
    pub(crate) tally: Mutex<Tally>,
    pub(crate) bytes_sent: AtomicU64,
    pub(crate) bytes_received: AtomicU64,
    pub(crate) bytes_pulled: AtomicU64,
    /// Counted before anyone can see the failure.
    pub(super) failed_writes: AtomicU64,
    /// Why the connection has ended for good.
    pub(crate) end: OnceLock<Error>,
    /// Unbounded, so that it bypasses a full mailbox. Jobs and slices bound what is in it.
    events: flume::Sender<Event>,
}

/// What the connection actor hears before any further command.
pub(crate) enum Event {
    Answered {
        job: JobId,
        shard: usize,
        bytes: u64,
        result: Result<()>,
    },
    ShardLost {
        shard: usize,
        generation: u32,
        error: Error,
    },
    Cancelled(JobId),
    GpuEventEnded(JobId),
    /// A job that took the shortcut needs the actor after all. Its one slice is on shard 0.
    Departed(Ticket),
    /// For the first time since the last patrol.
    ShortcutTaken,
    /// Something that the actor checks on every turn has changed.
    Nudge,
}

impl Ledger {
    pub(crate) fn new(peer: Arc<str>, events: flume::Sender<Event>) -> Arc<Self> {
        let (bytes_sent, bytes_received, bytes_pulled, failed_writes, end) = Default::default();
        Arc::new(Self {
            peer,
            tally: Mutex::new(Tally::new()),
            bytes_sent,
            bytes_received,
            bytes_pulled,
            failed_writes,
            end,
            events,
        })
    }

    pub(crate) fn tell(&self, event: Event) {
        // An actor that has gone has already ended every job.
        let _ = self.events.send(event);
    }

    pub(crate) fn end_reason(&self) -> Error {
        self.end.get().cloned().unwrap_or_else(Error::engine_stopped).with_peer(&self.peer)
    }
}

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

#[derive(Clone, Copy, Default)]
pub(crate) struct Patience {
    pub(crate) stall: Option<Duration>,
    pub(crate) deadline: Option<Instant>,
    /// The actor has read the two, and must be told if they change.
    pub(crate) is_known: bool,
}

pub(crate) struct Job {
    pub(crate) id: JobId,
    pub(crate) work: Work,
    pub(crate) plan: Arc<Plan>,
    pub(crate) notice: Option<Vec<u8>>,
    pub(crate) moved: Arc<AtomicU64>,
    /// The plan's length, until a receive learns its message's.
    pub(crate) total: AtomicU64,
    pub(crate) patience: Mutex<Patience>,
    /// When a transport last saw the queue move that one of its slices is in.
    pub(crate) vouched_at: Mutex<Option<Instant>>,
    pub(crate) ledger: Arc<Ledger>,
    counter: Counter<Error>,
    started: Instant,
}

impl Job {
    pub(crate) fn new(
        id: JobId,
        work: Work,
        plan: Plan,
        notice: Option<Vec<u8>>,
        ledger: Arc<Ledger>,
    ) -> Self {
        // Where the actor has the last word, one unit is left that no slice counts down.
        let ends_with_data = matches!(work, Work::Write | Work::Read) && notice.is_none();
        Self {
            id,
            work,
            counter: Counter::new(plan.bytes() + u64::from(!ends_with_data)),
            total: plan.bytes().into(),
            plan: Arc::new(plan),
            notice,
            moved: Arc::default(),
            patience: Mutex::default(),
            vouched_at: Mutex::default(),
            ledger,
            started: Instant::now(),
        }
    }

    /// What can be checked without the peer.
    pub(crate) fn check(&self, engine: EngineId) -> Result<()> {
        let (len, limit) = (self.notice.as_ref().map_or(0, Vec::len), limits::NOTIFICATION_BYTES);
        if len > limit {
            let message = format!("a notification of {len} bytes is above the limit of {limit}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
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

    /// Says that the job is making progress, in a queue that its shard knows nothing of.
    pub(crate) fn vouch(&self, now: Instant) {
        *self.vouched_at.lock() = Some(now);
    }

    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        self.counter.outcome()
    }

    pub(crate) fn poll(&self, watch: &mut Watch, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.counter.poll(watch, cx)
    }

    /// Fixes the outcome without waking the caller, and returns the one that stands.
    pub(crate) fn decide(&self, proposed: Result<()>) -> Result<()> {
        let proposed = proposed.map_err(|error| error.with_peer(&self.ledger.peer));
        self.counter.decide(proposed, |outcome| self.account(outcome))
    }

    pub(crate) fn cancel(&self) {
        if !self.gate().is_closed() {
            let _ =
                self.decide(Err(Error::new(ErrorKind::Cancelled, "the transfer was cancelled")));
            // The actor must hear first, or the caller's retry could overtake slices in flight.
            self.ledger.tell(Event::Cancelled(self.id));
            self.gate().close_urgently();
        }
    }

    fn account(&self, outcome: &Result<()>) {
        let Self { id, work, ledger, .. } = self;
        if matches!(work, Work::Query(..) | Work::Flush | Work::Connect) {
            return;
        }
        let (peer, elapsed) = (&ledger.peer, self.started.elapsed());
        if let Err(error) = outcome {
            tracing::debug!(id, ?work, %error, "transfer failed");
            ledger.tally.lock().errors += 1;
            ledger.failed_writes.fetch_add(matches!(work, Work::Write).into(), Ordering::Relaxed);
            return;
        }
        tracing::trace!(%peer, id, ?work, bytes = self.total.load(Ordering::Relaxed), ?elapsed, "transfer done");
        let mut tally = ledger.tally.lock();
        tally.transfers += 1;
        if !matches!(work, Work::Receive) {
            tally.record_latency(elapsed);
        }
    }
}

/// The duty to end a job. Wherever it is dropped, the job ends and its caller wakes.
pub(crate) struct Ticket(pub(crate) Arc<Job>);

impl Ticket {
    /// Fails a job that the actor will never hear of, and so must not count as a write to wait for.
    pub(crate) fn refuse(self, error: Error) {
        let error = error.with_peer(&self.ledger.peer);
        self.counter.end(Err(error), |_| self.ledger.tally.lock().errors += 1);
    }
}

impl Deref for Ticket {
    type Target = Arc<Job>;

    fn deref(&self) -> &Arc<Job> {
        &self.0
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.gate().is_closed() {
            self.counter.end(Err(self.ledger.end_reason()), |outcome| self.account(outcome));
        }
    }
}

/// The unit of work of a shard, on every transport. The shard must `finish` it, or give it back when it stops.
pub(crate) struct Slice {
    pub(crate) job: Arc<Job>,
    pub(crate) cut: Cut,
    pub(crate) shard: usize,
    /// For a receive, the grant under which the message is read.
    pub(crate) message: Option<GrantId>,
    /// How many lanes have been lost under it.
    pub(crate) attempts: u8,
    /// A loan of it could not be pulled, so its bytes must travel.
    pub(crate) declined: bool,
    /// A queue pair has had it, so some of its bytes may have moved.
    pub(crate) was_posted: bool,
    pub(crate) leg: Option<Leg>,
}

impl Slice {
    /// All of a short job, for shard 0.
    pub(crate) fn whole(job: Arc<Job>) -> Self {
        let cut = job.plan.list().cut(0, 0, job.plan.bytes());
        Self {
            job,
            cut,
            shard: 0,
            message: None,
            attempts: 0,
            declined: false,
            was_posted: false,
            leg: None,
        }
    }

    /// For a refusal that the peer gave as soon as this attempt reached it. If nothing else of the
    /// transfer has left, the grant was gone before any of it arrived.
    pub(crate) fn refused_on_arrival(&self, refusal: Error) -> Error {
        let is_first_attempt = self.attempts == 0 && !self.declined && !self.was_posted;
        let is_whole = self.cut.bytes() == self.job.plan.bytes();
        if refusal.kind() == ErrorKind::Revoked && is_first_attempt && is_whole {
            refusal.as_stale()
        } else {
            refusal
        }
    }

    /// Appends the frame header and table that describe the remote side.
    pub(crate) fn encode_request(&self, tag: u64, out: &mut Vec<u8>) {
        let plan = &self.job.plan;
        let kind = if self.job.remote_access() == Access::Write { Kind::Write } else { Kind::Read };
        let grant = |index| self.message.unwrap_or_else(|| plan.grant(index));
        let groups = self.cut.groups(plan.list()).map(|group| (grant(group.grant), group.remote()));
        frame::encode_request(kind, tag, groups, out);
    }

    /// The local side.
    pub(crate) fn place(&self, scatter: &mut Scatter) {
        scatter.require(self.job.gate());
        match &self.leg {
            Some(leg) => leg.place(self.cut.bytes(), scatter),
            None => self.job.plan.place(self.cut, scatter),
        }
    }

    /// The source and the destination, if it is a copy that needs no peer.
    pub(crate) fn near_copy(&self) -> Option<(Scatter, Scatter)> {
        let leg = self.leg.as_ref().filter(|leg| leg.is_near)?;
        let (mut buffer, mut blocks) = Default::default();
        self.place(&mut buffer);
        self.job.plan.place(self.cut, &mut blocks);
        blocks.require(self.job.gate());
        Some(if leg.is_last { (buffer, blocks) } else { (blocks, buffer) })
    }

    /// The last slice of a transfer wakes its future from here, without a hop through the actor.
    pub(crate) fn finish(self, result: Result<()>) {
        if result.is_ok() && self.leg.as_ref().is_none_or(|leg| leg.is_last) {
            self.count_down();
        }
        self.report(result);
    }

    /// The first half of `finish`, for bytes that are in place.
    pub(crate) fn count_down(&self) {
        let (job, bytes) = (&self.job, self.cut.bytes());
        job.moved.fetch_add(bytes, Ordering::Relaxed);
        job.counter.advance(bytes, |outcome| job.account(outcome));
    }

    /// The second half.
    pub(crate) fn report(self, result: Result<()>) {
        let (job, bytes) = (&self.job, self.cut.bytes());
        job.ledger.tell(Event::Answered { job: job.id, shard: self.shard, bytes, result });
    }
}
