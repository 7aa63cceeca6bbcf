//! The items of the settings that pick network interfaces and RDMA devices. A leading `^` excludes.

use std::net::IpAddr;

use ipnet::IpNet;

use super::allow::parse_network;

/// One item of `TOWLINE_INTERFACES`.
pub(crate) struct InterfaceRule<'a> {
    pub(crate) excludes: bool,
    pattern: InterfacePattern<'a>,
}

enum InterfacePattern<'a> {
    Name(&'a str),
    NamePrefix(&'a str),
    Network(IpNet),
}

impl<'a> InterfaceRule<'a> {
    pub(crate) fn parse(item: &'a str) -> Option<Self> {
        let rest = item.strip_prefix('^').unwrap_or(item);
        let name = rest.strip_prefix('=').unwrap_or(rest);
        let pattern = match parse_network(rest) {
            Some(network) => InterfacePattern::Network(network),
            None if !name.starts_with(char::is_alphabetic) || name.contains(['/', '^']) => {
                return None;
            }
            None if name != rest => InterfacePattern::Name(name),
            None => InterfacePattern::NamePrefix(name.trim_end_matches('*')),
        };
        Some(Self { excludes: rest != item, pattern })
    }

    pub(crate) fn matches(&self, name: &str, address: IpAddr) -> bool {
        match self.pattern {
            InterfacePattern::Name(whole) => name.eq_ignore_ascii_case(whole),
            InterfacePattern::NamePrefix(start) => {
                name.get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start))
            }
            InterfacePattern::Network(network) => network.contains(&address),
        }
    }
}

/// One item of `TOWLINE_RDMA_DEVICES`.
pub(crate) struct DeviceRule<'a> {
    pub(crate) excludes: bool,
    pub(crate) name: &'a str,
    pub(crate) port: Option<u8>,
}

impl<'a> DeviceRule<'a> {
    pub(crate) fn parse(item: &'a str) -> Option<Self> {
        let rest = item.strip_prefix('^').unwrap_or(item);
        let (name, port) = match rest.split_once(':') {
            Some((name, port)) => (name, Some(port.parse().ok()?)),
            None => (rest, None),
        };
        let is_name = name.starts_with(char::is_alphabetic) && !name.contains(['^', '/', ',', ' ']);
        is_name.then_some(Self { excludes: rest != item, name, port })
    }

    /// Whether the rules allow a port. Without `port`, whether they may allow any of the device's ports.
    pub(crate) fn allows(rules: &[Self], device: &str, port: Option<u8>) -> bool {
        let named = || rules.iter().filter(|rule| rule.name.eq_ignore_ascii_case(device));
        let covers = |rule: &DeviceRule| rule.port.is_none() || rule.port == port;
        let included = rules.iter().all(|rule| rule.excludes)
            || named().any(|rule| !rule.excludes && (port.is_none() || covers(rule)));
        included && !named().any(|rule| rule.excludes && covers(rule))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_name_devices_and_ports() {
        let allowed = |list: &str| {
            let rules: Vec<_> = list.split_whitespace().filter_map(DeviceRule::parse).collect();
            [("a", None), ("a", Some(1)), ("a", Some(2)), ("b", None)]
                .map(|(name, port)| u8::from(DeviceRule::allows(&rules, name, port)))
        };
        assert_eq!(allowed(""), [1, 1, 1, 1]);
        assert_eq!(allowed("A"), [1, 1, 1, 0]);
        assert_eq!(allowed("a:2 b"), [1, 0, 1, 1]);
        assert_eq!(allowed("^a"), [0, 0, 0, 1]);
        assert_eq!(allowed("^a:1"), [1, 0, 1, 1]);
    }
}
