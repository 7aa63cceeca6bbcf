//! A Rust future, for one Python thread or task to wait for.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures::future::{BoxFuture, FutureExt, MaybeDone};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokio_util::sync::CancellationToken;

use crate::doorbell::Doorbell;
use crate::errors::{OrRaise, invalid};
use crate::fork::OfProcess;

/// How long Ctrl-C may go unnoticed.
const SIGNAL_PERIOD: Duration = Duration::from_millis(100);

type Output = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type State = Mutex<MaybeDone<BoxFuture<'static, Output>>>;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[pyclass(frozen, generic, module = "towline._native")]
pub(crate) struct Operation {
    state: OfProcess<State>,
    stop: CancellationToken,
}

impl Operation {
    /// For a future that may be dropped at any point.
    pub(crate) fn new<T>(future: impl Future<Output = towline::Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self::stoppable(async |stop| towline_bindings::unless_stopped(&stop, future).await)
    }

    /// For one that must be polled to its end, which the token hastens.
    pub(crate) fn stoppable<T, F>(start: impl FnOnce(CancellationToken) -> F) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        F: Future<Output = towline::Result<T>> + Send + 'static,
    {
        let stop = CancellationToken::new();
        let future = start(stop.clone())
            .map(|outcome| -> Output { Box::new(|py| outcome.or_raise()?.into_py_any(py)) });
        Self { state: OfProcess::new(Mutex::new(MaybeDone::Future(future.boxed()))), stop }
    }

    /// For a fence, which gives `None`.
    pub(crate) fn fence(future: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::stoppable(|_| future.map(|()| Ok(None::<bool>)))
    }
}

fn advance(state: &State, waker: &Waker) -> bool {
    let state = &mut *state.lock();
    matches!(state, MaybeDone::Gone) || state.poll_unpin(&mut Context::from_waker(waker)).is_ready()
}

#[pymethods]
impl Operation {
    /// Blocks without the GIL. False if it has not ended after `seconds`.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let (state, began) = (self.state.get()?, Instant::now());
        let limit = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            let until = limit.min(began.elapsed() + SIGNAL_PERIOD);
            let has_ended = py.detach(|| {
                while !advance(state, &waker) {
                    let Some(rest) = until.checked_sub(began.elapsed()) else { return false };
                    thread::park_timeout(rest);
                }
                true
            });
            if has_ended || until == limit {
                return Ok(has_ended);
            }
            py.check_signals()?;
        }
    }

    /// If it has not ended, the doorbell will ring with `token` when it may have.
    fn poll(&self, doorbell: &Doorbell, token: u64) -> PyResult<bool> {
        Ok(advance(self.state.get()?, &doorbell.waker(token)))
    }

    /// Makes it end soon.
    fn stop(&self) {
        self.stop.cancel();
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let output = Pin::new(&mut *self.state.get()?.lock()).take_output();
        output.ok_or_else(|| invalid("the operation has no result"))?(py)
    }
}
