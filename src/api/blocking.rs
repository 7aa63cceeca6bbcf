//! Blocks a thread on any of the engine's futures. While it spins, it polls for a short transfer's answer
//! itself, so that no other thread of its process has to run.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::actors::ConnectionHandle;
use crate::protocol::JobId;
use crate::runtime::{Spin, wakers};
use crate::transport::InlinePath;

struct Unpark {
    thread: Thread,
    woken: AtomicBool,
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

/// A transfer that was posted inline.
type Pollable = (Arc<ConnectionHandle>, Arc<dyn InlinePath>, JobId);

thread_local! {
    static SPIN: Cell<Spin> = Cell::default();
    /// `Some` while `wait_for` polls its future, which may wrap a transfer in any way.
    static OFFERED: Cell<Option<Option<Pollable>>> = const { Cell::new(None) };
}

/// Tells the `wait_for` that is polling us, if there is one, of a transfer to poll for. It keeps the first.
pub(super) fn offer(transfer: impl FnOnce() -> Option<Pollable>) {
    let _ = OFFERED
        .try_with(|offered| offered.set(offered.take().map(|first| first.or_else(transfer))));
}

fn replace_offered(new: Option<Option<Pollable>>) -> Option<Option<Pollable>> {
    OFFERED.try_with(|offered| offered.replace(new)).ok().flatten()
}

/// Blocks this thread until `future` ends, or gives `None` after `limit` and leaves it as it is.
///
/// It serves any of Towline's futures where there is no executor. While answers come quickly, it looks
/// for the next before it sleeps: for 100 µs, or up to 10 ms after hundreds in a row.
///
/// ```
/// # use std::{pin::pin, time::Duration};
/// # let engine = towline::Engine::new(Default::default())?;
/// let listening = towline::wait_for(&mut pin!(engine.listen("127.0.0.1:0")), Duration::MAX);
/// let listener = listening.expect("there is no limit")?;
/// # towline::Result::<()>::Ok(())
/// ```
pub fn wait_for<F: Future + Unpin>(future: &mut F, limit: Duration) -> Option<F::Output> {
    let unpark = Arc::new(Unpark { thread: thread::current(), woken: false.into() });
    let (waker, began) = (Waker::from(Arc::clone(&unpark)), Instant::now());
    let (mut spin, mut now) = (SPIN.get(), began);
    let output = loop {
        let outer = replace_offered(Some(None));
        let polled = wakers::poll_with_own(&waker, |cx| Pin::new(&mut *future).poll(cx));
        let offered = replace_offered(outer).flatten();
        if let Poll::Ready(output) = polled {
            break Some(output);
        } else if now - began >= limit {
            break None;
        }
        let (polled_at, is_woken) = (now, || unpark.woken.load(Ordering::Relaxed));
        let spins = spin.goes_on(polled_at, now);
        // It must not keep its path's socket open while this thread sleeps.
        let offered = offered.filter(|_| spins);
        if spins {
            let mut again = || {
                !is_woken() && {
                    now = spin.turn();
                    now - began < limit && spin.goes_on(polled_at, now)
                }
            };
            if let Some((connection, path, job)) = offered {
                connection.poll_answer(&*path, job, &mut again);
            }
            while again() {}
        }
        while !is_woken() && now - began < limit {
            thread::park_timeout(limit - (now - began));
            now = Instant::now();
        }
        if !unpark.woken.swap(false, Ordering::Acquire) {
            break None;
        }
        now = Instant::now();
    };
    if now > began {
        if output.is_some() {
            spin.waited(now - began)
        } else {
            spin.timed_out(now - began)
        }
        SPIN.set(spin);
    }
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_holds_for_a_future_that_always_wakes_itself() {
        let mut restless = std::future::poll_fn(|cx| {
            cx.waker().wake_by_ref();
            Poll::<()>::Pending
        });
        // The first waits are short, so the later ones spin.
        for _ in 0..3 {
            assert_eq!(wait_for(&mut restless, Duration::from_micros(200)), None);
        }
    }
}
