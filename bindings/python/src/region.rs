//! The native halves of `towline.Region` and `towline.Grant`, and the lending of Python's buffers.

use pyo3::buffer::{PyBuffer, PyUntypedBuffer};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};
use towline::Access;

use crate::collector::uncollected;
use crate::descriptor::Descriptor;
use crate::errors::{OrRaise, invalid};
use crate::event::GpuEvent;
use crate::fork::OfProcess;
use crate::operation::Operation;
use crate::owner::Owner;

pub(crate) fn access(name: &str) -> PyResult<Access> {
    match name.trim().to_ascii_lowercase().replace(['-', '_', ' '], "").as_str() {
        "read" | "r" => Ok(Access::Read),
        "write" | "w" => Ok(Access::Write),
        "readwrite" | "rw" => Ok(Access::ReadWrite),
        _ => Err(invalid(format!("access is {name:?}, but it takes read, write or read_write"))),
    }
}

fn copy_out<'py>(
    py: Python<'py>,
    region: &towline::Region,
    offset: u64,
    len: u64,
) -> PyResult<Bound<'py, PyBytes>> {
    // Check the bounds first, so that a wild length allocates nothing.
    if offset.checked_add(len).is_none_or(|end| end > region.len()) {
        let message =
            format!("{len} bytes at {offset} do not fit a region of {} bytes", region.len());
        return Err(towline::Error::new(towline::ErrorKind::OutOfBounds, message)).or_raise();
    }
    PyBytes::new_with(py, len as usize, |bytes| region.copy_out(offset, bytes).or_raise())
}

#[pyclass(frozen, weakref, module = "towline._native")]
pub(crate) struct Region(pub(crate) OfProcess<towline::Region>);

impl Region {
    #[allow(unsafe_code)]
    pub(crate) fn lend(
        engine: &towline::Engine,
        object: &Bound<'_, PyAny>,
        holds: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        // Make a view of our own, which no other code can release.
        let view = uncollected(object.py(), || PyMemoryView::from(object))?;
        let buffer = PyUntypedBuffer::get(&view)?;
        if !(buffer.is_c_contiguous() || buffer.is_fortran_contiguous()) {
            return Err(invalid("cannot register a buffer that is not contiguous"));
        }
        let (start, len, is_read_only) =
            (buffer.buf_ptr().expose_provenance(), buffer.len_bytes(), buffer.readonly());
        drop(buffer);
        let owner = (Owner::new(view.into_any()), Owner::new(holds.clone()));
        // Release the GIL, since pinning for RDMA is slow.
        let region = object.py().detach(move || {
            let start = std::ptr::with_exposed_provenance_mut(start);
            // SAFETY: the exporter keeps these bytes in place while `owner` views and holds them. Rust
            // makes references only into `bytes` objects, which are read-only.
            unsafe {
                if is_read_only {
                    engine.lend_host_read_only(start, len, owner)
                } else {
                    engine.lend_host(start, len, owner)
                }
            }
        });
        Ok(Self(OfProcess::new(region.or_raise()?)))
    }

    #[allow(unsafe_code)]
    pub(crate) fn lend_device(
        engine: &towline::Engine,
        (address, len, is_read_only): (usize, usize, bool),
        object: Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let (py, owner) = (object.py(), Owner::new(object));
        let region = py.detach(move || {
            // Without a GPU driver this error says so, whereas `lend` could only say that the address is
            // bad.
            towline::Gpu::list()?;
            let start = std::ptr::with_exposed_provenance_mut(address);
            // SAFETY: the object keeps these bytes in place while it lives, and Rust cannot point
            // into a device.
            unsafe {
                if is_read_only {
                    engine.lend_read_only(start, len, owner)
                } else {
                    engine.lend(start, len, owner)
                }
            }
        });
        Ok(Self(OfProcess::new(region.or_raise()?)))
    }
}

#[pymethods]
impl Region {
    #[getter]
    fn nbytes(&self) -> PyResult<u64> {
        Ok(self.0.get()?.len())
    }

    #[getter]
    fn address(&self) -> PyResult<usize> {
        Ok(self.0.get()?.as_ptr().expose_provenance())
    }

    #[getter]
    fn gpu(&self) -> PyResult<Option<u32>> {
        Ok(self.0.get()?.gpu())
    }

    fn copy_in(&self, py: Python<'_>, offset: u64, data: PyBuffer<u8>) -> PyResult<()> {
        self.0.get()?.copy_in(offset, &data.to_vec(py)?).or_raise()
    }

    fn copy_out<'py>(
        &self,
        py: Python<'py>,
        offset: u64,
        len: u64,
    ) -> PyResult<Bound<'py, PyBytes>> {
        copy_out(py, self.0.get()?, offset, len)
    }

    fn grant(
        &self,
        start: u64,
        len: u64,
        rights: &str,
        name: Option<&str>,
        by_address: bool,
        event: Option<&GpuEvent>,
    ) -> PyResult<Grant> {
        let (region, range, access) =
            (self.0.get()?, start..start.saturating_add(len), access(rights)?);
        let grant = match event {
            Some(event) => region.grant_after(range, access, event.0.get()?),
            None => region.grant(range, access),
        };
        Grant::published(grant, name, by_address)
    }

    #[allow(unsafe_code)]
    fn unshare_after_fork(&self) -> PyResult<()> {
        // SAFETY: `_lifetime.py` calls it from the child's fork hook, and Python takes no allocation.
        unsafe { self.0.inherited().unshare_after_fork() }.or_raise()
    }

    fn deregister(&self) -> PyResult<Operation> {
        Ok(Operation::fence(self.0.get()?.deregister()))
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Grant(OfProcess<towline::Grant>);

impl Grant {
    pub(crate) fn published(
        grant: towline::Result<towline::Grant>,
        name: Option<&str>,
        by_address: bool,
    ) -> PyResult<Self> {
        let grant = grant.and_then(|grant| match name {
            Some(name) => grant.publish(name),
            None if by_address => grant.publish_unnamed(),
            None => Ok(grant),
        });
        Ok(Self(OfProcess::new(grant.or_raise()?)))
    }
}

#[pymethods]
impl Grant {
    #[getter]
    fn descriptor(&self) -> PyResult<Descriptor> {
        Ok(Descriptor(self.0.get()?.descriptor()))
    }

    fn revoke(&self) -> PyResult<Operation> {
        Ok(Operation::fence(self.0.get()?.revoke()))
    }
}
