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
    /// The families of those routes.
    pub(crate) routed: Vec<AddressFamily>,
}

impl Interface {
    /// Every interface, by name.
    pub fn list() -> Result<Vec<Self>> {
        // Unlike /sys, this table is always that of our own network namespace.
        let name = |row: Vec<String>| Some(row.first()?.split_once(':')?.0.to_owned());
        let names = rows("dev").into_iter().filter_map(name);
        let mut all: BTreeMap<_, _> = names.map(|name| (name, Self::default())).collect();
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
            let routes = routed.iter().filter(|(through, _)| *through == name);
            let routed: Vec<_> = routes.map(|&(_, family)| family).collect();
            Self { mtu, speed, up, default_route: !routed.is_empty(), routed, name, ..interface }
        };
        Ok(all.into_iter().map(complete).collect())
    }

    /// Those that are up and that `config` allows, each with only the addresses that it allows. Both are
    /// in order, best first.
    ///
    /// The order of `TOWLINE_INTERFACES` decides first. Link-local addresses and then loopback come last.
    /// Among the rest, an address comes first if its interface has a default route of its family.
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

/// The words of each line of one of the kernel's network tables.
fn rows(file: &str) -> Vec<Vec<String>> {
    let table =
        std::fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap_or_default();
    table.lines().map(|row| row.split_whitespace().map(String::from).collect()).collect()
}

fn with_default_route() -> Vec<(String, AddressFamily)> {
    let is_zero = |field: &String| field.bytes().all(|digit| digit == b'0');
    let v4 = rows("route")
        .into_iter()
        .filter(|row| row.len() > 7 && is_zero(&row[1]) && is_zero(&row[7]));
    // Skip loopback, where IPv6 always has a default route that rejects every packet.
    let v6 = rows("ipv6_route")
        .into_iter()
        .filter(|row| row.len() > 9 && is_zero(&row[1]) && row[9] != "lo");
    let v4 = v4.map(|row| (row[0].clone(), AddressFamily::Ipv4));
    v4.chain(v6.map(|row| (row[9].clone(), AddressFamily::Ipv6))).collect()
}

fn family_of(address: IpAddr) -> AddressFamily {
    if address.to_canonical().is_ipv4() { AddressFamily::Ipv4 } else { AddressFamily::Ipv6 }
}

/// The position of the address's family in `TOWLINE_ADDRESS_FAMILIES`, or `None` if it is not allowed.
pub(crate) fn family_rank(config: &Config, address: IpAddr) -> Option<usize> {
    config.address_families.iter().position(|&allowed| allowed == family_of(address))
}

/// How likely peers are to reach an address. Less is better, and the fields decide in their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct AddressRank {
    /// The position of its item in `TOWLINE_INTERFACES`.
    item: usize,
    is_loopback: bool,
    is_link_local: bool,
    /// An order of families that the user has set outweighs the routes. The default order does not.
    asked_family: Option<usize>,
    lacks_route: bool,
    family: usize,
    speed: Reverse<Option<u32>>,
}

/// `None` if the settings leave the address out.
fn rank(config: &Config, interface: &Interface, address: IpAddr) -> Option<AddressRank> {
    let rules = config.interfaces.iter().filter_map(|item| InterfaceRule::parse(item));
    let (excluded, included): (Vec<_>, Vec<_>) = rules.partition(|rule| rule.excludes);
    let matches = |rule: &InterfaceRule| rule.matches(&interface.name, address);
    let item = included.iter().position(matches).or(included.is_empty().then_some(0));
    let family = family_rank(config, address)?;
    Some(AddressRank {
        item: item.filter(|_| !excluded.iter().any(matches))?,
        is_loopback: address.is_loopback(),
        is_link_local: matches!(address, IpAddr::V4(address) if address.is_link_local()),
        asked_family: (config.address_families != AddressFamily::ALL).then_some(family),
        lacks_route: !interface.routed.contains(&family_of(address)),
        family,
        speed: Reverse(interface.speed),
    })
}

pub(crate) fn choose(mut all: Vec<Interface>, config: &Config) -> Vec<Interface> {
    for interface in &mut all {
        let mut addresses = std::mem::take(&mut interface.addresses);
        addresses.retain(|&(address, _)| rank(config, interface, address).is_some());
        addresses.sort_by_key(|&(address, _)| rank(config, interface, address));
        interface.addresses = addresses;
    }
    all.retain(|interface| interface.up && !interface.addresses.is_empty());
    all.sort_by_key(|interface| rank(config, interface, interface.addresses[0].0));
    all
}

/// The addresses of the chosen interfaces, best first.
pub(crate) fn best_addresses(all: Vec<Interface>, config: &Config) -> Vec<IpAddr> {
    let chosen = choose(all, config);
    let mut addresses: Vec<_> =
        chosen.iter().flat_map(|one| one.addresses.iter().map(move |it| (one, it.0))).collect();
    addresses.sort_by_key(|&(interface, address)| rank(config, interface, address));
    addresses.into_iter().map(|(_, address)| address).collect()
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
            routed: default_route.then_some(AddressFamily::Ipv4).into_iter().collect(),
        }
    }

    #[test]
    fn scope_and_route_decide_before_interface_and_family() {
        use AddressFamily::*;
        let best = |host: &[(&str, &str, &[AddressFamily])]| {
            let all = host.iter().map(|&(name, networks, routed)| Interface {
                routed: routed.into(),
                ..interface(name, networks, 1000)
            });
            best_addresses(all.collect(), &Config::default())[0].to_string()
        };
        let pod = ("eth0", "fd00::2/64", &[Ipv6][..]);
        assert_eq!(best(&[("a", "169.254.172.2/22", &[Ipv4]), pod]), "fd00::2");
        assert_eq!(best(&[("docker0", "172.17.0.1/16", &[]), pod]), "fd00::2");
        assert_eq!(best(&[("eth0", "10.0.0.1/8 fd00::2/64", &[Ipv6])]), "fd00::2");
        assert_eq!(best(&[("eth0", "169.254.0.1/32 10.0.0.1/8", &[Ipv4])]), "10.0.0.1");
        let on_loopback = ("lo", "127.0.0.1/8 10.0.0.9/32", &[][..]);
        assert_eq!(best(&[("eth0", "169.254.0.2/30", &[Ipv4]), on_loopback]), "10.0.0.9");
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
