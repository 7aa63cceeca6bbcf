//! Keeps a registered Python buffer alive.
//!
//! The engine may drop an `Owner` on any thread. The buffer's own destructor may give up the GIL, which
//! is not safe under Rust's frames at exit (see `collector`). So the buffer is queued for Python to drop.

use pyo3::prelude::*;
use rustix_futex_sync::Mutex;

use crate::collector::Uncollected;

/// The buffers that wait to be dropped. Each registration empties the list first, so the number of live
/// regions bounds it.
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
