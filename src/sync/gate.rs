//! The lease gate: the one mechanism behind revoke, deregister, cancel and completion.
//!
//! | State | `enter` | Who may touch the memory behind the gate |
//! |---|---|---|
//! | open | gives a lease | lease holders |
//! | closed | refuses | holders of earlier leases, who are woken so that they let go |
//! | quiet: closed, no lease left | refuses | only the owner, who sees all that holders did |
//!
//! A gate never reopens.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};

use slab::Slab;

use super::shim::{AtomicUsize, Mutex};

const CLOSED: usize = 1;
const ONE_LEASE: usize = 2;

pub(crate) struct Gate {
    /// `CLOSED`, plus `ONE_LEASE` for each lease.
    state: AtomicUsize,
    /// One slot for each waiting `Watch`. The state changes before this lock is taken to wake, and
    /// a watch reads the state again after registering, so no wake-up is lost.
    wakers: Mutex<Slab<Option<Waker>>>,
}

impl Gate {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { state: AtomicUsize::new(0), wakers: Mutex::new(Slab::new()) })
    }

    pub(crate) fn enter(self: &Arc<Self>) -> Option<Lease> {
        // Entering publishes nothing. It only has to be atomic with closing.
        let add_lease = |state| (state & CLOSED == 0).then_some(state + ONE_LEASE);
        self.state.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add_lease).ok()?;
        Some(Lease(Arc::clone(self)))
    }

    pub(crate) fn close(&self) {
        if self.state.fetch_or(CLOSED, Ordering::Release) & CLOSED == 0 {
            self.wake_all();
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state.load(Ordering::Relaxed) & CLOSED != 0
    }

    /// Only a hint: it orders nothing.
    pub(crate) fn is_leased(&self) -> bool {
        self.state.load(Ordering::Relaxed) >= ONE_LEASE
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.state.load(Ordering::Acquire) == CLOSED
    }

    pub(crate) fn watch(self: &Arc<Self>) -> Watch {
        Watch { gate: Arc::clone(self), slot: None }
    }

    /// Closes the gate now. The future ends when it is quiet.
    pub(crate) fn fence(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        self.close();
        let mut watch = self.watch();
        std::future::poll_fn(move |cx| watch.poll_quiet(cx))
    }

    /// Ends when any of `gates` is closed.
    pub(crate) fn first_closed<'a>(gates: impl Iterator<Item = &'a Arc<Self>>) -> FirstClosed {
        FirstClosed(gates.map(Self::watch).collect())
    }

    fn wake_all(&self) {
        let due: Vec<Waker> = self.wakers.lock().iter_mut().filter_map(|(_, w)| w.take()).collect();
        due.into_iter().for_each(Waker::wake);
    }
}

/// Keeps a gate from becoming quiet.
pub(crate) struct Lease(Arc<Gate>);

impl Lease {
    /// Whether somebody waits for it to be given up.
    pub(crate) fn is_recalled(&self) -> bool {
        self.0.is_closed()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.0.state.fetch_sub(ONE_LEASE, Ordering::Release) == CLOSED | ONE_LEASE {
            self.0.wake_all();
        }
    }
}

/// One task's wait on a gate.
pub(crate) struct Watch {
    gate: Arc<Gate>,
    slot: Option<usize>,
}

impl Watch {
    pub(crate) fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_until(cx, Gate::is_closed)
    }

    pub(crate) fn poll_quiet(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_until(cx, Gate::is_quiet)
    }

    fn poll_until(&mut self, cx: &mut Context<'_>, reached: fn(&Gate) -> bool) -> Poll<()> {
        if reached(&self.gate) {
            return Poll::Ready(());
        }
        // A waker's clone and drop are the caller's code, so neither runs under the lock.
        let waker = cx.waker().clone();
        let _replaced = {
            let mut wakers = self.gate.wakers.lock();
            let slot = *self.slot.get_or_insert_with(|| wakers.insert(None));
            wakers[slot].replace(waker)
        };
        if reached(&self.gate) { Poll::Ready(()) } else { Poll::Pending }
    }
}

pub(crate) struct FirstClosed(Vec<Watch>);

impl Future for FirstClosed {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let closed = self.0.iter_mut().any(|watch| watch.poll_closed(cx).is_ready());
        if closed { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            let _removed = self.gate.wakers.lock().remove(slot);
        }
    }
}
