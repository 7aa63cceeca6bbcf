//! Opens, watches and closes the initiator's endpoints. Only the connection actor touches this state. The
//! provider's slow calls run on blocking threads, and come back as `InitiatorEvent`s.
//!
//! ```text
//! creating ─▶ asking ─▶ connecting ─▶ probing ─▶ up ─▶ retiring
//!                └──────────┴────────────┴───────┴────────┴─▶ closing
//! ```
//!
//! An endpoint is *asking* while it waits for the peer to open the other end, and *probing* until a test
//! transfer has completed. A *retiring* one takes no new slices, and is closed once it is idle.
//!
//! An endpoint is never repaired: both ends are destroyed, and a new one takes its place. Its slices go
//! again only after both ends are gone, so that nothing of the first attempt can land later.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::rails::{
    Rail, {self},
};
use super::{InitiatorEvent, InitiatorWork, TICK};
use crate::error::{Error, Result};
use crate::limits;
use crate::protocol::{RailCounters, RailStats};
use crate::transport::rdma::Rdma;
use crate::transport::rdma::attempt::Attempt;
use crate::transport::rdma::messages::{NicInfo, ToTarget};
use crate::transport::rdma::provider::{Endpoint, InitiatorShared, Reporter, UnconnectedEndpoint};
use crate::wire::fault::printable;

/// The default number of endpoints. A host with more NICs gets one for each, up to the limit.
const USUAL_COUNT: usize = 4;

pub(super) struct Endpoints {
    rdma: Arc<Rdma>,
    common: Arc<InitiatorShared>,
    pub(super) theirs: Vec<NicInfo>,
    rails: Vec<Rail>,
    /// The counters of each rail, in the order of `rails`.
    rail_counters: Vec<RailCounters>,
    endpoints: BTreeMap<u64, EndpointSlot>,
    next_id: u64,
    pub(super) count: usize,
    /// Whether anything has changed since `reconcile` last ran.
    stale: bool,
    pub(super) last_fault: Option<Error>,
}

struct EndpointSlot {
    rail: usize,
    stage: EndpointStage,
}

enum EndpointStage {
    Creating,
    Asking(Box<dyn UnconnectedEndpoint>),
    Connecting,
    Live(LiveEndpoint),
    Closing { unfinished: Option<Vec<Attempt>>, peer_closed: bool, fault: Option<Error> },
}

struct LiveEndpoint {
    endpoint: Arc<dyn Endpoint>,
    reporter: Arc<Reporter>,
    role: EndpointRole,
    completed: u64,
    /// How long nothing has completed. It counts ticks instead of time, so that a process that was
    /// stopped for a while does not blame the rail.
    ticks_stalled: u32,
    needs_pump: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum EndpointRole {
    Probing,
    Up,
    Retiring,
}

impl LiveEndpoint {
    fn backlog(&self) -> u64 {
        self.reporter.backlog.load(Ordering::Relaxed)
    }

    /// Stops the attempts whose leases are recalled, and gives the most ticks for which one has been so.
    /// `moved` is the time if the endpoint has made progress, which counts for every transfer queued on
    /// it.
    fn stop_recalled(&self, is_tick: bool, moved: Option<Instant>) -> u32 {
        let mut longest = 0;
        self.endpoint.sweep(&mut |attempt| {
            moved.inspect(|&at| attempt.pending.slice.job.note_progress(at));
            let ticks = attempt.note_recall(is_tick);
            longest = longest.max(ticks);
            ticks > 0
        });
        longest
    }

    /// Whether the endpoint still has a slice of a transfer that has ended.
    fn carries_unwanted(&self) -> bool {
        let mut found = false;
        self.endpoint.sweep(&mut |attempt| {
            found |= attempt.pending.is_unwanted();
            false
        });
        found
    }
}

impl EndpointSlot {
    fn role(&self) -> Option<EndpointRole> {
        let EndpointStage::Live(live) = &self.stage else { return None };
        Some(live.role)
    }

    fn is_up(&self) -> bool {
        self.role() == Some(EndpointRole::Up)
    }

    fn is_leaving(&self) -> bool {
        matches!(self.stage, EndpointStage::Closing { .. })
            || self.role() == Some(EndpointRole::Retiring)
    }
}

impl Endpoints {
    pub(super) fn new(rdma: Arc<Rdma>, common: Arc<InitiatorShared>, theirs: Vec<NicInfo>) -> Self {
        let (ours, config) = (rdma.provider.nics(), &rdma.config);
        let rails = rails::candidates(ours, &theirs, config.rdma_device_affinity);
        let counters = |rail: &Rail| {
            let (local, remote) =
                (ours[rail.local].name.clone(), printable(&theirs[rail.remote].name));
            (
                RailStats { local, remote, queue_pairs: 0, bytes: 0, failures: 0 },
                Arc::<AtomicU64>::default(),
            )
        };
        let rail_counters = rails.iter().map(counters).collect();
        let count =
            config.rdma_queue_pairs.unwrap_or(ours.len().clamp(USUAL_COUNT, limits::QUEUE_PAIRS));
        let last_fault = rails
            .is_empty()
            .then(|| Error::unsupported("one end is InfiniBand and the other RoCE"));
        Self {
            rdma,
            common,
            theirs,
            rails,
            rail_counters,
            endpoints: BTreeMap::new(),
            next_id: 0,
            count,
            stale: true,
            last_fault,
        }
    }

    pub(super) fn any_up(&self) -> bool {
        self.endpoints.values().any(EndpointSlot::is_up)
    }

    /// Whether no rail is left to try for now. Call it after `reconcile`.
    pub(super) fn is_exhausted(&self) -> bool {
        self.endpoints.is_empty()
    }

    pub(super) fn needs_ticks(&self) -> bool {
        self.endpoints.values().any(|slot| slot.role().is_some_and(|role| role != EndpointRole::Up))
    }

    /// Gives the attempt to the endpoint that should finish it first. One must be up, and the caller must
    /// call `pump` afterwards.
    pub(super) fn submit(&mut self, attempt: Box<Attempt>) {
        let up = self.endpoints.values_mut().filter_map(|slot| match &mut slot.stage {
            EndpointStage::Live(live) if live.role == EndpointRole::Up => {
                Some((&self.rails[slot.rail], live))
            }
            _ => None,
        });
        // A NIC that is far from the memory counts as a quarter as fast, so it gets work only once the
        // near ones are busy.
        let cost = |(rail, live): &(&Rail, &mut LiveEndpoint)| {
            let far_ends = (attempt.far.0 >> rail.local & 1) + (attempt.far.1 >> rail.remote & 1);
            (live.backlog() + attempt.bytes()) << (2 * far_ends)
        };
        let (_, live) = up.min_by_key(cost).expect("a queue pair is up");
        live.reporter.backlog.fetch_add(attempt.bytes(), Ordering::Relaxed);
        // Shard 0 has the short transfers.
        let urgent = attempt.pending.slice.shard == 0;
        live.endpoint.submit(attempt, urgent);
        live.needs_pump = true;
    }

    fn live(&mut self) -> impl Iterator<Item = &mut LiveEndpoint> {
        self.endpoints.values_mut().filter_map(|slot| match &mut slot.stage {
            EndpointStage::Live(live) => Some(live),
            _ => None,
        })
    }

    pub(super) fn pump(&mut self) {
        self.live()
            .filter_map(|live| std::mem::take(&mut live.needs_pump).then_some(&live.endpoint))
            .for_each(|endpoint| endpoint.pump());
    }

    pub(super) fn stop_recalled(&mut self) {
        self.live().for_each(|live| _ = live.stop_recalled(false, None));
    }

    pub(super) fn carries_unwanted(&mut self) -> bool {
        self.live().any(|live| live.carries_unwanted())
    }

    /// Closes the endpoints on which a slice of a transfer that has ended is still running.
    pub(super) fn cut_unwanted(&mut self, work: &mut InitiatorWork) {
        self.stop_recalled();
        let carries_unwanted = |slot: &EndpointSlot| matches!(&slot.stage, EndpointStage::Live(live) if live.carries_unwanted());
        let carrying = self.endpoints.iter().filter(|(_, slot)| carries_unwanted(slot));
        for id in carrying.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.close(id, None, work);
        }
    }

    /// Lets failed rails be tried again once their backoff is over, or has lasted `longest`.
    pub(super) fn retry_rails(&mut self, longest: Duration, now: Instant) {
        self.rails.iter_mut().for_each(|rail| rail.retry_if_due(longest, now));
    }

    /// Closes endpoints that have stalled, or whose recalled leases are overdue. True if anything has
    /// completed since the last tick.
    pub(super) fn tick(&mut self, work: &mut InitiatorWork, now: Instant) -> bool {
        self.stale = true;
        let mut any_moved = false;
        let (rail_timeout, drain_timeout) =
            (self.rdma.rail_timeout(), self.rdma.config.rdma_drain_timeout);
        for id in self.endpoints.keys().copied().collect::<Vec<_>>() {
            let Some(EndpointSlot { rail, stage: EndpointStage::Live(live) }) =
                self.endpoints.get_mut(&id)
            else {
                continue;
            };
            let (completed, idle) = (
                live.endpoint.completed(),
                live.role != EndpointRole::Probing && live.backlog() == 0,
            );
            let moved = std::mem::replace(&mut live.completed, completed) != completed;
            any_moved |= moved;
            live.ticks_stalled = if idle || moved { 0 } else { live.ticks_stalled + 1 };
            let lost = |what: String| Error::connection_lost(what);
            if !self.rdma.provider.is_up(self.rails[*rail].local) {
                self.failed(id, lost("the port is down".into()), work, now);
            } else if TICK * live.ticks_stalled > rail_timeout {
                self.failed(id, lost(format!("nothing completed for {rail_timeout:?}")), work, now);
            } else if TICK * live.stop_recalled(true, moved.then_some(now)).saturating_sub(1)
                >= drain_timeout
                || (idle && live.role == EndpointRole::Retiring)
            {
                self.close(id, None, work);
            }
        }
        any_moved
    }

    /// Opens the endpoints that each rail lacks. Once those are up, it retires any that are left over.
    pub(super) fn reconcile(&mut self, work: &mut InitiatorWork) {
        if !std::mem::take(&mut self.stale) {
            return;
        }
        let mut lacking =
            rails::spread(&self.rails, self.count, |nic| self.rdma.provider.is_up(nic));
        let mut all_up = true;
        let mut surplus = Vec::new();
        for slot in self.endpoints.values_mut().filter(|slot| !slot.is_leaving()) {
            if lacking[slot.rail] > 0 {
                lacking[slot.rail] -= 1;
                all_up &= slot.is_up();
            } else if let EndpointStage::Live(live @ LiveEndpoint { role: EndpointRole::Up, .. }) =
                &mut slot.stage
            {
                surplus.push(live);
            }
        }
        if all_up && lacking.iter().all(|&count| count == 0) {
            surplus.into_iter().for_each(|live| live.role = EndpointRole::Retiring);
        }
        let rails = lacking
            .into_iter()
            .enumerate()
            .flat_map(|(rail, count)| std::iter::repeat_n(rail, count));
        for rail in rails.take(limits::LINK_QUEUE_PAIRS - self.endpoints.len()) {
            self.next_id += 1;
            let (id, provider, rail_ends) =
                (self.next_id, Arc::clone(&self.rdma.provider), &self.rails[rail]);
            let (nic, peer) = (rail_ends.local, self.theirs[rail_ends.remote].gid);
            let open = move || InitiatorEvent::Created(id, provider.open(nic, peer));
            work.tasks.spawn_blocking(self.rdma.opening.handle(), open);
            self.endpoints.insert(id, EndpointSlot { rail, stage: EndpointStage::Creating });
        }
        self.publish();
    }

    fn publish(&mut self) {
        self.rail_counters.iter_mut().for_each(|(stats, _)| stats.queue_pairs = 0);
        self.endpoints
            .values()
            .filter(|slot| slot.is_up())
            .for_each(|slot| self.rail_counters[slot.rail].0.queue_pairs += 1);
        let tried = self
            .rail_counters
            .iter()
            .zip(&self.rails)
            .filter(|((stats, _), rail)| rail.works() || stats.failures > 0);
        self.common.connection.counters.lock().rails =
            tried.map(|(counters, _)| counters.clone()).collect();
    }

    pub(super) fn created(
        &mut self,
        id: u64,
        made: Result<Box<dyn UnconnectedEndpoint>>,
        work: &mut InitiatorWork,
        now: Instant,
    ) {
        match (
            self.endpoints
                .get_mut(&id)
                .filter(|slot| matches!(slot.stage, EndpointStage::Creating)),
            made,
        ) {
            (Some(slot), Ok(made)) => {
                work.send(ToTarget::Open {
                    pair: id,
                    nic: self.rails[slot.rail].remote as u8,
                    from: made.address(),
                });
                slot.stage = EndpointStage::Asking(made);
            }
            (Some(_), Err(error)) => self.never_made(id, error, work, now),
            (None, made) => self.discard(id, made, work),
        }
    }

    /// The peer has opened its end, so connect ours. Does nothing if we have begun to close it meanwhile.
    pub(super) fn opened(&mut self, id: u64, peer: Vec<u8>, work: &mut InitiatorWork) {
        let Some(slot @ EndpointSlot { stage: EndpointStage::Asking(_), .. }) =
            self.endpoints.get_mut(&id)
        else {
            return;
        };
        let EndpointStage::Asking(made) =
            std::mem::replace(&mut slot.stage, EndpointStage::Connecting)
        else {
            return;
        };
        let (events, remote_nic) = (work.tasks.sender(), self.rails[slot.rail].remote);
        let reporter = Arc::new(Reporter {
            link: Arc::clone(&self.common),
            // The send fails only if the link has stopped, and that has ended every transfer.
            tell: Box::new(move |event| events.send(InitiatorEvent::Endpoint(id, event))),
            backlog: AtomicU64::new(0),
            rail_bytes: Arc::clone(&self.rail_counters[slot.rail].1),
        });
        let connect = move || {
            InitiatorEvent::Connected(
                id,
                made.connect(remote_nic, &peer, Arc::clone(&reporter)),
                reporter,
            )
        };
        work.tasks.spawn_blocking(self.rdma.opening.handle(), connect);
    }

    pub(super) fn connected(
        &mut self,
        id: u64,
        endpoint: Result<Arc<dyn Endpoint>>,
        reporter: Arc<Reporter>,
        work: &mut InitiatorWork,
        now: Instant,
    ) {
        match (
            self.endpoints
                .get_mut(&id)
                .filter(|slot| matches!(slot.stage, EndpointStage::Connecting)),
            endpoint,
        ) {
            (Some(slot), Ok(endpoint)) => {
                slot.stage = EndpointStage::Live(LiveEndpoint {
                    endpoint,
                    reporter,
                    role: EndpointRole::Probing,
                    completed: 0,
                    ticks_stalled: 0,
                    needs_pump: true,
                });
            }
            (Some(_), Err(error)) => self.never_made(id, error, work, now),
            (None, endpoint) => self.discard(id, endpoint, work),
        }
    }

    fn never_made(&mut self, id: u64, error: Error, work: &mut InitiatorWork, now: Instant) {
        self.failed(id, error, work, now);
        self.destroyed(id, Vec::new(), work);
    }

    pub(super) fn probed(&mut self, id: u64, now: Instant) {
        let Some(EndpointSlot { rail, stage: EndpointStage::Live(live) }) =
            self.endpoints.get_mut(&id)
        else {
            return;
        };
        let stats = &self.rail_counters[*rail].0;
        if !self.rails[*rail].works() && stats.failures > 0 {
            tracing::info!("the rail from {} to {} works again", stats.local, stats.remote);
        }
        self.rails[*rail].succeeded(now);
        (live.role, self.stale) = (EndpointRole::Up, true);
    }

    /// Fails the endpoint's rail. Its other endpoints are closed too, so that their slices need not wait
    /// for a timeout of their own.
    pub(super) fn failed(&mut self, id: u64, error: Error, work: &mut InitiatorWork, now: Instant) {
        let closing = |slot: &&EndpointSlot| matches!(slot.stage, EndpointStage::Closing { .. });
        let Some(&EndpointSlot { rail, .. }) =
            self.endpoints.get(&id).filter(|slot| !closing(slot))
        else {
            return;
        };
        let stats = &mut self.rail_counters[rail].0;
        let error = Error::new(
            error.kind(),
            format!("{} to {}: {}", stats.local, stats.remote, error.message()),
        );
        match self.rails[rail].works() {
            true => tracing::warn!(%error, "an RDMA rail has failed"),
            false => tracing::debug!(%error, "an RDMA rail does not work"),
        }
        stats.failures += 1;
        self.rails[rail].failed(now);
        let on_rail: Vec<u64> = self
            .endpoints
            .iter()
            .filter(|(_, slot)| slot.rail == rail)
            .map(|(&id, _)| id)
            .collect();
        on_rail.into_iter().for_each(|id| self.close(id, Some(error.clone()), work));
        self.last_fault = Some(error);
    }

    fn close(&mut self, id: u64, fault: Option<Error>, work: &mut InitiatorWork) {
        let Some(EndpointSlot { rail, stage }) = self.endpoints.remove(&id) else { return };
        self.stale = true;
        let peer_closed = matches!(stage, EndpointStage::Creating);
        match stage {
            // A blocking call has the endpoint. It counts against the limit until that call returns, and
            // is destroyed then.
            EndpointStage::Creating | EndpointStage::Connecting => {}
            EndpointStage::Closing { .. } => {
                self.endpoints.insert(id, EndpointSlot { rail, stage });
                return;
            }
            EndpointStage::Asking(made) => self.discard(id, made, work),
            EndpointStage::Live(LiveEndpoint { endpoint, .. }) => {
                let provider = Arc::clone(&self.rdma.provider);
                work.tasks.spawn_blocking(self.rdma.closing.handle(), move || {
                    match endpoint.close() {
                        Ok(mut attempts) => {
                            attempts.iter_mut().for_each(Attempt::leave_local_memory);
                            InitiatorEvent::Closed(id, attempts)
                        }
                        Err(attempts) => {
                            attempts.iter().for_each(Attempt::break_gates);
                            // Leak the provider, since the device may still write to the provider's own
                            // pages too.
                            std::mem::forget(provider);
                            InitiatorEvent::NotClosed
                        }
                    }
                })
            }
        }
        if !peer_closed {
            work.send(ToTarget::Close { pair: id });
        }
        self.endpoints.insert(
            id,
            EndpointSlot {
                rail,
                stage: EndpointStage::Closing { unfinished: None, peer_closed, fault },
            },
        );
    }

    /// The peer's end is gone: because we asked, because it could not be made, or because the peer has
    /// cut us off from its memory.
    pub(super) fn closed(
        &mut self,
        id: u64,
        fault: Option<Error>,
        work: &mut InitiatorWork,
        now: Instant,
    ) {
        match fault {
            Some(error) => self.failed(id, error, work, now),
            None => self.close(id, None, work),
        }
        if let Some(EndpointSlot { stage: EndpointStage::Closing { peer_closed, .. }, .. }) =
            self.endpoints.get_mut(&id)
        {
            *peer_closed = true;
        }
        self.remove_if_closed(id, work);
    }

    pub(super) fn destroyed(&mut self, id: u64, attempts: Vec<Attempt>, work: &mut InitiatorWork) {
        if let Some(EndpointSlot { stage: EndpointStage::Closing { unfinished, .. }, .. }) =
            self.endpoints.get_mut(&id)
        {
            *unfinished = Some(attempts);
        }
        self.remove_if_closed(id, work);
    }

    fn remove_if_closed(&mut self, id: u64, work: &mut InitiatorWork) {
        let Some(EndpointSlot {
            stage: EndpointStage::Closing { unfinished: Some(attempts), peer_closed: true, fault },
            ..
        }) = self.endpoints.get_mut(&id)
        else {
            return;
        };
        work.unrouted.extend(attempts.drain(..).map(|attempt| attempt.after_close(fault.as_ref())));
        self.endpoints.remove(&id);
        self.stale = true;
    }

    /// Destroys every endpoint. The slices on each are dropped once it is gone.
    pub(super) fn stop(mut self, work: &mut InitiatorWork) {
        for id in self.endpoints.keys().copied().collect::<Vec<_>>() {
            self.close(id, None, work);
        }
    }
    /// Destroys an endpoint that never had a slice.
    fn discard(&self, id: u64, endpoint: impl Send + 'static, work: &InitiatorWork) {
        work.tasks.spawn_blocking(self.rdma.closing.handle(), move || {
            drop(endpoint);
            InitiatorEvent::Closed(id, Vec::new())
        });
    }
}
