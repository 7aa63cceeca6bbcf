//! The native halves of Python's pool client and pool server.

use std::sync::Arc;

use pyo3::prelude::*;
use rustix_futex_sync::Mutex;

use crate::connection::Connection;
use crate::descriptor::Descriptor;
use crate::errors::invalid;
use crate::fork::OfProcess;
use crate::numbers::Numbers;
use crate::operation::Operation;
use crate::region::access;

/// Runs `call` on a clone of the handle.
fn operation<H, T, F>(handle: &OfProcess<H>, call: impl FnOnce(H) -> F) -> PyResult<Operation>
where
    H: Clone,
    T: for<'py> IntoPyObject<'py> + Send + 'static,
    F: Future<Output = towline::Result<T>> + Send + 'static,
{
    Ok(Operation::new(call(handle.get()?.clone())))
}

fn none(_: ()) -> Option<bool> {
    None
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Pools(pub(crate) OfProcess<towline::Pools>);

#[pymethods]
impl Pools {
    fn connection(&self) -> PyResult<Connection> {
        Ok(Connection::new(self.0.get()?.connection().clone()))
    }

    fn list(&self) -> PyResult<Operation> {
        let rows = |listed: Vec<towline::PoolInfo>| {
            listed.into_iter().map(|pool| (pool.name, pool.len)).collect::<Vec<_>>()
        };
        operation(&self.0, |pools| async move { pools.list().await.map(rows) })
    }

    fn open(&self, name: String, rights: &str) -> PyResult<Operation> {
        let access = access(rights)?;
        operation(&self.0, |pools| async move { pools.open(&name, access).await.map(Pool::new) })
    }

    fn create(&self, name: String, len: u64) -> PyResult<Operation> {
        operation(&self.0, |pools| async move { pools.create(&name, len).await.map(Pool::new) })
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Pool(OfProcess<Arc<towline::Pool>>);

impl Pool {
    fn new(pool: towline::Pool) -> Self {
        Self(OfProcess::new(Arc::new(pool)))
    }
}

#[pymethods]
impl Pool {
    #[getter]
    fn nbytes(&self) -> PyResult<u64> {
        Ok(self.0.get()?.len())
    }

    fn map(&self, start: u64, len: u64, rights: &str) -> PyResult<Operation> {
        let (access, range) = (access(rights)?, start..start.saturating_add(len));
        operation(&self.0, |pool| async move {
            Ok(PoolMap(OfProcess::new(Arc::new(pool.map(range, access).await?))))
        })
    }

    fn contents(&self) -> PyResult<Operation> {
        operation(&self.0, |pool| async move { pool.contents().await.map(Descriptor) })
    }

    fn publish(&self) -> PyResult<Operation> {
        operation(&self.0, |pool| async move { pool.publish().await.map(none) })
    }

    fn close(&self) -> PyResult<Operation> {
        operation(&self.0, |pool| async move { pool.close().await.map(none) })
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct PoolMap(OfProcess<Arc<towline::PoolMap>>);

#[pymethods]
impl PoolMap {
    #[getter]
    fn descriptor(&self) -> PyResult<Descriptor> {
        Ok(Descriptor(self.0.get()?.descriptor()))
    }

    /// Without lengths, each range runs to the end of the map.
    fn commit(&self, offsets: Numbers, lengths: Option<Numbers>) -> PyResult<Operation> {
        let (size, counts) = (
            self.0.get()?.descriptor().len(),
            [offsets.count(), lengths.as_ref().and_then(Numbers::count)],
        );
        if let [Some(first), Some(second)] = counts
            && first != second
        {
            return Err(invalid(format!("there are {first} offsets, but {second} lengths")));
        }
        let ranges = (0..counts[0].or(counts[1]).unwrap_or(1)).map(move |index| {
            let start = offsets.at(index);
            start..lengths.as_ref().map_or(size, |lengths| start.saturating_add(lengths.at(index)))
        });
        operation(&self.0, |map| async move { map.commit(ranges).await.map(none) })
    }

    fn write_out(&self) -> PyResult<Operation> {
        operation(&self.0, |map| async move { map.write_out().await.map(none) })
    }

    fn unmap(&self) -> PyResult<Operation> {
        operation(&self.0, |map| async move { map.unmap().await.map(none) })
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct PoolServer(pub(crate) OfProcess<Mutex<Option<towline::PoolServer>>>);

#[pymethods]
impl PoolServer {
    fn stop(&self, py: Python<'_>) {
        self.0.own().inspect(|server| py.detach(|| drop(server.lock().take())));
    }
}
