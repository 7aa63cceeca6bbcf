use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, Shared, poll_fn};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::fork::OfProcess;
use crate::operation::Operation;

/// Python drops what it does not name, so a transfer that nobody waits for goes on, and a flush
/// reports on it. A receive does not: it would swallow a message.
struct Running {
    /// `None` only while it is dropped.
    transfer: Mutex<Option<towline::Transfer>>,
    outlives_handle: AtomicBool,
}

impl Running {
    fn with<T>(&self, use_it: impl FnOnce(&mut towline::Transfer) -> T) -> T {
        use_it(self.transfer.lock().as_mut().expect("it is taken only when dropped"))
    }

    fn cancel(&self) {
        self.outlives_handle.store(false, Ordering::Relaxed);
        self.with(|transfer| transfer.cancel());
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Some(transfer) = self.transfer.get_mut().take() else { return };
        if !*self.outlives_handle.get_mut() || matches!(transfer.result(), Some(Ok(_))) {
            return;
        }
        let mut detached = Box::pin(transfer.detach());
        if detached.as_mut().now_or_never().is_none() {
            Python::try_attach(|py| py.detach(|| futures::executor::block_on(detached)));
        }
    }
}

/// Several threads and tasks may wait for one transfer.
type Outcome = Shared<BoxFuture<'static, towline::Result<u64>>>;

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Transfer(OfProcess<(Arc<Running>, Outcome)>);

impl Transfer {
    pub(crate) fn new(
        transfer: towline::Transfer,
        timeout: Option<f64>,
        outlives_handle: bool,
    ) -> Self {
        let transfer = match timeout {
            Some(seconds) => {
                transfer.timeout(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
            }
            None => transfer,
        };
        let running = Arc::new(Running {
            transfer: Mutex::new(Some(transfer)),
            outlives_handle: outlives_handle.into(),
        });
        let polled = Arc::clone(&running);
        let outcome = poll_fn(move |cx| {
            let outcome = std::task::ready!(polled.with(|transfer| transfer.poll_unpin(cx)));
            polled.outlives_handle.store(false, Ordering::Relaxed);
            Poll::Ready(outcome)
        });
        Self(OfProcess::new((running, outcome.boxed().shared())))
    }
}

#[pymethods]
impl Transfer {
    /// Stopping it cancels the transfer.
    fn outcome(&self) -> PyResult<Operation> {
        let (running, outcome) = self.0.get()?.clone();
        Ok(Operation::stoppable(async move |stop| {
            if stop.run_until_cancelled(outcome.clone()).await.is_none() {
                running.cancel();
            }
            outcome.await
        }))
    }

    fn done(&self) -> PyResult<bool> {
        Ok(self.0.get()?.0.with(|transfer| transfer.result().is_some()))
    }

    fn cancel(&self) -> PyResult<()> {
        self.0.get().map(|(running, _)| running.cancel())
    }

    fn progress(&self) -> PyResult<(u64, u64)> {
        let progress = self.0.get()?.0.with(|transfer| transfer.progress());
        Ok((progress.done, progress.total))
    }
}
