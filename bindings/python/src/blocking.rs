//! Blocks a Python thread on a future, without the GIL.

use std::pin::{Pin, pin};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::errors::{OrRaise, after_timeout};

/// How long Ctrl-C may go unnoticed.
const SIGNAL_PERIOD: Duration = Duration::from_millis(100);

/// Waits for `future`. After a timeout or a signal it calls `stop` and waits for the future to end, so
/// that nothing touches the caller's memory after an exception. `stop` is told whether it was the timeout.
pub(crate) fn block_on<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = towline::Result<T>> + Send,
    timeout: Option<f64>,
    stop: impl FnOnce(bool),
) -> PyResult<T> {
    let mut future = pin!(future);
    let due = timeout
        .and_then(|seconds| Instant::now().checked_add(Duration::try_from_secs_f64(seconds).ok()?));
    let interruption = match wait_until(py, &mut future, due) {
        Ok(Some(outcome)) => return outcome.or_raise(),
        other => other.err(),
    };
    stop(interruption.is_none());
    // The future now ends without the peer's help. A second signal must wait, or it would raise while the
    // memory is still in use.
    let outcome =
        py.detach(|| towline::wait_for(&mut future, Duration::MAX)).expect("there is no limit");
    match (interruption, outcome, timeout) {
        (Some(interruption), ..) => Err(interruption),
        (_, outcome, Some(seconds)) => after_timeout(outcome, seconds),
        (_, outcome, _) => outcome.or_raise(),
    }
}

fn wait_until<T: Send>(
    py: Python<'_>,
    future: &mut Pin<&mut (impl Future<Output = T> + Send)>,
    due: Option<Instant>,
) -> PyResult<Option<T>> {
    loop {
        let rest = due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
        let output = py.detach(|| towline::wait_for(future, rest.min(SIGNAL_PERIOD)));
        if output.is_some() || rest <= SIGNAL_PERIOD {
            return Ok(output);
        }
        crate::collector::check_signals(py)?;
    }
}
