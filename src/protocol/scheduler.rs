//! Deals slices to shards: transfers take turns, and the least loaded shard gets the next slice.
//!
//! Of several shards, shard 0 takes only short transfers, so that those never queue behind the
//! megabytes that a long one keeps in flight.
//!
//! A *flow* is what is left to do of one transfer. A *straggler* is an unanswered slice of a write that has
//! failed. It may still land, so nothing newer is dealt until it is answered.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::job::{Job, Work};
use super::overlap::OverlapPhase;
use super::shared::JobId;
use super::slice::Slice;
use super::window::{Dealt, Window};
use crate::id::GrantId;
use crate::limits;
use crate::wire::Cut;

/// How a transport wants its work cut.
#[derive(Clone, Copy)]
pub(crate) struct SliceLimits {
    pub(crate) shards: usize,
    /// Over how many sockets or queue pairs a long transfer spreads.
    pub(crate) width: usize,
    pub(crate) slice_bytes: u64,
    /// The most credit that a shard gets, however fast it is.
    pub(crate) window: u64,
    /// The peer is in this process, so its blocks may overlap ours.
    pub(crate) within_process: bool,
}

const SHORT_TRANSFER: u64 = 128 << 10;
/// Below this, a slice's own cost outweighs spreading it further.
const SMALL_SLICE: u64 = 1 << 20;

impl SliceLimits {
    /// Long slices cost least, and short ones at the end let the shards finish together.
    fn slice_for(&self, flow: &Flow, window: &Window) -> u64 {
        let mut share = (flow.rest.bytes() / (2 * self.width.max(1) as u64)).max(SMALL_SLICE);
        // A transfer that fits in one small slice stays whole, so that the peer accepts or refuses all of it.
        if flow.job.plan.bytes() > SMALL_SLICE {
            share = share.min(window.bytes / 2);
        }
        // A power of two keeps aligned blocks aligned.
        self.slice_bytes.min(1 << share.ilog2())
    }
}

pub(super) struct Scheduler {
    pub(super) limits: SliceLimits,
    shards: Vec<Load>,
    flows: foldhash::HashMap<JobId, Flow>,
    /// The flows that have more to send, in the order of their turns: short ones, and long ones.
    turns: [BTreeMap<u64, JobId>; 2],
    /// The two kinds alternate, so that neither starves the other.
    long_is_next: bool,
    next_turn: u64,

    stragglers: usize,
    straggler_answered_at: Option<Instant>,
}

struct Load {
    window: Window,
    bytes: u64,
    slices: usize,
    /// When the peer's bytes last reached this very shard.
    active_at: Instant,
    /// When anything that was dealt to it last moved, on any data path.
    moved_at: Instant,
}

struct Flow {
    job: Arc<Job>,
    message: Option<GrantId>,
    phase: Option<OverlapPhase>,
    rest: Cut,
    long: bool,
    turn: u64,
    unanswered: [u8; limits::LANES],
    abandoned: bool,
    /// When it last got its first slice in flight, or an answer.
    moved_at: Option<Instant>,
}

impl Flow {
    fn in_flight(&self) -> usize {
        self.unanswered.iter().map(|&count| usize::from(count)).sum()
    }

    /// Takes the credit for one slice.
    fn charge(&mut self, load: &mut Load, shard: usize, bytes: u64, now: Instant) {
        if load.slices == 0 {
            load.moved_at = now;
        }
        load.bytes += bytes;
        load.slices += 1;
        if self.in_flight() == 0 {
            self.moved_at = Some(now);
        }
        self.unanswered[shard] += 1;
    }

    fn writes(&self) -> bool {
        matches!(self.job.work, Work::Write)
    }
}

impl Scheduler {
    pub(super) fn new(limits: SliceLimits, now: Instant) -> Self {
        let mut scheduler = Self {
            limits,
            shards: Vec::new(),
            flows: Default::default(),
            turns: Default::default(),
            long_is_next: false,
            next_turn: 0,
            stragglers: 0,
            straggler_answered_at: None,
        };
        scheduler.reshape(limits, now);
        scheduler
    }

    pub(super) fn reshape(&mut self, limits: SliceLimits, now: Instant) {
        debug_assert!(limits.shards >= self.busy_shards());
        self.limits = limits;
        self.shards.resize_with(limits.shards, || {
            let window = Window::new(limits.width / (limits.shards - 1).max(1));
            Load { window, bytes: 0, slices: 0, active_at: now, moved_at: now }
        });
    }

    pub(super) fn busy_shards(&self) -> usize {
        self.shards.iter().rposition(|load| load.slices > 0).map_or(0, |last| last + 1)
    }

    /// Queues the first `bytes` of the job's plan, which must not be empty.
    pub(super) fn add(
        &mut self,
        job: Arc<Job>,
        bytes: u64,
        message: Option<GrantId>,
        phase: Option<OverlapPhase>,
    ) {
        let (id, rest) = (job.id, job.plan.list().cut(0, 0, bytes));
        let (long, turn) = (bytes > SHORT_TRANSFER, self.next_turn);
        self.flows.insert(
            id,
            Flow {
                job,
                message,
                phase,
                rest,
                long,
                turn,
                unanswered: [0; _],
                abandoned: false,
                moved_at: None,
            },
        );
        self.turns[usize::from(long)].insert(turn, id);
        self.next_turn += 1;
    }

    pub(super) fn has_stragglers(&self) -> bool {
        self.stragglers > 0
    }

    /// When the stragglers last came closer to being answered.
    pub(super) fn stragglers_moved_at(&self) -> Option<Instant> {
        let busy = self.shards.iter().filter(|load| self.has_stragglers() && load.slices > 0);
        busy.map(|load| load.moved_at).chain(self.straggler_answered_at).max()
    }

    pub(super) fn next_slice(&mut self, now: Instant) -> Option<Slice> {
        if self.has_stragglers() {
            return None;
        }
        [self.long_is_next, !self.long_is_next].into_iter().find_map(|long| self.deal(long, now))
    }

    fn deal(&mut self, long: bool, now: Instant) -> Option<Slice> {
        let (turns, reserved) = (&mut self.turns[usize::from(long)], long && self.shards.len() > 1);
        // Ties go to shard 0, which shares the actor's thread and so spares a hand-off.
        let (shard, load) = (self.shards.iter_mut().enumerate().skip(reserved.into()))
            .filter(|(_, load)| {
                load.slices < limits::SLICES_PER_SHARD
                    && load.bytes < load.window.bytes.min(self.limits.window)
            })
            .min_by_key(|(_, load)| load.bytes)?;
        let (_, id) = turns.pop_first()?;
        self.long_is_next = !long;
        let flow = self.flows.get_mut(&id).expect("a turn belongs to a flow");
        let bytes = self.limits.slice_for(flow, &load.window);
        let cut = flow.rest.split_front(flow.job.plan.list(), bytes, limits::SLICE_BLOCKS);
        if flow.rest.bytes() > 0 {
            flow.turn = self.next_turn;
            turns.insert(flow.turn, id);
            self.next_turn += 1;
        }
        flow.charge(load, shard, cut.bytes(), now);
        let (job, message) = (Arc::clone(&flow.job), flow.message);
        let phase = flow.phase.as_mut().map(|phase| phase.split_front(cut.bytes()));
        Some(Slice {
            job,
            cut,
            shard,
            dealt: Dealt { at: now, in_flight: load.bytes },
            message,
            attempts: 0,
            declined: false,
            was_left_to_nics: false,
            was_posted: false,
            phase,
        })
    }

    /// Fits a shard's credit to the time that one of its slices took.
    pub(super) fn measure(&mut self, shard: usize, dealt: Dealt, bytes: u64, now: Instant) {
        self.shards[shard].window.answered(dealt, bytes, self.limits.window, now);
    }

    /// Returns a slice's credit. True if it was the last of a transfer that is still wanted.
    pub(super) fn answered(&mut self, id: JobId, shard: usize, bytes: u64, now: Instant) -> bool {
        let load = &mut self.shards[shard];
        (load.bytes, load.slices, load.moved_at) = (load.bytes - bytes, load.slices - 1, now);
        let flow = self.flows.get_mut(&id).expect("a flow outlives its slices");
        (flow.unanswered[shard], flow.moved_at) = (flow.unanswered[shard] - 1, Some(now));
        let abandoned = flow.abandoned;
        if abandoned && flow.writes() {
            self.stragglers -= 1;
            self.straggler_answered_at = Some(now);
        }
        let drained = flow.in_flight() == 0 && (abandoned || flow.rest.bytes() == 0);
        if drained {
            self.flows.remove(&id);
        }
        drained && !abandoned
    }

    /// Sends no more of a job that has ended. Call it at most once for each.
    pub(super) fn abandon(&mut self, id: JobId) {
        let Some(flow) = self.flows.get_mut(&id) else { return };
        self.turns[usize::from(flow.long)].remove(&flow.turn);
        flow.abandoned = true;
        match flow.in_flight() {
            0 => drop(self.flows.remove(&id)),
            slices if flow.writes() => self.stragglers += slices,
            _ => {}
        }
    }

    /// Takes note of when a shard last moved bytes.
    pub(super) fn observe(&mut self, shard: usize, at: Instant) {
        let load = &mut self.shards[shard];
        (load.active_at, load.moved_at) = (load.active_at.max(at), load.moved_at.max(at));
    }

    /// Takes note of progress by a data path that does not keep shards apart.
    pub(super) fn all_moved(&mut self, now: Instant) {
        self.shards.iter_mut().for_each(|load| load.moved_at = now);
    }

    pub(super) fn last_moved_at(&self) -> Instant {
        self.shards.iter().map(|load| load.moved_at).max().expect("a link has a shard")
    }

    /// When the job last made progress. While it has no slice in flight it waits for its turn, and then
    /// progress on any shard counts.
    pub(super) fn moved_at(&self, id: JobId) -> Option<Instant> {
        let Some(flow) = self.flows.get(&id).filter(|flow| flow.in_flight() > 0) else {
            return Some(self.last_moved_at());
        };
        let awaited = self.shards.iter().zip(flow.unanswered).filter(|&(_, slices)| slices > 0);
        awaited
            .map(|(load, _)| load.active_at)
            .chain(flow.moved_at)
            .chain(*flow.job.progress_at.lock())
            .max()
    }

    /// For each shard that owes an answer, since when it has been silent.
    pub(super) fn silences(&self) -> impl Iterator<Item = Option<Instant>> {
        self.shards.iter().map(|load| (load.slices > 0).then_some(load.moved_at))
    }

    /// Since when the slowest shard that owes an answer has been silent.
    pub(super) fn stuck_since(&self) -> Option<Instant> {
        self.silences().flatten().min()
    }
}
