//! The verbs side of one link, as its connection actor drives it.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use super::fabric::Fabric;
use super::initiator::Initiator;
use super::pipe::WINDOW_BYTES;
use super::target::Target;
use crate::error::Result;
use crate::limits;
use crate::protocol::{Ledger, Protocol, Shape, Slice};
use crate::wakers::Holding;
use crate::wire::control::Control;
use crate::wire::rdma::NicCard;

pub(crate) struct Link {
    initiator: Initiator,
    target: Target,
    /// Last, since both of the others keep leases.
    holding: Holding,
}

impl Link {
    /// `blocking` is where granted files are read, and `nics` are the peer's.
    pub(crate) fn new(
        fabric: &Arc<Fabric>,
        ledger: &Arc<Ledger>,
        blocking: &tokio::runtime::Handle,
        nics: Vec<NicCard>,
        has_lanes: bool,
    ) -> Self {
        Self {
            initiator: Initiator::new(Arc::clone(fabric), Arc::clone(ledger), nics, has_lanes),
            target: Target::new(Arc::clone(fabric), Arc::clone(ledger), blocking.clone()),
            holding: Holding::new(),
        }
    }

    /// Slices are dealt to the lanes as ever, so that each can fall back to its own within its
    /// credit. There are just more of them under way.
    pub(crate) fn shape(&self, lanes: usize) -> Shape {
        let (shards, width) = (if lanes == 0 { 2 } else { lanes }, self.initiator.queue_pairs());
        let window = 2 * WINDOW_BYTES * width as u64 / (shards as u64 - 1).max(1);
        Shape {
            shards,
            width,
            slice_bytes: limits::SLICE_BYTES as u64,
            window,
            within_process: false,
        }
    }

    /// Opens queue pairs now, and not for the first slice.
    pub(crate) fn begin(&mut self, now: Instant) {
        self.initiator.begin(now);
    }

    pub(crate) fn has_rail(&self) -> bool {
        self.initiator.has_rail()
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.has_rail() || self.target.is_in_use()
    }

    /// Stops the slices of transfers that have failed, soon and without the peer.
    pub(crate) fn abandon_ended(&mut self, now: Instant) {
        self.initiator.abandon_ended(now);
    }

    pub(crate) fn report(&mut self, protocol: &mut Protocol, now: Instant) {
        if self.initiator.has_moved() {
            protocol.bypass_moved(now);
        }
        if std::mem::take(&mut self.target.has_served) {
            protocol.served(now);
        }
        if !self.initiator.is_trying() {
            protocol.link_ready(now);
        }
    }

    /// `advance` must follow.
    pub(crate) fn post(&mut self, slice: Slice) {
        self.initiator.post(slice);
    }

    /// Gives back a message that is not of this transport. An error ends the link.
    pub(crate) fn receive(&mut self, message: Control, now: Instant) -> Result<Option<Control>> {
        match message {
            Control::ToTarget(message) => self.target.receive(message).map(|()| None),
            Control::ToInitiator(message) => self.initiator.receive(message, now).map(|()| None),
            other => Ok(Some(other)),
        }
    }

    /// Ready when `advance` has something to do.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match (self.initiator.poll(cx), self.target.poll(cx)) {
            (Poll::Pending, Poll::Pending) => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }

    /// When `advance` must next be called.
    pub(crate) fn wake_at(&self) -> Option<Instant> {
        self.initiator.wake_at().into_iter().chain(self.target.wake_at()).min()
    }

    /// Adds its messages to `control`, and gives the slices that must take the lanes. An error ends
    /// the link.
    pub(crate) fn advance(
        &mut self,
        control: &mut Vec<Control>,
        now: Instant,
    ) -> Result<impl Iterator<Item = Slice>> {
        self.target.advance(now)?;
        self.initiator.advance(now)?;
        control.extend(self.target.said.drain(..).map(Control::ToInitiator));
        control.extend(self.initiator.desk.said.drain(..).map(Control::ToTarget));
        Ok(self.initiator.desk.for_lanes.drain(..))
    }

    /// When the future ends, the link touches no memory and sends no event.
    pub(crate) async fn stop(self) {
        futures::join!(self.initiator.stop(), self.target.stop());
        drop(self.holding);
    }
}
