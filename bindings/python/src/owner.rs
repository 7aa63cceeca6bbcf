//! What keeps a registered buffer alive.
//!
//! The engine drops it on any thread. The buffer's own destructor may give up the GIL, which under
//! Rust's frames is not safe at exit (see `collector`), so it is handed back for Python to drop.

use pyo3::prelude::*;
use rustix_futex_sync::Mutex;

use crate::collector::Uncollected;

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
pub(crate) fn take_released() -> Uncollected<Vec<Py<PyAny>>> {
    Uncollected(std::mem::take(&mut RELEASED.lock()))
}
