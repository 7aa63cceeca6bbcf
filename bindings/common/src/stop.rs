//! A flag that cancels a call. Unlike a `CancellationToken` it wakes nobody, and it wins over a future
//! that is ready.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use towline::{Error, ErrorKind, Result};

/// Tells a call to end soon. Whoever cancels it must poll the call again.
#[derive(Default)]
pub struct Stop(AtomicBool);

impl Stop {
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Runs `future` until this is cancelled. The future is then dropped without another poll, since a
    /// poll might take something from a queue.
    pub async fn unless_cancelled<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        let mut future = pin!(future);
        let stoppable = std::future::poll_fn(|cx| match self.0.load(Ordering::Relaxed) {
            true => Poll::Ready(Err(Error::new(ErrorKind::Cancelled, "the call was cancelled"))),
            false => future.as_mut().poll(cx),
        });
        stoppable.await
    }
}
