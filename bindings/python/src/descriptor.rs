//! `towline.Descriptor`. Python shows this file's doc comments as docstrings.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use towline::Access;

use crate::collector::Uncollected;
use crate::errors::OrRaise;

/// Names a peer's granted memory. It travels as `bytes(descriptor)`, which are 64, or pickled.
#[pyclass(frozen, eq, hash, module = "towline")]
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Descriptor(pub(crate) towline::Descriptor);

#[pymethods]
impl Descriptor {
    #[new]
    fn new(data: PyBackedBytes) -> PyResult<Self> {
        towline::Descriptor::from_bytes(&data).map(Self).or_raise()
    }

    /// The id of the engine that made the grant.
    #[getter]
    fn engine_id(&self) -> String {
        self.0.engine().to_string()
    }

    /// What the grant allows.
    #[getter]
    fn access(&self) -> &'static str {
        match self.0.access() {
            Access::Read => "read",
            Access::Write => "write",
            _ => "read_write",
        }
    }

    /// The virtual address of the first granted byte, in the peer's process.
    #[getter]
    fn address(&self) -> u64 {
        self.0.address()
    }

    /// The number of bytes granted.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.len()
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.to_bytes())
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> Uncollected<(Bound<'py, PyBytes>,)> {
        Uncollected((self.__bytes__(py),))
    }

    fn __repr__(&self) -> String {
        format!(
            "<towline.Descriptor {} of {} bytes at engine {}>",
            self.access(),
            self.nbytes(),
            self.engine_id()
        )
    }
}
