//! The life of the initiator's queue pairs.
//!
//! ```text
//! creating ─▶ asking ─▶ connecting ─▶ probing ─▶ up ─▶ retiring
//!                └──────────┴────────────┴───────┴────────┴─▶ closing
//! ```
//!
//! A queue pair is never repaired: both ends are destroyed, and a new one takes its place. Its
//! slices go again only after both are, so that nothing of the first attempt can land later.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use super::fabric::Fabric;
use super::ffi::Span;
use super::flight::Flight;
use super::initiator::{Desk, News, TICK};
use super::pipe::{Common, Pipe, Unconnected, Work};
use super::rails::{self, Rail};
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::stats::{RailStats, RailTally};
use crate::wire::fault::printable;
use crate::wire::rdma::{Endpoint, NicCard, ToTarget};

const USUAL_COUNT: usize = 4;

pub(super) struct Pairs {
    fabric: Arc<Fabric>,
    common: Arc<Common>,
    pub(super) theirs: Vec<NicCard>,
    rails: Vec<Rail>,
    /// One for each rail.
    tallies: Vec<RailTally>,
    pairs: BTreeMap<u64, Pair>,
    next_pair: u64,
    pub(super) count: usize,
    /// Something has changed that `reconcile` looks at.
    stale: bool,
    pub(super) last_fault: Option<Error>,
}

struct Pair {
    rail: usize,
    stage: Stage,
}

enum Stage {
    Creating,
    Asking(Box<Unconnected>),
    Connecting,
    Live(Live),
    Closing { stranded: Option<Vec<Flight>>, peer_closed: bool, fault: Option<Error> },
}

struct Live {
    pipe: Arc<Pipe>,
    duty: Duty,
    completed: u64,
    /// Ticks, and not time, so that a process that was stopped blames no rail.
    ticks_stalled: u32,
    unpumped: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Duty {
    Probing,
    Up,
    Retiring,
}

impl Pair {
    fn duty(&self) -> Option<Duty> {
        let Stage::Live(live) = &self.stage else { return None };
        Some(live.duty)
    }

    fn is_up(&self) -> bool {
        self.duty() == Some(Duty::Up)
    }

    fn is_leaving(&self) -> bool {
        matches!(self.stage, Stage::Closing { .. }) || self.duty() == Some(Duty::Retiring)
    }
}

impl Pairs {
    pub(super) fn new(fabric: Arc<Fabric>, common: Arc<Common>, theirs: Vec<NicCard>) -> Self {
        let (ours, config) = (fabric.cards(), &fabric.config);
        let rails = rails::candidates(&ours, &theirs, config.rdma_device_affinity);
        let tally = |rail: &Rail| {
            let (local, remote) =
                (ours[rail.local].name.clone(), printable(&theirs[rail.remote].name));
            (
                RailStats { local, remote, queue_pairs: 0, bytes: 0, failures: 0 },
                Arc::<AtomicU64>::default(),
            )
        };
        let tallies = rails.iter().map(tally).collect();
        let count =
            config.rdma_queue_pairs.unwrap_or(ours.len().clamp(USUAL_COUNT, limits::QUEUE_PAIRS));
        let last_fault = rails.is_empty().then(|| {
            Error::new(ErrorKind::Unsupported, "one end is InfiniBand and the other RoCE")
        });
        Self {
            fabric,
            common,
            theirs,
            rails,
            tallies,
            pairs: BTreeMap::new(),
            next_pair: 0,
            count,
            stale: true,
            last_fault,
        }
    }

    pub(super) fn any_up(&self) -> bool {
        self.pairs.values().any(Pair::is_up)
    }

    /// After `reconcile`: whether nothing is left to try for now.
    pub(super) fn is_exhausted(&self) -> bool {
        self.pairs.is_empty()
    }

    pub(super) fn needs_ticks(&self) -> bool {
        self.pairs.values().any(|pair| pair.duty().is_some_and(|duty| duty != Duty::Up))
    }

    /// Gives it to the queue pair that should finish it first. One must be up, and `pump` follow.
    pub(super) fn submit(&mut self, flight: Box<Flight>) {
        let up = self.pairs.values_mut().filter_map(|pair| match &mut pair.stage {
            Stage::Live(live) if live.duty == Duty::Up => Some((&self.rails[pair.rail], live)),
            _ => None,
        });
        // A NIC on another NUMA node counts as a quarter as fast, so it only helps out.
        let cost = |(rail, live): &(&Rail, &mut Live)| {
            let far_ends = (flight.far.0 >> rail.local & 1) + (flight.far.1 >> rail.remote & 1);
            (live.pipe.backlog() + flight.bytes()) << (2 * far_ends)
        };
        let (_, live) = up.min_by_key(cost).expect("a queue pair is up");
        live.pipe.submit(Work::Slice(flight));
        live.unpumped = true;
    }

    fn live(&mut self) -> impl Iterator<Item = &mut Live> {
        self.pairs.values_mut().filter_map(|pair| match &mut pair.stage {
            Stage::Live(live) => Some(live),
            _ => None,
        })
    }

    pub(super) fn pump(&mut self) {
        self.live()
            .filter_map(|live| std::mem::take(&mut live.unpumped).then_some(&live.pipe))
            .for_each(|pipe| pipe.pump());
    }

    pub(super) fn stop_recalled(&mut self) {
        self.live().for_each(|live| _ = live.pipe.sweep(false, None));
    }

    pub(super) fn carries_unwanted(&mut self) -> bool {
        self.live().any(|live| live.pipe.carries_unwanted())
    }

    /// Closes the queue pairs on which a slice of a transfer that has ended is still running.
    pub(super) fn cut_unwanted(&mut self, desk: &mut Desk) {
        self.stop_recalled();
        let is_guilty =
            |pair: &Pair| matches!(&pair.stage, Stage::Live(live) if live.pipe.carries_unwanted());
        let guilty = self.pairs.iter().filter(|(_, pair)| is_guilty(pair));
        for id in guilty.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.close(id, None, desk);
        }
    }

    /// Lets resting rails be tried again, each after at most `longest`.
    pub(super) fn wake_rails(&mut self, longest: Duration, now: Instant) {
        self.rails.iter_mut().for_each(|rail| rail.wake(longest, now));
    }

    /// Looks for stalls, and for leases that are overdue. True if anything has completed.
    pub(super) fn tick(&mut self, desk: &mut Desk, now: Instant) -> bool {
        self.stale = true;
        let mut any_moved = false;
        let (rail_timeout, drain_timeout) =
            (self.fabric.rail_timeout(), self.fabric.config.rdma_drain_timeout);
        for id in self.pairs.keys().copied().collect::<Vec<_>>() {
            let Some(Pair { rail, stage: Stage::Live(live) }) = self.pairs.get_mut(&id) else {
                continue;
            };
            let (completed, idle) =
                (live.pipe.completed(), live.duty != Duty::Probing && live.pipe.backlog() == 0);
            let moved = std::mem::replace(&mut live.completed, completed) != completed;
            any_moved |= moved;
            live.ticks_stalled = if idle || moved { 0 } else { live.ticks_stalled + 1 };
            let lost = |what: String| Error::new(ErrorKind::ConnectionLost, what);
            if !self.fabric.nics[self.rails[*rail].local].is_up() {
                self.failed(id, lost("the port is down".into()), desk, now);
            } else if TICK * live.ticks_stalled > rail_timeout {
                self.failed(id, lost(format!("nothing completed for {rail_timeout:?}")), desk, now);
            } else if TICK * live.pipe.sweep(true, moved.then_some(now)).saturating_sub(1)
                >= drain_timeout
                || (idle && live.duty == Duty::Retiring)
            {
                self.close(id, None, desk);
            }
        }
        any_moved
    }

    /// Opens the queue pairs that are lacking and, once those work, retires any that are left over.
    pub(super) fn reconcile(&mut self, desk: &mut Desk) {
        if !std::mem::take(&mut self.stale) {
            return;
        }
        let mut lacking =
            rails::spread(&self.rails, self.count, |nic| self.fabric.nics[nic].is_up());
        let mut all_up = true;
        let mut surplus = Vec::new();
        for pair in self.pairs.values_mut().filter(|pair| !pair.is_leaving()) {
            if lacking[pair.rail] > 0 {
                lacking[pair.rail] -= 1;
                all_up &= pair.is_up();
            } else if let Stage::Live(live @ Live { duty: Duty::Up, .. }) = &mut pair.stage {
                surplus.push(live);
            }
        }
        if all_up && lacking.iter().all(|&count| count == 0) {
            surplus.into_iter().for_each(|live| live.duty = Duty::Retiring);
        }
        let rails = lacking
            .into_iter()
            .enumerate()
            .flat_map(|(rail, count)| std::iter::repeat_n(rail, count));
        for rail in rails.take(limits::LINK_QUEUE_PAIRS - self.pairs.len()) {
            self.next_pair += 1;
            let (id, fabric, Rail { local, remote, .. }) =
                (self.next_pair, Arc::clone(&self.fabric), &self.rails[rail]);
            let (nic, peer) = (*local, self.theirs[*remote].gid);
            desk.chores.open(move || {
                News::Created(id, Unconnected::new(&fabric, nic, peer).map(Box::new))
            });
            self.pairs.insert(id, Pair { rail, stage: Stage::Creating });
        }
        self.publish();
    }

    fn publish(&mut self) {
        self.tallies.iter_mut().for_each(|(stats, _)| stats.queue_pairs = 0);
        self.pairs
            .values()
            .filter(|pair| pair.is_up())
            .for_each(|pair| self.tallies[pair.rail].0.queue_pairs += 1);
        let tried = self
            .tallies
            .iter()
            .zip(&self.rails)
            .filter(|((stats, _), rail)| rail.works() || stats.failures > 0);
        self.common.ledger.tally.lock().rails = tried.map(|(tally, _)| tally.clone()).collect();
    }

    pub(super) fn created(
        &mut self,
        id: u64,
        made: Result<Box<Unconnected>>,
        desk: &mut Desk,
        now: Instant,
    ) {
        match (self.pairs.get_mut(&id).filter(|pair| matches!(pair.stage, Stage::Creating)), made) {
            (Some(pair), Ok(made)) => {
                desk.say(ToTarget::Open {
                    pair: id,
                    nic: self.rails[pair.rail].remote as u8,
                    from: made.end.endpoint,
                });
                pair.stage = Stage::Asking(made);
            }
            (Some(_), Err(error)) => self.never_made(id, error, desk, now),
            (None, made) => discard(id, made, desk),
        }
    }

    /// We may have begun to close it meanwhile.
    pub(super) fn opened(&mut self, id: u64, peer: Endpoint, probe: Span, desk: &mut Desk) {
        let Some(pair @ Pair { stage: Stage::Asking(_), .. }) = self.pairs.get_mut(&id) else {
            return;
        };
        let Stage::Asking(made) = std::mem::replace(&mut pair.stage, Stage::Connecting) else {
            return;
        };
        let (fabric, common) = (Arc::clone(&self.fabric), Arc::clone(&self.common));
        let (peer, bytes) =
            ((self.rails[pair.rail].remote, peer), Arc::clone(&self.tallies[pair.rail].1));
        desk.chores.open(move || {
            News::Connected(id, made.connect(fabric, peer, id, bytes, common), probe)
        });
    }

    pub(super) fn connected(
        &mut self,
        id: u64,
        pipe: Result<Arc<Pipe>>,
        probe: Span,
        desk: &mut Desk,
        now: Instant,
    ) {
        match (self.pairs.get_mut(&id).filter(|pair| matches!(pair.stage, Stage::Connecting)), pipe)
        {
            (Some(pair), Ok(pipe)) => {
                pipe.submit(Work::Probe(probe));
                pair.stage = Stage::Live(Live {
                    pipe,
                    duty: Duty::Probing,
                    completed: 0,
                    ticks_stalled: 0,
                    unpumped: true,
                });
            }
            (Some(_), Err(error)) => self.never_made(id, error, desk, now),
            (None, pipe) => discard(id, pipe, desk),
        }
    }

    fn never_made(&mut self, id: u64, error: Error, desk: &mut Desk, now: Instant) {
        self.failed(id, error, desk, now);
        self.destroyed(id, Vec::new(), desk);
    }

    pub(super) fn probed(&mut self, id: u64, now: Instant) {
        let Some(Pair { rail, stage: Stage::Live(live) }) = self.pairs.get_mut(&id) else { return };
        let stats = &self.tallies[*rail].0;
        if !self.rails[*rail].works() && stats.failures > 0 {
            tracing::info!("the rail from {} to {} works again", stats.local, stats.remote);
        }
        self.rails[*rail].proved(now);
        (live.duty, self.stale) = (Duty::Up, true);
    }

    /// The rail's other queue pairs go with it, so that their slices need not wait to find out.
    pub(super) fn failed(&mut self, id: u64, error: Error, desk: &mut Desk, now: Instant) {
        let closing = |pair: &&Pair| matches!(pair.stage, Stage::Closing { .. });
        let Some(&Pair { rail, .. }) = self.pairs.get(&id).filter(|pair| !closing(pair)) else {
            return;
        };
        let stats = &mut self.tallies[rail].0;
        let error = Error::new(
            error.kind(),
            format!("{} to {}: {}", stats.local, stats.remote, error.message()),
        );
        match self.rails[rail].works() {
            true => tracing::warn!(%error, "an RDMA rail has failed"),
            false => tracing::debug!(%error, "an RDMA rail does not work"),
        }
        stats.failures += 1;
        self.rails[rail].failed(now);
        let on_rail: Vec<u64> =
            self.pairs.iter().filter(|(_, pair)| pair.rail == rail).map(|(&id, _)| id).collect();
        on_rail.into_iter().for_each(|id| self.close(id, Some(error.clone()), desk));
        self.last_fault = Some(error);
    }

    fn close(&mut self, id: u64, fault: Option<Error>, desk: &mut Desk) {
        let Some(Pair { rail, stage }) = self.pairs.remove(&id) else { return };
        self.stale = true;
        let peer_closed = matches!(stage, Stage::Creating);
        match stage {
            // It counts against the limit until its call returns, and is destroyed then.
            Stage::Creating | Stage::Connecting => {}
            Stage::Closing { .. } => {
                self.pairs.insert(id, Pair { rail, stage });
                return;
            }
            Stage::Asking(made) => discard(id, made, desk),
            Stage::Live(Live { pipe, .. }) => {
                let shut =
                    move || pipe.shut().map_or(News::Survived, |left| News::Destroyed(id, left));
                desk.chores.destroy(shut)
            }
        }
        if !peer_closed {
            desk.say(ToTarget::Close { pair: id });
        }
        self.pairs.insert(
            id,
            Pair { rail, stage: Stage::Closing { stranded: None, peer_closed, fault } },
        );
    }

    /// The peer's end is gone: at our request, because it could not be made, or to cut us off.
    pub(super) fn closed(&mut self, id: u64, fault: Option<Error>, desk: &mut Desk, now: Instant) {
        match fault {
            Some(error) => self.failed(id, error, desk, now),
            None => self.close(id, None, desk),
        }
        if let Some(Pair { stage: Stage::Closing { peer_closed, .. }, .. }) =
            self.pairs.get_mut(&id)
        {
            *peer_closed = true;
        }
        self.bury(id, desk);
    }

    pub(super) fn destroyed(&mut self, id: u64, flights: Vec<Flight>, desk: &mut Desk) {
        if let Some(Pair { stage: Stage::Closing { stranded, .. }, .. }) = self.pairs.get_mut(&id) {
            *stranded = Some(flights);
        }
        self.bury(id, desk);
    }

    fn bury(&mut self, id: u64, desk: &mut Desk) {
        let Some(Pair {
            stage: Stage::Closing { stranded: Some(flights), peer_closed: true, fault },
            ..
        }) = self.pairs.get_mut(&id)
        else {
            return;
        };
        desk.unrouted.extend(flights.drain(..).map(|flight| flight.strand(fault.as_ref())));
        self.pairs.remove(&id);
        self.stale = true;
    }

    /// Destroys every queue pair. Their slices are dropped as each is gone.
    pub(super) fn stop(mut self, desk: &mut Desk) {
        for id in self.pairs.keys().copied().collect::<Vec<_>>() {
            self.close(id, None, desk);
        }
    }
}

/// For a queue pair that never had a slice.
fn discard(id: u64, pair: impl Send + 'static, desk: &Desk) {
    desk.chores.destroy(move || {
        drop(pair);
        News::Destroyed(id, Vec::new())
    });
}
