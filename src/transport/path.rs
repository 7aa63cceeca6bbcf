//! The part of a transport that belongs to one link.
//!
//! A data path moves our slices, and serves the peer's. It never sees the protocol's state. It must keep
//! three rules, on which the promises rest:
//!
//! 1. Touch memory only under leases, and give them up soon after their gate closes, whatever the peer
//!    does.
//! 2. Finish a slice with `Ok` only once its bytes are in place.
//! 3. Send a slice again, or decline it, only once no byte of the earlier attempt can land.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures::future::LocalBoxFuture;

use crate::error::Result;
use crate::protocol::{Activity, ConnectionShared, Job, JobId, Slice, SliceLimits};

/// Only its connection actor calls it, and no call may block. An error ends the link.
///
/// Each of the actor's turns calls `receive` and `report`, advances the protocol, and calls `post` and
/// `advance`. The actor then sleeps until `poll` is ready, or until `wake_at`.
pub(crate) trait DataPath {
    /// How slices should be cut now, given how the paths behind this one want them. It may give up only
    /// shards that are not busy, and only in `advance`.
    fn limits(&self, behind: Option<SliceLimits>) -> SliceLimits;

    /// Whether it has yet to find out if it works. A caller who is connecting waits for that.
    fn is_starting(&self) -> bool {
        false
    }

    /// Whether either end can move bytes by it now.
    fn is_in_use(&self) -> bool {
        true
    }

    /// The reason, while it is not in use.
    fn why_unused(&self) -> String {
        String::new()
    }

    /// Whether it declines only slices that it could move too, and so takes back those that no other path can.
    fn takes_slices_back(&self) -> bool {
        false
    }

    fn encrypts(&self) -> bool {
        false
    }

    /// Takes a message from this path's other end.
    fn receive(&mut self, message: &[u8], now: Instant) -> Result<()>;

    /// Tells of the progress that it has seen.
    fn report(&mut self, observe: &mut dyn FnMut(Activity));

    /// Takes a slice, which it must finish or decline unless it is shut down first.
    fn post(&mut self, slice: Slice);

    /// Does all that has become possible or due.
    fn advance(&mut self, hints: &Hints<'_>, out: &mut PathOutput, now: Instant) -> Result<()>;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    fn wake_at(&self) -> Option<Instant>;

    /// The part that a caller's thread may use, if there is one.
    fn inline(&self) -> Option<Arc<dyn InlinePath>> {
        None
    }

    /// A fence: when the future ends, the path touches no memory and finishes no slice.
    fn shutdown(self: Box<Self>) -> LocalBoxFuture<'static, ()>;
}

/// What the protocol knows that a path may act on.
pub(crate) struct Hints<'a> {
    /// These shards are silent although the peer is not.
    pub(crate) stuck_shards: &'a [usize],
    /// These have been silent for most of their transfers' timeout, perhaps with the whole peer.
    pub(crate) silent_shards: &'a [usize],
    /// No shard from this number on has a slice in flight.
    pub(crate) busy_shards: usize,
    /// A transfer has failed, perhaps with slices in flight.
    pub(crate) has_abandoned: bool,
    /// We have told the peer that our work has ended, so it may end the link at any time.
    pub(crate) has_drained: bool,
}

#[derive(Default)]
pub(crate) struct PathOutput {
    /// For this path's other end. They go in order on the control stream.
    pub(crate) messages: Vec<Vec<u8>>,
    /// For the next path.
    pub(crate) declined: Vec<Slice>,
}

pub(crate) struct PathContext {
    pub(crate) shared: Arc<ConnectionShared>,
    /// The connection actor's I/O thread.
    pub(crate) worker: usize,
    pub(crate) is_first: bool,
    /// Whether another path takes what this one declines. If not, it must decline nothing.
    pub(crate) has_fallback: bool,
}

/// Posting and polling on a caller's own thread, which spares a short transfer every wake-up.
///
/// Any thread may call it, inside `wakers::postponed`. It never waits for the peer or for another thread.
pub(crate) trait InlinePath: Send + Sync {
    /// Whether `try_post` would probably take this job's slice now.
    fn suits(&self, job: &Job) -> bool;

    /// Sends the slice as `post` would, or gives it back.
    fn try_post(&self, slice: Slice) -> Option<Slice>;

    /// Looks for the answer to that job's slice, once and then for as long as `again` says. True if it has
    /// finished the slice, which it does without waking the actor.
    fn poll_answer(&self, job: JobId, again: &mut dyn FnMut() -> bool) -> bool;
}
