//! Waits for points in the program's GPU streams, so that work can be ordered behind its kernels.
//!
//! One thread asks the driver about every pending event in turn. So no thread blocks on any one of them,
//! and a stream that has failed shows as an error. Any thread may read or await an `EventStatus`.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};

/// The pause between polls is an eighth of the newest event's age, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// A point in a device's stream.
pub(crate) trait DeviceEvent: Send {
    /// Whether the stream's work before this point has ended. It does not wait.
    fn is_reached(&self) -> Result<bool>;
}

/// Whether one event has been reached or has failed, and who waits for that.
#[derive(Default)]
pub(crate) struct EventStatus {
    outcome: OnceLock<Result<()>>,
    ended: CancellationToken,
    callbacks: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

impl EventStatus {
    pub(crate) fn is_reached(&self) -> Result<bool> {
        self.outcome.get().map_or(Ok(false), |outcome| outcome.clone().map(|()| true))
    }

    /// Ends when the event is reached, or has failed.
    pub(crate) async fn ended(&self) {
        self.ended.cancelled().await;
    }

    /// Calls `callback` when the event is reached or fails. Does nothing if that has happened already.
    pub(crate) fn on_end(&self, callback: impl FnOnce() + Send + 'static) {
        let mut callbacks = self.callbacks.lock();
        if self.outcome.get().is_none() {
            callbacks.push(Box::new(callback));
        }
    }

    fn end(&self, outcome: Result<()>) {
        let _ = self.outcome.set(outcome);
        let callbacks = std::mem::take(&mut *self.callbacks.lock());
        callbacks.into_iter().for_each(|callback| callback());
        self.ended.cancel();
    }
}

/// An event that is being polled. Dropping it fails the status, unless that has ended.
struct PendingEvent(Box<dyn DeviceEvent>, Weak<EventStatus>);

impl PendingEvent {
    /// Asks the driver once. False if the event has ended, or if nobody holds its status any more.
    fn poll(&self) -> bool {
        let Some(status) = self.1.upgrade() else { return false };
        let reached = self.0.is_reached();
        let waits = matches!(reached, Ok(false));
        if !waits {
            status.end(reached.map(drop));
        }
        waits
    }
}

impl Drop for PendingEvent {
    fn drop(&mut self) {
        self.1.upgrade().inspect(|status| status.end(Err(Error::engine_stopped())));
    }
}

/// Owns the polling thread, which starts with the first pending event and ends when this is dropped.
#[derive(Default)]
pub(crate) struct EventWatcher(Mutex<Option<flume::Sender<PendingEvent>>>);

impl EventWatcher {
    pub(crate) fn watch(&self, event: Box<dyn DeviceEvent>) -> Result<Arc<EventStatus>> {
        let status = Arc::<EventStatus>::default();
        let pending = PendingEvent(event, Arc::downgrade(&status));
        if pending.poll() {
            let mut started = self.0.lock();
            let sender = started.take().map_or_else(start, Ok)?;
            // The send cannot fail, because the thread lives for as long as this sender does.
            let _ = started.insert(sender).send(pending);
        }
        Ok(status)
    }
}

fn start() -> Result<flume::Sender<PendingEvent>> {
    // An event that nobody holds is forgotten, so the program's own handles bound the queue.
    let (sender, arrivals) = flume::unbounded();
    let thread = std::thread::Builder::new().name("towline-events".into());
    let started = thread.spawn(move || poll_all(&arrivals));
    started.map(|_| sender).map_err(Error::no_thread)
}

fn poll_all(arrivals: &flume::Receiver<PendingEvent>) {
    let (mut pending, mut newest) = (Vec::<PendingEvent>::new(), Instant::now());
    loop {
        let arrived = match pending.len() {
            0 => arrivals.recv().map_err(Into::into),
            _ => arrivals.recv_timeout((newest.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)),
        };
        match arrived {
            Ok(first) => {
                pending.extend(std::iter::once(first).chain(arrivals.drain()));
                newest = Instant::now();
            }
            Err(flume::RecvTimeoutError::Timeout) => {}
            Err(flume::RecvTimeoutError::Disconnected) => return,
        }
        pending.retain(PendingEvent::poll);
    }
}
