//! Chooses the routes over which a link's lanes are spread. It does no I/O.
//!
//! The listener offers its other addresses in the handshake. The dialler pairs each of its own interfaces
//! with at most one of the listener's, on the same subnet.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::limits;
use crate::net::{Interface, interface};

/// Another address of the listener, at the same port.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AltAddress {
    /// An IPv6 address, or an IPv4 address mapped to one.
    address: u128,
    /// A number that is the same for all addresses of one interface.
    pub(crate) interface: u8,
}

impl AltAddress {
    pub(crate) fn new(address: IpAddr, interface: u8) -> Self {
        let address = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        Self { address: address.to_bits(), interface }
    }

    pub(crate) fn address(&self) -> IpAddr {
        Ipv6Addr::from_bits(self.address).to_canonical()
    }
}

/// One way to the peer's listener.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TcpRoute {
    pub(crate) to: SocketAddr,
    /// The interface and address to dial from, or `None` to leave that to the routing table.
    pub(crate) from: Option<(String, IpAddr)>,
}

/// The addresses that a listener on `bound` offers to a peer that reached it at `reached`.
pub(crate) fn alt_addresses(
    all: Vec<Interface>,
    config: &Config,
    bound: IpAddr,
    reached: IpAddr,
) -> Vec<AltAddress> {
    let usable = worth_using(all, config, reached);
    let offered = usable.iter().enumerate().flat_map(|(index, interface)| {
        interface.addresses.iter().map(move |&(address, _)| AltAddress::new(address, index as u8))
    });
    offered
        .filter(|address| bound.is_ipv6() || address.address().is_ipv4())
        .take(limits::ALT_ADDRESSES)
        .collect()
}

/// The interfaces to spread lanes over. One that is slower than the control stream's would hold up the
/// end of every transfer, so it is used only if the settings name interfaces.
fn worth_using(all: Vec<Interface>, config: &Config, control: IpAddr) -> Vec<Interface> {
    let least =
        all.iter().find(|interface| interface.has(control)).and_then(|interface| interface.speed);
    let asked_for = config.interfaces.iter().any(|item| !item.starts_with('^'));
    let mut chosen = interface::choose(all, config);
    chosen.retain(|interface| !interface.is_loopback() && (asked_for || interface.speed >= least));
    chosen
}

/// The routes for long transfers, given the control stream's two ends. There is always at least one.
pub(crate) fn routes(
    all: Vec<Interface>,
    config: &Config,
    (from, to): (IpAddr, SocketAddr),
    offered: &[AltAddress],
) -> Vec<TcpRoute> {
    // Skip addresses that we have too. Hosts often have the same bridge address, and dialling that would
    // reach ourselves.
    let mut offered: Vec<&AltAddress> = offered
        .iter()
        .filter(|address| !all.iter().any(|own| own.has(address.address())))
        .collect();
    let mut ours = worth_using(all, config, from);
    let mut routes = Vec::new();
    if let Some(at) = ours.iter().position(|interface| interface.has(from)) {
        // Find the listener's interface that the control stream uses. Behind a proxy or NAT there is
        // none, since the listener does not know the address that we dialled.
        let taken = offered
            .iter()
            .find(|address| address.address() == to.ip())
            .map(|address| address.interface);
        if taken.is_some()
            || !offered
                .iter()
                .any(|address| ours[at].networks().any(|net| net.contains(&address.address())))
        {
            ours.remove(at);
        }
        if taken.is_some() {
            offered.retain(|address| Some(address.interface) != taken);
            routes.push(TcpRoute { to, from: None });
        }
    }
    for interface in &ours {
        let near = |net: ipnet::IpNet| {
            offered
                .iter()
                .find(|address| net.contains(&address.address()))
                .map(|&address| (net.addr(), address))
        };
        if let Some((own, address)) = interface.networks().find_map(near) {
            offered.retain(|other| other.interface != address.interface);
            routes.push(TcpRoute {
                to: SocketAddr::new(address.address(), to.port()),
                from: Some((interface.name.clone(), own)),
            });
        }
    }
    if routes.is_empty() {
        routes.push(TcpRoute { to, from: None });
    }
    routes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::interface::tests::interface;

    fn host(number: u8) -> Vec<Interface> {
        vec![
            interface("docker0", "172.17.0.1/16", 100_000),
            interface("eth0", &format!("10.0.0.{number}/24"), 100_000),
            interface("eth1", &format!("10.0.1.{number}/24"), 1000),
            interface("eth2", &format!("10.0.2.{number}/24"), 100_000),
            interface("eth3", &format!("10.0.3.{number}/24 fd00::{number}/64"), 100_000),
        ]
    }

    fn ways(subnet: u8, near: &str, far: &str) -> String {
        let config = |list: &str| Config {
            interfaces: list.split_whitespace().map(String::from).collect(),
            ..Config::default()
        };
        let [from, to] = [1, 2].map(|host| IpAddr::from([10, 0, subnet, host]));
        let offered = alt_addresses(host(2), &config(far), "::".parse().unwrap(), to);
        let found = routes(host(1), &config(near), (from, SocketAddr::new(to, 7)), &offered);
        found.iter().map(|route| route.to.ip().to_string()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn shared_bridges_and_down_or_slower_interfaces_stay_out() {
        assert_eq!(ways(0, "", ""), "10.0.0.2 10.0.3.2");
        assert_eq!(ways(1, "", ""), "10.0.1.2 10.0.0.2 10.0.3.2");
    }

    #[test]
    fn either_ends_choice_holds() {
        assert_eq!(ways(1, "^eth1", ""), "10.0.0.2 10.0.3.2");
        assert_eq!(ways(1, "", "eth3"), "10.0.3.2");
        assert_eq!(ways(0, "eth0 eth1", "eth0 eth1"), "10.0.0.2 10.0.1.2");
        assert_eq!(ways(0, "eth3", "eth1"), "10.0.0.2");
    }
}
