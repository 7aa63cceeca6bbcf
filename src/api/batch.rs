//! `Batch` and `Blocks`, the lists of blocks that a caller builds for a transfer. Both wrap a `Plan`.

use std::fmt;

use super::gpu_event::GpuEvent;
use super::region::Region;
use crate::memory::Plan;
use crate::wire::Descriptor;

/// The blocks of one READ or WRITE, and optionally a notification.
///
/// A batch may mix regions and grants. Its blocks move in no particular order, so where two
/// destinations overlap, each byte may come from either block.
///
/// Adding never fails. A bad block fails the transfer, before any byte moves, with an error that
/// gives the block's index.
#[derive(Clone, Default)]
#[must_use]
pub struct Batch {
    pub(crate) plan: Plan,
    pub(crate) notification: Option<Vec<u8>>,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty batch with room for `blocks` blocks.
    pub fn with_capacity(blocks: usize) -> Self {
        Self { plan: Plan::with_capacity(blocks), notification: None }
    }

    /// A batch of one block; see [`push`](Self::push).
    pub fn single(
        local: &Region,
        local_offset: u64,
        remote: &Descriptor,
        remote_offset: u64,
        len: u64,
    ) -> Self {
        let mut batch = Self::with_capacity(1);
        batch.push(local, local_offset, remote, remote_offset, len);
        batch
    }

    /// Pairs `len` bytes of a local region with `len` bytes of a peer's grant. The local side
    /// comes first, whichever way the bytes will go.
    #[inline]
    pub fn push(
        &mut self,
        local: &Region,
        local_offset: u64,
        remote: &Descriptor,
        remote_offset: u64,
        len: u64,
    ) {
        self.plan.push(&local.memory, local_offset, Some((remote, remote_offset)), len);
    }

    /// Keeps the transfer from touching its blocks until a GPU's stream has reached `event`. The wait
    /// counts against the transfer's timeout.
    pub fn after(mut self, event: &GpuEvent) -> Self {
        self.plan.wait_for(event.unless_reached());
        self
    }

    /// Attaches a notification of up to 64 KiB, in place of any earlier one.
    ///
    /// The peer gets it as [`Arrived`](crate::Notification::Arrived) once every byte has moved, or
    /// as [`Failed`](crate::Notification::Failed). If the connection is lost before either, the
    /// peer hears that instead. A payload above the limit fails the transfer, and the peer hears nothing.
    pub fn notify(self, payload: impl AsRef<[u8]>) -> Self {
        Self { notification: Some(payload.as_ref().to_vec()), ..self }
    }
}

/// Local blocks that, laid end to end, hold one two-sided message or make up one
/// [grant](crate::Engine::grant_blocks).
///
/// The sender and the receiver may cut the message differently. As with a [`Batch`], a bad block
/// fails the transfer.
#[derive(Clone, Default)]
#[must_use]
pub struct Blocks {
    pub(crate) plan: Plan,
}

impl Blocks {
    /// No blocks: an empty message.
    pub fn new() -> Self {
        Self::default()
    }

    /// One block.
    pub fn single(region: &Region, offset: u64, len: u64) -> Self {
        let mut blocks = Self::new();
        blocks.push(region, offset, len);
        blocks
    }

    /// Like [`Batch::after`]. The message keeps its place, so later ones wait with it.
    pub fn after(mut self, event: &GpuEvent) -> Self {
        self.plan.wait_for(event.unless_reached());
        self
    }

    /// Appends `len` bytes at `offset`.
    #[inline]
    pub fn push(&mut self, region: &Region, offset: u64, len: u64) {
        self.plan.push(&region.memory, offset, None, len);
    }
}

fn describe(name: &str, plan: &Plan, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    f.debug_struct(name).field("blocks", &plan.pushed()).field("bytes", &plan.bytes()).finish()
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe("Batch", &self.plan, f)
    }
}

impl fmt::Debug for Blocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe("Blocks", &self.plan, f)
    }
}
