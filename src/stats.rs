//! Per-connection statistics.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::config::Transport;
use crate::id::EngineId;

/// What a [`Connection`](crate::Connection) has done since it was made, over all its reconnections.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The transport in use, while connected.
    pub transport: Option<Transport>,
    /// Payload bytes that have left this side, whichever side started the transfer.
    pub bytes_sent: u64,
    /// Payload bytes that have landed on this side, whichever side started the transfer.
    pub bytes_received: u64,
    /// Writes, reads, sends, receives and notifications started here that succeeded.
    pub transfers: u64,
    /// Those that failed or were cancelled.
    pub errors: u64,
    /// How long the successful ones took, without receives, which mostly wait for the sender.
    pub latency: Latency,
}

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

pub(crate) struct Tally {
    pub(crate) link: Option<(EngineId, Transport)>,
    pub(crate) transfers: u64,
    pub(crate) errors: u64,
    nanoseconds: Histogram<u64>,
}

impl Tally {
    pub(crate) fn new() -> Self {
        let nanoseconds = Histogram::new(1).expect("one significant figure is valid");
        Self { link: None, transfers: 0, errors: 0, nanoseconds }
    }

    pub(crate) fn record_latency(&mut self, latency: Duration) {
        // Only a duration of centuries is out of range.
        let _ = self.nanoseconds.record(latency.as_nanos() as u64);
    }

    pub(crate) fn snapshot(&self, bytes_sent: u64, bytes_received: u64) -> Stats {
        let at = |quantile| Duration::from_nanos(self.nanoseconds.value_at_quantile(quantile));
        Stats {
            transport: self.link.map(|(_, transport)| transport),
            bytes_sent,
            bytes_received,
            transfers: self.transfers,
            errors: self.errors,
            latency: Latency { p50: at(0.5), p99: at(0.99), max: at(1.0) },
        }
    }
}
