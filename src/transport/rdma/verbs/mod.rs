//! The RDMA provider for libibverbs, on InfiniBand and RoCE. An endpoint is a reliable-connected queue
//! pair.
//!
//! | The path needs | Verbs gives it by |
//! |---|---|
//! | to know that written bytes are in place | a one-byte READ at the end of each chain |
//! | to know what has completed | send queue order: only a chain's last request is signalled |
//! | a fence | destroying the queue pair |
//!
//! Any thread may use `Verbs`, which does not change once it is open.

mod completions;
mod device;
pub(crate) mod ffi;
mod gid;
mod initiator_qp;
mod pinning;
pub(crate) mod survey;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use self::device::VerbsDevice;
use self::ffi::{Completion, CompletionQueue, Depths, QpRoute, QueuePair, failed};
use self::initiator_qp::UnconnectedQp;
use self::survey::UsablePort;
use super::keys::{RegionKeys, Span};
use super::messages::{Gid, NicInfo};
use super::provider::{Provider, TargetEndpoint, UnconnectedEndpoint};
use super::registration::{OwnPage, Registrars};
use crate::config::{Config, Transport, has_efa};
use crate::device::Devices;
use crate::error::{Error, ErrorKind, Result};
use crate::id;
use crate::memory::{Allocator, Grants, Memory, Pins};
use crate::transport::{Backend, Poller};
use crate::wire::codec;

struct Verbs {
    config: Config,
    devices: Vec<Arc<VerbsDevice>>,
    registrars: Registrars,
    nics: Vec<NicInfo>,
    /// For each NIC: its device, and its index in that device's `ports`.
    ports: Vec<(Arc<VerbsDevice>, usize)>,
    /// The page that peers write and read to test a rail.
    probe: OwnPage,
    /// The page into which our own probes and flushes read. No peer gets its key.
    sink: OwnPage,
}

/// Our end of a queue pair that the peer has opened for its transfers.
struct TargetQp {
    pair: QueuePair,
    _drain: DrainOnDrop,
}

/// What one end of a queue pair tells the other, so that it can connect.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct QpAddress {
    pub(super) gid: Gid,
    pub(super) lid: u16,
    /// Whether its packets need a global route even within a subnet.
    pub(super) global: bool,
    pub(super) mtu: u32,
    pub(super) message_bytes: u64,
    pub(super) number: u32,
    pub(super) first_packet: u32,
    /// How many READs it can have under way.
    pub(super) reads: u8,
    /// A page that the other end may write and read, to try the rail.
    pub(super) probe: Span,
}

/// Our end of a queue pair, before it is connected.
pub(super) struct LocalEnd {
    pub(super) endpoint: QpAddress,
    port: u8,
    gid_index: u8,
}

pub(crate) fn probe(config: &Config) -> Result<()> {
    config.check_allows_rdma()?;
    survey::usable(survey::survey(config)?).map(drop)
}

pub(crate) fn open(
    config: &Config,
    grants: &Arc<Grants>,
    _: &Arc<Devices>,
) -> Result<Arc<dyn Backend>> {
    config.check_allows_rdma()?;
    let is_asked_for = config.names_rdma_devices() && !has_efa();
    let verbs = Verbs::new(config, &grants.allocator).map_err(|error| match error.kind() {
        // A host without RDMA is ordinary, and the engine goes on without it. That is a real error only
        // if the settings name a device, which is not for libfabric to use.
        ErrorKind::Unsupported if is_asked_for => Error::new(ErrorKind::Io, error.message()),
        _ => error,
    })?;
    super::backend(Transport::Verbs, Arc::new(verbs), config, grants)
}

impl Verbs {
    fn new(config: &Config, allocator: &Arc<Allocator>) -> Result<Self> {
        let usable = survey::usable(survey::survey(config)?)?;
        let (mut devices, mut nics, mut nic_ports) = (Vec::new(), Vec::new(), Vec::new());
        for ports in usable.chunk_by(|a, b| Arc::ptr_eq(&a.context, &b.context)) {
            let device = Arc::new(VerbsDevice::new(ports, config)?);
            for (place, UsablePort { context, port, gid, facts }) in ports.iter().enumerate() {
                let name = match context.limits.ports {
                    1 => context.name.clone(),
                    _ => format!("{}:{port}", context.name),
                };
                tracing::debug!(name, gid = gid.index, address = %gid.gid.address(), "using an RDMA port");
                nics.push(NicInfo { name, network: facts.network.clone(), gid: Some(gid.gid) });
                nic_ports.push((Arc::clone(&device), place));
            }
            devices.push(device);
        }
        devices[0].context.library().protect_from_forks();
        let registrars = Registrars {
            devices: devices.iter().map(|device| Arc::clone(device) as _).collect(),
            ports: usable.into_iter().map(|port| port.facts).collect(),
            by_offset: false,
        };
        let page = || registrars.own_page(allocator, Transport::Verbs);
        let (probe, sink, config) = (page()?, page()?, config.clone());
        Ok(Self { config, devices, registrars, nics, ports: nic_ports, probe, sink })
    }

    /// Describes our end of `pair`. It queries the port each time, since addresses and MTUs change while
    /// an engine runs.
    pub(super) fn end(
        &self,
        nic: usize,
        pair: &QueuePair,
        reads: u8,
        peer: Gid,
    ) -> Result<LocalEnd> {
        let (device, place) = &self.ports[nic];
        if device.has_failed() {
            return Err(Error::new(ErrorKind::Io, "the device has failed"));
        }
        let port = device.ports[*place].0;
        let (state, gids) = survey::query_port(&device.context, port)?;
        let entry = survey::address_for(&state, &gids, &self.config, Some(peer))?;
        let endpoint = QpAddress {
            gid: entry.gid,
            lid: state.lid,
            global: state.ethernet || state.needs_global_route,
            mtu: state.mtu.min(self.config.rdma_mtu as u32),
            message_bytes: state.message_bytes,
            number: pair.number(),
            // A random start keeps out the late packets of an earlier queue pair with the same number.
            first_packet: id::random()? as u32 & 0xff_ffff,
            reads,
            probe: self.probe.remote(nic)?,
        };
        Ok(LocalEnd { endpoint, port, gid_index: entry.index })
    }

    pub(super) fn connect(
        &self,
        pair: &QueuePair,
        ours: &LocalEnd,
        theirs: &QpAddress,
        serves: bool,
    ) -> Result<()> {
        let (config, near) = (&self.config, &ours.endpoint);
        let global = near.global || theirs.global || near.gid.shared_prefix(theirs.gid) < 64;
        let route = QpRoute {
            port: ours.port,
            mtu: near.mtu.min(theirs.mtu),
            peer_number: theirs.number,
            peer_lid: theirs.lid,
            global: global.then_some((ours.gid_index, theirs.gid.value.to_be_bytes())),
            partition: config.rdma_pkey_index,
            service_level: config.rdma_service_level,
            traffic_class: config.rdma_traffic_class,
            first_packet: near.first_packet,
            peer_first_packet: theirs.first_packet,
            ack_timeout: config.rdma_ack_timeout,
            retries: config.rdma_retry_count,
            reads: near.reads.min(theirs.reads).max(1),
            serves,
        };
        let (from, to) = (near.gid.address(), theirs.gid.address());
        pair.connect(&route)
            .map_err(|error| failed(format_args!("cannot connect {from} to {to}"), &error))
    }
}

impl Provider for Verbs {
    fn nics(&self) -> &[NicInfo] {
        &self.nics
    }

    fn is_up(&self, nic: usize) -> bool {
        let (device, place) = &self.ports[nic];
        device.ports[*place].1.load(Ordering::Relaxed) && !device.has_failed()
    }

    fn register(&self, memory: &Memory) -> Result<(RegionKeys, Box<dyn Pins>)> {
        self.registrars.register(memory)
    }

    fn open(self: Arc<Self>, nic: usize, peer: &NicInfo) -> Result<Box<dyn UnconnectedEndpoint>> {
        let peer = peer.gid.ok_or_else(|| Error::protocol("a NIC without a GID"))?;
        Ok(Box::new(UnconnectedQp::new(self, nic, peer)?))
    }

    fn serve(&self, nic: usize, peer: &[u8]) -> Result<(Box<dyn TargetEndpoint>, Vec<u8>)> {
        let (peer, device): (QpAddress, _) = (codec::decode_body(peer)?, &self.ports[nic].0);
        let depths = Depths { requests: 1, entries: 1, inline_bytes: 0 };
        let pair = QueuePair::new(&device.target_queue, depths);
        let pair = pair.map_err(|error| failed("cannot make a queue pair", &error))?;
        let target = TargetQp { pair, _drain: DrainOnDrop(Arc::clone(&device.target_queue)) };
        let end = self.end(nic, &target.pair, device.context.limits.reads_served, peer.gid)?;
        self.connect(&target.pair, &end, &peer, true)?;
        Ok((Box::new(target), codec::encode_body(&end.endpoint)))
    }

    fn pollers(&self) -> Vec<Box<dyn Poller>> {
        self.devices.iter().flat_map(|device| device.pollers(self.config.rdma_poll_batch)).collect()
    }
}

impl TargetEndpoint for TargetQp {
    fn close(self: Box<Self>) -> bool {
        let status = self.pair.destroy_status();
        drop(self);
        !status.has_failed()
    }
}

/// Empties a completion queue when it is dropped. Some devices leave an entry there for each queue pair
/// that is destroyed.
struct DrainOnDrop(Arc<CompletionQueue>);

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        let mut room = [Completion::default(); 8];
        while self.0.poll(&mut room).is_ok_and(|polled| !polled.is_empty()) {}
    }
}
