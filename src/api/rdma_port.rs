//! `RdmaPort` and `RdmaGid`, which describe the host's RDMA devices for diagnosis.

use std::net::IpAddr;

use crate::config::Config;
use crate::error::Result;
use crate::transport::rdma::messages::GidKind;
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
    /// given peer it may pick another.
    pub usable: Result<u8>,
    /// The largest packet that the port sends now.
    pub mtu: Option<u32>,
    /// The device's place on the PCI bus.
    pub pci_address: Option<String>,
    /// The NUMA node that it is attached to.
    pub numa_node: Option<u32>,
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
        Ok(survey(config)?.into_iter().map(Self::new).collect())
    }

    fn new(
        SurveyedPort { device, number, numa_node, pci_address, state, gids, usable }: SurveyedPort,
    ) -> Self {
        let gids = gids.into_iter().map(|entry| {
            let (kind, routable) = match entry.gid.kind {
                GidKind::InfiniBand => ("InfiniBand", true),
                GidKind::RoceV1 => ("RoCE v1", false),
                GidKind::RoceV2 => ("RoCE v2", !entry.gid.is_link_local()),
            };
            RdmaGid { index: entry.index, address: entry.gid.address(), kind, routable }
        });
        let (usable, mtu) = (usable.map(|usable| usable.gid.index), state.map(|state| state.mtu));
        Self { device, port: number, usable, mtu, pci_address, numa_node, gids: gids.collect() }
    }
}
