//! The native half of `towline.Connection`. Each call starts its work, and returns a `Transfer` or an
//! `Operation` for Python to wait on.

use std::hash::{Hash, Hasher};

use futures::FutureExt;
use pyo3::prelude::*;

use crate::batch::{Batch, Blocks, message};
use crate::collector::Uncollected;
use crate::descriptor::Descriptor;
use crate::event::{Events, after};
use crate::fork::OfProcess;
use crate::numbers::Numbers;
use crate::operation::Operation;
use crate::region::{Region, access};
use crate::table::BlockTable;
use crate::transfer::{Held, Transfer};

/// The fields of `towline.Stats`, in their order.
type Stats =
    (Option<String>, u64, u64, u64, u64, u64, f64, f64, f64, bool, usize, Vec<(String, String)>);

#[pyclass(frozen, eq, hash, module = "towline._native")]
pub(crate) struct Connection(OfProcess<towline::Connection>, Held);

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Hash for Connection {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl Connection {
    pub(crate) fn new(connection: towline::Connection) -> Self {
        Self(OfProcess::new(connection), Held::default())
    }

    fn start_blocks(
        &self,
        writes: bool,
        blocks: Blocks,
        events: Events,
        notice: Option<&[u8]>,
        timeout: Option<f64>,
    ) -> PyResult<Transfer> {
        let connection = self.0.get()?;
        let batch = notice.into_iter().fold(blocks.for_direction(writes)?, towline::Batch::notify);
        let batch = after(batch, events, towline::Batch::after)?;
        let transfer = if writes { connection.write(batch) } else { connection.read(batch) };
        Ok(self.1.add(transfer, timeout, true))
    }
}

#[pymethods]
impl Connection {
    #[getter]
    fn peer_id(&self) -> PyResult<Option<String>> {
        Ok(self.0.get()?.peer_id().map(|id| id.to_string()))
    }

    #[getter]
    fn peer_address(&self) -> PyResult<&str> {
        Ok(self.0.get()?.peer_address())
    }

    #[getter]
    fn tag(&self) -> PyResult<String> {
        Ok(self.0.get()?.tag())
    }

    #[getter]
    fn private_data(&self) -> PyResult<Vec<u8>> {
        Ok(self.0.get()?.private_data())
    }

    #[getter]
    fn is_local(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_local())
    }

    fn stats(&self) -> PyResult<Uncollected<Stats>> {
        let stats = self.0.get()?.stats();
        let [p50, p99, max] = [stats.latency.p50, stats.latency.p99, stats.latency.max]
            .map(|time| time.as_secs_f64());
        let transport = stats.transport.map(|transport| transport.to_string());
        Ok(Uncollected((
            transport,
            stats.bytes_sent,
            stats.bytes_received,
            stats.bytes_pulled,
            stats.transfers,
            stats.errors,
            p50,
            p99,
            max,
            stats.encrypted,
            stats.lanes,
            stats.passed_over.into_iter().map(|(it, why)| (it.to_string(), why)).collect(),
        )))
    }

    fn start(
        &self,
        writes: bool,
        batch: &Batch,
        keep: bool,
        events: Events,
        notice: Option<&[u8]>,
        timeout: Option<f64>,
    ) -> PyResult<Transfer> {
        let blocks =
            if keep { batch.0.lock().clone() } else { std::mem::take(&mut *batch.0.lock()) };
        self.start_blocks(writes, blocks, events, notice, timeout)
    }

    fn start_indexed(
        &self,
        writes: bool,
        tables: (PyRef<BlockTable>, PyRef<BlockTable>),
        indices: (Numbers, Numbers),
        events: Events,
        notice: Option<&[u8]>,
        timeout: Option<f64>,
    ) -> PyResult<Transfer> {
        self.start_blocks(
            writes,
            tables.0.pair(&tables.1, indices.0, indices.1)?,
            events,
            notice,
            timeout,
        )
    }

    fn send(
        &self,
        region: &Region,
        offsets: Numbers,
        lengths: Option<Numbers>,
        events: Events,
        timeout: Option<f64>,
    ) -> PyResult<Transfer> {
        let blocks = after(message(region, &offsets, lengths)?, events, towline::Blocks::after)?;
        Ok(self.1.add(self.0.get()?.send(blocks), timeout, true))
    }

    fn recv(
        &self,
        region: &Region,
        offsets: Numbers,
        lengths: Option<Numbers>,
        events: Events,
        timeout: Option<f64>,
    ) -> PyResult<Transfer> {
        let blocks = after(message(region, &offsets, lengths)?, events, towline::Blocks::after)?;
        Ok(self.1.add(self.0.get()?.recv(blocks), timeout, false))
    }

    fn notify(&self, payload: &[u8], timeout: Option<f64>) -> PyResult<Transfer> {
        Ok(self.1.add(self.0.get()?.notify(payload), timeout, true))
    }

    fn held(&self) -> PyResult<Uncollected<Vec<Transfer>>> {
        self.0.get().map(|_| Uncollected(self.1.all()))
    }

    fn arrival(&self, payload: &[u8]) -> PyResult<Operation> {
        Ok(crate::engine::sender_of(self.0.get()?.arrival(payload)))
    }

    fn flush(&self) -> PyResult<Operation> {
        Ok(Operation::new(self.0.get()?.flush()))
    }

    fn lookup(&self, name: String) -> PyResult<Operation> {
        let connection = self.0.get()?.clone();
        Ok(Operation::new(async move { connection.lookup(&name).await.map(Descriptor) }))
    }

    fn lookup_address(&self, address: u64, len: u64, rights: &str) -> PyResult<Operation> {
        let (connection, access) = (self.0.get()?.clone(), access(rights)?);
        Ok(Operation::new(async move {
            connection.lookup_address(address, len, access).await.map(Descriptor)
        }))
    }

    fn published(&self) -> PyResult<Operation> {
        let connection = self.0.get()?.clone();
        Ok(Operation::new(async move {
            let rows = connection.published().await?.into_iter();
            Ok(rows.map(|row| (row.name, Descriptor(row.descriptor))).collect::<Vec<_>>())
        }))
    }

    fn probe(&self) -> PyResult<Operation> {
        let connection = self.0.get()?.clone();
        Ok(Operation::new(async move { Ok(connection.probe().await?.as_secs_f64()) }))
    }

    fn disconnect(&self) -> PyResult<Operation> {
        Ok(Operation::new(self.0.get()?.disconnect()))
    }

    fn close(&self) -> PyResult<Operation> {
        Ok(Operation::fence(self.0.get()?.close().map(Ok)))
    }
}
