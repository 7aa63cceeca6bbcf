//! What a connection shares with its callers and its data paths, on any thread.

use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

use super::stats::{EngineMeter, Meter};
use super::window::Dealt;
use crate::error::{Error, Result};

pub(crate) type JobId = u64;

pub(crate) struct ConnectionShared {
    /// The peer's address, as errors and logs name it.
    pub(crate) peer: Arc<str>,
    pub(crate) meter: Arc<Meter>,
    engine_meter: Arc<EngineMeter>,
    /// Why the connection has ended for good.
    pub(crate) end: OnceLock<Error>,
    /// It needs no limit, since each event belongs to a job or a slice.
    events: flume::Sender<Event>,
    woken: Notify,
}

/// Something that has happened to a job on another thread. The protocol hears of it before any later
/// command.
pub(crate) enum Event {
    Answered { job: JobId, shard: usize, bytes: u64, dealt: Dealt, result: Result<()> },
    Cancelled(JobId),
    GpuEventEnded(JobId),
}

impl ConnectionShared {
    pub(crate) fn new(
        peer: Arc<str>,
        events: flume::Sender<Event>,
        engine: &Arc<EngineMeter>,
    ) -> Arc<Self> {
        let (meter, engine_meter, (end, woken)) =
            (engine.begin(), Arc::clone(engine), Default::default());
        Arc::new(Self { peer, meter, engine_meter, end, events, woken })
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

impl Drop for ConnectionShared {
    fn drop(&mut self) {
        self.engine_meter.end(&self.meter);
    }
}
