//! What keeps a registered buffer alive.
//!
//! The engine drops it on any thread, so it is handed back for Python to drop. The buffer's own
//! destructor may give up the GIL. Before Python 3.14, a daemon thread that wants the GIL back during
//! exit is unwound by force, and through Rust's frames that is an abort.

use pyo3::prelude::*;
use rustix_futex_sync::Mutex;

/// Each registration empties it first, so the live regions bound it.
static RELEASED: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());

pub(crate) struct Owner(Option<Py<PyAny>>);

impl Owner {
    pub(crate) fn new(object: Bound<'_, PyAny>) -> Self {
        Self(Some(object.unbind()))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        RELEASED.lock().extend(self.0.take());
    }
}

#[pyfunction]
pub(crate) fn take_released() -> Vec<Py<PyAny>> {
    std::mem::take(&mut RELEASED.lock())
}
