//! Moves our slices by RDMA. Each goes to an endpoint once the peer's keys for it are known. A slice that
//! no rail or no registration can carry is declined, and so goes to the link's next data path.
//!
//! Only the connection actor touches this state. Pollers and blocking threads report through
//! `InitiatorEvent`s and the atomics of `InitiatorShared`.

mod endpoints;
mod key_cache;
mod rails;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use self::endpoints::{Endpoints, LiveEndpoint, NotSubmitted};
use self::key_cache::KeyCache;
use self::rails::LONGEST_BACKOFF;
use super::attempt::{Attempt, PendingSlice};
use super::messages::{NicInfo, ToInitiator, ToTarget};
use super::provider::{EndpointEvent, InitiatorShared, UnconnectedEndpoint};
use super::{Rdma, not_closed};
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::protocol::{ConnectionShared, Slice};
use crate::runtime::TaskSet;
use crate::sync::Gate;

/// How often a busy link checks its endpoints. No slice has a timer or a watch of its own.
pub(super) const TICK: Duration = Duration::from_millis(20);
/// The longest backoff of a failed rail while slices have no other way to go.
const NO_RAIL_BACKOFF: Duration = Duration::from_secs(1);

/// How many reasons for declining slices one link logs. Some hold a text of the peer's.
const LOGGED_REASONS: usize = 8;

pub(super) enum InitiatorEvent {
    Created(u64, Result<Box<dyn UnconnectedEndpoint>>),
    Connected(u64, Result<LiveEndpoint>),
    Endpoint(u64, EndpointEvent),
    /// Our end of the endpoint is closed. These are the attempts that it had not finished.
    Closed(u64, Vec<Attempt>),
    /// The device has refused to close an endpoint that had attempts.
    NotClosed,
    /// No attempt uses the keys of this hold any more, so it can be released.
    Drained(u64),
}

/// Where the initiator's parts leave work for each other and for the actor.
pub(crate) struct InitiatorWork {
    pub(super) tasks: TaskSet<InitiatorEvent>,
    pub(super) unrouted: VecDeque<PendingSlice>,
    pub(super) messages: Vec<ToTarget>,
    pub(super) declined: Vec<Slice>,
}

#[derive(Clone, Copy, PartialEq)]
enum StartState {
    /// No endpoint has been opened. An accepted connection opens them only once it has a slice.
    NotYet,
    /// The first rails are being tried. Slices wait for one until this deadline.
    Trying(Instant),
    Settled,
}

pub(super) struct RdmaInitiator {
    endpoints: Endpoints,
    keys: KeyCache,
    pub(super) work: InitiatorWork,
    /// Slices that wait because no rail for them is up, and there is no other data path or it is too early
    /// to use it.
    waiting: Vec<PendingSlice>,
    ticks_no_rail: u32,
    start: StartState,
    has_fallback: bool,
    /// Why slices have been declined. Each reason is logged once.
    logged: Vec<String>,
    /// Every `PendingSlice` holds a lease on this gate, so it is quiet only once all are gone.
    gate: Arc<Gate>,
    next_tick: Option<Instant>,
    /// When to destroy the endpoints that still carry a slice of a failed transfer.
    next_cut: Option<Instant>,
    posted_since_tick: bool,
    common: Arc<InitiatorShared>,
    rdma: Arc<Rdma>,
}

impl RdmaInitiator {
    pub(super) fn new(
        rdma: Arc<Rdma>,
        shared: Arc<ConnectionShared>,
        nics: Vec<NicInfo>,
        has_fallback: bool,
    ) -> Self {
        let tasks = TaskSet::new();
        let (moved, unreported, unrouted, messages, declined) = Default::default();
        let common = Arc::new(InitiatorShared { connection: shared, moved, unreported });
        Self {
            endpoints: Endpoints::new(Arc::clone(&rdma), Arc::clone(&common), nics),
            keys: KeyCache::default(),
            work: InitiatorWork { tasks, unrouted, messages, declined },
            waiting: Vec::new(),
            ticks_no_rail: 0,
            start: StartState::NotYet,
            has_fallback,
            logged: Vec::new(),
            gate: Gate::new(),
            next_tick: None,
            next_cut: None,
            posted_since_tick: false,
            common,
            rdma,
        }
    }

    pub(super) fn begin(&mut self, now: Instant) {
        let config = &self.rdma.config;
        let timeout = if self.has_fallback {
            self.rdma.probe_timeout().min(config.timeout / 2)
        } else {
            config.connect_timeout
        };
        self.start = StartState::Trying(now + timeout);
    }

    pub(super) fn is_trying(&self) -> bool {
        matches!(self.start, StartState::Trying(_))
    }

    pub(super) fn has_rail(&self) -> bool {
        self.endpoints.any_up()
    }

    pub(super) fn queue_pairs(&self) -> usize {
        self.endpoints.count
    }

    /// Whether any work has completed since the last call.
    pub(super) fn has_moved(&self) -> bool {
        self.common.moved.swap(false, Ordering::Relaxed)
    }

    pub(super) fn post(&mut self, slice: Slice) {
        let lease = self.gate.enter().expect("only stopping closes the gate");
        self.work.unrouted.push_back(PendingSlice::new(slice, lease));
        self.posted_since_tick = true;
    }

    /// Handles a message from the peer's responder. An error ends the link.
    pub(super) fn receive(&mut self, message: ToInitiator, now: Instant) -> Result<()> {
        let (work, nics) = (&mut self.work, self.endpoints.theirs.len());
        match message {
            ToInitiator::Opened { pair, at } => self.endpoints.opened(pair, at, work),
            ToInitiator::Closed { pair, fault } => {
                let fault = fault.map(|fault| fault.into_error("at the peer"));
                self.endpoints.closed(pair, fault, work, now);
            }
            ToInitiator::Keys { hold, reply } => self.keys.answered(hold, Ok(reply), nics, work)?,
            ToInitiator::Denied { hold, fault } => {
                self.keys.answered(hold, Err(fault.into_error("the peer refused")), nics, work)?;
            }
            ToInitiator::Recall { hold } => {
                if self.keys.recall(hold, work) {
                    self.endpoints.stop_recalled();
                }
            }
        }
        Ok(())
    }

    pub(super) fn wake_at(&self) -> Option<Instant> {
        self.next_tick.into_iter().chain(self.next_cut).min()
    }

    pub(super) fn abandon_ended(&mut self, now: Instant) {
        self.next_cut.get_or_insert(now + limits::URGENT_DRAIN);
    }

    /// Does all that has become possible or due. An error ends the link.
    pub(super) fn advance(&mut self, now: Instant) -> Result<()> {
        match self.start {
            StartState::NotYet if self.work.unrouted.is_empty() => {
                self.next_cut = None;
                return Ok(());
            }
            StartState::NotYet => self.begin(now),
            _ => {}
        }
        self.work.tasks.take().into_iter().try_for_each(|event| self.handle_event(event, now))?;
        if self.next_cut.take_if(|due| *due <= now).is_some() {
            self.endpoints.cut_unwanted(&mut self.work);
        }
        if self.next_tick.take_if(|due| *due <= now).is_some() {
            self.tick(now);
        }
        self.endpoints.reconcile(&mut self.work);
        self.settle(now)?;
        if self.endpoints.any_up() || self.falls_back() {
            self.work.unrouted.extend(self.waiting.drain(..));
        }
        while let Some(pending) = self.work.unrouted.pop_front() {
            self.route(pending, now);
        }
        self.endpoints.reconcile(&mut self.work);
        self.keys.ask(&mut self.work);
        self.endpoints.pump();
        let unreported =
            || self.common.unreported.iter().any(|bytes| bytes.load(Ordering::Relaxed) > 0);
        if self.next_tick.is_none()
            && (self.is_busy() || unreported() || self.is_trying() || self.endpoints.needs_ticks())
        {
            self.next_tick = Some(now + TICK);
        }
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.posted_since_tick || self.gate.is_leased()
    }

    fn falls_back(&self) -> bool {
        self.has_fallback && self.start == StartState::Settled
    }

    fn handle_event(&mut self, event: InitiatorEvent, now: Instant) -> Result<()> {
        let work = &mut self.work;
        match event {
            InitiatorEvent::Created(id, made) => self.endpoints.created(id, made, work, now),
            InitiatorEvent::Connected(id, made) => self.endpoints.connected(id, made, work, now),
            InitiatorEvent::Endpoint(id, EndpointEvent::Works) => self.endpoints.probed(id, now),
            InitiatorEvent::Endpoint(id, EndpointEvent::Failed(why)) => {
                self.endpoints.failed(id, Error::connection_lost(why), work, now)
            }
            InitiatorEvent::Endpoint(_, EndpointEvent::Stopped(pending)) => {
                work.unrouted.push_back(*pending)
            }
            InitiatorEvent::Closed(id, attempts) => self.endpoints.destroyed(id, attempts, work),
            InitiatorEvent::Drained(hold) => self.keys.release(hold, work),
            InitiatorEvent::NotClosed => return Err(not_closed()),
        }
        Ok(())
    }

    pub(super) fn no_rail(&self) -> Error {
        let fault = self.endpoints.last_fault.as_ref();
        let reason = match self.start {
            StartState::NotYet => "no transfer has needed one yet",
            _ => fault.map_or("no queue pair was opened in time", Error::message),
        };
        Error::new(ErrorKind::Unreachable, format!("no RDMA path works: {reason}"))
    }

    fn settle(&mut self, now: Instant) -> Result<()> {
        let StartState::Trying(until) = self.start else { return Ok(()) };
        if !self.endpoints.any_up() {
            if now < until && !self.endpoints.is_exhausted() {
                return Ok(());
            } else if !self.has_fallback {
                return Err(self.no_rail());
            }
            tracing::warn!(reason = %self.no_rail(), "using the next transport");
        }
        self.start = StartState::Settled;
        // Wake the actor, which must see that the path is no longer starting.
        self.common.connection.wake();
        Ok(())
    }

    fn tick(&mut self, now: Instant) {
        // An idle link retries no rail, so that it uses no CPU.
        if self.start == StartState::Settled && self.is_busy() {
            let longest = if self.waiting.is_empty() { LONGEST_BACKOFF } else { NO_RAIL_BACKOFF };
            self.endpoints.retry_rails(longest, now);
        }
        self.posted_since_tick = false;
        let moved = self.endpoints.tick(&mut self.work, now);
        // A cancel tells the actor before it closes the gate. So `cut_unwanted` may have run too early to
        // see it, and must run again.
        if self.endpoints.carries_unwanted() {
            self.abandon_ended(now);
        }
        self.keys.tick(now);
        self.waiting
            .extract_if(.., |pending| pending.is_unwanted())
            .for_each(PendingSlice::give_up);
        self.ticks_no_rail =
            if self.waiting.is_empty() || self.is_trying() { 0 } else { self.ticks_no_rail + 1 };
        if TICK * self.ticks_no_rail > 2 * self.rdma.rail_timeout() {
            let error = self.no_rail();
            self.waiting.drain(..).for_each(|pending| pending.finish(Err(error.clone())));
            self.ticks_no_rail = 0;
        }
        let [written, read] =
            self.common.unreported.each_ref().map(|bytes| bytes.swap(0, Ordering::Relaxed));
        if moved || (written, read) != (0, 0) {
            self.work.messages.push(ToTarget::Moved { written, read });
        }
    }

    fn route(&mut self, mut pending: PendingSlice, now: Instant) {
        let has_rail = self.endpoints.any_up();
        if pending.is_unwanted() {
            pending.give_up();
        } else if (pending.refusal.is_some() && self.has_fallback)
            || (!has_rail && self.falls_back())
        {
            self.log_declined(pending.refusal.as_ref().map_or("no rail works", Error::message));
            self.common.connection.meter.declined_slices.fetch_add(1, Ordering::Relaxed);
            self.work.declined.push(pending.slice);
        } else if let Some(reason) = pending.refusal.take() {
            pending.finish(Err(reason));
        } else if !has_rail {
            self.waiting.push(pending);
        } else if let Some(attempt) =
            self.keys.attach_keys(pending, self.rdma.transport, &mut self.work)
        {
            match self.endpoints.submit(attempt, now) {
                Ok(()) => {}
                Err(NotSubmitted::Barred(attempt)) if self.has_fallback => {
                    let reason =
                        Error::unsupported("no NIC that has registered the memory has a rail");
                    self.work.unrouted.push_back(attempt.end().0.refused(reason));
                }
                Err(NotSubmitted::Barred(attempt) | NotSubmitted::Yet(attempt)) => {
                    self.waiting.push(attempt.end().0)
                }
            }
        }
    }

    fn log_declined(&mut self, reason: &str) {
        if self.logged.len() < LOGGED_REASONS && self.logged.iter().all(|known| known != reason) {
            let (peer, transport) = (&self.common.connection.peer, self.rdma.transport);
            tracing::info!(%peer, %reason, "some bytes do not move by {transport}");
            self.logged.push(reason.into());
        }
    }

    /// When the future ends, no endpoint touches our memory, and no more slices will be finished.
    pub(super) fn stop(mut self) -> impl Future<Output = ()> + use<> {
        self.endpoints.stop(&mut self.work);
        self.gate.fence()
    }
}
