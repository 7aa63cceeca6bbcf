//! The requests that one of our endpoints has running, which complete in any order.
//!
//! ```text
//! posting ─▶ landing ─▶ flushing ─▶ done
//! ```
//!
//! An attempt is *landing* once all of it is cut into requests, or it has been stopped. It is *flushing* while
//! it reads one byte back from each GPU that it wrote. Each stage ends only when none of its requests runs.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use slab::Slab;

use super::ffi::{FabricEndpoint, RmaRequest};
use crate::error::{Error, Result};
use crate::transport::rdma::attempt::Attempt;
use crate::transport::rdma::keys::Span;
use crate::transport::rdma::path::WINDOW_BYTES;
use crate::transport::rdma::registration::PROBE_BYTES;

/// So a slow rail still completes something regularly, which tells it from a dead one.
const REQUEST_BYTES: u64 = 1 << 20;
/// The most requests that share a doorbell, and the most completions that one call takes.
const BATCH: usize = 64;

/// What a window needs to know of its two ends.
pub(super) struct WindowEnds {
    /// Ours, and the peer's.
    pub(super) nics: (usize, usize),
    pub(super) request_bytes: u64,
    /// Where probes and flushes read to.
    pub(super) sink: Span,
}

#[derive(Clone, Copy, PartialEq)]
enum WorkStage {
    Posting,
    Landing,
    /// With flushes that are not requests yet.
    Flushing,
}

struct WindowWork {
    /// `None` for the probe.
    attempt: Option<Box<Attempt>>,
    stage: WorkStage,
    running: usize,
    /// A byte that it has written on each of the peer's GPUs.
    flushes: Vec<(u32, Span)>,
}

/// Work that has ended. `None` is the probe.
pub(super) type EndedWork = Vec<Option<Box<Attempt>>>;

pub(super) struct RequestWindow {
    /// It is first, so that it is closed before the leases in `work` are dropped.
    pub(super) endpoint: FabricEndpoint,
    ends: WindowEnds,
    work: Slab<WindowWork>,
    /// The work that has more to post: first the urgent, and then the rest.
    waiting: [VecDeque<usize>; 2],
    /// By slot: each request's work and length. A request counts as running from when it is made.
    requests: Slab<(usize, u64)>,
    /// Those that the provider has not taken yet.
    unposted: VecDeque<RmaRequest>,
    bytes: u64,
    pub(super) completed: u64,
}

impl RequestWindow {
    /// Its first work writes the page `probe` to the peer's `page`, and reads that. The endpoint must have its
    /// peer and room for two requests, and the local pages must outlive it.
    pub(super) fn new(
        endpoint: FabricEndpoint,
        mut ends: WindowEnds,
        probe: Span,
        page: Span,
    ) -> Self {
        ends.request_bytes = ends.request_bytes.clamp(1, REQUEST_BYTES);
        let (sink, len) = (ends.sink, ends.request_bytes.min(PROBE_BYTES.into()));
        let (work, waiting, requests, unposted, bytes, completed) = Default::default();
        let mut window =
            Self { endpoint, ends, work, waiting, requests, unposted, bytes, completed };
        let work = window.add(None, WorkStage::Landing);
        window.request(work, true, (probe, page), len);
        window.request(work, false, (sink, page), len);
        window
    }

    fn add(&mut self, attempt: Option<Box<Attempt>>, stage: WorkStage) -> usize {
        self.work.insert(WindowWork { attempt, stage, running: 0, flushes: Vec::new() })
    }

    pub(super) fn submit(&mut self, attempt: Box<Attempt>, urgent: bool) {
        let work = self.add(Some(attempt), WorkStage::Posting);
        self.waiting[usize::from(!urgent)].push_back(work);
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.work.is_empty()
    }

    fn request(&mut self, work: usize, writes: bool, (local, remote): (Span, Span), len: u64) {
        let slot = self.requests.insert((work, len));
        self.unposted.push_back(RmaRequest { writes, local, remote, len, slot });
        self.work[work].running += 1;
        self.bytes += len;
    }

    fn free_slots(&self) -> usize {
        (self.endpoint.depth() - self.requests.len()).min(BATCH - self.unposted.len())
    }

    /// Posts as much as there is room for.
    pub(super) fn pump(&mut self, ended: &mut EndedWork) -> Result<()> {
        loop {
            while let Some(list) = self.waiting.iter().position(|list| !list.is_empty())
                && self.cut(self.waiting[list][0])
            {
                let work = self.waiting[list].pop_front().expect("it is not empty");
                self.land(work, ended);
            }
            if self.unposted.is_empty() {
                return Ok(());
            }
            while let Some(request) = self.unposted.front() {
                // SAFETY: the slot is this request's alone. Its local bytes are a page that outlives the
                // endpoint, or are leased by an attempt that stays here until the request has completed.
                if !unsafe { self.endpoint.post(request, self.unposted.len() > 1) }? {
                    return Ok(());
                }
                self.unposted.pop_front();
            }
        }
    }

    /// Makes requests of waiting work, as far as there is room. True if nothing of it is left.
    fn cut(&mut self, key: usize) -> bool {
        if self.work[key].stage == WorkStage::Flushing {
            while self.free_slots() > 0
                && let Some((_, written)) = self.work[key].flushes.pop()
            {
                self.request(key, false, (self.ends.sink, written), 1);
            }
            return self.work[key].flushes.is_empty();
        }
        let (mut slots, first) = (self.free_slots(), self.unposted.len());
        let Self { work, requests, unposted, bytes, ends, .. } = self;
        let WindowWork { attempt, running, flushes, .. } = &mut work[key];
        let attempt = attempt.as_mut().expect("the probe never waits");
        let writes = attempt.writes();
        attempt.post_pieces(ends.nics, |piece| {
            let (local, remote, len) =
                (piece.local, piece.remote, piece.len.min(ends.request_bytes));
            let follows = |last: Span, by: u64, next: Span| {
                last.key == next.key && last.address.wrapping_add(by) == next.address
            };
            let is_ours = unposted.len() > first;
            match unposted.back_mut() {
                _ if *bytes >= WINDOW_BYTES => return 0,
                Some(last)
                    if is_ours
                        && follows(last.local, last.len, local)
                        && follows(last.remote, last.len, remote)
                        && last.len + len <= ends.request_bytes =>
                {
                    last.len += len;
                    requests[last.slot].1 += len;
                }
                _ if slots == 0 => return 0,
                _ => {
                    let slot = requests.insert((key, len));
                    unposted.push_back(RmaRequest { writes, local, remote, len, slot });
                    (slots, *running) = (slots - 1, *running + 1);
                }
            }
            if let Some(gpu) = piece.remote_gpu.filter(|_| writes)
                && flushes.iter().all(|(its, _)| *its != gpu)
            {
                flushes.push((gpu, remote));
            }
            *bytes += len;
            len
        })
    }

    /// Takes work that is off the waiting lists.
    fn land(&mut self, key: usize, ended: &mut EndedWork) {
        self.work[key].stage = WorkStage::Landing;
        self.settle(key, ended);
    }

    fn settle(&mut self, key: usize, ended: &mut EndedWork) {
        let work = &mut self.work[key];
        if work.stage != WorkStage::Landing || work.running > 0 {
        } else if work.flushes.is_empty() {
            ended.push(self.work.remove(key).attempt);
        } else {
            work.stage = WorkStage::Flushing;
            self.waiting[0].push_front(key);
        }
    }

    /// Takes some completions, and posts more. False if there were none.
    pub(super) fn complete(&mut self, ended: &mut EndedWork) -> Result<bool> {
        let mut room = [0; BATCH];
        let slots = self.endpoint.completions(&mut room)?;
        for &slot in slots {
            let unknown = || Error::connection_lost("a completion of nothing that was posted");
            let (key, len) = self.requests.try_remove(slot).ok_or_else(unknown)?;
            (self.bytes, self.completed) = (self.bytes - len, self.completed + 1);
            self.work[key].running -= 1;
            self.settle(key, ended);
        }
        self.pump(ended).map(|()| !slots.is_empty())
    }

    /// As `Endpoint::sweep`.
    pub(super) fn sweep(
        &mut self,
        stop: &mut dyn FnMut(&mut Attempt) -> bool,
        ended: &mut EndedWork,
    ) {
        let is_stopped = |(key, work): (usize, &mut WindowWork)| {
            (stop(work.attempt.as_mut()?) && work.stage == WorkStage::Posting).then_some(key)
        };
        let stopped: Vec<usize> = self.work.iter_mut().filter_map(is_stopped).collect();
        // The keys are in order.
        self.waiting
            .iter_mut()
            .for_each(|list| list.retain(|key| stopped.binary_search(key).is_err()));
        stopped.into_iter().for_each(|key| self.land(key, ended));
    }

    /// As `Endpoint::close`.
    pub(super) fn close(self) -> Result<Vec<Attempt>, Vec<Attempt>> {
        let is_closed = self.endpoint.close();
        let attempts = self.work.into_iter().filter_map(|(_, work)| Some(*work.attempt?)).collect();
        if is_closed { Ok(attempts) } else { Err(attempts) }
    }
}
