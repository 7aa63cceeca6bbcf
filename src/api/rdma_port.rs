//! `RdmaPort` and `RdmaGid`, which describe the host's RDMA devices for diagnosis.

use std::net::IpAddr;

use crate::config::{Config, Transport};
use crate::error::Result;
use crate::transport::rdma::libfabric;
use crate::transport::rdma::messages::GidKind;
use crate::transport::rdma::topology::{self, PortFacts, sysfs};
use crate::transport::rdma::verbs::survey::{SurveyedPort, survey};

/// A port of an RDMA device, as an engine would find it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaPort {
    /// The device's name.
    pub device: String,
    /// The port's number, from 1. It is 0 for a device that was left out or could not be opened.
    pub port: u8,
    /// The index of the GID that an engine prefers, or why it would not use the port. Towards a
    /// given peer it may pick another. It is 0 for a device of libfabric, which has no GIDs.
    pub usable: Result<u8>,
    /// The largest packet that the port sends now.
    pub mtu: Option<u32>,
    /// The device's place on the PCI bus.
    pub pci_address: Option<String>,
    /// The NUMA node that it is attached to.
    pub numa_node: Option<u32>,
    /// The speed of its link.
    pub gigabits_per_second: Option<u32>,
    /// The PCI addresses of the host's GPUs for which no port in use is better. This process need not see
    /// them all.
    pub near_gpus: Vec<String>,
    /// The port's addresses.
    pub gids: Vec<RdmaGid>,
}

/// An entry of a port's GID table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaGid {
    /// What `TOWLINE_RDMA_GID_INDEX` takes.
    pub index: u8,
    /// The GID, as the IP address that it stands for on RoCE.
    pub address: IpAddr,
    /// `InfiniBand`, `RoCE v1` or `RoCE v2`.
    pub kind: &'static str,
    /// False for RoCE that cannot cross a router: version 1, or a link-local address.
    pub routable: bool,
}

impl RdmaPort {
    /// Every port of every device. The error says why the devices cannot even be listed.
    pub fn list(config: &Config) -> Result<Vec<Self>> {
        config.validate()?;
        let wants_libfabric = config.transports.contains(&Transport::Libfabric);
        let nics = wants_libfabric.then(|| libfabric::survey::survey(config).ok()).flatten();
        let mut ports =
            survey(config).or_else(|error| nics.as_ref().map(|_| Vec::new()).ok_or(error))?;
        // Verbs lists an EFA device too, as one that it cannot use.
        ports.retain(|port| nics.iter().flatten().all(|nic| nic.name != port.device));
        let of_libfabric =
            nics.into_iter().flatten().map(|nic| (Self::new(nic.name, &nic.facts), nic.facts));
        let (mut ports, facts): (Vec<_>, Vec<_>) =
            ports.into_iter().map(Self::of_verbs).chain(of_libfabric).unzip();
        let (mut used, facts): (Vec<_>, Vec<_>) =
            ports.iter_mut().zip(&facts).filter(|(port, _)| port.usable.is_ok()).unzip();
        for gpu in sysfs::gpus() {
            let near = used
                .iter_mut()
                .zip(topology::nearest(&gpu, &facts))
                .filter(|(_, is_near)| *is_near);
            near.for_each(|(port, _)| port.near_gpus.extend(gpu.address().cloned()));
        }
        Ok(ports)
    }

    fn new(device: String, PortFacts { place, gigabits, .. }: &PortFacts) -> Self {
        Self {
            device,
            port: 1,
            usable: Ok(0),
            mtu: None,
            pci_address: place.address().cloned(),
            numa_node: place.node,
            gigabits_per_second: *gigabits,
            near_gpus: Vec::new(),
            gids: Vec::new(),
        }
    }

    fn of_verbs(
        SurveyedPort { device, number, facts, state, gids, usable }: SurveyedPort,
    ) -> (Self, PortFacts) {
        let gids = gids.into_iter().map(|entry| {
            let (kind, routable) = match entry.gid.kind {
                GidKind::InfiniBand => ("InfiniBand", true),
                GidKind::RoceV1 => ("RoCE v1", false),
                GidKind::RoceV2 => ("RoCE v2", !entry.gid.is_link_local()),
            };
            RdmaGid { index: entry.index, address: entry.gid.address(), kind, routable }
        });
        let (usable, mtu) = (usable.map(|usable| usable.gid.index), state.map(|state| state.mtu));
        (
            Self { port: number, usable, mtu, gids: gids.collect(), ..Self::new(device, &facts) },
            facts,
        )
    }
}
