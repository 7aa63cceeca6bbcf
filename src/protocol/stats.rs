//! Per-connection statistics.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hdrhistogram::Histogram;

use crate::config::Transport;
use crate::id::EngineId;

/// What a [`Connection`](crate::Connection) has done since it was made, over all its reconnections.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The transport in use, while connected. It is TCP for as long as no RDMA rail works.
    pub transport: Option<Transport>,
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
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Latency {
    /// The median.
    pub p50: Duration,
    /// The 99th percentile.
    pub p99: Duration,
    /// The longest.
    pub max: Duration,
}

pub(crate) struct Counters {
    pub(crate) link: Option<(EngineId, Transport)>,
    pub(crate) rails: Vec<RailCounters>,
    pub(crate) transfers: u64,
    pub(crate) errors: u64,
    nanoseconds: Histogram<u64>,
}

impl Counters {
    pub(crate) fn new() -> Self {
        let nanoseconds = Histogram::new(1).expect("one significant figure is valid");
        Self { link: None, rails: Vec::new(), transfers: 0, errors: 0, nanoseconds }
    }

    pub(crate) fn unlink(&mut self) {
        (self.link, self.rails) = (None, Vec::new());
    }

    pub(crate) fn record_latency(&mut self, latency: Duration) {
        // Only a duration of centuries is out of range.
        let _ = self.nanoseconds.record(latency.as_nanos() as u64);
    }

    pub(crate) fn snapshot(&self, [bytes_sent, bytes_received, bytes_pulled]: [u64; 3]) -> Stats {
        let at = |quantile| Duration::from_nanos(self.nanoseconds.value_at_quantile(quantile));
        Stats {
            transport: self.link.map(|(_, transport)| transport),
            bytes_sent,
            bytes_received,
            bytes_pulled,
            transfers: self.transfers,
            errors: self.errors,
            latency: Latency { p50: at(0.5), p99: at(0.99), max: at(1.0) },
            rails: self
                .rails
                .iter()
                .map(|(rail, bytes)| RailStats {
                    bytes: bytes.load(Ordering::Relaxed),
                    ..rail.clone()
                })
                .collect(),
        }
    }
}
