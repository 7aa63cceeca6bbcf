//! Keeps the garbage collector from running under Rust's frames.
//!
//! A collection runs finalizers, which may give up the GIL. Before Python 3.14, a daemon thread that
//! wants it back during exit is unwound by force, and through Rust's frames that is an abort. Python 3.11
//! may collect whenever a list, a tuple or an exception is made, and later versions when they check for
//! signals.

use std::ffi::c_void;

use pyo3::prelude::*;
use pyo3::types::PyType;
use pyo3::{IntoPyObjectExt, ffi};

/// Runs `work` with the collector off. `work` must keep the GIL, so that no Python code sees it off.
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

/// A result that becomes a list or a tuple, with the collector off while that is made.
pub(crate) struct Uncollected<T>(pub(crate) T);

impl<'py, T: IntoPyObject<'py>> IntoPyObject<'py> for Uncollected<T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        uncollected(py, || self.0.into_bound_py_any(py))
    }
}

/// Checks for signals. The main thread may collect meanwhile, since it runs the handlers and is never
/// unwound by force.
pub(crate) fn check_signals(py: Python<'_>) -> PyResult<()> {
    if rustix::thread::gettid() == rustix::process::getpid() {
        py.check_signals()
    } else {
        uncollected(py, || py.check_signals())
    }
}

/// Turns the collector off while an object of one of our classes is allocated. Python 3.11 may collect
/// then too.
#[allow(unsafe_code)]
pub(crate) fn guard_classes(module: &Bound<'_, PyModule>) -> PyResult<()> {
    /// The index of `tp_alloc` among a type object's words in Python 3.11. The stable ABI can read that
    /// slot, but not set it.
    const ALLOC_AT: usize = 38;

    unsafe extern "C" fn alloc(class: *mut ffi::PyTypeObject, items: isize) -> *mut ffi::PyObject {
        // SAFETY: Python calls it with the GIL, and with what `PyType_GenericAlloc` takes.
        unsafe { uncollected(Python::assume_attached(), || ffi::PyType_GenericAlloc(class, items)) }
    }

    if module.py().version_info() >= (3, 12) {
        return Ok(());
    }
    for value in module.dict().values() {
        let Ok(class) = value.cast::<PyType>() else { continue };
        if !class.module()?.to_str()?.starts_with("towline") {
            continue;
        }
        // SAFETY: a class is longer than that, and we hold the GIL. The word is replaced only if
        // Python confirms what it holds, and by a function of the same signature.
        unsafe {
            let slot = class.as_type_ptr().cast::<*mut c_void>().add(ALLOC_AT);
            if *slot == ffi::PyType_GetSlot(class.as_type_ptr(), ffi::Py_tp_alloc) {
                *slot = alloc as *mut c_void;
            }
        }
    }
    Ok(())
}
