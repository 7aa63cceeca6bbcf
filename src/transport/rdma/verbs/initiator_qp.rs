//! One of our queue pairs. Its connection actor and its poller share it, under the `Pipeline`'s lock.
//!
//! Work is posted in *chains*: lists of requests, of which only the last is signalled.

#![allow(unsafe_code)]

use std::io;
use std::sync::{Arc, Weak};

use super::completions::{CompletionHandler, CqReservation};
use super::ffi::{Chain, Depths, DestroyStatus, QueuePair, failed};
use super::{LocalEnd, QpAddress, Verbs};
use crate::error::Result;
use crate::limits;
use crate::runtime::wakers;
use crate::sync::{Cost, Pipeline, SendQueue};
use crate::transport::rdma::attempt::Attempt;
use crate::transport::rdma::keys::Span;
use crate::transport::rdma::messages::Gid;
use crate::transport::rdma::path::WINDOW_BYTES;
use crate::transport::rdma::provider::{Endpoint, EndpointEvent, Reporter, UnconnectedEndpoint};
use crate::transport::rdma::registration::PROBE_BYTES;
use crate::wire::codec;

/// The most bytes in one chain. So a slow rail still completes something regularly, which tells it from a
/// dead one.
const CHAIN_BYTES: u64 = 2 << 20;

/// The bytes that a chain must read at its end: the last byte that it wrote to the peer's host memory,
/// and to each of the peer's GPUs.
///
/// The peer's NIC acknowledges a WRITE before the bytes reach memory. A READ cannot pass them, but PCIe
/// orders it only behind the writes that take its own path.
#[derive(Default)]
struct FlushReads(Vec<(Option<u32>, Span)>);

impl FlushReads {
    /// How many READs the chain needs if it also writes to `device`.
    fn count_with(&self, device: Option<u32>) -> usize {
        self.0.iter().filter(|(its, _)| *its != device).count() + 1
    }

    /// Ends a run of requests that wrote to `device`.
    fn note(&mut self, device: Option<u32>, chain: &mut Chain) {
        if let Some(last) = chain.last_remote_byte() {
            self.0.retain(|(its, _)| *its != device);
            self.0.push((device, last));
        }
        chain.end_request();
    }

    fn drain(&mut self) -> impl Iterator<Item = Span> {
        self.0.drain(..).map(|(_, last)| last)
    }
}

/// How one queue pair cuts work into requests and chains.
struct ChainRules {
    local_nic: usize,
    remote_nic: usize,
    /// The most requests in one chain, counting its flush READs.
    requests: usize,

    /// A block is cut into pieces of this length, until at most `uncut_bytes` are left.
    piece_bytes: u64,
    uncut_bytes: u64,
}

pub(crate) enum SendWork {
    Slice(Box<Attempt>),
    /// Writes the peer's probe page, and reads it back.
    Probe(Span),
}

/// A queue pair that is not connected yet.
pub(super) struct UnconnectedQp {
    pair: QueuePair,
    reservation: CqReservation,
    depths: Depths,
    nic: usize,
    end: LocalEnd,
    verbs: Arc<Verbs>,
}

struct InitiatorQp {
    pipeline: Pipeline<QpSender>,
    destroy_status: DestroyStatus,
    reporter: Arc<Reporter>,
    /// Keeps alive the pages that probes and flushes use.
    _verbs: Arc<Verbs>,
}

struct QpSender {
    pair: QueuePair,
    reservation: CqReservation,
    chain: Chain,
    rules: ChainRules,
    flushes: FlushReads,
    probe_source: Span,
    /// Where probes and flushes read to. Like `probe_source`, it is in a page that `Verbs` owns.
    sink: Span,
}

impl UnconnectedQp {
    /// Makes a queue pair on `nic`. It is slow.
    pub(super) fn new(verbs: Arc<Verbs>, nic: usize, peer: Gid) -> Result<Self> {
        let (device, config) = (&verbs.ports[nic].0, &verbs.config);
        let limits = device.context.limits;
        let requests = config.rdma_outstanding.min(limits.requests).min(device.queues.depth());
        let mut depths = Depths {
            requests: requests.max(2),
            entries: config.rdma_sge.min(limits.entries),
            inline_bytes: config.rdma_inline_size as usize,
        };
        let no_queue = |error| failed("cannot make a completion queue", &error);
        let reservation = device.queues.reserve(depths.requests).map_err(no_queue)?;
        // No query tells how much a device can inline, so halve the size until the device accepts it.
        let pair = loop {
            match QueuePair::new(reservation.queue(), depths) {
                Err(error)
                    if error.kind() == io::ErrorKind::InvalidInput && depths.inline_bytes > 0 =>
                {
                    depths.inline_bytes /= 2
                }
                made => break made.map_err(|error| failed("cannot make a queue pair", &error))?,
            }
        };
        let end = verbs.end(nic, &pair, limits.reads_started, peer)?;
        Ok(Self { pair, reservation, depths, nic, end, verbs })
    }
}

impl UnconnectedEndpoint for UnconnectedQp {
    fn address(&self) -> Vec<u8> {
        codec::encode_body(&self.end.endpoint)
    }

    fn connect(
        self: Box<Self>,
        remote_nic: usize,
        peer: &[u8],
        reporter: Arc<Reporter>,
    ) -> Result<Arc<dyn Endpoint>> {
        let peer: QpAddress = codec::decode_body(peer)?;
        let (probe_source, sink) =
            (self.verbs.probe.local(self.nic)?, self.verbs.sink.local(self.nic)?);
        self.verbs.connect(&self.pair, &self.end, &peer, false)?;
        let Self { pair, reservation, depths, nic, end, verbs } = *self;
        let config = &verbs.config;
        // A chain takes at most half the send queue, so that the device can work on one while another
        // completes.
        let per_post = config.rdma_requests_per_post.min(depths.requests / 2).max(2);
        let most =
            end.endpoint.message_bytes.min(peer.message_bytes).clamp(1, limits::SLICE_BYTES as u64);
        let piece_bytes =
            if config.rdma_slice_size == 0 { most } else { config.rdma_slice_size.min(most) };
        let rules = ChainRules {
            local_nic: nic,
            remote_nic,
            requests: per_post,

            piece_bytes,
            uncut_bytes: (piece_bytes + config.rdma_fragment_limit).min(most),
        };
        let threshold =
            Cost { requests: depths.requests - per_post, bytes: WINDOW_BYTES - CHAIN_BYTES };
        let chain = Chain::new(Depths { requests: per_post, ..depths });
        Ok(Arc::new_cyclic(|this: &Weak<InitiatorQp>| {
            reservation.set_handler(this.clone());
            let (destroy_status, flushes) = (pair.destroy_status(), FlushReads::default());
            let sender = QpSender { pair, reservation, chain, rules, flushes, probe_source, sink };
            let pipeline = Pipeline::new(sender, threshold);
            pipeline.submit(SendWork::Probe(peer.probe), true);
            InitiatorQp { pipeline, destroy_status, reporter, _verbs: verbs }
        }))
    }
}

impl QpSender {
    /// Adds requests until the chain is full, and counts their `bytes`. True if there is no more to post.
    fn add_attempt(&mut self, attempt: &mut Attempt, bytes: &mut u64) -> bool {
        let (Self { chain, rules, flushes, .. }, writes) = (self, attempt.writes());
        chain.end_request();
        let mut room = CHAIN_BYTES - *bytes;
        let mut most_requests = rules.requests - flushes.0.len();
        // The peer's device that the latest requests write to.
        let mut written = None;
        let is_posted = attempt.post_pieces((rules.local_nic, rules.remote_nic), |piece| {
            if writes && written != Some(piece.remote_gpu) {
                written.replace(piece.remote_gpu).inspect(|&last| flushes.note(last, chain));
                most_requests = rules.requests.saturating_sub(flushes.count_with(piece.remote_gpu));
            }
            let is_short = piece.block_rest <= rules.uncut_bytes;
            let most = if is_short { piece.block_rest } else { rules.piece_bytes };
            let len = most.min(piece.len).min(room);
            if len == 0 {
                return 0;
            } else if !chain.join(piece.local, piece.remote, len as u32, rules.piece_bytes) {
                if chain.len() >= most_requests {
                    return 0;
                }
                chain.push(writes, piece.local, piece.remote, len as u32);
            }
            if !piece.is_plain {
                chain.forbid_inline();
            }
            room -= len;
            len
        });
        *bytes = CHAIN_BYTES - room;
        written.inspect(|&last| flushes.note(last, chain));
        is_posted
    }
}

impl SendQueue for QpSender {
    type Work = SendWork;
    type Error = io::Error;

    fn add(&mut self, work: &mut SendWork, bytes: &mut u64) -> bool {
        match work {
            SendWork::Slice(attempt) => self.add_attempt(attempt, bytes),
            // The probe is a queue pair's first and only work, so the chain has room for it.
            SendWork::Probe(page) => {
                self.chain.push(true, self.probe_source, *page, PROBE_BYTES);
                self.chain.push(false, self.sink, *page, PROBE_BYTES);
                *bytes += u64::from(PROBE_BYTES);
                true
            }
        }
    }

    fn post(&mut self, serial: u64) -> io::Result<usize> {
        self.flushes.drain().for_each(|written| self.chain.push(false, self.sink, written, 1));
        let requests = self.chain.len();
        // SAFETY: each local span is in one of the pages that `Verbs` owns, or in a region that an
        // attempt in the pipeline keeps alive and has leased.
        unsafe { self.pair.post(&mut self.chain, self.reservation.request_id(serial)) }
            .map(|()| requests)
    }
}

impl Endpoint for InitiatorQp {
    fn submit(&self, attempt: Box<Attempt>, urgent: bool) {
        self.pipeline.submit(SendWork::Slice(attempt), urgent);
    }

    fn pump(&self) {
        let mut done = Vec::new();
        let posted = self.pipeline.pump(&mut done);
        self.report(posted, done);
    }

    fn completed(&self) -> u64 {
        self.pipeline.completed()
    }

    fn sweep(&self, stop: &mut dyn FnMut(&mut Attempt) -> bool) {
        let mut done = Vec::new();
        self.pipeline.sweep(
            |work| if let SendWork::Slice(attempt) = work { stop(attempt) } else { false },
            &mut done,
        );
        self.report(Ok(()), done);
    }

    fn close(&self) -> Result<Vec<Attempt>, Vec<Attempt>> {
        let attempts = self.pipeline.shut().into_iter().filter_map(|work| match work {
            SendWork::Slice(attempt) => Some(*attempt),
            SendWork::Probe(_) => None,
        });
        let attempts = attempts.collect();
        if self.destroy_status.has_failed() { Err(attempts) } else { Ok(attempts) }
    }
}

impl CompletionHandler for InitiatorQp {
    fn complete(&self, chain: u32) {
        self.reporter.moved();
        let mut done = Vec::new();
        let posted = self.pipeline.complete(|oldest| oldest as u32 == chain, &mut done);
        if matches!(posted, Ok(false)) {
            self.fail(&|| "a completion out of order".into());
        }
        self.report(posted.map(drop), done);
    }

    /// Stops posting. Only the first reason is reported to the actor.
    fn fail(&self, reason: &dyn Fn() -> String) {
        if self.pipeline.fail() {
            (self.reporter.tell)(EndpointEvent::Failed(reason()));
        }
    }
}

impl InitiatorQp {
    fn report(&self, posted: io::Result<()>, done: Vec<SendWork>) {
        if let Err(error) = posted {
            (self.reporter.tell)(EndpointEvent::Failed(format!("cannot post: {error}")));
        }
        wakers::postponed(|| {
            for work in done {
                match work {
                    SendWork::Probe(_) => (self.reporter.tell)(EndpointEvent::Works),
                    SendWork::Slice(attempt) => self.reporter.finish(*attempt),
                }
            }
        });
    }
}
