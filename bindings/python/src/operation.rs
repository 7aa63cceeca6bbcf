//! A Rust future, for one Python thread or task to wait for.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::{BoxFuture, FutureExt, MaybeDone, TryFutureExt};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rustix_futex_sync::Mutex;
use towline_bindings::{Stop, invalid};

use crate::blocking::block_on;
use crate::collector::Uncollected;
use crate::doorbell::Doorbell;
use crate::errors::{OrRaise, after_timeout};
use crate::fork::OfProcess;

type Output = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type State = Mutex<MaybeDone<BoxFuture<'static, towline::Result<Output>>>>;

#[pyclass(frozen, generic, module = "towline._native")]
pub(crate) struct Operation {
    state: OfProcess<State>,
    stop: Arc<Stop>,
    /// Only a timeout cancels this. It ends the wait for a fence, which a signal must not.
    expired: Arc<Stop>,
}

impl Operation {
    /// Wraps a future that may be dropped at any point.
    pub(crate) fn new<T>(future: impl Future<Output = towline::Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self::stoppable(async |stop| stop.unless_cancelled(future).await)
    }

    /// Wraps a future that must be polled to its end. Cancelling its `Stop` makes it end sooner.
    pub(crate) fn stoppable<T, F>(start: impl FnOnce(Arc<Stop>) -> F) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        F: Future<Output = towline::Result<T>> + Send + 'static,
    {
        let stop = Arc::<Stop>::default();
        let future = start(stop.clone())
            .map_ok(|value| -> Output { Box::new(|py| Uncollected(value).into_py_any(py)) });
        Self {
            state: OfProcess::new(Mutex::new(MaybeDone::Future(future.boxed()))),
            stop,
            expired: Arc::default(),
        }
    }

    /// Wraps a fence, which gives `None`. It goes on if the wait for it times out.
    pub(crate) fn fence(
        future: impl Future<Output = towline::Result<()>> + Send + 'static,
    ) -> Self {
        let expired = Arc::<Stop>::default();
        let own = Arc::clone(&expired);
        // A fence that has ended counts, even if the time is up too.
        let ended = async move {
            let never = own.unless_cancelled(std::future::pending());
            futures::future::select(pin!(future), pin!(never)).await.factor_first().0
        };
        Self { expired, ..Self::stoppable(|_| ended.map_ok(|()| None::<bool>)) }
    }
}

fn advance(state: &State, cx: &mut Context<'_>) -> Poll<()> {
    match &mut *state.lock() {
        MaybeDone::Gone => Poll::Ready(()),
        state => state.poll_unpin(cx),
    }
}

fn take_output(state: &State) -> towline::Result<Output> {
    let output = Pin::new(&mut *state.lock()).take_output();
    output.unwrap_or_else(|| Err(invalid("the operation has no result")))
}

#[pymethods]
impl Operation {
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let state = self.state.get()?;
        let ended = std::future::poll_fn(|cx| advance(state, cx)).map(|()| take_output(state));
        block_on(py, ended, timeout, |is_late| if is_late { self.expire() } else { self.stop() })?(
            py,
        )
    }

    /// Whether the operation has ended. If not, `doorbell` gets `token` when it is worth polling again.
    fn poll(&self, doorbell: &Doorbell, token: u64) -> PyResult<bool> {
        Ok(advance(self.state.get()?, &mut Context::from_waker(&doorbell.waker(token))).is_ready())
    }

    /// Makes the operation end soon. The caller must poll it again.
    fn stop(&self) {
        self.stop.cancel();
    }

    /// Like `stop`, because the caller's timeout has passed.
    fn expire(&self) {
        self.stop.cancel();
        self.expired.cancel();
    }

    /// Stops the operation, and blocks until it has ended, whatever signal comes.
    fn abandon(&self, py: Python<'_>) {
        let Some(state) = self.state.own() else { return };
        if !matches!(*state.lock(), MaybeDone::Future(_)) {
            return;
        }
        self.stop.cancel();
        let mut ended = std::future::poll_fn(|cx| advance(state, cx));
        py.detach(|| towline::wait_for(&mut ended, std::time::Duration::MAX));
    }

    /// `expired` is the timeout, if that has passed.
    fn result(&self, py: Python<'_>, expired: Option<f64>) -> PyResult<Py<PyAny>> {
        let outcome = take_output(self.state.get()?);
        match expired {
            Some(seconds) => after_timeout(outcome, seconds)?(py),
            None => outcome.or_raise()?(py),
        }
    }
}
