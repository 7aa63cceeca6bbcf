//! The checked list of blocks behind a batch or a message.
//!
//! The caller's thread builds a `Plan`. Once its transfer has started, any thread may read it, and none
//! changes it.

use std::sync::Arc;

use super::backing::Memory;
use super::fits;
use super::places::Places;
use super::scatter::Scatter;
use crate::device::EventStatus;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{EngineId, GrantId};
use crate::interner::Interner;
use crate::limits;
use crate::wire::{Access, BlockList, Cut, Descriptor, Place, Run};

#[derive(Clone, Default)]
pub(crate) struct Plan {
    /// In a message, `remote` is the block's position in the message.
    places: Places,
    runs: Vec<Run>,
    /// The region, grant and length that would continue the last run.
    open_run: Option<(usize, GrantId, u64)>,
    regions: Interner<usize, Arc<Memory>>,
    grants: Interner<GrantId, Descriptor>,
    /// The GPU events that must end before the local blocks are touched.
    events: Vec<Arc<EventStatus>>,
    /// The number of blocks that were empty or bad, and so are not in `places`.
    left_out: usize,
    bytes: u64,
    /// The first bad block. It fails the whole transfer before anything moves.
    fault: Option<Error>,
}

impl Plan {
    pub(crate) fn with_capacity(blocks: usize) -> Self {
        let mut plan = Self::default();
        plan.expect(blocks);
        plan
    }

    /// Says how many more blocks will come.
    pub(crate) fn expect(&mut self, blocks: usize) {
        self.places.expect(self.places.len().saturating_add(blocks).min(limits::BATCH_BLOCKS));
    }

    /// Adds a block of a batch or, without `remote`, the next block of a message.
    #[inline]
    pub(crate) fn push(
        &mut self,
        memory: &Arc<Memory>,
        local: u64,
        remote: Option<(&Descriptor, u64)>,
        len: u64,
    ) {
        if !fits(local, len, memory.len()) {
            return self.out_of_bounds("local region", local, len, memory.len());
        }
        // A region is shorter than 2^63, so this cannot wrap.
        let bytes = self.bytes + len;
        if self.places.len() >= limits::BATCH_BLOCKS || bytes > limits::BATCH_BYTES {
            return self.too_large();
        }
        let (grant, offset) = match remote {
            Some((descriptor, offset)) if !fits(offset, len, descriptor.len) => {
                return self.out_of_bounds("grant", offset, len, descriptor.len);
            }
            Some((descriptor, offset)) => (descriptor.grant, offset),
            None => (GrantId(0), self.bytes),
        };
        if len == 0 {
            self.left_out += 1;
            return;
        }
        let run = Some((Arc::as_ptr(memory).addr(), grant, len));
        if self.open_run != run {
            self.open_run = run;
            self.begin_run(memory, remote.map(|(descriptor, _)| descriptor), len);
        }
        self.bytes = bytes;
        self.places.push(Place { local, remote: offset }, &memory.allocator().spare_lists);
    }

    #[inline(never)]
    fn begin_run(&mut self, memory: &Arc<Memory>, descriptor: Option<&Descriptor>, len: u64) {
        let region = self.regions.index(Arc::as_ptr(memory).addr(), || Arc::clone(memory));
        let grant =
            descriptor.map_or(0, |descriptor| self.grants.index(descriptor.grant, || *descriptor));
        self.runs.push(Run { region, grant, len, first: self.places.len() });
    }

    #[cold]
    fn out_of_bounds(&mut self, place: &str, offset: u64, len: u64, size: u64) {
        let why = format_args!("{len} bytes at {offset} do not fit a {place} of {size} bytes");
        self.refuse(ErrorKind::OutOfBounds, why);
    }

    /// Counts a bad block. The first one becomes the transfer's error.
    #[cold]
    pub(crate) fn refuse(&mut self, kind: ErrorKind, why: std::fmt::Arguments) {
        let block = self.pushed();
        self.left_out += 1;
        self.fault.get_or_insert_with(|| Error::new(kind, format!("block {block}: {why}")));
    }

    #[cold]
    pub(crate) fn too_large(&mut self) {
        self.fault.get_or_insert_with(|| {
            let (blocks, bytes) = (limits::BATCH_BLOCKS, limits::BATCH_BYTES);
            let message = format!("a transfer holds at most {blocks} blocks and {bytes} bytes");
            Error::over_limit(message)
        });
    }

    pub(crate) fn pushed(&self) -> usize {
        self.places.len() + self.left_out
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn list(&self) -> BlockList<'_> {
        BlockList { runs: &self.runs, places: &self.places }
    }

    pub(crate) fn grant(&self, index: u32) -> GrantId {
        self.grants.values()[index as usize].grant
    }

    #[inline]
    pub(crate) fn region(&self, index: u32) -> &Arc<Memory> {
        &self.regions.values()[index as usize]
    }

    pub(crate) fn regions(&self) -> &[Arc<Memory>] {
        self.regions.values()
    }

    pub(crate) fn wait_for(&mut self, event: Option<Arc<EventStatus>>) {
        self.events.extend(event);
    }

    pub(crate) fn events(&self) -> &[Arc<EventStatus>] {
        &self.events
    }

    /// Whether every event is reached. One that has failed shows in `check_local`.
    pub(crate) fn is_ready(&self) -> bool {
        self.events.iter().all(|event| matches!(event.is_reached(), Ok(true)))
    }

    /// The grants that the peer has ordered behind a GPU event.
    pub(crate) fn grants_after_events(&self) -> impl Iterator<Item = GrantId> {
        self.grants.values().iter().filter(|grant| grant.follows_event).map(|grant| grant.grant)
    }

    /// Whether the transfer can run at once: the processor can copy the local blocks, and neither end has
    /// a GPU event to wait for.
    pub(crate) fn is_at_hand(&self) -> bool {
        self.regions.values().iter().all(|memory| memory.is_plain())
            && self.events.is_empty()
            && self.grants_after_events().next().is_none()
    }

    /// Checks that `engine` may use the local blocks, as a destination if `written`.
    pub(crate) fn check_local(&self, engine: EngineId, written: bool) -> Result<()> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        self.events.iter().try_for_each(|event| event.is_reached().map(drop))?;
        for memory in self.regions.values() {
            if memory.allocator().engine != engine {
                return Err(Error::invalid("a local region belongs to another engine"));
            } else if memory.gate().is_closed() {
                return Err(Memory::deregistered());
            } else if written && !memory.is_writable() {
                return Err(Memory::read_only());
            }
        }
        Ok(())
    }

    /// Fails if the descriptors already show that `peer` would refuse, which saves a round trip.
    pub(crate) fn check_remote(&self, peer: EngineId, wanted: Access) -> Result<()> {
        for Descriptor { engine, access, .. } in self.grants.values() {
            if *engine != peer {
                let message = format!(
                    "the descriptor is from engine {engine}, but the peer is engine {peer}: \
                     it has restarted, or is another peer"
                );
                return Err(Error::new(ErrorKind::PeerRestarted, message));
            } else if !access.allows(wanted) {
                let message = format!("cannot {wanted} under a {access}-only grant");
                return Err(Error::new(ErrorKind::AccessDenied, message));
            }
        }
        Ok(())
    }

    /// Whether a local block might overlap a remote one, if the peer were this process.
    pub(crate) fn overlaps_itself(&self) -> bool {
        let (regions, grants) = (self.regions.values(), self.grants.values());
        // Only the peer knows where such blocks lie.
        if grants.iter().any(|grant| grant.is_scattered) {
            return self.bytes > 0;
        }
        let near = regions.iter().map(|memory| (memory.base() as u64, memory.len()));
        // A file's descriptor has the address 0, and cannot overlap memory.
        let in_memory = |&(address, _): &(u64, u64)| address != 0;
        let far = grants.iter().map(|grant| (grant.address, grant.len)).filter(in_memory);
        if self.bytes == 0 || !any_overlap(near.collect(), far.collect()) {
            return false;
        }
        let (mut near, mut far) = (Vec::new(), Vec::new());
        for group in self.list().cut(0, 0, self.bytes).groups(self.list()) {
            let here = regions[group.region as usize].base();
            let there = grants[group.grant as usize].address;
            near.extend(group.local().map(|(offset, len)| (here as u64 + offset, len)));
            far.extend(group.remote().map(|(offset, len)| (there.wrapping_add(offset), len)));
        }
        any_overlap(near, far)
    }

    /// The `len` bytes of a message that start at `offset`. The message must hold them.
    pub(crate) fn stretch(&self, offset: u64, len: u64) -> Cut {
        let block = self.places.partition_point(|place| place.remote <= offset) - 1;
        self.list().cut(block, offset - self.places[block].remote, len)
    }

    /// Appends the local blocks of `cut` to `scatter`.
    pub(crate) fn place(&self, cut: Cut, scatter: &mut Scatter) {
        let regions = self.regions.values();
        cut.groups(self.list())
            .for_each(|group| scatter.extend(&regions[group.region as usize], group.local()));
    }
}

/// Whether a range of one list overlaps a range of the other. Each is an address and a length.
fn any_overlap(mut ours: Vec<(u64, u64)>, mut theirs: Vec<(u64, u64)>) -> bool {
    ours.sort_unstable();
    theirs.sort_unstable();
    let (mut ours, mut theirs) = (ours.as_slice(), theirs.as_slice());
    while let (Some(&(here, our_len)), Some(&(there, their_len))) = (ours.first(), theirs.first()) {
        if here.saturating_add(our_len) <= there {
            ours = &ours[1..];
        } else if there.saturating_add(their_len) <= here {
            theirs = &theirs[1..];
        } else {
            return true;
        }
    }
    false
}
