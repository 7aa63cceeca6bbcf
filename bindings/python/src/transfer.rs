//! The native half of `towline.Transfer`. Several threads and tasks may wait for one transfer.
//!
//! Unlike in Rust, dropping the handle does not cancel a transfer, because Python drops any result that
//! is not given a name. The transfer is detached instead, and the next flush reports its failure.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use pyo3::prelude::*;
use rustix_futex_sync::Mutex;
use tokio::sync::Notify;

use crate::blocking::block_on;
use crate::collector::Uncollected;
use crate::errors::OrRaise;
use crate::fork::OfProcess;
use crate::operation::Operation;

/// Passes a transfer's one wake-up on to every thread and task that waits for it.
#[derive(Default)]
struct Waiters(Notify);

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.0.notify_waiters();
    }
}

/// A transfer that Python holds. Dropping it detaches the transfer if that is still unreported.
struct Running {
    /// `None` only while it is dropped.
    transfer: Mutex<Option<towline::Transfer>>,
    /// Whether nobody has seen the outcome, so that a flush must report it. It is never set for a
    /// receive, which would swallow a message if it were left to go on.
    is_unreported: AtomicBool,
    waiters: Arc<Waiters>,
}

impl Running {
    fn with<T>(&self, use_it: impl FnOnce(&mut towline::Transfer) -> T) -> T {
        use_it(self.transfer.lock().as_mut().expect("it is taken only when dropped"))
    }

    fn cancel(&self) {
        self.is_unreported.store(false, Ordering::Relaxed);
        self.with(|transfer| transfer.cancel());
    }

    async fn outcome(&self) -> towline::Result<u64> {
        let waker = Waker::from(Arc::clone(&self.waiters));
        loop {
            let woken = self.waiters.0.notified();
            match self.with(|transfer| transfer.poll_unpin(&mut Context::from_waker(&waker))) {
                Poll::Ready(outcome) => return outcome,
                Poll::Pending => woken.await,
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Some(transfer) = self.transfer.get_mut().take() else { return };
        if !*self.is_unreported.get_mut() || matches!(transfer.result(), Some(Ok(_))) {
            return;
        }
        let mut detached = Box::pin(transfer.detach());
        if detached.as_mut().now_or_never().is_none() {
            Python::try_attach(|py| py.detach(|| futures::executor::block_on(detached)));
        }
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Transfer(OfProcess<Arc<Running>>);

/// The transfers of a connection that Python may still hold. Those that it has dropped are detached.
#[derive(Default)]
pub(crate) struct Held(Mutex<Vec<Weak<Running>>>);

impl Held {
    pub(crate) fn add(
        &self,
        transfer: towline::Transfer,
        timeout: Option<f64>,
        outlives_handle: bool,
    ) -> Transfer {
        let transfer = match timeout {
            Some(seconds) => {
                transfer.timeout(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
            }
            None => transfer,
        };
        let (transfer, is_unreported) = (Mutex::new(Some(transfer)), outlives_handle.into());
        let running = Arc::new(Running { transfer, is_unreported, waiters: Arc::default() });
        let mut held = self.0.lock();
        if held.len() == held.capacity() {
            held.retain(|running| running.strong_count() > 0);
            let alive = held.len();
            held.shrink_to(2 * alive + 1);
            held.reserve_exact(alive + 1);
        }
        held.push(Arc::downgrade(&running));
        Transfer(OfProcess::new(running))
    }

    pub(crate) fn all(&self) -> Vec<Transfer> {
        self.0.lock().iter().filter_map(Weak::upgrade).map(OfProcess::new).map(Transfer).collect()
    }
}

#[pymethods]
impl Transfer {
    /// Blocks until the transfer has ended. A timeout or a signal cancels it.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<u64> {
        let running = self.0.get()?;
        let outcome =
            running.outcome().inspect(|_| running.is_unreported.store(false, Ordering::Relaxed));
        block_on(py, outcome, timeout, |_| running.cancel())
    }

    /// Like `wait`, for asyncio. Stopping the operation cancels the transfer.
    fn outcome(&self) -> PyResult<Operation> {
        let running = Arc::clone(self.0.get()?);
        Ok(Operation::stoppable(async move |stop| {
            if stop.unless_cancelled(running.outcome()).await.is_err() {
                running.cancel();
            }
            running.is_unreported.store(false, Ordering::Relaxed);
            running.outcome().await
        }))
    }

    /// Waits for the end, but neither cancels the transfer nor counts as seeing its outcome.
    fn ended(&self) -> PyResult<Operation> {
        let running = Arc::clone(self.0.get()?);
        Ok(Operation::new(async move { Ok(running.outcome().await.is_ok()) }))
    }

    /// Raises, once, a failure that nobody has waited for.
    fn report(&self) -> PyResult<()> {
        let running = self.0.get()?;
        match running.with(|transfer| transfer.result()) {
            Some(outcome) if running.is_unreported.swap(false, Ordering::Relaxed) => {
                outcome.map(drop).or_raise()
            }
            _ => Ok(()),
        }
    }

    fn done(&self) -> PyResult<bool> {
        Ok(self.0.get()?.with(|transfer| transfer.result().is_some()))
    }

    fn cancel(&self) -> PyResult<()> {
        self.0.get().map(|running| running.cancel())
    }

    fn progress(&self) -> PyResult<Uncollected<(u64, u64)>> {
        let progress = self.0.get()?.with(|transfer| transfer.progress());
        Ok(Uncollected((progress.done, progress.total)))
    }
}
