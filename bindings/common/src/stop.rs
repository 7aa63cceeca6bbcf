use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use towline::{Error, ErrorKind, Result};

/// Tells a call to end soon. It wakes nobody, so whoever gives it must poll the call again.
#[derive(Default)]
pub struct Stop(AtomicBool);

impl Stop {
    pub fn give(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Drops the future once it is given, without another poll, which might take something from a queue.
    pub async fn unless_given<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        let mut future = pin!(future);
        let stoppable = std::future::poll_fn(|cx| match self.0.load(Ordering::Relaxed) {
            true => Poll::Ready(Err(Error::new(ErrorKind::Cancelled, "the call was cancelled"))),
            false => future.as_mut().poll(cx),
        });
        stoppable.await
    }
}
