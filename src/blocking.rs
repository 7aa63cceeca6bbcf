use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::spin::Spin;
use crate::transport::lane::Collector;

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

thread_local! {
    static SPIN: Cell<Spin> = Cell::default();
    /// `Some(None)` while `wait_for` polls, until a transfer has made its offer.
    static OFFER: Cell<Option<Option<Collector>>> = const { Cell::new(None) };
}

/// Lets the `wait_for` that is polling us, if there is one, look for an answer while it spins.
pub(crate) fn offer(collector: impl FnOnce() -> Collector) {
    let _ = OFFER
        .try_with(|offer| offer.set(offer.take().map(|made| made.or_else(|| Some(collector())))));
}

fn swap_offer(new: Option<Option<Collector>>) -> Option<Option<Collector>> {
    OFFER.try_with(|offer| offer.replace(new)).ok().flatten()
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
    let output = 'waiting: loop {
        let outer = swap_offer(Some(None));
        let polled = crate::wakers::poll_with_own(&waker, |cx| Pin::new(&mut *future).poll(cx));
        let mut collector = swap_offer(outer).flatten();
        if let Poll::Ready(output) = polled {
            break Some(output);
        }
        let polled_at = now;
        loop {
            let Some(rest) = limit.checked_sub(now - began).filter(|rest| !rest.is_zero()) else {
                break 'waiting None;
            };
            if spin.goes_on(polled_at, now) {
                collector.take_if(|collector| !collector.look());
                now =
                    if unpark.woken.load(Ordering::Relaxed) { Instant::now() } else { spin.turn() };
            } else {
                collector = None;
                thread::park_timeout(rest);
                now = Instant::now();
            }
            if unpark.woken.swap(false, Ordering::Acquire) {
                break;
            }
        }
    };
    if now > began {
        spin.waited(now - began);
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
