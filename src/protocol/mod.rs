//! One connection's state, with no I/O and no clock. The same code serves every transport.
//!
//! One thread at a time drives a `Protocol`, in turns. Each turn has three steps:
//!
//! 1. Feed in what has happened: `handle_event`, then `submit`, `receive` and `observe`.
//! 2. Call `advance`, with the time.
//! 3. Carry out the `Outbox`, and sleep until `wake_at` at the latest.
//!
//! The times that are passed as `now` must never go back. After an error from `advance` or `receive`, stop
//! the data paths, feed in their last events, and call `link_down`.
//!
//! A connection outlives its *links*. A link lasts from one handshake until the peer is lost, and a
//! session then dials another. Whatever was learnt from the peer is in `LinkState`, and goes with it.

mod deadlines;
mod disconnect;
mod flush;
mod gpu_waits;
mod job;
mod messages;
mod notifications;
mod overlap;
mod receive;
mod requests;
mod scheduler;
mod shared;
mod slice;
mod stats;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use deadlines::HeartbeatRole;
pub(crate) use job::{CompletionGuard, Job, Timeouts, Work};
pub(crate) use notifications::{Delivery, notification_cost};
pub(crate) use scheduler::SliceLimits;
use tokio::sync::OwnedSemaphorePermit;

pub(crate) use self::deadlines::Activity;
use self::deadlines::Liveness;
use self::disconnect::Drain;
use self::flush::Flushes;
use self::gpu_waits::GpuWaits;
use self::messages::Messages;
use self::notifications::{NotificationFlow, UnsentFailures};
use self::overlap::OverlapPhase;
use self::requests::RequestQueue;
use self::scheduler::Scheduler;
pub(crate) use self::shared::{ConnectionShared, Event, JobId};
pub(crate) use self::slice::Slice;
pub(crate) use self::stats::{EngineMeter, PathChoice, RailCounters};
pub use self::stats::{EngineStats, Fallbacks, Latency, LatencyHistogram, RailStats, Stats};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::id::{EngineId, GrantId};
use crate::limits;
use crate::memory::{Grants, IssuedGrant};
use crate::wire::{Control, Query};

/// What the peer has asked that cannot be answered at once.
pub(crate) enum Question {
    Query { id: u64, query: Query },
    Await { grant: GrantId },
}

/// What the actor must do. It drops `ended` last, because a caller that wakes may exit at once, and the peer
/// must have its messages by then.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) slices: Vec<Slice>,
    pub(crate) control: Vec<Control>,
    pub(crate) deliveries: Vec<Delivery>,
    pub(crate) questions: Vec<Question>,
    /// Shards to replace, because they are stuck while the peer is not.
    pub(crate) stuck_shards: Vec<usize>,
    /// Shards that have been silent for so long that their transfers will soon time out.
    pub(crate) silent_shards: Vec<usize>,
    /// A transfer has failed, perhaps with slices in flight.
    pub(crate) has_abandoned: bool,
    /// Decided jobs. Dropping a guard wakes its caller.
    pub(crate) ended: Vec<CompletionGuard>,
}

impl Outbox {
    pub(crate) fn is_empty(&self) -> bool {
        let for_paths = self.slices.len() + self.stuck_shards.len() + self.silent_shards.len();
        let for_actor = self.control.len() + self.deliveries.len() + self.questions.len();
        for_paths + for_actor + self.ended.len() == 0 && !self.has_abandoned
    }
}

pub(crate) struct Protocol {
    grants: Arc<Grants>,
    timeout: Duration,
    peer_timeout: Duration,
    records: BTreeMap<JobId, JobRecord>,
    /// The records in `JobStage::Linking`.
    unlinked: BTreeSet<JobId>,
    link: Option<LinkState>,
    failures: UnsentFailures,
    flushes: Flushes,
    hides_published: bool,
    is_private: bool,

    /// This end has asked to disconnect.
    leaving: bool,
    next_sweep: Option<Instant>,
    /// No sweep comes before this.
    rested_at: Option<Instant>,
    pub(crate) out: Outbox,
}

struct LinkState {
    peer: EngineId,
    /// Its data paths have started, so a caller who waits to connect may go on.
    ready: bool,
    scheduler: Scheduler,
    queries: RequestQueue,
    /// How many queries the peer has sent since the last `advance`. Their replies have not left yet.
    queries_heard: usize,
    gpu_waits: GpuWaits,
    notifications: NotificationFlow,
    messages: Messages,
    liveness: Liveness,
    drain: Drain,
}

struct JobRecord {
    guard: CompletionGuard,
    stage: JobStage,
    /// When the stage began.
    since: Instant,
    detached: Option<OwnedSemaphorePermit>,
    /// It is a query that has outlived one link, and gets one more try.
    asked_again: bool,
}

impl JobRecord {
    fn new(guard: CompletionGuard, stage: JobStage, now: Instant) -> Self {
        Self { guard, stage, since: now, detached: None, asked_again: false }
    }
}

/// What a job is waiting for.
enum JobStage {
    /// It needs a link.
    Linking,
    /// A READ or WRITE that waits for a GPU event: that of a grant of the peer's, or else its own.
    Waiting {
        grant: Option<GrantId>,
    },
    /// Its slices are with the scheduler. A receive remembers the offer that it is taking.
    Moving {
        offer: Option<u64>,
        next_phase: Option<OverlapPhase>,
    },
    /// Its data is in place, and its notification is queued or unconfirmed.
    Notifying,
    /// A send, with the grant of its blocks once it is offered.
    Offering {
        _grant: Option<IssuedGrant>,
    },
    /// A receive that has no message yet.
    Posted,
    /// A query, queued or unanswered.
    Asking,
    Flushing,
}

impl Protocol {
    pub(crate) fn new(grants: Arc<Grants>, config: &Config) -> Self {
        Self {
            grants,
            timeout: config.timeout,
            peer_timeout: config.peer_timeout,
            records: BTreeMap::new(),
            unlinked: BTreeSet::new(),
            link: None,
            failures: UnsentFailures::default(),
            flushes: Flushes::default(),
            hides_published: false,
            is_private: false,

            leaving: false,
            next_sweep: None,
            rested_at: None,
            out: Outbox::default(),
        }
    }

    pub(crate) fn wants_link(&self) -> bool {
        self.link.is_none() && !(self.unlinked.is_empty() && self.failures.is_empty())
    }

    pub(crate) fn link_up(
        &mut self,
        peer: EngineId,
        limits: SliceLimits,
        peer_timeout: Duration,
        role: HeartbeatRole,
        now: Instant,
    ) {
        self.link = Some(LinkState {
            peer,
            ready: false,
            scheduler: Scheduler::new(limits, now),
            queries: RequestQueue::new(limits::OPEN_QUERIES, now),
            queries_heard: 0,
            gpu_waits: GpuWaits::default(),
            notifications: NotificationFlow::new(now),
            messages: Messages::new(now),
            liveness: Liveness::new(peer_timeout, role, now),
            drain: Drain::default(),
        });
        self.start_unlinked(now);
    }

    /// Keeps the published grants from every peer of this connection.
    pub(crate) fn hide_published(&mut self) {
        self.hides_published = true;
    }

    /// Keeps the peer from all that the whole engine shares: the published grants, and the notifications.
    pub(crate) fn keep_private(&mut self) {
        (self.hides_published, self.is_private) = (true, true);
    }

    pub(crate) fn is_private(&self) -> bool {
        self.is_private
    }

    /// Cuts slices this way from now on. It must keep the busy shards.
    pub(crate) fn reshape(&mut self, limits: SliceLimits, now: Instant) {
        if let Some(link) = &mut self.link {
            link.scheduler.reshape(limits, now);
        }
    }

    /// No shard from this number on has a slice in flight.
    pub(crate) fn busy_shards(&self) -> usize {
        self.link.as_ref().map_or(0, |link| link.scheduler.busy_shards())
    }

    pub(crate) fn link_ready(&mut self, now: Instant) {
        if self.link.as_mut().is_some_and(|link| !std::mem::replace(&mut link.ready, true)) {
            self.start_unlinked(now);
        }
    }

    fn start_unlinked(&mut self, now: Instant) {
        for id in std::mem::take(&mut self.unlinked) {
            self.start(id, now);
        }
    }

    /// Fails every job, after a lost link or a failed dial.
    ///
    /// If `will_redial`, each query gets one more try within its own timeout. A query is harmless to repeat,
    /// and it is often what finds out that the peer has restarted.
    pub(crate) fn link_down(&mut self, error: &Error, will_redial: bool, now: Instant) {
        self.link = None;
        for id in self.records.keys().copied().collect::<Vec<_>>() {
            let record = self.records.get_mut(&id).expect("the key was just listed");
            match record.stage {
                JobStage::Flushing => {}
                JobStage::Asking if will_redial && !record.asked_again => {
                    (record.stage, record.asked_again) = (JobStage::Linking, true);
                    self.unlinked.insert(id);
                }
                _ => self.settle(id, Err(error.clone()), now),
            }
        }
        // The peer hears that we are lost instead.
        self.failures = UnsentFailures::default();
    }

    pub(crate) fn submit(&mut self, guard: CompletionGuard, now: Instant) {
        let id = guard.id;
        let checked = guard.check(self.grants.engine()).and(self.check_not_draining(&guard.work));
        let stage = match guard.work {
            Work::Flush => {
                self.flushes.waiting.insert(id);
                JobStage::Flushing
            }
            Work::Write | Work::Read | Work::Send | Work::Notify => {
                self.flushes.awaited.insert(id);
                JobStage::Linking
            }
            Work::Receive | Work::Query(..) | Work::Connect => JobStage::Linking,
        };
        let needs_link = matches!(stage, JobStage::Linking);
        // It may have been cancelled while it lay in the mailbox.
        let checked = guard.outcome().unwrap_or(checked);
        self.records.insert(id, JobRecord::new(guard, stage, now));
        self.watch(id, now);
        match checked {
            Err(error) => self.settle(id, Err(error), now),
            Ok(()) if needs_link => self.start(id, now),
            Ok(()) => {}
        }
    }

    fn start(&mut self, id: JobId, now: Instant) {
        let Some(link) = &mut self.link else {
            self.unlinked.insert(id);
            return;
        };
        let job = Arc::clone(&self.records[&id].guard);
        let stage = match job.work {
            Work::Write | Work::Read | Work::Notify => {
                if let Err(error) = job.plan.check_remote(link.peer, job.remote_access()) {
                    return self.settle(id, Err(error), now);
                }
                match link.gpu_waits.lacking(&job) {
                    None if job.plan.is_ready() => return self.start_moving(job, None, now),
                    grant => JobStage::Waiting { grant },
                }
            }
            Work::Send => {
                link.messages.sends.join(id);
                JobStage::Offering { _grant: None }
            }
            Work::Receive => {
                link.messages.posted.insert(id);
                JobStage::Posted
            }
            Work::Query(..) => {
                link.queries.join(id);
                JobStage::Asking
            }
            Work::Connect if !link.ready => {
                self.unlinked.insert(id);
                return;
            }
            Work::Connect | Work::Flush => return self.settle(id, Ok(()), now),
        };
        self.enter(id, stage, now);
    }

    fn start_moving(&mut self, job: Arc<Job>, offer: Option<messages::MessageOffer>, now: Instant) {
        let (id, bytes) = (job.id, offer.map_or(job.plan.bytes(), |offer| offer.bytes));
        let may_overlap =
            self.link.as_ref().is_some_and(|link| link.scheduler.limits.within_process);
        let phase = (may_overlap && offer.is_none()).then(|| OverlapPhase::first(&job)).flatten();
        let next_phase = phase.as_ref().map(OverlapPhase::second);
        self.enter(id, JobStage::Moving { offer: offer.map(|offer| offer.id), next_phase }, now);
        match &mut self.link {
            Some(link) if bytes > 0 => {
                link.scheduler.add(job, bytes, offer.map(|offer| offer.grant), phase)
            }
            _ => self.data_in_place(id, now),
        }
    }

    fn enter(&mut self, id: JobId, stage: JobStage, now: Instant) {
        if let Some(record) = self.records.get_mut(&id) {
            (record.stage, record.since) = (stage, now);
            self.watch(id, now);
        }
    }

    fn data_in_place(&mut self, id: JobId, now: Instant) {
        let notifies =
            self.records.get(&id).is_some_and(|record| record.guard.notification.is_some());
        match &mut self.link {
            Some(link) if notifies => {
                link.notifications.queue.join(id);
                self.enter(id, JobStage::Notifying, now);
            }
            _ => self.settle(id, Ok(()), now),
        }
    }

    /// Every job ends here. Its outcome is `proposed`, unless another thread has decided it already.
    fn settle(&mut self, id: JobId, proposed: Result<()>, now: Instant) {
        let Some(JobRecord { guard, stage, detached, .. }) = self.records.remove(&id) else {
            return;
        };
        let outcome = guard.decide(proposed, now);
        self.flushes.awaited.remove(&id);
        match (stage, &mut self.link) {
            (JobStage::Linking, _) => drop(self.unlinked.remove(&id)),
            (JobStage::Flushing, _) => drop(self.flushes.waiting.remove(&id)),
            (_, None) => {}
            (JobStage::Waiting { grant }, Some(link)) => {
                grant.inspect(|&grant| _ = link.gpu_waits.waiting.remove(&(grant, id)));
            }
            (JobStage::Moving { offer, .. }, Some(link)) => {
                link.scheduler.abandon(id);
                self.out.has_abandoned |= outcome.is_err();
                self.out.control.extend(offer.map(|offer| messages::taken(offer, &outcome)));
            }
            (JobStage::Notifying, Some(link)) => link.notifications.queue.leave(id),
            (JobStage::Offering { .. }, Some(link)) => {
                self.out.control.extend(link.messages.withdraw(id))
            }
            (JobStage::Posted, Some(link)) => drop(link.messages.posted.remove(&id)),
            (JobStage::Asking, Some(link)) => link.queries.leave(id),
        }
        if let Err(error) = outcome {
            self.failures.report(&guard, &error);
            self.flushes.draining.push((id, Arc::clone(guard.gate())));
            if detached.is_some() {
                self.flushes.unreported.get_or_insert(error);
            }
        }
        self.out.ended.push(guard);
    }

    pub(crate) fn handle_event(&mut self, event: Event, now: Instant) {
        match event {
            Event::Answered { job, shard, bytes, dealt, result } => {
                if let (Some(link), Ok(())) = (&mut self.link, &result) {
                    link.scheduler.measure(shard, dealt, bytes, now);
                }
                self.slice_answered(job, shard, bytes, result, now)
            }
            // `Job::cancel` has decided the outcome already.
            Event::Cancelled(job) => self.settle(job, Ok(()), now),
            Event::GpuEventEnded(job) => self.event_ended(job, now),
        }
    }

    fn slice_answered(
        &mut self,
        id: JobId,
        shard: usize,
        bytes: u64,
        result: Result<()>,
        now: Instant,
    ) {
        let Some(link) = &mut self.link else { return };
        let was_last = link.scheduler.answered(id, shard, bytes, now);
        match result {
            Err(error) => self.settle(id, Err(self.explain(id, error)), now),
            Ok(()) if was_last => match self.records.get_mut(&id) {
                Some(JobRecord {
                    guard,
                    stage: JobStage::Moving { next_phase: phase @ Some(_), .. },
                    ..
                }) => link.scheduler.add(Arc::clone(guard), guard.plan.bytes(), None, phase.take()),
                _ => self.data_in_place(id, now),
            },
            Ok(()) => {}
        }
    }

    /// Does all that has become possible or due. An error ends the link.
    pub(crate) fn advance(&mut self, now: Instant) -> Result<()> {
        self.keep_time(now)?;
        self.advance_jobs(now)
    }

    /// The part of `advance` that judges no timeout, and so needs no news from the peer. An error ends the
    /// link, and the next `advance` gives it again.
    pub(crate) fn advance_jobs(&mut self, now: Instant) -> Result<()> {
        self.ask_queries();
        self.ask_for_readiness();
        self.offer_messages(now);
        self.match_messages(now);
        self.send_notifications(now)?;
        if let Some(link) = &mut self.link {
            self.out.slices.extend(std::iter::from_fn(|| link.scheduler.next_slice(now)));
        }
        self.finish_flushes(now);
        self.continue_drain(now)
    }

    fn ask_queries(&mut self) {
        let Some(link) = &mut self.link else { return };
        link.queries_heard = 0;
        while let Some(id) = link.queries.front() {
            link.queries.sent(id);
            if let Work::Query(query, _) = &self.records[&id].guard.work {
                self.out.control.push(Control::Query { id, query: query.clone() });
            }
        }
    }
}
