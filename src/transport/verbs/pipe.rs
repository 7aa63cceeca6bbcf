//! One of our queue pairs, as its connection actor and its poller share it.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use futures::channel::mpsc::UnboundedSender;

use super::completions::Seat;
use super::fabric::{End, Fabric, PROBE_BYTES};
use super::failed;
use super::ffi::{Chain, Depths, QueuePair, Span, Survival};
use super::flight::{Flight, Flushes, Rules};
use super::initiator::News;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::Ledger;
use crate::sync::{Cost, Pipeline, SendQueue};
use crate::wire::rdma::{Endpoint, Gid};
use crate::{limits, wakers};

/// A completion comes at least this often, which is how a slow rail is told from a dead one.
const CHAIN_BYTES: u64 = 2 << 20;
/// Covers 80 µs at 400 Gb/s, and bounds what a short transfer or a fence waits behind.
pub(super) const WINDOW_BYTES: u64 = 4 << 20;

/// What the pipes of one link report to.
pub(super) struct Common {
    pub(super) ledger: Arc<Ledger>,
    pub(super) news: UnboundedSender<News>,
    /// Something has completed since the actor last looked.
    pub(super) moved: AtomicBool,
    /// Bytes written and read, since the peer was last told.
    pub(super) untold: [AtomicU64; 2],
}

pub(crate) enum Work {
    Slice(Box<Flight>),
    /// Writes the peer's probe page, and reads it back.
    Probe(Span),
}

/// A queue pair that is not connected yet.
pub(super) struct Unconnected {
    pair: QueuePair,
    seat: Seat,
    depths: Depths,
    nic: usize,
    pub(super) end: End,
}

pub(super) struct Pipe {
    id: u64,
    pipeline: Pipeline<Sender>,
    survival: Survival,
    fabric: Arc<Fabric>,
    /// The bytes of its unfinished slices.
    backlog: AtomicU64,
    rail_bytes: Arc<AtomicU64>,
    common: Arc<Common>,
}

struct Sender {
    pair: QueuePair,
    seat: Seat,
    chain: Chain,
    rules: Rules,
    flushes: Flushes,
    blank: Span,
    /// Like `blank`, it is in a page of the pipe's fabric.
    sink: Span,
}

impl Unconnected {
    /// Slow.
    pub(super) fn new(fabric: &Fabric, nic: usize, peer: Gid) -> Result<Self> {
        let (device, config) = (&fabric.nics[nic].device, &fabric.config);
        let limits = device.context.capabilities;
        let mut depths = Depths {
            requests: config
                .rdma_outstanding
                .min(limits.requests)
                .min(device.queues.depth())
                .max(2),
            entries: config.rdma_sge.min(limits.entries),
            inline_bytes: config.rdma_inline_size as usize,
        };
        let seat = device
            .queues
            .reserve(depths.requests)
            .map_err(|error| failed("cannot make a completion queue", &error))?;
        // No query tells how much a device can inline.
        let pair = loop {
            match QueuePair::new(seat.queue(), depths) {
                Err(error)
                    if error.kind() == io::ErrorKind::InvalidInput && depths.inline_bytes > 0 =>
                {
                    depths.inline_bytes /= 2
                }
                made => break made.map_err(|error| failed("cannot make a queue pair", &error))?,
            }
        };
        let end = fabric.end(nic, &pair, limits.reads_started, peer)?;
        Ok(Self { pair, seat, depths, nic, end })
    }

    /// Slow.
    pub(super) fn connect(
        self,
        fabric: Arc<Fabric>,
        (remote_nic, peer): (usize, Endpoint),
        id: u64,
        rail_bytes: Arc<AtomicU64>,
        common: Arc<Common>,
    ) -> Result<Arc<Pipe>> {
        fabric.connect(&self.pair, &self.end, &peer, false)?;
        let (Self { pair, seat, depths, nic, end }, config) = (self, &fabric.config);
        // Two chains fit, so that the device works on one while the other completes.
        let per_post = config.rdma_requests_per_post.min(depths.requests / 2).max(2);
        let most =
            end.endpoint.message_bytes.min(peer.message_bytes).clamp(1, limits::SLICE_BYTES as u64);
        let piece_bytes =
            if config.rdma_slice_size == 0 { most } else { config.rdma_slice_size.min(most) };
        let rules = Rules {
            local_nic: nic,
            remote_nic,
            requests: per_post,
            chain_bytes: CHAIN_BYTES,
            piece_bytes,
            uncut_bytes: (piece_bytes + config.rdma_fragment_limit).min(most),
        };
        let threshold =
            Cost { requests: depths.requests - per_post, bytes: WINDOW_BYTES - CHAIN_BYTES };
        let chain = Chain::new(Depths { requests: per_post, ..depths });
        let (blank, sink) = fabric.own_pages(nic);
        Ok(Arc::new_cyclic(|pipe| {
            seat.occupy(pipe);
            let (survival, flushes) = (pair.survival(), Flushes::default());
            let sender = Sender { pair, seat, chain, rules, flushes, blank, sink };
            Pipe {
                id,
                pipeline: Pipeline::new(sender, threshold),
                survival,
                fabric,
                backlog: AtomicU64::new(0),
                rail_bytes,
                common,
            }
        }))
    }
}

impl SendQueue for Sender {
    type Work = Work;
    type Error = io::Error;

    fn add(&mut self, work: &mut Work, bytes: &mut u64) -> bool {
        match work {
            Work::Slice(flight) => {
                flight.add_to(&mut self.chain, &mut self.flushes, &self.rules, bytes)
            }
            // A probe has the queue pair to itself.
            Work::Probe(page) => {
                self.chain.push(true, self.blank, *page, PROBE_BYTES);
                self.chain.push(false, self.sink, *page, PROBE_BYTES);
                *bytes += u64::from(PROBE_BYTES);
                true
            }
        }
    }

    fn post(&mut self, serial: u64) -> io::Result<usize> {
        self.flushes.drain().for_each(|written| self.chain.push(false, self.sink, written, 1));
        let requests = self.chain.len();
        // SAFETY: each local span is in one of the fabric's pages, or in a region that a flight in
        // the pipeline keeps alive and has leased.
        unsafe { self.pair.post(&mut self.chain, self.seat.request_id(serial)) }.map(|()| requests)
    }
}

impl Pipe {
    pub(super) fn backlog(&self) -> u64 {
        self.backlog.load(Ordering::Relaxed)
    }

    pub(super) fn completed(&self) -> u64 {
        self.pipeline.completed()
    }

    /// `pump` must follow.
    pub(super) fn submit(&self, work: Work) {
        let mut urgent = true;
        if let Work::Slice(flight) = &work {
            self.backlog.fetch_add(flight.bytes(), Ordering::Relaxed);
            urgent = flight.parcel.slice.shard == 0;
        }
        self.pipeline.submit(work, urgent);
    }

    pub(super) fn pump(&self) {
        let mut done = Vec::new();
        let posted = self.pipeline.pump(&mut done);
        self.settle(posted, &mut done);
    }

    pub(super) fn complete(&self, chain: u32, done: &mut Vec<Work>) {
        self.common.moved.store(true, Ordering::Relaxed);
        let posted = self.pipeline.complete(|oldest| oldest as u32 == chain, done);
        if matches!(posted, Ok(false)) {
            self.fail(|| "a completion out of order".into());
        }
        self.settle(posted.map(drop), done);
    }

    /// Stops the slices whose leases are wanted back. Gives the most sweeps that `count` for which
    /// one has been so. If the pipe `moved`, so did every transfer that waits in it.
    pub(super) fn sweep(&self, counts: bool, moved: Option<Instant>) -> u32 {
        let (mut done, mut longest) = (Vec::new(), 0);
        let recalled = |work: &mut Work| {
            let Work::Slice(flight) = work else { return false };
            moved.into_iter().for_each(|at| flight.parcel.slice.job.vouch(at));
            let sweeps = flight.note_recall(counts);
            longest = longest.max(sweeps);
            sweeps > 0
        };
        self.pipeline.sweep(recalled, &mut done);
        self.settle(Ok(()), &mut done);
        longest
    }

    pub(super) fn carries_unwanted(&self) -> bool {
        let mut found = false;
        let look = |work: &mut Work| {
            found |= matches!(work, Work::Slice(flight) if flight.parcel.is_unwanted());
            false
        };
        self.pipeline.sweep(look, &mut Vec::new());
        found
    }

    /// Posts no more. The actor hears the first reason.
    pub(super) fn fail(&self, reason: impl FnOnce() -> String) {
        if self.pipeline.fail() {
            self.report(reason());
        }
    }

    /// Destroys the queue pair, which is slow, and gives its unfinished slices. `None` if the device
    /// has refused, and may go on with them.
    pub(super) fn shut(&self) -> Option<Vec<Flight>> {
        let slices = self.pipeline.shut().into_iter().filter_map(|work| match work {
            Work::Slice(flight) => Some(*flight),
            Work::Probe(_) => None,
        });
        let mut flights: Vec<Flight> = slices.collect();
        if self.survival.has_survived() {
            flights.iter().for_each(Flight::break_gates);
            // The device may also still write to the fabric's own pages.
            std::mem::forget(Arc::clone(&self.fabric));
            return None;
        }
        flights.iter_mut().for_each(Flight::leave_local_memory);
        Some(flights)
    }

    fn report(&self, reason: String) {
        self.tell(News::Broken(self.id, Error::new(ErrorKind::ConnectionLost, reason)));
    }

    fn tell(&self, news: News) {
        // A link that has stopped has ended every transfer.
        let _ = self.common.news.unbounded_send(news);
    }

    fn settle(&self, posted: io::Result<()>, done: &mut Vec<Work>) {
        if let Err(error) = posted {
            self.report(format!("cannot post: {error}"));
        }
        wakers::postponed(|| {
            for work in done.drain(..) {
                match work {
                    Work::Probe(_) => self.tell(News::Probed(self.id)),
                    Work::Slice(flight) => self.land(*flight),
                }
            }
        });
    }

    fn land(&self, flight: Flight) {
        let (bytes, writes, Common { ledger, untold, .. }) =
            (flight.bytes(), flight.writes(), &*self.common);
        self.backlog.fetch_sub(bytes, Ordering::Relaxed);
        let (parcel, outcome) = flight.end();
        let Some(outcome) = outcome else { return self.tell(News::Stopped(Box::new(parcel))) };
        if outcome.is_ok() {
            let total = if writes { &ledger.bytes_sent } else { &ledger.bytes_received };
            for count in [total, &untold[usize::from(!writes)], &self.rail_bytes] {
                count.fetch_add(bytes, Ordering::Relaxed);
            }
        }
        parcel.finish(outcome);
    }
}
