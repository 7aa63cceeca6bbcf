//! Decides when, and on which thread, a caller's waker runs.
//!
//! A waker is the program's own code. It may drop a `Transfer` or a `Grant`, and that blocks until no
//! lease is left. So the rule is: **a thread never runs a caller's waker while a lease depends on it.**
//!
//! | The thread that wakes | The waker runs |
//! |---|---|
//! | is inside `postponed` | on that thread, when `postponed` returns |
//! | has a `HoldsLeases`, for a task that keeps leases while it waits | on a wake thread |
//! | has neither | at once |
//!
//! Every public future that an I/O thread or a poller can wake is polled through `poll_guarded`.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use rustix_futex_sync::{Condvar, Mutex};

use super::background::BackgroundThread;

pub(crate) const WAKE_THREAD_NAME: &str = "towline-wake";

thread_local! {
    static HOLDINGS: Cell<usize> = const { Cell::new(0) };
    static POSTPONED: RefCell<Option<Vec<Arc<Guarded>>>> = const { RefCell::new(None) };
    static WAKE_THREAD: RefCell<BackgroundThread> = RefCell::new(BackgroundThread::new(WAKE_THREAD_NAME));
    /// The data pointer of the waker that `poll_with_own` is using. That waker is safe to run anywhere.
    static OWN: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
}

struct Guarded(Waker);

impl Wake for Guarded {
    fn wake(self: Arc<Self>) {
        let postpone = |list: &RefCell<Option<Vec<_>>>| {
            list.borrow_mut().as_mut().map(|list| list.push(Arc::clone(&self))).is_some()
        };
        if POSTPONED.try_with(postpone) == Ok(true) {
            return;
        }
        match HOLDINGS.get() {
            0 => self.0.wake_by_ref(),
            _ => WAKE_THREAD.with_borrow(BackgroundThread::clone).run(move || self.0.wake_by_ref()),
        }
    }
}

/// Sets the thread to which this one hands callers' wakers. Call it on each I/O thread before its first
/// task.
pub(crate) fn set_wake_thread(thread: BackgroundThread) {
    WAKE_THREAD.set(thread);
}

/// While one of these lives, this thread hands callers' wakers to the wake thread. Keep one for as long
/// as a task may hold leases across an `await`, or a blocking thread works for such a task.
pub(crate) struct HoldsLeases(PhantomData<*const ()>);

impl HoldsLeases {
    pub(crate) fn new() -> Self {
        HOLDINGS.set(HOLDINGS.get() + 1);
        Self(PhantomData)
    }
}

impl Drop for HoldsLeases {
    fn drop(&mut self) {
        HOLDINGS.set(HOLDINGS.get() - 1);
    }
}

/// Runs `work`, and delays callers' wakers until it returns. Use it when giving up several leases, since
/// the first may wake a caller who then blocks on the last.
pub(crate) fn postponed<T>(work: impl FnOnce() -> T) -> T {
    struct Scope(Option<Vec<Arc<Guarded>>>);

    impl Drop for Scope {
        fn drop(&mut self) {
            POSTPONED.replace(self.0.take()).into_iter().flatten().for_each(Wake::wake);
        }
    }

    // The list is gone if this runs in the destructor of one of the program's thread-locals.
    let _scope = POSTPONED.try_with(|list| Scope(list.replace(Some(Vec::new()))));
    work()
}

/// Whether this thread is inside `postponed`, and so must run none of the program's code.
pub(crate) fn is_postponing() -> bool {
    POSTPONED.try_with(|list| list.borrow().is_some()) == Ok(true)
}

/// Runs `work` under a `HoldsLeases`. It is for a blocking thread, whose result a task may be awaiting
/// while it holds leases.
pub(crate) fn holding<T>(work: impl FnOnce() -> T) -> T {
    let _holding = HoldsLeases::new();
    work()
}

/// Calls `poll` with a waker that follows this module's rule.
pub(crate) fn poll_guarded<T>(cx: &mut Context<'_>, poll: impl FnOnce(&mut Context<'_>) -> T) -> T {
    if cx.waker().data() == OWN.get() && !OWN.get().is_null() {
        return poll(cx);
    }
    poll(&mut Context::from_waker(&Arc::new(Guarded(cx.waker().clone())).into()))
}

pub(crate) async fn guarded<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    std::future::poll_fn(|cx| poll_guarded(cx, |cx| future.as_mut().poll(cx))).await
}

/// Calls `poll` with a waker that runs none of the program's code, and so needs no guard.
pub(crate) fn poll_with_own<T>(waker: &Waker, poll: impl FnOnce(&mut Context<'_>) -> T) -> T {
    struct Restore(*const ());

    impl Drop for Restore {
        fn drop(&mut self) {
            OWN.set(self.0);
        }
    }

    let _restore = Restore(OWN.replace(waker.data()));
    poll(&mut Context::from_waker(waker))
}

/// Blocks this thread on a future of our own. It leaves the thread's park token alone, since the
/// caller may be inside an executor that uses it.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    #[derive(Default)]
    struct Flag(Mutex<bool>, Condvar);

    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            *self.0.lock() = true;
            self.1.notify_one();
        }
    }

    let (flag, mut future) = (Arc::<Flag>::default(), pin!(future));
    let waker = Waker::from(Arc::clone(&flag));
    loop {
        if let Poll::Ready(output) = poll_with_own(&waker, |cx| future.as_mut().poll(cx)) {
            return output;
        }
        drop(flag.1.wait_while(flag.0.lock(), |woken| !std::mem::take(woken)));
    }
}
