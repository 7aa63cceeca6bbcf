//! Keeps the garbage collector from running under Rust's frames.
//!
//! A collection runs finalizers, which may give up the GIL. Before Python 3.14, a daemon thread that
//! wants it back during exit is unwound by force, and through Rust's frames that is an abort. Python 3.11
//! may collect whenever a list, a tuple or an exception is made, and later versions when they check for signals.

use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, ffi};

/// `work` must keep the GIL, so that no Python code sees the collector switched off.
#[allow(unsafe_code)]
pub(crate) fn uncollected<T>(_: Python<'_>, work: impl FnOnce() -> T) -> T {
    // SAFETY: we hold the GIL, and the call only swaps a flag.
    let was_enabled = unsafe { ffi::PyGC_Disable() } != 0;
    let result = work();
    if was_enabled {
        // SAFETY: as above.
        unsafe { ffi::PyGC_Enable() };
    }
    result
}

/// A result that becomes a list or a tuple.
pub(crate) struct Uncollected<T>(pub(crate) T);

impl<'py, T: IntoPyObject<'py>> IntoPyObject<'py> for Uncollected<T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        uncollected(py, || self.0.into_bound_py_any(py))
    }
}

/// Only the main thread runs signal handlers, and it is never unwound.
pub(crate) fn check_signals(py: Python<'_>) -> PyResult<()> {
    if rustix::thread::gettid() == rustix::process::getpid() {
        py.check_signals()
    } else {
        uncollected(py, || py.check_signals())
    }
}
