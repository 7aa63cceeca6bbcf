//! The initiator's endpoints: how many each rail should have, and whether they still work. `lifecycle` opens
//! and closes them, and `routing` gives them slices. Only the connection actor touches this state.

mod lifecycle;
mod routing;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use self::routing::KnownNeed;
pub(super) use self::routing::NotSubmitted;
use super::rails::{self, Rail};
use super::{InitiatorEvent, InitiatorWork, TICK};
use crate::error::Error;
use crate::limits;
use crate::protocol::{RailCounters, RailStats};
use crate::transport::rdma::Rdma;
use crate::transport::rdma::attempt::Attempt;
use crate::transport::rdma::messages::NicInfo;
use crate::transport::rdma::provider::{Endpoint, InitiatorShared, Reporter, UnconnectedEndpoint};
use crate::wire::printable;

/// The default number of endpoints. On a host with more NICs, the first long transfer that they all suit
/// brings one for each.
const USUAL_COUNT: usize = 4;

pub(crate) struct Endpoints {
    rdma: Arc<Rdma>,
    common: Arc<InitiatorShared>,
    pub(super) theirs: Vec<NicInfo>,
    rails: Vec<Rail>,
    /// The counters of each rail, in the order of `rails`.
    rail_counters: Vec<RailCounters>,
    endpoints: BTreeMap<u64, EndpointSlot>,
    next_id: u64,
    /// How many serve any memory now, and once there has been a long transfer.
    pub(super) count: usize,
    full_count: usize,
    needs: Vec<KnownNeed>,
    /// Whether GPU memory has taken a far rail, which is logged once.
    has_gone_far: bool,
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

pub(crate) struct LiveEndpoint {
    endpoint: Arc<dyn Endpoint>,
    reporter: Arc<Reporter>,
    role: EndpointRole,
    completed: u64,
    /// How long nothing has completed. It counts ticks instead of time, so that a process that was
    /// stopped for a while does not blame the rail.
    ticks_stalled: u32,
    needs_pump: bool,
    /// The bytes of the long slices that it has been given.
    dealt: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum EndpointRole {
    Probing,
    Up,
    Retiring,
}

impl LiveEndpoint {
    fn new(endpoint: Arc<dyn Endpoint>, reporter: Arc<Reporter>) -> Self {
        let role = EndpointRole::Probing;
        Self {
            endpoint,
            reporter,
            role,
            completed: 0,
            ticks_stalled: 0,
            needs_pump: true,
            dealt: 0,
        }
    }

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
}

impl EndpointSlot {
    /// Whether the endpoint still has a slice of a transfer that has ended.
    fn carries_unwanted(&self) -> bool {
        let EndpointStage::Live(live) = &self.stage else { return false };
        let mut found = false;
        live.endpoint.sweep(&mut |attempt| {
            found |= attempt.pending.is_unwanted();
            false
        });
        found
    }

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
            let local = ours[rail.local].name.clone();
            let remote = printable(&theirs[rail.remote].name);
            (RailStats { local, remote, queue_pairs: 0, bytes: 0, failures: 0 }, Arc::default())
        };
        let rail_counters = rails.iter().map(counters).collect();
        let count = config.rdma_queue_pairs.unwrap_or(USUAL_COUNT);
        let full_count = config.rdma_queue_pairs.unwrap_or(USUAL_COUNT.max(ours.len()));
        let network =
            |nics: &[NicInfo]| nics.first().map_or("none".into(), |it| printable(&it.network));
        let mismatch = || {
            let (ours, theirs) = (network(ours), network(&theirs));
            Error::unsupported(format!("this end's network is {ours}, and the peer's is {theirs}"))
        };
        let last_fault = rails.is_empty().then(mismatch);
        Self {
            rdma,
            common,
            theirs,
            rails,
            rail_counters,
            endpoints: BTreeMap::new(),
            next_id: 0,
            count,
            full_count,
            needs: Vec::new(),
            has_gone_far: false,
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

    pub(super) fn carries_unwanted(&self) -> bool {
        self.endpoints.values().any(EndpointSlot::carries_unwanted)
    }

    /// Closes the endpoints on which a slice of a transfer that has ended is still running.
    pub(super) fn cut_unwanted(&mut self, work: &mut InitiatorWork) {
        self.stop_recalled();

        for id in self.ids(EndpointSlot::carries_unwanted) {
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
        let drain_timeout = self.rdma.config.rdma_drain_timeout;
        for id in self.ids(|_| true) {
            let Some(EndpointSlot { rail, stage: EndpointStage::Live(live) }) =
                self.endpoints.get_mut(&id)
            else {
                continue;
            };
            let completed = live.endpoint.completed();
            let idle = live.role != EndpointRole::Probing && live.backlog() == 0;
            let moved = std::mem::replace(&mut live.completed, completed) != completed;
            any_moved |= moved;
            live.ticks_stalled = if idle || moved { 0 } else { live.ticks_stalled + 1 };
            let rail_timeout = match live.role {
                EndpointRole::Probing => self.rdma.probe_timeout(),
                _ => self.rdma.rail_timeout(),
            };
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
        let needs = self.needs.iter().map(|known| (known.need, known.width));
        let mut lacking =
            rails::plan(&self.rails, self.count, needs, |nic| self.rdma.provider.is_up(nic));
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
        let rails = (0..).zip(lacking).flat_map(|(rail, count)| std::iter::repeat_n(rail, count));
        for rail in rails.take(limits::LINK_QUEUE_PAIRS - self.endpoints.len()) {
            self.next_id += 1;
            let (id, provider, rail_ends) =
                (self.next_id, Arc::clone(&self.rdma.provider), &self.rails[rail]);
            let (nic, peer) = (rail_ends.local, self.theirs[rail_ends.remote].clone());
            let open = move || InitiatorEvent::Created(id, provider.open(nic, &peer));
            work.tasks.spawn_blocking(&self.rdma.opening, open);
            self.endpoints.insert(id, EndpointSlot { rail, stage: EndpointStage::Creating });
        }
        self.publish();
    }

    fn publish(&self) {
        let mut tried = Vec::new();
        for (rail, (stats, bytes)) in self.rail_counters.iter().enumerate() {
            if self.rails[rail].works() || stats.failures > 0 {
                let queue_pairs = self.ids(|slot| slot.rail == rail && slot.is_up()).len();
                tried.push((RailStats { queue_pairs, ..stats.clone() }, Arc::clone(bytes)));
            }
        }
        self.common.connection.meter.counters.lock().rails = tried;
    }
}
