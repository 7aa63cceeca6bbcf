//! The RDMA data path of one link. Each end is the initiator of its own transfers, and the target of the
//! peer's.

use std::mem::take;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures::future::LocalBoxFuture;

use super::Rdma;
use super::initiator::RdmaInitiator;
use super::messages::{NicInfo, RdmaMessage};
use super::responder::RdmaResponder;
use crate::error::Result;
use crate::limits;
use crate::protocol::{Activity, Slice, SliceLimits};
use crate::runtime::wakers::HoldsLeases;
use crate::transport::{DataPath, Environment, Hints, PathContext, PathOutput};
use crate::wire::codec;

/// What one endpoint should have in flight. It covers 80 µs at 400 Gb/s, and bounds what a short transfer
/// or a fence waits behind.
pub(super) const WINDOW_BYTES: u64 = 4 << 20;

pub(super) struct RdmaPath {
    initiator: RdmaInitiator,
    responder: RdmaResponder,
    /// Last, since both of the others keep leases.
    _holds: HoldsLeases,
}

impl RdmaPath {
    /// `nics` are the peer's.
    pub(super) fn new(
        rdma: Arc<Rdma>,
        env: &Environment,
        context: PathContext,
        nics: Vec<NicInfo>,
        is_dialler: bool,
    ) -> Self {
        let responder = RdmaResponder::new(
            Arc::clone(&rdma),
            Arc::clone(&context.shared),
            env.blocking.clone(),
        );
        let mut initiator = RdmaInitiator::new(rdma, context.shared, nics, context.has_fallback);
        if is_dialler && context.is_first {
            initiator.begin(Instant::now());
        }
        Self { initiator, responder, _holds: HoldsLeases::new() }
    }
}

impl DataPath for RdmaPath {
    /// It keeps the shards of the path behind it, so that a slice which it declines has credit there.
    fn limits(&self, behind: Option<SliceLimits>) -> SliceLimits {
        if let Some(behind) = behind.filter(|_| !self.initiator.has_rail()) {
            return behind;
        }
        let shards = behind.map_or(2, |behind| behind.shards);
        let width = self.initiator.queue_pairs();
        let window = 2 * WINDOW_BYTES * width as u64 / (shards as u64 - 1).max(1);
        SliceLimits {
            shards,
            width,
            slice_bytes: limits::SLICE_BYTES as u64,
            window,
            within_process: false,
        }
    }

    fn is_starting(&self) -> bool {
        self.initiator.is_trying()
    }

    fn is_in_use(&self) -> bool {
        self.initiator.has_rail() || self.responder.is_in_use()
    }

    fn why_unused(&self) -> String {
        self.initiator.no_rail().to_string()
    }

    fn receive(&mut self, message: &[u8], now: Instant) -> Result<()> {
        match codec::decode_body(message)? {
            RdmaMessage::ToTarget(message) => self.responder.receive(message),
            RdmaMessage::ToInitiator(message) => self.initiator.receive(message, now),
        }
    }

    fn report(&mut self, observe: &mut dyn FnMut(Activity)) {
        if self.initiator.has_moved() {
            observe(Activity::Moved);
        }
        if take(&mut self.responder.has_served) {
            observe(Activity::Served);
        }
    }

    fn post(&mut self, slice: Slice) {
        self.initiator.post(slice);
    }

    fn advance(&mut self, hints: &Hints<'_>, out: &mut PathOutput, now: Instant) -> Result<()> {
        if hints.has_abandoned {
            self.initiator.abandon_ended(now);
        }
        self.responder.advance()?;
        self.initiator.advance(now)?;
        let ours = self.initiator.work.messages.drain(..);
        let theirs = self.responder.messages.drain(..);
        let messages = theirs.map(RdmaMessage::ToInitiator).chain(ours.map(RdmaMessage::ToTarget));
        out.messages.extend(messages.map(|message| codec::encode_body(&message)));
        out.declined.append(&mut self.initiator.work.declined);
        Ok(())
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match (self.initiator.work.tasks.poll(cx), self.responder.tasks.poll(cx)) {
            (Poll::Pending, Poll::Pending) => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }

    fn wake_at(&self) -> Option<Instant> {
        self.initiator.wake_at()
    }

    fn shutdown(self: Box<Self>) -> LocalBoxFuture<'static, ()> {
        let Self { initiator, responder, _holds } = *self;
        Box::pin(async move {
            futures::join!(initiator.stop(), responder.stop());
            drop(_holds);
        })
    }
}
