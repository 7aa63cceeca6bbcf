//! Statistics. A transfer touches only its own connection's `Meter`, and `engine` adds those up when it is asked.

mod engine;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hdrhistogram::Histogram;
use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

pub(crate) use self::engine::EngineMeter;
pub use self::engine::{EngineStats, Fallbacks, LatencyHistogram};
use crate::config::Transport;
use crate::error::ErrorKind;
use crate::id::EngineId;

/// What a [`Connection`](crate::Connection) has done since it was made, over all its reconnections.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The transport in use, while connected. It is TCP for as long as no RDMA rail works.
    pub transport: Option<Transport>,
    /// Why each better transport is not in use, best first.
    pub passed_over: Vec<(Transport, String)>,
    /// Whether the transport in use encrypts the payloads.
    pub encrypted: bool,
    /// The sockets or rings that are open for long transfers. A busy connection adds more.
    pub lanes: usize,
    /// Payload bytes that have left this side, whichever side started the transfer. Those that the
    /// peer moves by RDMA are counted, here and below, when it reports them a moment later.
    pub bytes_sent: u64,
    /// Payload bytes that have landed on this side, whichever side started the transfer.
    pub bytes_received: u64,
    /// Those of `bytes_received` that this side copied straight from the memory of a peer on this host.
    pub bytes_pulled: u64,
    /// Writes, reads, sends, receives and notifications started here that succeeded.
    pub transfers: u64,
    /// Those that failed or were cancelled.
    pub errors: u64,
    /// How long the successful ones took, without receives, which mostly wait for the sender.
    pub latency: Latency,
    /// The RDMA rails that this side has tried since it last connected.
    pub rails: Vec<RailStats>,
}

/// One of our NICs and one of the peer's, and the transfers that this side started over them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RailStats {
    /// The name of our device, with the port if it has several.
    pub local: String,
    /// The same for the peer's.
    pub remote: String,
    /// Those that take slices now.
    pub queue_pairs: usize,
    /// Payload bytes written and read.
    pub bytes: u64,
    /// How often it broke, or could not be opened.
    pub failures: u64,
}

/// The pollers count the bytes in the atomic, without the lock.
pub(crate) type RailCounters = (RailStats, Arc<AtomicU64>);

/// A summary of durations, each right to about 6%. All are zero until there is one.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Latency {
    /// The median.
    pub p50: Duration,
    /// The 99th percentile.
    pub p99: Duration,
    /// The longest.
    pub max: Duration,
}

/// All that is counted of one connection. Any thread may add to it.
#[derive(Default)]
pub(crate) struct Meter {
    pub(crate) counters: Mutex<Counters>,
    pub(crate) bytes_sent: AtomicU64,
    pub(crate) bytes_received: AtomicU64,
    pub(crate) bytes_pulled: AtomicU64,
    /// The transfers that have begun. Each is later counted in `counters`, as a success or as an error.
    pub(crate) begun: AtomicU64,
    /// The slices that one data path has left to the next.
    pub(crate) declined_slices: AtomicU64,
    /// The slices that a peer on this host has offered, or been offered, in vain.
    pub(crate) declined_pulls: AtomicU64,
}

/// How a link moves its bytes.
#[derive(Clone, Default)]
pub(crate) struct PathChoice {
    pub(crate) passed_over: Vec<(Transport, String)>,
    pub(crate) encrypted: bool,
}

pub(crate) struct Counters {
    pub(crate) link: Option<(EngineId, Transport)>,
    pub(crate) choice: PathChoice,
    pub(crate) lanes: usize,
    pub(crate) rails: Vec<RailCounters>,
    pub(crate) transfers: u64,
    pub(crate) errors: HashMap<ErrorKind, u64>,
    nanoseconds: Histogram<u64>,
    latency_sum: Duration,
}

impl Default for Counters {
    fn default() -> Self {
        let nanoseconds = Histogram::new(1).expect("one significant figure is valid");
        let (link, choice, lanes, rails, transfers, errors, latency_sum) = Default::default();
        Self { link, choice, lanes, rails, transfers, errors, nanoseconds, latency_sum }
    }
}

impl Counters {
    pub(crate) fn unlink(&mut self) {
        (self.link, self.choice, self.lanes, self.rails) = Default::default();
    }

    pub(crate) fn record_latency(&mut self, latency: Duration) {
        // Only a duration of centuries is out of range.
        let _ = self.nanoseconds.record(latency.as_nanos() as u64);
        self.latency_sum += latency;
    }
}

impl Latency {
    fn of(nanoseconds: &Histogram<u64>) -> Self {
        let at = |quantile| Duration::from_nanos(nanoseconds.value_at_quantile(quantile));
        Self { p50: at(0.5), p99: at(0.99), max: at(1.0) }
    }
}

impl Meter {
    pub(crate) fn snapshot(&self) -> Stats {
        let counters = self.counters.lock();
        let rail = |(rail, bytes): &RailCounters| RailStats {
            bytes: bytes.load(Ordering::Relaxed),
            ..rail.clone()
        };
        Stats {
            transport: counters.link.map(|(_, transport)| transport),
            passed_over: counters.choice.passed_over.clone(),
            encrypted: counters.choice.encrypted,
            lanes: counters.lanes,
            bytes_sent: self.bytes_sent.load(Ordering::Relaxed),
            bytes_received: self.bytes_received.load(Ordering::Relaxed),
            bytes_pulled: self.bytes_pulled.load(Ordering::Relaxed),
            transfers: counters.transfers,
            errors: counters.errors.values().sum(),
            latency: Latency::of(&counters.nanoseconds),
            rails: counters.rails.iter().map(rail).collect(),
        }
    }
}
