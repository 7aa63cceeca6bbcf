//! The RDMA provider for libfabric, which is the only way to the Elastic Fabric Adapter (EFA) of AWS.
//!
//! | The path needs | libfabric gives it by |
//! |---|---|
//! | to know that written bytes are in place | a `FI_DELIVERY_COMPLETE` completion for every request, and then a one-byte READ from each GPU |
//! | to know what has completed | counting each attempt's requests, since EFA keeps no order |
//! | a fence | closing the endpoint, of which each peer has its own |
//!
//! `docs/libfabric.md` has the whole argument. Any thread may use `Libfabric`.

mod ffi;
mod initiator;
mod poller;
pub(crate) mod survey;
mod target;
mod window;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};

use self::ffi::{FabricDomain, FabricEndpoint};
use self::initiator::UnconnectedFabricEndpoint;
use self::poller::{FabricPoller, PollSet};
use self::survey::{FabricNic, survey};
use self::target::FabricTarget;
use super::keys::{RegionKeys, Span};
use super::messages::NicInfo;
use super::provider::{Provider, TargetEndpoint, UnconnectedEndpoint};
use super::registration::{OwnPage, Registrars};
use super::verbs::ffi::VerbsLibrary;
use crate::config::{Config, Transport};
use crate::device::Devices;
use crate::error::{Error, Result};
use crate::memory::{Allocator, Grants, Memory, Pins};
use crate::transport::{Backend, Poller};
use crate::wire::codec;

/// Four EFA devices carry what one large NIC does.
const NICS_PER_POLLER: usize = 4;

struct Libfabric {
    nics: Vec<NicInfo>,
    domains: Vec<Arc<FabricDomain>>,
    registrars: Registrars,
    /// The most requests that one endpoint has running.
    outstanding: usize,
    poll_sets: Vec<Arc<PollSet>>,
    opened: AtomicUsize,
    /// The page that peers write and read to test a rail.
    probe: Arc<OwnPage>,
    /// The page into which our own probes and flushes read. No peer gets its key.
    sink: OwnPage,
}

/// What one end of an endpoint tells the other.
#[derive(Serialize, Deserialize)]
struct FabricAddress {
    #[serde(with = "serde_bytes")]
    name: Vec<u8>,
    probe: Span,
}

pub(crate) fn probe(config: &Config) -> Result<()> {
    survey(config).map(drop)
}

pub(crate) fn open(
    config: &Config,
    grants: &Arc<Grants>,
    _: &Arc<Devices>,
) -> Result<Arc<dyn Backend>> {
    let provider = Libfabric::new(config, &grants.allocator)?;
    super::backend(Transport::Libfabric, Arc::new(provider), config, grants)
}

fn unwatched(error: io::Error) -> Error {
    Error::io("cannot watch libfabric's completions", &error)
}

impl Libfabric {
    fn new(config: &Config, allocator: &Arc<Allocator>) -> Result<Self> {
        let (mut nics, mut domains, mut ports) = (Vec::new(), Vec::new(), Vec::new());
        let found = survey(config)?;
        if found[0].info.is_efa() {
            // Otherwise the provider aborts any process that forks, on an older kernel.
            VerbsLibrary::open(&config.rdma_library).iter().for_each(|it| it.protect_from_forks());
        }
        for FabricNic { name, facts, info } in found {
            tracing::debug!(name, network = facts.network, "using a libfabric device");
            domains.push(FabricDomain::open(info)?);
            nics.push(NicInfo { name, network: facts.network.clone(), gid: None });
            ports.push(facts);
        }
        let devices = domains.iter().map(|domain| Arc::new(Arc::clone(domain)) as _).collect();
        let registrars = Registrars { devices, ports, by_offset: domains[0].info.is_by_offset() };
        let page = || registrars.own_page(allocator, Transport::Libfabric);
        let (probe, sink) = (Arc::new(page()?), page()?);
        let pollers = nics.len().div_ceil(NICS_PER_POLLER) * config.rdma_workers;
        let poll_sets =
            (0..pollers).map(|_| PollSet::new().map_err(unwatched)).collect::<Result<_>>()?;
        let (outstanding, opened) = (config.rdma_outstanding, AtomicUsize::new(0));
        Ok(Self { nics, domains, registrars, outstanding, poll_sets, opened, probe, sink })
    }

    /// Makes an endpoint with room for `depth` requests, and gives its address. It is slow.
    fn endpoint(&self, nic: usize, depth: usize) -> Result<(FabricEndpoint, Vec<u8>)> {
        let endpoint = FabricEndpoint::open(&self.domains[nic], depth)?;
        let address = FabricAddress { name: endpoint.address()?, probe: self.probe.remote(nic)? };
        Ok((endpoint, codec::encode_body(&address)))
    }

    fn next_poll_set(&self) -> &Arc<PollSet> {
        &self.poll_sets[self.opened.fetch_add(1, Ordering::Relaxed) % self.poll_sets.len()]
    }
}

impl Provider for Libfabric {
    fn nics(&self) -> &[NicInfo] {
        &self.nics
    }

    /// libfabric tells of no port's state, so a dead device shows only by its requests.
    fn is_up(&self, _: usize) -> bool {
        true
    }

    fn register(&self, memory: &Memory) -> Result<(RegionKeys, Box<dyn Pins>)> {
        self.registrars.register(memory)
    }

    fn open(self: Arc<Self>, nic: usize, _: &NicInfo) -> Result<Box<dyn UnconnectedEndpoint>> {
        let depth = self.outstanding.min(self.domains[nic].info.limits().0).max(2);
        let (endpoint, address) = self.endpoint(nic, depth)?;
        Ok(Box::new(UnconnectedFabricEndpoint { endpoint, address, nic, provider: self }))
    }

    fn serve(&self, nic: usize, peer: &[u8]) -> Result<(Box<dyn TargetEndpoint>, Vec<u8>)> {
        let peer: FabricAddress = codec::decode_body(peer)?;
        let (mut endpoint, address) = self.endpoint(nic, 0)?;
        endpoint.set_peer(&peer.name)?;
        Ok((Box::new(FabricTarget::start(endpoint, self.next_poll_set(), &self.probe)?), address))
    }

    fn pollers(&self) -> Vec<Box<dyn Poller>> {
        let poller = |(at, set)| Box::new(FabricPoller::new(format!("libfabric {at}"), set)) as _;
        self.poll_sets.iter().enumerate().map(poller).collect()
    }
}
