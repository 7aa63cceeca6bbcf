//! Routes a link's slices: to a queue pair once it has their keys, or else back to the TCP lanes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::chores::Chores;
use super::fabric::Fabric;
use super::ffi::Span;
use super::flight::{Flight, Parcel};
use super::holds::Holds;
use super::pairs::Pairs;
use super::pipe::{Common, Pipe, Unconnected};
use super::rails::LONGEST_REST;
use super::undestroyed;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::protocol::{Event, Ledger, Slice};
use crate::sync::Gate;
use crate::wire::rdma::{NicCard, ToInitiator, ToTarget};

/// How often a busy link looks at its queue pairs. No slice has a timer or a watch of its own.
pub(super) const TICK: Duration = Duration::from_millis(20);
/// While slices have no way at all, a rail rests no longer than this.
const STARVED_REST: Duration = Duration::from_secs(1);

pub(super) enum News {
    Created(u64, Result<Box<Unconnected>>),
    Connected(u64, Result<Arc<Pipe>>, Span),
    Probed(u64),
    Broken(u64, Error),
    Destroyed(u64, Vec<Flight>),
    /// The device has refused to destroy a queue pair that had slices.
    Survived,
    /// A slice that was stopped half-way, and has drained.
    Stopped(Box<Parcel>),
    Drained(u64),
}

/// Where the initiator's parts leave work for each other and for the actor.
pub(super) struct Desk {
    pub(super) chores: Chores<News>,
    pub(super) unrouted: VecDeque<Parcel>,
    pub(super) said: Vec<ToTarget>,
    pub(super) for_lanes: Vec<Slice>,
}

impl Desk {
    pub(super) fn say(&mut self, message: ToTarget) {
        self.said.push(message);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Start {
    /// An accepted connection opens queue pairs only once it has a slice.
    NotYet,
    /// Slices wait for the first rail, until then.
    Trying(Instant),
    Settled,
}

pub(super) struct Initiator {
    pairs: Pairs,
    holds: Holds,
    pub(super) desk: Desk,
    /// Slices with no rail to take, and no lanes or not yet.
    starved: Vec<Parcel>,
    ticks_starved: u32,
    start: Start,
    has_lanes: bool,
    /// Every parcel holds a lease on it.
    gate: Arc<Gate>,
    next_tick: Option<Instant>,
    /// When the queue pairs that still carry a failed transfer are destroyed.
    next_cut: Option<Instant>,
    posted_since_tick: bool,
    common: Arc<Common>,
    fabric: Arc<Fabric>,
}

impl Initiator {
    pub(super) fn new(
        fabric: Arc<Fabric>,
        ledger: Arc<Ledger>,
        nics: Vec<NicCard>,
        has_lanes: bool,
    ) -> Self {
        let chores = Chores::new(&fabric.pools);
        let (moved, untold, unrouted, said, for_lanes) = Default::default();
        let common = Arc::new(Common { ledger, news: chores.sender(), moved, untold });
        Self {
            pairs: Pairs::new(Arc::clone(&fabric), Arc::clone(&common), nics),
            holds: Holds::default(),
            desk: Desk { chores, unrouted, said, for_lanes },
            starved: Vec::new(),
            ticks_starved: 0,
            start: Start::NotYet,
            has_lanes,
            gate: Gate::new(),
            next_tick: None,
            next_cut: None,
            posted_since_tick: false,
            common,
            fabric,
        }
    }

    pub(super) fn begin(&mut self, now: Instant) {
        let config = &self.fabric.config;
        let patience = if self.has_lanes {
            self.fabric.rail_timeout().min(config.timeout / 2)
        } else {
            config.connect_timeout
        };
        self.start = Start::Trying(now + patience);
    }

    pub(super) fn is_trying(&self) -> bool {
        matches!(self.start, Start::Trying(_))
    }

    pub(super) fn has_rail(&self) -> bool {
        self.pairs.any_up()
    }

    pub(super) fn queue_pairs(&self) -> usize {
        self.pairs.count
    }

    /// Since the last call.
    pub(super) fn has_moved(&self) -> bool {
        self.common.moved.swap(false, Ordering::Relaxed)
    }

    pub(super) fn post(&mut self, slice: Slice) {
        let lease = self.gate.enter().expect("only stopping closes the gate");
        self.desk.unrouted.push_back(Parcel::new(slice, lease));
        self.posted_since_tick = true;
    }

    /// An error ends the link.
    pub(super) fn receive(&mut self, message: ToInitiator, now: Instant) -> Result<()> {
        let (desk, nics) = (&mut self.desk, self.pairs.theirs.len());
        match message {
            ToInitiator::Opened { pair, at, probe, probe_key } => {
                self.pairs.opened(pair, at, Span { address: probe, key: probe_key }, desk);
            }
            ToInitiator::Closed { pair, fault } => {
                self.pairs.closed(
                    pair,
                    fault.map(|fault| fault.into_error("at the peer")),
                    desk,
                    now,
                );
            }
            ToInitiator::Keys { hold, terms } => {
                self.holds.answered(hold, Ok(terms), nics, desk)?
            }
            ToInitiator::Denied { hold, fault } => {
                self.holds.answered(hold, Err(fault.into_error("the peer refused")), nics, desk)?;
            }
            ToInitiator::Recall { hold } => {
                if self.holds.recall(hold, desk) {
                    self.pairs.stop_recalled();
                }
            }
        }
        Ok(())
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.desk.chores.poll(cx)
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
            Start::NotYet if self.desk.unrouted.is_empty() => {
                self.next_cut = None;
                return Ok(());
            }
            Start::NotYet => self.begin(now),
            _ => {}
        }
        self.desk.chores.take().into_iter().try_for_each(|news| self.take_news(news, now))?;
        if self.next_cut.take_if(|due| *due <= now).is_some() {
            self.pairs.cut_unwanted(&mut self.desk);
        }
        if self.next_tick.take_if(|due| *due <= now).is_some() {
            self.tick(now);
        }
        self.pairs.reconcile(&mut self.desk);
        self.settle(now)?;
        if self.pairs.any_up() || self.falls_back() {
            self.desk.unrouted.extend(self.starved.drain(..));
        }
        while let Some(parcel) = self.desk.unrouted.pop_front() {
            self.route(parcel);
        }
        self.holds.ask(&mut self.desk);
        self.pairs.pump();
        let untold = || self.common.untold.iter().any(|bytes| bytes.load(Ordering::Relaxed) > 0);
        if self.next_tick.is_none()
            && (self.is_busy() || untold() || self.is_trying() || self.pairs.needs_ticks())
        {
            self.next_tick = Some(now + TICK);
        }
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.posted_since_tick || self.gate.is_leased()
    }

    fn falls_back(&self) -> bool {
        self.has_lanes && self.start == Start::Settled
    }

    fn take_news(&mut self, news: News, now: Instant) -> Result<()> {
        let desk = &mut self.desk;
        match news {
            News::Created(id, made) => self.pairs.created(id, made, desk, now),
            News::Connected(id, pipe, probe) => self.pairs.connected(id, pipe, probe, desk, now),
            News::Probed(id) => self.pairs.probed(id, now),
            News::Broken(id, error) => self.pairs.failed(id, error, desk, now),
            News::Destroyed(id, flights) => self.pairs.destroyed(id, flights, desk),
            News::Stopped(parcel) => desk.unrouted.push_back(*parcel),
            News::Drained(hold) => self.holds.release(hold, desk),
            News::Survived => return Err(undestroyed()),
        }
        Ok(())
    }

    fn no_rail(&self) -> Error {
        let reason = self
            .pairs
            .last_fault
            .as_ref()
            .map_or("no queue pair was opened in time", Error::message);
        Error::new(ErrorKind::Unreachable, format!("no RDMA path works: {reason}"))
    }

    fn settle(&mut self, now: Instant) -> Result<()> {
        let Start::Trying(until) = self.start else { return Ok(()) };
        if !self.pairs.any_up() {
            if now < until && !self.pairs.is_exhausted() {
                return Ok(());
            } else if !self.has_lanes {
                return Err(self.no_rail());
            }
            tracing::warn!(reason = %self.no_rail(), "using TCP");
        }
        self.start = Start::Settled;
        self.common.ledger.tell(Event::Nudge);
        Ok(())
    }

    fn tick(&mut self, now: Instant) {
        // An idle link tries nothing, so that it costs nothing.
        if self.start == Start::Settled && self.is_busy() {
            self.pairs
                .wake_rails(if self.starved.is_empty() { LONGEST_REST } else { STARVED_REST }, now);
        }
        self.posted_since_tick = false;
        let moved = self.pairs.tick(&mut self.desk, now);
        // A cancel tells the actor before it closes the gate, so the first cut may have come too soon.
        if self.pairs.carries_unwanted() {
            self.abandon_ended(now);
        }
        self.holds.tick(now);
        self.starved.extract_if(.., |parcel| parcel.is_unwanted()).for_each(Parcel::give_up);
        self.ticks_starved =
            if self.starved.is_empty() || self.is_trying() { 0 } else { self.ticks_starved + 1 };
        if TICK * self.ticks_starved > 2 * self.fabric.rail_timeout() {
            let error = self.no_rail();
            self.starved.drain(..).for_each(|parcel| parcel.finish(Err(error.clone())));
            self.ticks_starved = 0;
        }
        let [written, read] =
            self.common.untold.each_ref().map(|bytes| bytes.swap(0, Ordering::Relaxed));
        if moved || (written, read) != (0, 0) {
            self.desk.say(ToTarget::Moved { written, read });
        }
    }

    fn route(&mut self, mut parcel: Parcel) {
        let has_rail = self.pairs.any_up();
        if parcel.is_unwanted() {
            parcel.give_up();
        } else if (parcel.barred.is_some() && self.has_lanes) || (!has_rail && self.falls_back()) {
            self.desk.for_lanes.push(parcel.slice);
        } else if let Some(reason) = parcel.barred.take() {
            parcel.finish(Err(reason));
        } else if !has_rail {
            self.starved.push(parcel);
        } else if let Some(flight) = self.holds.equip(parcel, &mut self.desk) {
            self.pairs.submit(flight);
        }
    }

    /// When the future ends, no queue pair touches our memory and no slice is answered any more.
    pub(super) fn stop(mut self) -> impl Future<Output = ()> + use<> {
        self.pairs.stop(&mut self.desk);
        self.gate.fence()
    }
}
