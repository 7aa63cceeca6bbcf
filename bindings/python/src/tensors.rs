//! Lends a whole dictionary of tensors in one call, since a model may have tens of thousands.

use std::sync::Arc;

use futures::TryFutureExt;
use futures::future::try_join_all;
use pyo3::prelude::*;
use towline::weights::{DType, Tensor};
use towline::{Engine, Error, Region, Result};

use crate::errors::OrRaise;
use crate::fork::OfProcess;
use crate::operation::Operation;
use crate::owner::Owner;

/// One tensor, as `_tensors.py` describes it.
#[derive(FromPyObject)]
pub(crate) struct Described(
    String,
    /// The type, and whether it is on a GPU.
    (String, bool),
    /// The address of its first value.
    usize,
    Vec<u64>,
    /// The strides, and the bytes that they count in.
    Vec<i64>,
    i64,
    /// For a shard: the whole shape, and where in that it starts.
    Option<(Vec<u64>, Vec<u64>)>,
);

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Tensors(pub(crate) OfProcess<Vec<(String, Tensor)>>);

/// A tensor that lacks only its region.
struct Unlent {
    described: Described,
    dtype: DType,
    /// The address of its lowest byte, and the length from there to its highest.
    span: (usize, usize),
}

fn about(name: &str, error: Error) -> Error {
    Error::new(error.kind(), format!("tensor {name:?}: {error}"))
}

impl Unlent {
    fn new(mut described: Described) -> Result<Self> {
        let Described(name, (dtype, _), address, shape, strides, unit, _) = &mut described;
        let dtype: DType = dtype.parse().map_err(|error| about(name, error))?;
        strides.iter_mut().for_each(|stride| *stride = stride.saturating_mul(*unit));
        let reaches = || {
            shape.iter().zip(&*strides).map(|(&len, stride)| stride.saturating_mul(len as i64 - 1))
        };
        let below = reaches().map(|reach| reach.min(0).unsigned_abs()).fold(0, u64::saturating_add);
        let len = reaches().map(i64::unsigned_abs).fold(dtype.size(), u64::saturating_add);
        let span = if shape.contains(&0) {
            (*address, 0)
        } else {
            (address.wrapping_sub(below as usize), len as usize)
        };
        Ok(Self { described, dtype, span })
    }

    fn is_on_host(&self) -> bool {
        !self.described.1.1 && self.span.1 > 0
    }

    fn in_region(self, region: Result<Region>) -> Result<(String, Tensor)> {
        let Described(name, _, address, shape, strides, _, shard) = self.described;
        let (region, offset) =
            (region.map_err(|error| about(&name, error))?, (address - self.span.0) as u64);
        let tensor = Tensor::new(&region, offset, self.dtype, &shape).strides(&strides);
        Ok((name, shard.iter().fold(tensor, |tensor, (whole, start)| tensor.shard(whole, start))))
    }
}

#[allow(unsafe_code)]
fn lend_all(
    engine: &Engine,
    described: Vec<Described>,
    owner: Arc<Owner>,
    writes: bool,
) -> Result<Vec<(String, Tensor)>> {
    let tensors = described.into_iter().map(Unlent::new).collect::<Result<Vec<_>>>()?;
    if tensors.iter().any(|tensor| tensor.described.1.1) {
        // Without a GPU driver this error says so, whereas lending could only say that the address is bad.
        towline::Gpu::list()?;
    }
    let range =
        |tensor: &Unlent| (std::ptr::with_exposed_provenance_mut(tensor.span.0), tensor.span.1);
    let on_host = tensors.iter().filter(|tensor| tensor.is_on_host()).map(range);
    // SAFETY: `owner` holds every tensor's storage and keeps it from being resized, and each range lies within its
    // storage. Rust makes references only into `bytes` objects, which are never lent for writing.
    let mut on_host =
        unsafe { engine.lend_host_ranges(on_host, writes, Arc::clone(&owner)) }.into_iter();
    let lend = |tensor: Unlent| {
        let region = tensor.is_on_host().then(|| on_host.next()).flatten().unwrap_or_else(|| {
            match range(&tensor) {
                (_, 0) => engine.alloc(0),
                // SAFETY: as above.
                (start, len) if writes => unsafe { engine.lend(start, len, Arc::clone(&owner)) },
                // SAFETY: as above.
                (start, len) => unsafe { engine.lend_read_only(start, len, Arc::clone(&owner)) },
            }
        });
        tensor.in_region(region)
    };
    tensors.into_iter().map(lend).collect()
}

#[pymethods]
impl Tensors {
    #[new]
    fn new(
        engine: &crate::engine::Engine,
        described: Vec<Described>,
        holds: Bound<'_, PyAny>,
        writes: bool,
    ) -> PyResult<Self> {
        let (py, engine, owner) = (holds.py(), engine.0.get()?, Arc::new(Owner::new(holds)));
        Ok(Self(OfProcess::new(
            py.detach(|| lend_all(engine, described, owner, writes)).or_raise()?,
        )))
    }

    /// Deregisters them all.
    fn release(&self) -> PyResult<Operation> {
        let fences: Vec<_> =
            self.0.get()?.iter().map(|(_, tensor)| tensor.region().deregister()).collect();
        Ok(Operation::fence(try_join_all(fences).map_ok(drop)))
    }
}
