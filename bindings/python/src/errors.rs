//! Towline's errors as the exceptions of `towline/_errors.py`.
//!
//! Making one runs no Python code, for the reason that `collector` gives.

use std::collections::HashMap;
use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyType;

type Class = Py<PyType>;

/// The base class, and the class of each kind that has its own.
static CLASSES: OnceLock<(Class, HashMap<String, Class>)> = OnceLock::new();

#[pyfunction]
pub(crate) fn set_error_classes(base: Class, by_kind: HashMap<String, Class>) {
    let _ = CLASSES.set((base, by_kind));
}

pub(crate) fn exception(error: &towline::Error) -> PyErr {
    exception_about(error, error.peer())
}

/// The exception for an operation that was cancelled because the caller's timeout passed.
pub(crate) fn timed_out(cancelled: &towline::Error, seconds: f64) -> PyErr {
    let peer = cancelled.peer().map(|peer| format!("peer {peer}: ")).unwrap_or_default();
    let message = format!("{peer}timed out after {seconds} s");
    exception_about(&towline::Error::new(towline::ErrorKind::TimedOut, message), cancelled.peer())
}

/// The result of an operation that was stopped because the caller's timeout passed. It may have ended first.
pub(crate) fn after_timeout<T>(outcome: towline::Result<T>, seconds: f64) -> PyResult<T> {
    match outcome {
        Err(error) if error.kind() == towline::ErrorKind::Cancelled => {
            Err(timed_out(&error, seconds))
        }
        outcome => outcome.or_raise(),
    }
}

fn exception_about(error: &towline::Error, peer: Option<&str>) -> PyErr {
    let Some((base, by_kind)) = CLASSES.get() else {
        return PyRuntimeError::new_err(error.to_string());
    };
    let kind = error.kind().name();
    let make = |py: Python<'_>| {
        let made = by_kind.get(&kind).unwrap_or(base).bind(py).call1((error.to_string(),))?;
        made.setattr("kind", kind)?;
        made.setattr("peer", peer)?;
        made.setattr("retryable", error.is_retryable())?;
        made.setattr("spoilt", error.is_spoilt())?;
        Ok(PyErr::from_value(made))
    };
    Python::attach(|py| crate::collector::uncollected(py, || make(py)))
        .unwrap_or_else(|failure| failure)
}

pub(crate) fn invalid(message: impl AsRef<str>) -> PyErr {
    exception(&towline_bindings::invalid(message))
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for towline::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| exception(&error))
    }
}
