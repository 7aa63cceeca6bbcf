//! An engine's RDMA devices.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::completions::{Queues, Station};
use super::ffi::{CompletionQueue, Context, Event, QueuePair, Readiness, Route, Span};
use super::pools::Pools;
use super::staging::Staging;
use super::survey::{self, Usable};
use super::{failed, pinning};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::id;
use crate::memory::{Grants, Memory};
use crate::wire::keys::KeyMap;
use crate::wire::rdma::{Endpoint, Gid, NicCard};

/// A probe fills a packet of the largest MTU, since a path may lose only those.
pub(super) const PROBE_BYTES: u32 = 4096;

/// Above the number of threads that may be destroying queue pairs at once.
const HOSTS_QUEUE_DEPTH: usize = 511;

pub(crate) struct Fabric {
    pub(super) config: Config,
    pub(super) grants: Arc<Grants>,
    pub(super) devices: Vec<Arc<Device>>,
    /// The ports of the devices, in order.
    pub(super) nics: Vec<Nic>,
    pub(super) staging: Staging,
    pub(super) pools: Pools,
    /// What peers write and read to try a path.
    probe: Memory,
    /// Where our own probes and flushes land. No peer gets its key.
    sink: Memory,
}

pub(crate) struct Device {
    pub(super) context: Arc<Context>,
    pub(super) numa_node: Option<u32>,
    pub(super) queues: Queues,
    /// For the queue pairs that we host. They post nothing, so no poller looks at it.
    pub(super) hosts_queue: Arc<CompletionQueue>,
    /// Each port in use, and whether it is up.
    pub(super) ports: Vec<(u8, AtomicBool)>,
    failed: AtomicBool,
}

pub(super) struct Nic {
    pub(super) card: NicCard,
    pub(super) device: Arc<Device>,
    /// Its place in the device's `ports`.
    place: usize,
}

/// Our end of a queue pair, before it is connected.
pub(super) struct End {
    pub(super) endpoint: Endpoint,
    port: u8,
    gid_index: u8,
}

impl Fabric {
    pub(crate) fn open(config: &Config, grants: &Arc<Grants>) -> Result<Arc<Self>> {
        let ports = survey::usable(survey::survey(config)?)?;
        let (mut devices, mut nics) = (Vec::new(), Vec::new());
        for ports in ports.chunk_by(|a, b| Arc::ptr_eq(&a.context, &b.context)) {
            let device = Arc::new(Device::new(ports, config)?);
            for (place, Usable { context, port, gid, .. }) in ports.iter().enumerate() {
                let name = match context.capabilities.ports {
                    1 => context.name.clone(),
                    _ => format!("{}:{port}", context.name),
                };
                tracing::debug!(name, gid = gid.index, address = %gid.gid.address(), "using an RDMA port");
                nics.push(Nic {
                    card: NicCard { name, gid: gid.gid },
                    device: Arc::clone(&device),
                    place,
                });
            }
            devices.push(device);
        }
        if let Err(error) = devices[0].context.protect_from_forks() {
            tracing::warn!(
                %error,
                "this kernel does not keep RDMA memory safe across fork, and another library has registered memory first: set RDMAV_FORK_SAFE=1 if the process forks"
            );
        }
        let pools = Pools::new()?;
        let page = || {
            let mut page = Memory::allocate(grants, PROBE_BYTES.into())?;
            pinning::pin(&devices, config, &mut page).map(|()| page)
        };
        let (probe, sink, staging) = (page()?, page()?, Staging::default());
        Ok(Arc::new(Self {
            config: config.clone(),
            grants: Arc::clone(grants),
            devices,
            nics,
            staging,
            pools,
            probe,
            sink,
        }))
    }

    pub(crate) fn cards(&self) -> Vec<NicCard> {
        self.nics.iter().map(|nic| nic.card.clone()).collect()
    }

    pub(crate) fn devices(&self) -> &[Arc<Device>] {
        &self.devices
    }

    /// Registers the memory with every device. After an error, it keeps that as its reason.
    pub(crate) fn pin(&self, memory: &mut Memory) -> Result<()> {
        pinning::pin(&self.devices, &self.config, memory)
    }

    /// A rail must be found dead before the link is.
    pub(super) fn rail_timeout(&self) -> Duration {
        self.config.rdma_rail_timeout.min(self.config.peer_timeout / 2)
    }

    pub(super) fn probe_page(&self, nic: usize) -> Span {
        first_span(&self.probe.keys().expect("it was pinned at the start").remote, nic)
    }

    /// What our probes send, and where they land.
    pub(super) fn own_pages(&self, nic: usize) -> (Span, Span) {
        let span = |page: &Memory| {
            first_span(&page.keys().expect("it was pinned at the start").local, nic)
        };
        (span(&self.probe), span(&self.sink))
    }

    /// Looks at the port afresh, since addresses and MTUs change while an engine runs.
    pub(super) fn end(&self, nic: usize, pair: &QueuePair, reads: u8, peer: Gid) -> Result<End> {
        let Nic { device, place, .. } = &self.nics[nic];
        if device.has_failed() {
            return Err(Error::new(ErrorKind::Io, "the device has failed"));
        }
        let port = device.ports[*place].0;
        let (state, gids) = survey::look_at(&device.context, port)?;
        let entry = survey::address_for(&state, &gids, &self.config, Some(peer))?;
        let endpoint = Endpoint {
            gid: entry.gid,
            lid: state.lid,
            global: state.ethernet || state.needs_global_route,
            mtu: state.mtu.min(self.config.rdma_mtu as u32),
            message_bytes: state.message_bytes,
            number: pair.number(),
            // Keeps the packets of an earlier queue pair with this number out.
            first_packet: id::random()? as u32 & 0xff_ffff,
            reads,
        };
        Ok(End { endpoint, port, gid_index: entry.index })
    }

    pub(super) fn connect(
        &self,
        pair: &QueuePair,
        ours: &End,
        theirs: &Endpoint,
        serves: bool,
    ) -> Result<()> {
        let (config, near) = (&self.config, &ours.endpoint);
        let global = near.global || theirs.global || near.gid.shared_prefix(theirs.gid) < 64;
        let route = Route {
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
        pair.connect(&route).map_err(|error| {
            failed(
                format_args!("cannot connect {} to {}", near.gid.address(), theirs.gid.address()),
                &error,
            )
        })
    }
}

fn first_span(map: &KeyMap, nic: usize) -> Span {
    let segment = map.segment(0, nic).expect("a page is not empty");
    Span { address: segment.address, key: segment.key }
}

impl Nic {
    pub(super) fn is_up(&self) -> bool {
        self.device.ports[self.place].1.load(Ordering::Relaxed) && !self.device.has_failed()
    }
}

impl Device {
    fn new(ports: &[Usable], config: &Config) -> Result<Self> {
        let (context, numa_node) = (Arc::clone(&ports[0].context), ports[0].numa_node);
        let unprepared = |error| failed(format_args!("cannot prepare {}", context.name), &error);
        Ok(Self {
            queues: Queues::new(&context, config).map_err(unprepared)?,
            failed: AtomicBool::new(false),
            hosts_queue: CompletionQueue::new(&context, HOSTS_QUEUE_DEPTH, None, 0, 0)
                .map_err(unprepared)?,
            ports: ports.iter().map(|usable| (usable.port, AtomicBool::new(true))).collect(),
            numa_node,
            context,
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.context.name
    }

    /// One for each poller.
    pub(crate) fn stations(&self) -> &[Arc<Station>] {
        self.queues.stations()
    }

    pub(crate) fn watch_events(&self) -> io::Result<Readiness> {
        self.context.watch_events()
    }

    /// Takes one of the device's events, without waiting. Links see the outcome at their next look.
    pub(crate) fn take_event(&self) -> io::Result<()> {
        match self.context.next_event()? {
            Event::DeviceFailed => return Err(io::Error::other("it reported a fatal error")),
            Event::QueueFailed => self.queues.retire(),
            Event::Other(kind) => tracing::debug!(kind, "RDMA event"),
            Event::PortChanged => {
                for (port, up) in &self.ports {
                    let active = self.context.port(*port).is_ok_and(|state| state.active);
                    if up.swap(active, Ordering::Relaxed) != active {
                        let state = if active { "up again" } else { "down" };
                        tracing::warn!("port {port} of {} is {state}", self.name());
                    }
                }
            }
        }
        Ok(())
    }

    pub(crate) fn give_up(&self, error: &io::Error) {
        tracing::error!(%error, "RDMA device {} has failed, and is used no more", self.name());
        self.failed.store(true, Ordering::Relaxed);
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }
}
