//! What a lane needs of the stream that carries its frames.
//!
//! Registered memory reaches a stream only in calls that cannot wait. So no lease waits for the peer,
//! unless the stream has a `ZeroCopy`, which must then keep a `RemoteLease`.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::buffer::Buffer;
use super::copier::{Copier, PayloadOutcome};
use crate::error::Result;
use crate::memory::Scatter;
use crate::runtime::Driver;
use crate::wire::{ExtentTable, Header};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    In,
    Out,
}

/// What one call moved.
pub(super) struct Moved {
    /// It shows progress, and may count the stream's own overhead.
    pub(super) bytes: usize,
    /// The stream could not fill the call, so the next one should wait first.
    pub(super) drained: bool,
}

/// Any thread may call it, and no call waits. One thread at a time sends, and one at a time receives.
pub(super) trait ByteStream: Send + Sync {
    /// Sends as much as it can of the buffer's bytes, and then of the scatter's.
    fn try_send(&self, buffer: &mut Buffer, scatter: &mut Scatter) -> io::Result<Moved>;

    /// Whether it has taken bytes that have not left yet. Only further sends move them.
    fn has_unsent(&self) -> bool {
        false
    }

    /// Receives into the scatter, and then up to `room` bytes into the buffer's spare capacity.
    fn try_recv(
        &self,
        scatter: &mut Scatter,
        buffer: &mut Buffer,
        room: usize,
    ) -> io::Result<Moved>;

    /// Whether a receive would give something. Asking does not make the peer wake us.
    fn is_readable(&self) -> bool;

    /// While wake-ups are off, a short frame need not wake the lane. Whoever turns them on again must then
    /// ask `is_readable`.
    fn set_wakeups(&self, on: bool);

    /// Blocks below this mean length are gathered in the lane's buffer, and not handed over one by one.
    fn least_direct_block(&self) -> usize;

    /// Whether the peer is in this very process, so that its blocks may overlap ours.
    fn is_within_process(&self) -> bool {
        false
    }

    fn encrypts(&self) -> bool {
        false
    }

    /// Ends every wait on the stream, at both ends.
    fn shutdown(&self);

    /// Ties the stream to its lane's thread.
    fn attach(self: Arc<Self>, driver: &Rc<Driver>) -> io::Result<Box<dyn AttachedStream>>;
}

/// The waits of a stream. Only its lane's task calls it, and awaits each future to its end.
#[async_trait(?Send)]
pub(super) trait AttachedStream {
    /// Waits until a call in this direction is worth making. Make the call before waiting again.
    async fn ready(&self, direction: Direction) -> io::Result<()>;

    /// Waits for the peer, and then receives up to `room` bytes, or none.
    async fn recv(&self, buffer: &mut Buffer, room: usize) -> io::Result<Moved>;

    /// Work that runs beside the lane, and ends after that has `stopped`. It may `wake_writer`, which then
    /// calls `ZeroCopy::add_frames`.
    async fn run(&self, _stopped: &CancellationToken, _wake_writer: &Notify) {}

    fn zero_copy(&self) -> Option<&dyn ZeroCopy> {
        None
    }
}

/// A way to move a payload beside the stream. Its owner *offers* it, and the other end *pulls* it.
#[async_trait(?Send)]
pub(super) trait ZeroCopy {
    /// Takes over the leased `bytes` if the peer can pull them, and gives the frame that stands in for
    /// them. Frames that must go before their request or answer are added to `out`.
    fn offer(&self, bytes: &mut Scatter, out: &mut Vec<u8>) -> Option<Vec<u8>>;

    /// Fills `destination`, which is not leased yet, from the offer with this tag. An empty destination
    /// only ends the offer.
    async fn pull(
        &self,
        tag: u64,
        table: ExtentTable<'_>,
        destination: Scatter,
        copier: &Copier,
    ) -> Result<PayloadOutcome>;

    /// Adds the frames that it has for its other end.
    fn add_frames(&self, out: &mut Vec<u8>);

    /// Takes such a frame, with its payload.
    async fn receive(&self, header: Header, body: &[u8], copier: &Copier) -> Result<()>;

    /// Called for every frame. The peer follows each offer that it ends with one.
    fn frame_arrived(&self);
}
