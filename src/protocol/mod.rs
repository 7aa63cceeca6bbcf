//! One connection's state, with no I/O and no clock.
//!
//! The connection actor feeds in commands, events, the peer's messages and the time, calls
//! `advance`, and carries out the `Outbox`. The same code serves every transport.
//!
//! A connection outlives its links: a session that has lost one dials another. Whatever was learnt
//! from the peer is in `Link`, and goes with it.

mod deadlines;
mod detour;
mod job;
mod leaving;
mod line;
mod messages;
mod notices;
mod readiness;
mod scheduler;
mod terms;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;

pub(crate) use deadlines::Rhythm;
pub(crate) use job::{Event, Job, JobId, Ledger, Patience, Slice, Ticket, Work};
pub(crate) use notices::{Delivery, notice_cost};
pub(crate) use scheduler::Shape;
pub(crate) use terms::Terms;

use self::deadlines::Liveness;
use self::detour::Leg;
use self::leaving::Farewell;
use self::line::Line;
use self::messages::Messages;
use self::notices::{Failures, Notices};
use self::readiness::Readiness;
use self::scheduler::Scheduler;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{EngineId, GrantId};
use crate::memory::{Grants, Issued};
use crate::sync::Gate;
use crate::wire::control::{Control, Query};
use crate::{fence, limits};

/// What the peer has asked that cannot be answered at once.
pub(crate) enum Question {
    Query { id: u64, query: Query },
    Await { grant: GrantId },
}

/// What the actor must do, in this order: a caller that wakes and exits at once must not keep the
/// peer from hearing of it.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) slices: Vec<Slice>,
    pub(crate) control: Vec<Control>,
    pub(crate) deliveries: Vec<Delivery>,
    pub(crate) questions: Vec<Question>,
    /// Lanes to replace, because they are stuck while the peer is not.
    pub(crate) stuck_lanes: Vec<usize>,
    /// A transfer has failed, perhaps with slices in flight.
    pub(crate) has_abandoned: bool,
    /// Decided jobs. Dropping a ticket wakes its caller.
    pub(crate) ended: Vec<Ticket>,
}

pub(crate) struct Protocol {
    grants: Arc<Grants>,
    timeout: Duration,
    peer_timeout: Duration,
    records: BTreeMap<JobId, Record>,
    /// The records in `Stage::Linking`.
    unlinked: BTreeSet<JobId>,
    link: Option<Link>,
    failures: Failures,
    flushes: Flushes,
    failed_writes: u64,
    /// This end has asked to disconnect.
    leaving: bool,
    next_sweep: Option<Instant>,
    /// No sweep comes before this.
    rested_at: Option<Instant>,
    pub(crate) out: Outbox,
}

struct Link {
    peer: EngineId,
    /// Its transport is settled, so that a caller who waits to connect may go on.
    ready: bool,
    scheduler: Scheduler,
    queries: Line,
    /// The peer's queries since the last `advance`, whose replies have not left.
    queries_heard: usize,
    readiness: Readiness,
    notices: Notices,
    messages: Messages,
    liveness: Liveness,
    farewell: Farewell,
}

struct Record {
    ticket: Ticket,
    stage: Stage,
    /// When the stage began.
    since: Instant,
    detached: Option<OwnedSemaphorePermit>,
    asked_again: bool,
}

impl Record {
    fn new(ticket: Ticket, stage: Stage, now: Instant) -> Self {
        Self { ticket, stage, since: now, detached: None, asked_again: false }
    }
}

enum Stage {
    Linking,
    /// A READ or WRITE that waits for a GPU event: that of a grant of the peer's, or else its own.
    Waiting {
        grant: Option<GrantId>,
    },
    /// Its slices are with the scheduler. A receive remembers the offer that it is taking.
    Moving {
        offer: Option<u64>,
        next_leg: Option<Leg>,
    },
    Notifying,
    /// A send, with the grant of its blocks once it is offered.
    Offering {
        _grant: Option<Issued>,
    },
    /// A receive that has no message yet.
    Posted,
    Asking,
    Flushing,
}

#[derive(Default)]
struct Flushes {
    waiting: BTreeSet<JobId>,
    /// The unfinished jobs that a flush waits for.
    awaited: BTreeSet<JobId>,
    /// Failed jobs whose memory a shard may still be copying.
    draining: Vec<(JobId, Arc<Gate>)>,
    /// The first failure of a detached transfer since the last flush.
    unreported: Option<Error>,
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
            failures: Failures::default(),
            flushes: Flushes::default(),
            failed_writes: 0,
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
        shape: Shape,
        patience: Duration,
        rhythm: Rhythm,
        now: Instant,
    ) {
        self.link = Some(Link {
            peer,
            ready: false,
            scheduler: Scheduler::new(shape, now),
            queries: Line::new(limits::OPEN_QUERIES, now),
            queries_heard: 0,
            readiness: Readiness::default(),
            notices: Notices::new(now),
            messages: Messages::new(now),
            liveness: Liveness::new(patience, rhythm, now),
            farewell: Farewell::default(),
        });
        self.start_unlinked(now);
    }

    /// Cuts slices this way from now on. The number of shards must stay the same.
    pub(crate) fn reshape(&mut self, shape: Shape) {
        if let Some(link) = &mut self.link {
            link.scheduler.shape = shape;
        }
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

    /// Fails every job, after a lost link or a failed dial. If `will_redial`, each query gets one
    /// more try within its own timeout: it is harmless to repeat, and may be how we found out that the
    /// peer restarted.
    pub(crate) fn link_down(&mut self, error: &Error, will_redial: bool) {
        self.link = None;
        for id in self.records.keys().copied().collect::<Vec<_>>() {
            let record = self.records.get_mut(&id).expect("the key was just listed");
            match record.stage {
                Stage::Flushing => {}
                Stage::Asking if will_redial && !record.asked_again => {
                    (record.stage, record.asked_again) = (Stage::Linking, true);
                    self.unlinked.insert(id);
                }
                _ => self.settle(id, Err(error.clone())),
            }
        }
        // The peer hears that we are lost instead.
        self.failures = Failures::default();
    }

    pub(crate) fn submit(&mut self, ticket: Ticket, now: Instant) {
        let (id, checked) = (
            ticket.id,
            ticket.check(self.grants.engine()).and(self.check_not_draining(&ticket.work)),
        );
        let stage = match ticket.work {
            Work::Flush => {
                self.flushes.waiting.insert(id);
                Stage::Flushing
            }
            Work::Write | Work::Read | Work::Send | Work::Notify => {
                self.flushes.awaited.insert(id);
                Stage::Linking
            }
            Work::Receive | Work::Query(..) | Work::Connect => Stage::Linking,
        };
        let needs_link = matches!(stage, Stage::Linking);
        // It may have been cancelled while it lay in the mailbox.
        let checked = ticket.outcome().unwrap_or(checked);
        self.records.insert(id, Record::new(ticket, stage, now));
        self.watch(id, now);
        match checked {
            Err(error) => self.settle(id, Err(error)),
            Ok(()) if needs_link => self.start(id, now),
            Ok(()) => {}
        }
    }

    fn start(&mut self, id: JobId, now: Instant) {
        let Some(link) = &mut self.link else {
            self.unlinked.insert(id);
            return;
        };
        let job = Arc::clone(&self.records[&id].ticket);
        let stage = match job.work {
            Work::Write | Work::Read | Work::Notify => {
                if let Err(error) = job.plan.check_remote(link.peer, job.remote_access()) {
                    return self.settle(id, Err(error));
                }
                match link.readiness.lacking(&job) {
                    None if job.plan.is_ready() => return self.start_moving(job, None, now),
                    grant => Stage::Waiting { grant },
                }
            }
            Work::Send => {
                link.messages.sends.join(id);
                Stage::Offering { _grant: None }
            }
            Work::Receive => {
                link.messages.posted.insert(id);
                Stage::Posted
            }
            Work::Query(..) => {
                link.queries.join(id);
                Stage::Asking
            }
            Work::Connect if !link.ready => {
                self.unlinked.insert(id);
                return;
            }
            Work::Connect | Work::Flush => return self.settle(id, Ok(())),
        };
        self.enter(id, stage, now);
    }

    fn start_moving(&mut self, job: Arc<Job>, offer: Option<messages::Offer>, now: Instant) {
        let (id, bytes) = (job.id, offer.map_or(job.plan.bytes(), |offer| offer.bytes));
        let may_overlap =
            self.link.as_ref().is_some_and(|link| link.scheduler.shape.within_process);
        let leg = match (may_overlap && offer.is_none()).then(|| Leg::first(&job, &self.grants)) {
            Some(Err(error)) => return self.settle(id, Err(error)),
            Some(Ok(leg)) => leg,
            None => None,
        };
        let next_leg = leg.as_ref().map(Leg::second);
        self.enter(id, Stage::Moving { offer: offer.map(|offer| offer.id), next_leg }, now);
        match &mut self.link {
            Some(link) if bytes > 0 => {
                link.scheduler.add(job, bytes, offer.map(|offer| offer.grant), leg)
            }
            _ => self.data_in_place(id, now),
        }
    }

    fn enter(&mut self, id: JobId, stage: Stage, now: Instant) {
        if let Some(record) = self.records.get_mut(&id) {
            (record.stage, record.since) = (stage, now);
            self.watch(id, now);
        }
    }

    fn data_in_place(&mut self, id: JobId, now: Instant) {
        let notifies = self.records.get(&id).is_some_and(|record| record.ticket.notice.is_some());
        match &mut self.link {
            Some(link) if notifies => {
                link.notices.line.join(id);
                self.enter(id, Stage::Notifying, now);
            }
            _ => self.settle(id, Ok(())),
        }
    }

    /// The one way in which a job leaves: as `proposed`, unless it was decided earlier.
    fn settle(&mut self, id: JobId, proposed: Result<()>) {
        let Some(Record { ticket, stage, detached, .. }) = self.records.remove(&id) else { return };
        let outcome = ticket.decide(proposed);
        self.flushes.awaited.remove(&id);
        match (stage, &mut self.link) {
            (Stage::Linking, _) => drop(self.unlinked.remove(&id)),
            (Stage::Flushing, _) => drop(self.flushes.waiting.remove(&id)),
            (_, None) => {}
            (Stage::Waiting { grant }, Some(link)) => {
                grant.inspect(|&grant| _ = link.readiness.waiting.remove(&(grant, id)));
            }
            (Stage::Moving { offer, .. }, Some(link)) => {
                link.scheduler.abandon(id);
                self.out.has_abandoned |= outcome.is_err();
                self.out.control.extend(offer.map(|offer| messages::taken(offer, &outcome)));
            }
            (Stage::Notifying, Some(link)) => link.notices.line.leave(id),
            (Stage::Offering { .. }, Some(link)) => {
                self.out.control.extend(link.messages.withdraw(id))
            }
            (Stage::Posted, Some(link)) => drop(link.messages.posted.remove(&id)),
            (Stage::Asking, Some(link)) => link.queries.leave(id),
        }
        if let Err(error) = outcome {
            self.failed_writes += u64::from(matches!(ticket.work, Work::Write));
            self.failures.report(&ticket, &error);
            self.flushes.draining.push((id, Arc::clone(ticket.gate())));
            if detached.is_some() {
                self.flushes.unreported.get_or_insert(error);
            }
        }
        self.out.ended.push(ticket);
    }

    pub(crate) fn cancelled(&mut self, id: JobId) {
        // `Job::cancel` has decided the outcome already.
        self.settle(id, Ok(()));
    }

    /// Takes over a transfer that no handle awaits any more.
    pub(crate) fn adopt(&mut self, job: &Job, permit: OwnedSemaphorePermit) {
        if let Some(record) = self.records.get_mut(&job.id) {
            record.detached = Some(permit);
        } else if let Some(Err(error)) = job.outcome() {
            self.flushes.unreported.get_or_insert(error);
        }
    }

    pub(crate) fn slice_answered(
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
            Err(error) => self.settle(id, Err(self.explain(id, error))),
            Ok(()) if was_last => match self.records.get_mut(&id) {
                Some(Record {
                    ticket,
                    stage: Stage::Moving { next_leg: leg @ Some(_), .. },
                    ..
                }) => link.scheduler.add(Arc::clone(ticket), ticket.plan.bytes(), None, leg.take()),
                _ => self.data_in_place(id, now),
            },
            Ok(()) => {}
        }
    }

    /// An error ends the link.
    pub(crate) fn receive(&mut self, message: Control, now: Instant) -> Result<()> {
        let Some(link) = &mut self.link else { return Ok(()) };
        match message {
            Control::Heartbeat { echo } => link.liveness.heartbeat_arrived(echo, now),
            Control::Leaving {} => self.peer_leaves(now),
            Control::Drained {} => self.peer_drained()?,
            Control::Query { id, query } => {
                link.queries_heard += 1;
                if link.queries_heard > limits::OPEN_QUERIES {
                    return Err(Error::protocol("too many unanswered queries"));
                }
                match self.grants.answer(&query) {
                    Some(page) => self.out.control.push(Control::Reply { id, page }),
                    None => self.out.questions.push(Question::Query { id, query }),
                }
            }
            Control::Await { grant } => self.out.questions.push(Question::Await { grant }),
            Control::Ready { grant } => self.grant_ready(grant, now)?,
            Control::Reply { id, page } => {
                link.queries.answered(id)?;
                link.queries.moved_at = now;
                if let Some(Work::Query(_, reply)) =
                    self.records.get(&id).map(|record| &record.ticket.work)
                {
                    let _ = reply.set(page);
                }
                self.settle(id, Ok(()));
            }
            Control::Credit { bytes } => link.notices.credited(bytes, now),
            Control::Notify { id, payload, failure } => {
                link.notices.arrived(id, payload, failure, &mut self.out)?
            }
            Control::Noted { id } => {
                link.notices.line.answered(id)?;
                link.notices.line.moved_at = now;
                self.settle(id, Ok(()));
            }
            Control::Offer { id, grant, bytes } => {
                link.messages.offered(messages::Offer { id, grant, bytes })?
            }
            Control::Withdraw { id } => self.out.control.extend(link.messages.withdrawn(id)),
            Control::Taken { id, failure } => {
                link.messages.sends.answered(id)?;
                // The answer to a withdrawal does not show that the peer is receiving.
                if self.records.contains_key(&id) {
                    link.messages.sends.moved_at = now;
                }
                self.settle(
                    id,
                    failure.map_or(Ok(()), |fault| Err(fault.into_error("the receive failed"))),
                );
            }
            Control::ToTarget(_) | Control::ToInitiator(_) | Control::LaneLost { .. } => {
                return Err(Error::protocol("a message of a transport that was not agreed"));
            }
            Control::Close { fault } => {
                let said = fault.into_error("the peer ended the connection");
                return Err(Error::new(ErrorKind::ConnectionLost, said.message()));
            }
        }
        Ok(())
    }

    /// Does all that has become possible or due. An error ends the link.
    pub(crate) fn advance(&mut self, now: Instant) -> Result<()> {
        self.keep_time(now)?;
        self.ask_queries();
        self.ask_for_readiness();
        self.offer_messages();
        self.match_messages(now);
        self.send_notices()?;
        if let Some(link) = &mut self.link {
            self.out.slices.extend(std::iter::from_fn(|| link.scheduler.next_slice(now)));
        }
        self.finish_flushes(now);
        self.say_farewell(now)
    }

    fn ask_queries(&mut self) {
        let Some(link) = &mut self.link else { return };
        link.queries_heard = 0;
        while let Some(id) = link.queries.front() {
            link.queries.sent(id);
            if let Work::Query(query, _) = &self.records[&id].ticket.work {
                self.out.control.push(Control::Query { id, query: query.clone() });
            }
        }
    }

    fn finish_flushes(&mut self, now: Instant) {
        for (_, gate) in self.flushes.draining.extract_if(.., |(_, gate)| gate.is_quiet()) {
            // It outranks any other failure, since the caller would take the memory for quiet.
            self.flushes.unreported = fence::check(&gate).err().or(self.flushes.unreported.take());
        }
        while let Some(&flush) = self.flushes.waiting.first() {
            if self.flushes.awaited.first().is_some_and(|&id| id < flush) {
                break;
            }
            if self.flushes.draining.iter().any(|&(id, _)| id < flush) {
                // A lease lasts for one copy, so looking again shortly is simpler than a wake-up.
                self.sweep_by(now + Duration::from_millis(1));
                break;
            }
            let unreported = self.flushes.unreported.take();
            self.settle(flush, unreported.map_or(Ok(()), Err));
        }
    }
}
