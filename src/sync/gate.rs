//! The lease gate: the one mechanism behind revoke, deregister, cancel and completion.
//!
//! A *gate* guards some memory, and a *lease* on it is the right to touch that memory. Any thread may
//! take a lease or close the gate. A *fence* closes the gate, and waits until the last lease is gone.
//!
//! | State | `enter` | Who may touch the memory behind the gate |
//! |---|---|---|
//! | open | gives a lease | lease holders |
//! | closed | refuses | holders of earlier leases, who are woken so that they let go |
//! | quiet: closed, no lease left | refuses | only the owner, who sees all that holders did |
//!
//! A gate never reopens. Two flags add to its state. It is *urgent* once its holders must not wait
//! for a peer. It is *broken* once a holder has let go without being able to stop its device.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};

use slab::Slab;

use super::shim::{AtomicUsize, Mutex};

const CLOSED: usize = 1;
const URGENT: usize = 2;
const BROKEN: usize = 4;
const ONE_LEASE: usize = 8;

fn without_flags(state: usize) -> usize {
    state & !(URGENT | BROKEN)
}

pub(crate) struct Gate {
    /// `CLOSED` and the flags, plus `ONE_LEASE` for each lease.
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
        // Taking a lease publishes no data, so it is relaxed. It only has to be atomic with closing.
        let add_lease = |state| (state & CLOSED == 0).then_some(state + ONE_LEASE);
        self.state.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add_lease).ok()?;
        Some(Lease(Arc::clone(self)))
    }

    pub(crate) fn close(&self) {
        self.announce(CLOSED);
    }

    pub(crate) fn close_urgently(&self) {
        self.announce(CLOSED | URGENT);
    }

    fn announce(&self, bits: usize) {
        if self.state.fetch_or(bits, Ordering::Release) & bits != bits {
            self.wake_all();
        }
    }

    fn is_urgent(&self) -> bool {
        self.state.load(Ordering::Relaxed) & URGENT != 0
    }

    /// Records that a device could not be stopped. Call it under a lease, so that whoever finds the gate
    /// quiet also finds it broken.
    pub(crate) fn mark_broken(&self) {
        self.state.fetch_or(BROKEN, Ordering::Relaxed);
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.state.load(Ordering::Relaxed) & BROKEN != 0
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state.load(Ordering::Relaxed) & CLOSED != 0
    }

    /// Whether any lease exists. It is only a hint, and orders no memory accesses.
    pub(crate) fn is_leased(&self) -> bool {
        self.state.load(Ordering::Relaxed) >= ONE_LEASE
    }

    pub(crate) fn is_quiet(&self) -> bool {
        without_flags(self.state.load(Ordering::Acquire)) == CLOSED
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
        FirstClosed(gates.map(Self::watch).collect(), Self::is_closed)
    }

    /// Ends when any of `gates` is closed urgently.
    pub(crate) fn first_urgent<'a>(gates: impl Iterator<Item = &'a Arc<Self>>) -> FirstClosed {
        FirstClosed(gates.map(Self::watch).collect(), Self::is_urgent)
    }

    fn wake_all(&self) {
        let due: Vec<Waker> = self.wakers.lock().iter_mut().filter_map(|(_, w)| w.take()).collect();
        due.into_iter().for_each(Waker::wake);
    }
}

/// The right to touch the memory behind a gate. It keeps the gate from becoming quiet.
pub(crate) struct Lease(Arc<Gate>);

impl Lease {
    /// Whether the gate has closed, so that somebody waits for this lease to be dropped.
    pub(crate) fn is_recalled(&self) -> bool {
        self.0.is_closed()
    }

    pub(crate) fn gate(&self) -> &Arc<Gate> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let before = self.0.state.fetch_sub(ONE_LEASE, Ordering::Release);
        if without_flags(before) == CLOSED | ONE_LEASE {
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

pub(crate) struct FirstClosed(Vec<Watch>, fn(&Gate) -> bool);

impl Future for FirstClosed {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self(watches, reached) = &mut *self;
        let closed = watches.iter_mut().any(|watch| watch.poll_until(cx, *reached).is_ready());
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
