//! What `towline/mooncake.py` needs: memory by address, peers by name, and transfers by number.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::executor::block_on;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rustix_futex_sync::Mutex;
use towline::{
    Config, ConnectionState, Error, ErrorKind, Gpu, GpuVendor, Notification, RdmaPort, Result,
    Transport,
};
use towline_bindings::{
    Direction, Node, Overlap, Peer, Place, Request, Status, Stop, listen_everywhere, with_brackets,
};

use crate::blocking;
use crate::collector::Uncollected;
use crate::errors::{OrRaise, invalid};
use crate::event::GpuEvent;
use crate::fork::OfProcess;
use crate::numbers::Numbers;
use crate::operation::Operation;

struct Inner {
    node: Node,
    peers: Mutex<HashMap<String, Arc<Peer>>>,
    /// A transfer's whole time limit is this, plus a nanosecond for each byte.
    time_limit: Option<Duration>,
    /// The caller has asked for RDMA, and it works on this host.
    expects_rdma: bool,
}

/// Whether RDMA can be used here. If not, it says why.
fn has_rdma(config: &Config) -> bool {
    let mut reasons = Vec::new();
    for transport in config.transports.iter().filter(|transport| transport.is_rdma()) {
        let Err(error) = transport.probe_with(config) else { return true };
        reasons.push(error.to_string());
    }
    let left_out = || "TOWLINE_TRANSPORTS or MC_FORCE_TCP leaves it out".into();
    let why = reasons.pop().unwrap_or_else(left_out);
    tracing::warn!("`protocol` asks for RDMA, but other hosts will be reached by TCP: {why}");
    false
}

/// Each has Mooncake's name for it, and perhaps a PCI address.
type Devices = (Vec<(String, Option<String>)>, Vec<(String, String)>);

/// The RDMA devices that these settings would use, and the GPUs.
#[pyfunction]
pub(crate) fn devices(py: Python<'_>, settings: Vec<(String, String)>) -> PyResult<Devices> {
    let config = crate::engine::config(&settings).or_raise()?;
    Ok(py.detach(|| {
        let ports =
            RdmaPort::list(&config).into_iter().flatten().filter(|port| port.usable.is_ok());
        let gpus = Gpu::list().into_iter().flatten().map(|gpu| {
            let kind = match gpu.vendor {
                GpuVendor::Rocm => "hip",
                GpuVendor::Ascend => "npu",
                _ => "cuda",
            };
            (format!("{kind}:{}", gpu.index), gpu.pci_address)
        });
        (ports.map(|port| (port.device, port.pci_address)).collect(), gpus.collect())
    }))
}

fn is_connected(peer: &Peer) -> bool {
    peer.connection.state() == ConnectionState::Connected
}

impl Inner {
    async fn peer(&self, name: &str) -> Result<Arc<Peer>> {
        if let Some(peer) = self.peers.lock().get(name).filter(|peer| is_connected(peer)) {
            return Ok(Arc::clone(peer));
        }
        // Restarted peers come back under other names, so drop the lost ones or they would pile up.
        self.peers.lock().retain(|_, peer| is_connected(peer));
        let engine = &self.node.engine;
        let peer = Arc::new(Peer::new(engine, engine.session(with_brackets(name)).await?));
        let is_first = self.peers.lock().insert(name.into(), Arc::clone(&peer)).is_none();
        let (stats, allowed) = (peer.connection.stats(), &engine.config().transports);
        let is_expected = |better: &Transport| better.is_rdma() && allowed.contains(better);
        if is_first
            && self.expects_rdma
            && stats.transport == Some(Transport::Tcp)
            && let Some((_, why)) =
                stats.passed_over.iter().rfind(|(better, _)| is_expected(better))
        {
            let address = peer.connection.peer_address();
            tracing::warn!("`protocol` asks for RDMA, but {address} is reached by TCP: {why}");
        }
        Ok(peer)
    }

    fn request(
        &self,
        writes: bool,
        lists: [Numbers; 3],
        notice: Option<Vec<u8>>,
    ) -> PyResult<Request<Vec<u64>>> {
        let [local, remote, lengths] = lists.map(Numbers::into_vec);
        let direction = if writes { Direction::Write } else { Direction::Read };
        let mut request = Request { direction, local, remote, lengths, notice, deadline: None };
        request.check().or_raise()?;
        request.deadline = self.time_limit.and_then(|limit| {
            Instant::now().checked_add(limit + Duration::from_nanos(request.bytes()))
        });
        Ok(request)
    }
}

fn outcome(id: u64, status: Status) -> Result<bool> {
    match status {
        Status::Running => Ok(false),
        Status::Ended(outcome) => outcome.map(|()| true),
        Status::Unknown => Err(Error::new(
            ErrorKind::NotFound,
            format!("batch {id} was never started, or is too old"),
        )),
    }
}

#[pyclass(frozen, weakref, module = "towline._native")]
pub(crate) struct Mooncake {
    inner: OfProcess<Arc<Inner>>,
    #[pyo3(get)]
    port: u16,
}

#[pymethods]
impl Mooncake {
    /// Without a host it listens on every interface.
    #[new]
    fn new(
        py: Python<'_>,
        settings: Vec<(String, String)>,
        host: Option<String>,
        port: u16,
        time_limit: Option<u32>,
        wants_rdma: bool,
    ) -> PyResult<Self> {
        let config = crate::engine::config(&settings).or_raise()?;
        let started = py.detach(|| {
            let node = Node::new(config)?;
            let listen = async |address: String| node.engine.listen(address).await;
            let listener = match host {
                Some(host) => block_on(listen(towline_bindings::join_host_and_port(&host, port))),
                None => block_on(listen_everywhere(port, listen)),
            };
            Ok((listener?.local_addr().port(), wants_rdma && has_rdma(node.engine.config()), node))
        });
        let (port, expects_rdma, node) = started.or_raise()?;
        let time_limit = time_limit.map(|seconds| Duration::from_secs(seconds.into()));
        Ok(Self {
            inner: OfProcess::new(Arc::new(Inner {
                node,
                peers: Mutex::default(),
                time_limit,
                expects_rdma,
            })),
            port,
        })
    }

    /// Registers all of the ranges or, after an error, none.
    #[allow(unsafe_code)]
    fn register(
        &self,
        py: Python<'_>,
        addresses: Numbers,
        lengths: Numbers,
        publishes: bool,
    ) -> PyResult<()> {
        let (registry, addresses, lengths) =
            (&self.inner.get()?.node.registry, addresses.into_vec(), lengths.into_vec());
        if addresses.len() != lengths.len() {
            return Err(invalid(format!(
                "{} addresses for {} lengths",
                addresses.len(),
                lengths.len()
            )));
        }
        let registered = py.detach(|| {
            let mut ids = Vec::new();
            let all = addresses.into_iter().zip(lengths).try_for_each(|(address, len)| {
                // SAFETY: Mooncake's interface makes it the caller's duty to keep the memory.
                unsafe { registry.lend(address, len, Place::Anywhere, Overlap::Refused, publishes) }
                    .map(|id| ids.push(id))
            });
            all.or_else(|error| registry.remove(&ids).and(Err(error)))
        });
        registered.or_raise()
    }

    /// Deregisters the regions at these addresses. An unknown address is an error, but the rest still go.
    fn unregister(&self, py: Python<'_>, addresses: Numbers) -> PyResult<()> {
        let registry = &self.inner.get()?.node.registry;
        let found = registry.table().ids_at(&addresses.into_vec());
        py.detach(|| registry.remove(&found.iter().flatten().copied().collect::<Vec<_>>()))
            .or_raise()?;
        found.into_iter().try_for_each(|id| id.map(drop)).or_raise()
    }

    /// Waits for a stream of the calling thread's GPU.
    fn wait_for_stream(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        let gpu = Gpu::current().ok_or_else(|| invalid("the calling thread works on no GPU"))?;
        let event = GpuEvent::record(py, &self.inner.get()?.node.engine, gpu, stream)?;
        let (event, stop) = (event.0.get()?, Stop::default());
        blocking::block_on(py, stop.unless_cancelled(event.reached()), None, |_| stop.cancel())
    }

    fn allocate(&self, py: Python<'_>, len: u64) -> PyResult<u64> {
        let registry = &self.inner.get()?.node.registry;
        py.detach(|| registry.allocate(len)).or_raise()
    }

    fn copy_in(&self, address: u64, mut data: &[u8]) -> PyResult<()> {
        for (region, offset, len) in self.pieces(address, data.len() as u64)? {
            let piece;
            (piece, data) = data.split_at(len as usize);
            region.copy_in(offset, piece).or_raise()?;
        }
        Ok(())
    }

    fn copy_out<'py>(
        &self,
        py: Python<'py>,
        address: u64,
        len: u64,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let pieces = self.pieces(address, len)?;
        PyBytes::new_with(py, len as usize, |mut bytes| {
            for (region, offset, len) in pieces {
                let piece;
                (piece, bytes) = bytes.split_at_mut(len as usize);
                region.copy_out(offset, piece).or_raise()?;
            }
            Ok(())
        })
    }

    fn transfer(
        &self,
        py: Python<'_>,
        target: &str,
        writes: bool,
        lists: (Numbers, Numbers, Numbers),
        notice: Option<Vec<u8>>,
    ) -> PyResult<()> {
        let (inner, stop) = (self.inner.get()?, Stop::default());
        let request = inner.request(writes, lists.into(), notice)?;
        let transfer = async {
            let peer = stop.unless_cancelled(inner.peer(target)).await?;
            peer.transfer(&inner.node.registry, &request, &stop).await
        };
        blocking::block_on(py, transfer, None, |_| stop.cancel())
    }

    /// Gives the transfer's id, once there is a connection.
    fn submit(
        &self,
        target: String,
        writes: bool,
        lists: (Numbers, Numbers, Numbers),
    ) -> PyResult<Operation> {
        let inner = Arc::clone(self.inner.get()?);
        let request = inner.request(writes, lists.into(), None)?;
        Ok(Operation::new(async move {
            let (peer, own) = (inner.peer(&target).await?, Arc::clone(&inner));
            let transfer =
                async move { peer.transfer(&own.node.registry, &request, &Stop::default()).await };
            Ok(inner.node.ids.issue(|_| transfer).await)
        }))
    }

    /// Whether the transfer has succeeded yet. If it has failed, this raises its error.
    fn has_succeeded(&self, id: u64) -> PyResult<bool> {
        outcome(id, self.inner.get()?.node.ids.status(id)).or_raise()
    }

    /// Ends when all of these transfers have ended, with the first failure if there is one.
    fn finish(&self, ids: Numbers) -> PyResult<Operation> {
        let inner = Arc::clone(self.inner.get()?);
        Ok(Operation::new(async move {
            let mut all = Ok(true);
            for id in ids.into_vec() {
                all = all.and(outcome(id, inner.node.ids.ended(id).await));
            }
            all
        }))
    }

    fn probe(&self, target: String) -> PyResult<Operation> {
        let inner = Arc::clone(self.inner.get()?);
        Ok(Operation::new(async move {
            Ok(inner.peer(&target).await?.connection.probe().await?.as_secs_f64())
        }))
    }

    fn first_address(&self, target: String) -> PyResult<Operation> {
        let inner = Arc::clone(self.inner.get()?);
        Ok(Operation::new(async move {
            let rows = inner.peer(&target).await?.connection.published().await?;
            Ok(rows.first().map_or(0, |row| row.descriptor.address()))
        }))
    }

    /// Takes the payloads of the queued notifications, leaving out those of failed transfers.
    fn notices(&self) -> PyResult<Uncollected<Vec<Vec<u8>>>> {
        let stream = self.inner.get()?.node.engine.notifications();
        let payloads =
            std::iter::from_fn(|| stream.try_recv()).filter_map(
                |notification| match notification {
                    Notification::Arrived { payload, .. } => Some(payload),
                    _ => None,
                },
            );
        Ok(Uncollected(payloads.take(1 << 20).collect()))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.inner.own().map_or(Ok(()), |inner| py.detach(|| inner.node.close())).or_raise()
    }
}

impl Mooncake {
    /// The region, offset and length of each piece of a block. The table is unlocked before any Python code runs,
    /// since that might call back in.
    fn pieces(&self, address: u64, len: u64) -> PyResult<Vec<(towline::Region, u64, u64)>> {
        let table = self.inner.get()?.node.registry.table();
        let found = table
            .pieces(address, len)
            .map(|all| all.into_iter().map(|it| (it.0.clone(), it.1, it.2)).collect());
        drop(table);
        found.or_raise()
    }
}

impl Drop for Mooncake {
    fn drop(&mut self) {
        // Close the node now. Unfinished transfers keep it alive, and must not outlive the caller's
        // memory.
        self.inner.own().inspect(|inner| drop(inner.node.close()));
    }
}
