//! Chooses which of a port's addresses (GIDs) to use. It does no I/O.

use std::net::IpAddr;

use crate::transport::rdma::messages::{Gid, GidKind};

#[derive(Clone, Copy)]
pub(crate) struct GidEntry {
    pub(crate) index: u8,
    pub(crate) gid: Gid,
    /// The index of its network interface, in that interface's own namespace. 0 if it is unknown.
    pub(super) interface: u32,
}

impl GidEntry {
    /// `None` for an unused entry, which is all zeros or the bare link-local prefix.
    pub(super) fn new(index: u8, bytes: [u8; 16], kind: GidKind) -> Option<Self> {
        let value = u128::from_be_bytes(bytes);
        let unused = value == 0 || value == 0xfe80 << 112;
        (!unused).then_some(Self { index, gid: Gid { value, kind }, interface: 0 })
    }

    /// Whether it is of this network namespace, which has these addresses on the interfaces with these
    /// indices. The kernel lists every namespace's GIDs, and another pod's goes when that pod does.
    pub(super) fn is_ours(
        &self,
        addresses: &[(u32, IpAddr)],
        exists: impl Fn(u32) -> bool,
    ) -> bool {
        match self.interface {
            0 => true,
            // Every interface has such a GID, even without an address.
            interface if self.gid.is_link_local() => exists(interface),
            interface => addresses.contains(&(interface, self.gid.address())),
        }
    }
}

/// The best of `table`, for talking to `peer` if that is known.
pub(crate) fn choose(table: &[GidEntry], peer: Option<Gid>) -> Option<GidEntry> {
    let merit = |&GidEntry { index, gid, .. }: &GidEntry| {
        let ipv4 = gid.address().is_ipv4();
        let (same_kind, same_family, prefix) = peer.map_or((true, true, 0), |peer| {
            (gid.kind == peer.kind, ipv4 == peer.address().is_ipv4(), gid.shared_prefix(peer))
        });
        // This ranking is only for RoCE. On InfiniBand the first entry wins: it is the port's own
        // address, and is usually link-local.
        let ethernet = (
            same_kind,
            same_family,
            gid.kind == GidKind::RoceV2,
            !gid.is_link_local(),
            prefix,
            ipv4,
        );
        (gid.is_ethernet().then_some(ethernet), std::cmp::Reverse(index))
    };
    table.iter().copied().max_by_key(merit)
}

#[cfg(test)]
mod tests {
    use GidKind::*;

    use super::*;

    fn entry(index: u8, text: &str, kind: GidKind) -> Option<GidEntry> {
        let address = match text.parse().unwrap() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        GidEntry::new(index, address.octets(), kind)
    }

    fn chosen(table: &[(u8, &str, GidKind)], peer: Option<(&str, GidKind)>) -> Option<u8> {
        let table: Vec<_> =
            table.iter().filter_map(|&(index, text, kind)| entry(index, text, kind)).collect();
        choose(&table, peer.map(|(text, kind)| entry(0, text, kind).unwrap().gid))
            .map(|entry| entry.index)
    }

    const USUAL: [(u8, &str, GidKind); 4] = [
        (0, "fe80::1", RoceV1),
        (1, "fe80::1", RoceV2),
        (2, "10.0.0.1", RoceV1),
        (3, "10.0.0.1", RoceV2),
    ];

    #[test]
    fn a_routable_v2_gid_is_chosen() {
        assert_eq!(chosen(&USUAL, None), Some(3));
        assert_eq!(chosen(&USUAL[..2], None), Some(1));
        let ipv6_with_gaps = [
            (1, "fe80::1", RoceV2),
            (2, "::", RoceV2),
            (6, "fd00::1", RoceV1),
            (7, "fd00::1", RoceV2),
        ];
        assert_eq!(chosen(&ipv6_with_gaps, None), Some(7));
        assert_eq!(chosen(&[(1, "169.254.0.9", RoceV2), (5, "10.0.0.1", RoceV2)], None), Some(5));
        assert_eq!(chosen(&[(0, "::", RoceV1), (1, "fe80::", RoceV2)], None), None);
    }

    #[test]
    fn the_peer_decides_the_version_the_family_and_the_subnet() {
        let table = [&USUAL[..], &[(5, "fd00::1", RoceV2), (9, "10.7.0.1", RoceV2)]].concat();
        assert_eq!(chosen(&table, Some(("10.0.0.2", RoceV1))), Some(2));
        assert_eq!(chosen(&table, Some(("fd00::2", RoceV2))), Some(5));
        assert_eq!(chosen(&table, Some(("10.7.0.2", RoceV2))), Some(9));
    }

    #[test]
    fn a_pod_has_only_its_own_gids() {
        let ours = [(3, "10.0.0.7".parse().unwrap())];
        // The neighbour's interface has the same index in its namespace as ours has here.
        let table =
            [("fe80::1", 9), ("10.0.0.1", 9), ("10.0.0.6", 3), ("fe80::7", 3), ("10.0.0.7", 3)];
        let is_ours = table.map(|(text, interface)| {
            GidEntry { interface, ..entry(0, text, RoceV2).unwrap() }.is_ours(&ours, |it| it == 3)
        });
        assert_eq!(is_ours, [false, false, false, true, true]);
    }

    #[test]
    fn infiniband_uses_the_ports_own_gid() {
        assert_eq!(
            chosen(&[(0, "fe80::5", InfiniBand), (1, "fec0::6", InfiniBand)], None),
            Some(0)
        );
    }
}
