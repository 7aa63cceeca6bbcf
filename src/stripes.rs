//! Which addresses a link's lanes use. It does no I/O.

use std::net::{IpAddr, SocketAddr};

use crate::config::Config;
use crate::interface::{self, Interface};
use crate::limits;
use crate::wire::handshake::Doorway;

/// One way to the peer's listener.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stripe {
    pub(crate) to: SocketAddr,
    /// Our interface and its address, unless routing decides.
    pub(crate) from: Option<(String, IpAddr)>,
}

/// What a listener on `bound` offers, to a peer that reached it at `reached`.
pub(crate) fn doorways(
    all: Vec<Interface>,
    config: &Config,
    bound: IpAddr,
    reached: IpAddr,
) -> Vec<Doorway> {
    let usable = worth_using(all, config, reached);
    let doors = usable.iter().enumerate().flat_map(|(index, interface)| {
        interface.addresses.iter().map(move |&(address, _)| Doorway::new(address, index as u8))
    });
    doors
        .filter(|door| bound.is_ipv6() || door.address().is_ipv4())
        .take(limits::DOORWAYS)
        .collect()
}

/// A slow NIC would hold up the end of every transfer, so one is used only if it was asked for.
fn worth_using(all: Vec<Interface>, config: &Config, control: IpAddr) -> Vec<Interface> {
    let least =
        all.iter().find(|interface| interface.has(control)).and_then(|interface| interface.speed);
    let asked_for = config.interfaces.iter().any(|item| !item.starts_with('^'));
    let mut chosen = interface::choose(all, config);
    chosen.retain(|interface| !interface.is_loopback() && (asked_for || interface.speed >= least));
    chosen
}

/// The ways for long transfers, given the control stream's two ends. Never none.
pub(crate) fn stripes(
    all: Vec<Interface>,
    config: &Config,
    (from, to): (IpAddr, SocketAddr),
    doors: &[Doorway],
) -> Vec<Stripe> {
    // Hosts often have the same bridge address, and dialling that would reach ourselves.
    let mut doors: Vec<&Doorway> =
        doors.iter().filter(|door| !all.iter().any(|own| own.has(door.address()))).collect();
    let mut ours = worth_using(all, config, from);
    let mut stripes = Vec::new();
    if let Some(at) = ours.iter().position(|interface| interface.has(from)) {
        // Behind a proxy or NAT the peer does not know the address that we dialled.
        let taken = doors.iter().find(|door| door.address() == to.ip()).map(|door| door.interface);
        if taken.is_some()
            || !doors
                .iter()
                .any(|door| ours[at].networks().any(|net| net.contains(&door.address())))
        {
            ours.remove(at);
        }
        if taken.is_some() {
            doors.retain(|door| Some(door.interface) != taken);
            stripes.push(Stripe { to, from: None });
        }
    }
    for interface in &ours {
        let near = |net: ipnet::IpNet| {
            doors.iter().find(|door| net.contains(&door.address())).map(|&door| (net.addr(), door))
        };
        if let Some((own, door)) = interface.networks().find_map(near) {
            doors.retain(|other| other.interface != door.interface);
            stripes.push(Stripe {
                to: SocketAddr::new(door.address(), to.port()),
                from: Some((interface.name.clone(), own)),
            });
        }
    }
    if stripes.is_empty() {
        stripes.push(Stripe { to, from: None });
    }
    stripes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::interface::tests::interface;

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
        let doors = doorways(host(2), &config(far), "::".parse().unwrap(), to);
        let found = stripes(host(1), &config(near), (from, SocketAddr::new(to, 7)), &doors);
        found.iter().map(|stripe| stripe.to.ip().to_string()).collect::<Vec<_>>().join(" ")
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
