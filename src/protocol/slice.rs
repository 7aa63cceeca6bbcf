//! A slice is the part of a transfer that a data path moves in one piece.
//!
//! The scheduler makes it and the data path owns it. The path must `finish` it, or give it back when
//! it stops. A slice holds a cursor into its job's blocks, and copies none of them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::job::Job;
use super::overlap::OverlapPhase;
use super::shared::Event;
use super::window::Dealt;
use crate::error::{Error, ErrorKind, Result};
use crate::id::GrantId;
use crate::memory::Scatter;
use crate::wire::{Access, Cut, FrameKind, frame};

pub(crate) struct Slice {
    pub(crate) job: Arc<Job>,
    pub(crate) cut: Cut,
    pub(crate) shard: usize,
    pub(super) dealt: Dealt,
    /// For a receive, the grant under which the message is read.
    pub(crate) message: Option<GrantId>,
    /// How many lanes have been lost under it.
    pub(crate) attempts: u8,
    /// The peer could not pull its bytes, so they must travel.
    pub(crate) declined: bool,
    /// The same-host path has left it to the NICs, which it does only once.
    pub(crate) was_left_to_nics: bool,
    /// An earlier data path has posted it, so some of its bytes may have moved.
    pub(crate) was_posted: bool,
    pub(crate) phase: Option<OverlapPhase>,
}

impl Slice {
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
        let kind = if self.job.remote_access() == Access::Write {
            FrameKind::Write
        } else {
            FrameKind::Read
        };
        let grant = |index| self.message.unwrap_or_else(|| plan.grant(index));
        let groups = self.cut.groups(plan.list()).map(|group| (grant(group.grant), group.remote()));
        frame::encode_request(kind, tag, groups, out);
    }

    /// The local side.
    pub(crate) fn place(&self, scatter: &mut Scatter) {
        scatter.require(self.job.gate());
        match &self.phase {
            Some(phase) => phase.place(self.cut.bytes(), scatter),
            None => self.job.plan.place(self.cut, scatter),
        }
    }

    /// The source and the destination, if it is a copy that needs no peer.
    pub(crate) fn local_copy(&self) -> Option<(Scatter, Scatter)> {
        let phase = self.phase.as_ref().filter(|phase| phase.is_local)?;
        let (mut buffer, mut blocks) = Default::default();
        self.place(&mut buffer);
        self.job.plan.place(self.cut, &mut blocks);
        blocks.require(self.job.gate());
        Some(if phase.is_last { (buffer, blocks) } else { (blocks, buffer) })
    }

    /// Ends the slice. The last one of a transfer wakes its future from here, without a hop through the
    /// actor.
    pub(crate) fn finish(self, result: Result<()>, now: Instant) {
        self.finish_quietly(result, now).shared.wake();
    }

    /// Like `finish`, for one who then takes the actor's turn and need not wake it.
    pub(crate) fn finish_quietly(self, result: Result<()>, now: Instant) -> Arc<Job> {
        let Self { job, cut, shard, dealt, phase, .. } = self;
        let in_place = result.is_ok() && phase.is_none_or(|phase| phase.is_last);
        if in_place {
            job.moved.fetch_add(cut.bytes(), Ordering::Relaxed);
        }
        // The credit goes back before the caller wakes. Otherwise its next transfer could find this shard
        // busy, and go to one whose thread is asleep.
        job.shared.queue(Event::Answered { job: job.id, shard, bytes: cut.bytes(), dealt, result });
        if in_place {
            job.count_down(cut.bytes(), now);
        }
        job
    }
}
