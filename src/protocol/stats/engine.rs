//! The statistics of a whole engine: the sum of its connections' meters, and what belongs to no connection.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::{Counters, Latency, Meter};
use crate::config::Transport;
use crate::error::ErrorKind;
use crate::memory::Grants;

/// The upper bounds of the latency buckets, in microseconds.
const BUCKETS: [u64; 21] = [
    10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000,
    500_000, 1_000_000, 2_500_000, 5_000_000, 10_000_000, 25_000_000, 60_000_000,
];

/// What an [`Engine`](crate::Engine) has done since it started, and what it holds now.
///
/// A transfer is a write, read, send, receive or notification that was started here.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EngineStats {
    /// Payload bytes that have left, whichever side started the transfer.
    pub bytes_sent: u64,
    /// Payload bytes that have landed here, whichever side started the transfer.
    pub bytes_received: u64,
    /// The transfers that have succeeded.
    pub transfers: u64,
    /// Those that have not ended yet.
    pub in_flight: u64,
    /// Those that have failed or were cancelled, by the kind of error.
    pub errors: HashMap<ErrorKind, u64>,
    /// How long the successful ones took, without receives, which mostly wait for the sender.
    pub latency: Latency,
    /// The same durations, in buckets.
    pub latency_histogram: LatencyHistogram,
    /// The connections that have a peer now, by their transport.
    pub connections: HashMap<Transport, u64>,
    /// How often something has gone a slower way than it might have.
    pub fallbacks: Fallbacks,
    /// The peers that our listeners have turned away, by the kind of error.
    pub refusals: HashMap<ErrorKind, u64>,
    /// The regions that are registered now.
    pub regions: u64,
    /// Their length in host memory.
    pub host_bytes: u64,
    /// Their length on GPUs.
    pub gpu_bytes: u64,
    /// The grants that are valid now, with those of messages on their way.
    pub grants: u64,
}

/// Durations in buckets, as Prometheus takes them. One within 6% of a bound may be in the next bucket.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LatencyHistogram {
    /// For each bound, from 10 µs to 60 s, how many durations were at most that long.
    pub buckets: Vec<(Duration, u64)>,
    /// How many there were in all.
    pub count: u64,
    /// Their total.
    pub sum: Duration,
}

/// Counts of what has gone a slower way. A *slice* is a part of a transfer, of at most 4 MiB.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fallbacks {
    /// The slices that RDMA could not carry, and that went over TCP.
    pub slices: u64,
    /// The slices that could not be copied straight from or by a peer on this host, and took two copies.
    pub pulls: u64,
    /// The regions that a transport could not register.
    pub regions: u64,
}

pub(crate) struct EngineMeter {
    grants: Arc<Grants>,
    meters: Mutex<Meters>,
    refusals: Mutex<HashMap<ErrorKind, u64>>,
}

/// A meter moves from `live` to `ended` under one lock, so that no total ever falls.
#[derive(Default)]
struct Meters {
    /// By address.
    live: HashMap<usize, Arc<Meter>>,
    ended: Meter,
}

impl Meter {
    fn counts(&self) -> [&AtomicU64; 5] {
        [
            &self.bytes_sent,
            &self.bytes_received,
            &self.begun,
            &self.declined_slices,
            &self.declined_pulls,
        ]
    }

    /// Adds all that `other` has counted, and gives the transport that it uses now.
    fn add(&mut self, other: &Self) -> Option<Transport> {
        let (ours, theirs) = (self.counters.get_mut(), other.counters.lock());
        ours.transfers += theirs.transfers;
        ours.latency_sum += theirs.latency_sum;
        ours.nanoseconds += &theirs.nanoseconds;
        for (&kind, count) in &theirs.errors {
            *ours.errors.entry(kind).or_default() += count;
        }
        // The lock is still held, so no transfer can count as ended without having begun.
        for (ours, theirs) in self.counts().into_iter().zip(other.counts()) {
            ours.fetch_add(theirs.load(Ordering::Relaxed), Ordering::Relaxed);
        }
        theirs.link.map(|(_, transport)| transport)
    }
}

impl LatencyHistogram {
    fn of(Counters { nanoseconds, latency_sum, .. }: &Counters) -> Self {
        let bucket = |bound: u64| {
            let count =
                nanoseconds.iter_recorded().filter(|it| it.value_iterated_to() <= bound * 1000);
            (Duration::from_micros(bound), count.map(|it| it.count_at_value()).sum())
        };
        Self { buckets: BUCKETS.map(bucket).into(), count: nanoseconds.len(), sum: *latency_sum }
    }
}

impl EngineMeter {
    pub(crate) fn new(grants: &Arc<Grants>) -> Arc<Self> {
        let (meters, refusals) = Default::default();
        Arc::new(Self { grants: Arc::clone(grants), meters, refusals })
    }

    /// A meter for a new connection. Pass it to `end` when nothing more can be counted on it.
    pub(in crate::protocol) fn begin(&self) -> Arc<Meter> {
        let meter = Arc::<Meter>::default();
        self.meters.lock().live.insert(Arc::as_ptr(&meter).addr(), Arc::clone(&meter));
        meter
    }

    pub(in crate::protocol) fn end(&self, meter: &Arc<Meter>) {
        let mut meters = self.meters.lock();
        meters.live.remove(&Arc::as_ptr(meter).addr());
        meters.ended.add(meter);
    }

    pub(crate) fn count_refusal(&self, kind: ErrorKind) {
        *self.refusals.lock().entry(kind).or_default() += 1;
    }

    pub(crate) fn snapshot(&self) -> EngineStats {
        let (mut total, mut connections) = (Meter::default(), HashMap::new());
        // Thousands take a millisecond to add up, for which a connection that ends must not wait.
        let live: Vec<_> = {
            let meters = self.meters.lock();
            total.add(&meters.ended);
            meters.live.values().cloned().collect()
        };
        for transport in live.iter().filter_map(|meter| total.add(meter)) {
            *connections.entry(transport).or_default() += 1;
        }
        let [bytes_sent, bytes_received, begun, slices, pulls] =
            total.counts().map(|count| count.load(Ordering::Relaxed));
        let (counters, usage) = (total.counters.into_inner(), *self.grants.allocator.usage.lock());
        EngineStats {
            bytes_sent,
            bytes_received,
            transfers: counters.transfers,
            in_flight: begun - counters.transfers - counters.errors.values().sum::<u64>(),
            latency: Latency::of(&counters.nanoseconds),
            latency_histogram: LatencyHistogram::of(&counters),
            errors: counters.errors,
            connections,
            fallbacks: Fallbacks { slices, pulls, regions: usage.refused },
            refusals: self.refusals.lock().clone(),
            regions: usage.regions,
            host_bytes: usage.host_bytes,
            gpu_bytes: usage.gpu_bytes,
            grants: self.grants.count() as u64,
        }
    }
}
