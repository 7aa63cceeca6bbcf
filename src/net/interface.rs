//! The host's network interfaces, and which of them an engine uses.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use if_addrs::IfAddr;
use ipnet::IpNet;

use crate::config::{AddressFamily, Config, InterfaceRule};
use crate::error::{Error, Result};

/// A network interface.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// Its addresses, each with the length of its prefix. Link-local IPv6 addresses are left out.
    pub addresses: Vec<(IpAddr, u8)>,
    /// Whether it can carry packets now.
    pub up: bool,
    /// In bytes, where the kernel tells.
    pub mtu: Option<u32>,
    /// In megabits a second, where the driver tells.
    pub speed: Option<u32>,
    /// Whether a default route goes through it.
    pub default_route: bool,
}

impl Interface {
    /// Every interface, by name.
    pub fn list() -> Result<Vec<Self>> {
        let mut all = BTreeMap::<String, Self>::new();
        for entry in std::fs::read_dir("/sys/class/net").into_iter().flatten().flatten() {
            if entry.path().is_dir() {
                all.insert(entry.file_name().to_string_lossy().into(), Self::default());
            }
        }
        for found in if_addrs::get_if_addrs()
            .map_err(|error| Error::io("cannot list the interfaces", &error))?
        {
            let len = match &found.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            };
            // An address may have a label such as `eth0:1`.
            let interface =
                all.entry(found.name.split(':').next().unwrap_or_default().into()).or_default();
            interface.addresses.push((found.ip(), len));
            interface.up = found.is_oper_up();
        }
        let routed = with_default_route();
        let complete = |(name, interface): (String, Self)| {
            let read = |file| {
                std::fs::read_to_string(format!("/sys/class/net/{name}/{file}"))
                    .ok()?
                    .trim()
                    .parse()
                    .ok()
            };
            let (mtu, speed, up) =
                (read("mtu"), read("speed"), interface.up || read("carrier") == Some(1));
            Self { mtu, speed, up, default_route: routed.contains(&name), name, ..interface }
        };
        Ok(all.into_iter().map(complete).collect())
    }

    /// Those that are up and that `config` allows, best first, each with only the addresses that it
    /// allows, in its order of families.
    ///
    /// The order is that of `TOWLINE_INTERFACES`, then the default route, then speed. Loopback is last.
    pub fn chosen(config: &Config) -> Result<Vec<Self>> {
        config.validate()?;
        Ok(choose(Self::list()?, config))
    }

    pub(crate) fn networks(&self) -> impl Iterator<Item = IpNet> {
        self.addresses.iter().filter_map(|&(address, len)| IpNet::new(address, len).ok())
    }

    pub(crate) fn has(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|&(own, _)| own == address)
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.addresses.iter().any(|(address, _)| address.is_loopback())
    }
}

fn with_default_route() -> Vec<String> {
    let rows = |file: &str| {
        let table =
            std::fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap_or_default();
        table
            .lines()
            .map(|row| row.split_whitespace().map(String::from).collect())
            .collect::<Vec<Vec<String>>>()
    };
    let is_zero = |field: &String| field.bytes().all(|digit| digit == b'0');
    let v4 = rows("route")
        .into_iter()
        .filter(|row| row.len() > 7 && is_zero(&row[1]) && is_zero(&row[7]));
    // Skip loopback, where IPv6 always has a default route that rejects every packet.
    let v6 = rows("ipv6_route")
        .into_iter()
        .filter(|row| row.len() > 9 && is_zero(&row[1]) && row[9] != "lo");
    v4.map(|row| row[0].clone()).chain(v6.map(|row| row[9].clone())).collect()
}

/// The position of the address's family in `TOWLINE_ADDRESS_FAMILIES`, or `None` if it is not allowed.
pub(crate) fn family_rank(config: &Config, address: IpAddr) -> Option<usize> {
    let family =
        if address.to_canonical().is_ipv4() { AddressFamily::Ipv4 } else { AddressFamily::Ipv6 };
    config.address_families.iter().position(|&allowed| allowed == family)
}

pub(crate) fn choose(mut all: Vec<Interface>, config: &Config) -> Vec<Interface> {
    let rules = config.interfaces.iter().filter_map(|item| InterfaceRule::parse(item));
    let (excluded, included): (Vec<_>, Vec<_>) = rules.partition(|rule| rule.excludes);
    let rank = |name: &str, address| {
        let place = included
            .iter()
            .position(|rule| rule.matches(name, address))
            .or(included.is_empty().then_some(0));
        place.filter(|_| !excluded.iter().any(|rule| rule.matches(name, address)))
    };
    for Interface { name, addresses, .. } in &mut all {
        addresses.retain(|&(address, _)| {
            rank(name, address).and(family_rank(config, address)).is_some()
        });
        addresses.sort_by_key(|&(address, _)| family_rank(config, address));
    }
    all.retain(|interface| interface.up && !interface.addresses.is_empty());
    all.sort_by_key(|interface| {
        let first = interface.addresses[0].0;
        let preferred =
            (rank(&interface.name, first), interface.is_loopback(), family_rank(config, first));
        (preferred, !interface.default_route, Reverse(interface.speed))
    });
    all
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn interface(name: &str, networks: &str, speed: u32) -> Interface {
        let addresses = networks
            .split(' ')
            .map(|text| text.parse::<IpNet>().unwrap())
            .map(|net| (net.addr(), net.prefix_len()));
        let (up, default_route) = (name != "eth2", name == "eth1");
        Interface {
            name: name.into(),
            addresses: addresses.collect(),
            up,
            mtu: None,
            speed: Some(speed),
            default_route,
        }
    }

    #[test]
    fn names_prefixes_exclusions_and_families_choose() {
        let chosen = |list: &str, families: &[AddressFamily]| {
            let all = vec![
                interface("docker0", "172.17.0.1/16", 10_000),
                interface("eth1", "10.0.1.1/24", 1000),
                interface("eth10", "10.0.10.1/24 fd00::1/64", 100_000),
                interface("eth2", "10.0.2.1/24", 100_000),
                interface("lo", "127.0.0.1/8", 1_000_000),
            ];
            let interfaces = list.split_whitespace().map(String::from).collect();
            let config =
                Config { interfaces, address_families: families.into(), ..Config::default() };
            let shown = choose(all, &config)
                .into_iter()
                .map(|one| format!("{} {}", one.name, one.addresses[0].0));
            shown.collect::<Vec<_>>().join(", ")
        };
        use AddressFamily::*;
        assert_eq!(
            chosen("", &[Ipv4]),
            "eth1 10.0.1.1, eth10 10.0.10.1, docker0 172.17.0.1, lo 127.0.0.1"
        );
        assert_eq!(chosen("ETH", &[Ipv6, Ipv4]), "eth10 fd00::1, eth1 10.0.1.1");
        assert_eq!(chosen("lo =eth1", &[Ipv4]), "lo 127.0.0.1, eth1 10.0.1.1");
        assert_eq!(chosen("^docker ^lo ^10.0.1.0/24", &[Ipv4]), "eth10 10.0.10.1");
        assert_eq!(chosen("", &[Ipv6]), "eth10 fd00::1");
    }
}
