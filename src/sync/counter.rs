//! The slice counter, which makes a transfer end exactly once. Any thread may finish a slice or fail the
//! transfer, and one task waits for the outcome.
//!
//! | State | Reached when | What can still happen |
//! |---|---|---|
//! | running | made | slices count down and touch memory under the gate's leases |
//! | decided | the last slice or the first error | the outcome cannot change |
//! | ended | the gate is closed and quiet | the waiter gets the outcome |
//!
//! A failure does not wait for the missing slices, which a frozen peer would never return. It
//! shuts them out of the memory instead.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use super::gate::{Gate, Watch};
use super::shim::{AtomicU64, Mutex};

pub(crate) struct Counter<E> {
    remaining: AtomicU64,
    /// It is set before the gate closes, so whoever finds the gate quiet finds an outcome.
    outcome: Mutex<Option<Result<(), E>>>,
    gate: Arc<Gate>,
}

impl<E: Clone> Counter<E> {
    pub(crate) fn new(total: u64) -> Self {
        Self { remaining: AtomicU64::new(total), outcome: Mutex::new(None), gate: Gate::new() }
    }

    pub(crate) fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    /// Counts a finished slice. The last one ends the transfer as a success and wakes the waiter.
    pub(crate) fn advance(&self, units: u64, on_first: impl FnOnce(&Result<(), E>)) {
        // The last slice acquires what the others wrote, and hands it on through the gate.
        if self.remaining.fetch_sub(units, Ordering::AcqRel) == units {
            self.end(Ok(()), on_first);
        }
    }

    /// Fixes the outcome without waking the waiter, and returns the outcome that holds. Only the first
    /// caller's `on_first` runs, and it does so before anyone can see the outcome.
    pub(crate) fn decide(
        &self,
        proposed: Result<(), E>,
        on_first: impl FnOnce(&Result<(), E>),
    ) -> Result<(), E> {
        let mut outcome = self.outcome.lock();
        let standing = outcome.get_or_insert_with(|| {
            on_first(&proposed);
            proposed
        });
        standing.clone()
    }

    /// Ends the transfer, as `proposed` unless it is already decided.
    pub(crate) fn end(&self, proposed: Result<(), E>, on_first: impl FnOnce(&Result<(), E>)) {
        match self.decide(proposed, on_first) {
            Ok(()) => self.gate.close(),
            Err(_) => self.gate.close_urgently(),
        }
    }

    pub(crate) fn outcome(&self) -> Option<Result<(), E>> {
        self.outcome.lock().clone()
    }

    /// `watch` must be a watch on this counter's gate.
    pub(crate) fn poll(&self, watch: &mut Watch, cx: &mut Context<'_>) -> Poll<Result<(), E>> {
        ready!(watch.poll_quiet(cx));
        Poll::Ready(self.outcome().expect("a counter's gate closes only once it is decided"))
    }
}
