//! A Rust future, for one Python thread or task to wait for.

use std::pin::Pin;
use std::task::{Context, Poll};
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

fn advance(state: &State, cx: &mut Context<'_>) -> Poll<()> {
    match &mut *state.lock() {
        MaybeDone::Gone => Poll::Ready(()),
        state => state.poll_unpin(cx),
    }
}

#[pymethods]
impl Operation {
    /// Blocks without the GIL. False if it has not ended after `seconds`.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let (state, began) = (self.state.get()?, Instant::now());
        let limit = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        let mut ended = std::future::poll_fn(|cx| advance(state, cx));
        loop {
            let rest = limit.saturating_sub(began.elapsed());
            let has_ended =
                py.detach(|| towline::wait_for(&mut ended, rest.min(SIGNAL_PERIOD))).is_some();
            if has_ended || rest <= SIGNAL_PERIOD {
                return Ok(has_ended);
            }
            py.check_signals()?;
        }
    }

    /// If it has not ended, the doorbell will ring with `token` when it may have.
    fn poll(&self, doorbell: &Doorbell, token: u64) -> PyResult<bool> {
        Ok(advance(self.state.get()?, &mut Context::from_waker(&doorbell.waker(token))).is_ready())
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
