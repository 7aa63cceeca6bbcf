//! A slice on its way through the RDMA path.
//!
//! It is a `PendingSlice` while the connection actor has it, and an `Attempt` while an endpoint has it.
//! An attempt holds every lease that its NIC needs. It is also a cursor, so that a provider can post it
//! in parts as its queue has room.

use std::sync::Arc;
use std::time::Instant;

use super::keys::{KeyMap, NicReach, RegionKeys, Segment, Span};
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
use crate::protocol::Slice;
use crate::sync::{Gate, Lease};
use crate::wire::{Access, Cut, fault};

/// After this many rails have failed while carrying a slice, the slice itself may be the cause, so RDMA
/// gives it up.
const ATTEMPTS: u32 = 4;

/// The keys to a range of the peer's memory. Attempts use them under leases on `gate`. Once that is
/// quiet, the keys are released to the peer.
pub(super) struct RemoteKeys {
    pub(super) access: Access,
    pub(super) map: KeyMap,
    pub(super) gate: Arc<Gate>,
}

/// The keys to one slice's payload. Dropping this closes their gate, and so releases them.
pub(super) struct SliceKeys(pub(super) Arc<RemoteKeys>);

impl Drop for SliceKeys {
    fn drop(&mut self) {
        self.0.gate.close();
    }
}

/// A slice, with what it keeps from one attempt to the next.
pub(super) struct PendingSlice {
    pub(super) slice: Slice,
    pub(super) slice_keys: Option<SliceKeys>,
    /// How many rails have failed while carrying this slice.
    failures: u32,
    /// Why the slice cannot go by RDMA, once that is known.
    pub(super) refusal: Option<Error>,
    /// A lease on the initiator's gate, so that stopping the link waits until every slice is gone.
    lease: Lease,
}

impl PendingSlice {
    pub(super) fn new(slice: Slice, lease: Lease) -> Self {
        Self { slice, slice_keys: None, failures: 0, refusal: None, lease }
    }

    pub(super) fn refused(self, reason: Error) -> Self {
        Self { refusal: Some(reason), ..self }
    }

    pub(super) fn is_unwanted(&self) -> bool {
        self.slice.job.gate().is_closed()
    }

    pub(super) fn finish(self, result: Result<()>) {
        drop(self.slice_keys);
        self.slice.finish(result, Instant::now());
        drop(self.lease);
    }

    /// Finishes a slice for which a local gate has closed. If that was the transfer's own gate, the
    /// transfer has its error already, and this one is ignored.
    pub(super) fn give_up(self) {
        self.finish(Err(Memory::deregistered()));
    }
}

/// The keys that a slice needs, by the index of each grant in its transfer's plan.
pub(super) type KeysByGrant = foldhash::HashMap<u32, Arc<RemoteKeys>>;

/// One try at moving a slice on one endpoint, with every lease that it needs.
pub(super) struct Attempt {
    transport: Transport,
    /// The leases on the transfer and its regions.
    local_leases: Vec<Lease>,
    /// The leases on the peer's keys. They outlast our end of the queue pair, since packets may still be
    /// on their way to the peer's memory.
    remote_leases: Vec<Lease>,
    keys: KeysByGrant,
    rest: Cut,
    /// At our end, and at the peer's.
    pub(super) reach: [NicReach; 2],
    /// For how many ticks one of its leases has been recalled, or 0 if none is.
    recalled_for: u32,
    out_of_bounds: bool,
    pub(super) pending: PendingSlice,
}

/// The next bytes of an attempt, as far as they are contiguous and under one key at both ends.
pub(super) struct Piece {
    pub(super) local: Span,
    pub(super) remote: Span,
    pub(super) len: u64,
    /// What is left of the block that it begins, which may be more than `len`.
    pub(super) block_rest: u64,
    /// Whether the processor may read the local bytes.
    pub(super) is_plain: bool,
    /// The peer's GPU that holds the remote bytes.
    pub(super) remote_gpu: Option<u32>,
}

impl Attempt {
    /// Calls `post` with each piece that is not posted yet, with the keys for our NIC and the peer's.
    /// `post` returns how many bytes of the piece it has posted, and 0 once it has no room. True if
    /// nothing is left to post.
    #[inline]
    pub(super) fn post_pieces(
        &mut self,
        (local_nic, remote_nic): (usize, usize),
        mut post: impl FnMut(Piece) -> u64,
    ) -> bool {
        if self.recalled_for > 0 || self.pending.is_unwanted() {
            return true;
        }
        let (plan, slice_keys) = (&self.pending.slice.job.plan, self.pending.slice_keys.as_ref());
        let (position, mut posted) = (self.bytes() - self.rest.bytes(), 0);
        // Looking a segment up costs more than posting a block, so the last one at each end is kept.
        let (mut tables, mut ours, mut theirs, mut remote_gpu) =
            (None, Segment::default(), Segment::default(), None);
        'pieces: for group in self.rest.groups(plan.list()) {
            if tables.replace((group.region, group.grant)) != Some((group.region, group.grant)) {
                (ours, theirs) = Default::default();
            }
            let is_plain = plan.region(group.region).is_plain();
            for ((mut here, mut block_rest), (there, _)) in group.local().zip(group.remote()) {
                // With keys of its own, a slice's remote offsets count from the start of its payload.
                let mut there = if slice_keys.is_some() { position + posted } else { there };
                while block_rest > 0 {
                    if !ours.holds(here) {
                        let keys = RegionKeys::of(plan.region(group.region), self.transport).ok();
                        let segment = keys.and_then(|keys| keys.local.segment(here, local_nic));
                        ours = segment.expect("the block lies in a registered region");
                    }
                    if !theirs.holds(there) {
                        let keys =
                            slice_keys.map_or_else(|| &self.keys[&group.grant], |keys| &keys.0);
                        let Some(segment) = keys.map.segment(there, remote_nic) else {
                            self.out_of_bounds = true;
                            break 'pieces;
                        };
                        (theirs, remote_gpu) = (segment, keys.map.gpu);
                    }
                    let (local, remote) = (ours.span_at(here), theirs.span_at(there));
                    let len = block_rest.min(ours.end - here).min(theirs.end - there);
                    let len @ 1.. =
                        post(Piece { local, remote, len, block_rest, is_plain, remote_gpu })
                    else {
                        break 'pieces;
                    };
                    (here, there, block_rest, posted) =
                        (here + len, there + len, block_rest - len, posted + len);
                }
            }
        }
        self.rest.skip(plan.list(), posted);
        self.rest.bytes() == 0 || self.out_of_bounds
    }

    /// Takes every lease, or gives the slice back if a gate is closed. `keys` is empty if the slice has
    /// keys of its own.
    pub(super) fn new(
        pending: PendingSlice,
        transport: Transport,
        regions: &[Arc<Memory>],
        keys: KeysByGrant,
    ) -> Result<Box<Self>, Box<PendingSlice>> {
        let remote_keys =
            || keys.values().chain(pending.slice_keys.as_ref().map(|slice_keys| &slice_keys.0));
        let local = regions.iter().map(|memory| memory.gate()).chain([pending.slice.job.gate()]);
        let (Some(local_leases), Some(remote_leases)) = (
            local.map(Gate::enter).collect(),
            remote_keys().map(|keys| keys.gate.enter()).collect(),
        ) else {
            return Err(Box::new(pending));
        };
        let ours = regions.iter().flat_map(|memory| RegionKeys::of(memory, transport));
        let reach = [
            ours.map(|keys| keys.local.reach).fold(NicReach::default(), NicReach::and),
            remote_keys().map(|keys| keys.map.reach).fold(NicReach::default(), NicReach::and),
        ];
        let (rest, mut pending) = (pending.slice.cut, pending);
        pending.slice.was_posted = true;
        Ok(Box::new(Self {
            transport,
            local_leases,
            remote_leases,
            keys,
            rest,
            reach,
            recalled_for: 0,
            out_of_bounds: false,
            pending,
        }))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.pending.slice.cut.bytes()
    }

    pub(super) fn writes(&self) -> bool {
        self.pending.slice.job.remote_access() == Access::Write
    }

    /// Checks whether one of its leases is recalled, and gives for how many ticks that has been so. The
    /// first call that finds it so gives 1, and each later call with `is_tick` adds one.
    pub(super) fn note_recall(&mut self, is_tick: bool) -> u32 {
        if self.local_leases.iter().chain(&self.remote_leases).any(Lease::is_recalled) {
            self.recalled_for = (self.recalled_for + u32::from(is_tick)).max(1);
        }
        self.recalled_for
    }

    /// Marks the local gates as broken, because the attempt's queue pair could not be destroyed.
    pub(super) fn break_gates(&self) {
        self.local_leases.iter().for_each(|lease| lease.gate().mark_broken());
    }

    /// Gives up the local leases. Call it once our end of the queue pair is destroyed.
    pub(super) fn leave_local_memory(&mut self) {
        self.local_leases.clear();
    }

    /// Gives the slice back for another attempt. Call it once both ends of its queue pair are destroyed.
    /// `fault` is the reason for that, if the rail failed.
    pub(super) fn after_close(self, fault: Option<&Error>) -> PendingSlice {
        let mut pending = self.pending;
        pending.failures += u32::from(fault.is_some());
        pending.refusal = fault.filter(|_| pending.failures >= ATTEMPTS).map(|fault| {
            Error::connection_lost(format!(
                "RDMA failed {ATTEMPTS} times, last from {}",
                fault.message()
            ))
        });
        pending
    }

    /// Gives the slice and its outcome, which is `None` if the attempt was stopped half-way. Call it once
    /// none of its requests can be running.
    pub(super) fn end(self) -> (PendingSlice, Option<Result<()>>) {
        let refused = || Err(fault::refused(ErrorKind::OutOfBounds));
        (
            self.pending,
            if self.rest.bytes() == 0 { Some(Ok(())) } else { self.out_of_bounds.then(refused) },
        )
    }
}
