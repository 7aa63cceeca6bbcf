//! What a connection shares with its callers and its data paths, on any thread.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;
use tokio::sync::Notify;

use super::stats::Counters;
use crate::error::{Error, Result};

pub(crate) type JobId = u64;

pub(crate) struct ConnectionShared {
    /// The peer's address, as errors and logs name it.
    pub(crate) peer: Arc<str>,
    pub(crate) counters: Mutex<Counters>,
    pub(crate) bytes_sent: AtomicU64,
    pub(crate) bytes_received: AtomicU64,
    pub(crate) bytes_pulled: AtomicU64,
    /// Why the connection has ended for good.
    pub(crate) end: OnceLock<Error>,
    /// It needs no limit, since each event belongs to a job or a slice.
    events: flume::Sender<Event>,
    woken: Notify,
}

/// Something that has happened to a job on another thread. The protocol hears of it before any later
/// command.
pub(crate) enum Event {
    Answered { job: JobId, shard: usize, bytes: u64, result: Result<()> },
    Cancelled(JobId),
    GpuEventEnded(JobId),
}

impl ConnectionShared {
    pub(crate) fn new(peer: Arc<str>, events: flume::Sender<Event>) -> Arc<Self> {
        let (bytes_sent, bytes_received, bytes_pulled, end, woken) = Default::default();
        let counters = Mutex::new(Counters::new());
        Arc::new(Self {
            peer,
            counters,
            bytes_sent,
            bytes_received,
            bytes_pulled,
            end,
            events,
            woken,
        })
    }

    /// Whoever queues an event must `wake` the actor, or take a turn in its place.
    pub(crate) fn queue(&self, event: Event) {
        // An actor that has gone has already ended every job.
        let _ = self.events.send(event);
    }

    pub(crate) fn tell(&self, event: Event) {
        self.queue(event);
        self.wake();
    }

    /// Makes the connection's actor take another turn.
    pub(crate) fn wake(&self) {
        self.woken.notify_one();
    }

    /// Only the actor awaits this. Cancel-safe.
    pub(crate) async fn woken(&self) {
        self.woken.notified().await;
    }

    pub(crate) fn end_reason(&self) -> Error {
        self.end.get().cloned().unwrap_or_else(Error::engine_stopped).with_peer(&self.peer)
    }
}
