//! The rules of an allow-list, as people type them. `net::allow_list` applies them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use crate::error::{Error, Result};

/// One rule of an allow-list: an address or prefix, and perhaps a tag and a limit.
///
/// ```
/// let rule: towline::Allow = "10.0.0.0/8 tag=prefill max=16".parse()?;
/// # towline::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allow {
    pub(crate) network: IpNet,
    tag: Option<String>,
    pub(crate) max_connections: Option<usize>,
}

impl Allow {
    /// Lets in only peers that give exactly this tag.
    #[must_use]
    pub fn tag(self, tag: impl Into<String>) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    /// Lets a peer in only while fewer than this many live connections match the rule.
    #[must_use]
    pub fn max_connections(self, limit: usize) -> Self {
        Self { max_connections: Some(limit), ..self }
    }

    pub(crate) fn matches(&self, address: IpAddr, tag: &str) -> bool {
        self.network.contains(&address) && self.tag.as_ref().is_none_or(|wanted| wanted == tag)
    }
}

impl From<IpAddr> for Allow {
    fn from(address: IpAddr) -> Self {
        Self { network: address.to_canonical().into(), tag: None, max_connections: None }
    }
}

pub(crate) fn parse_network(text: &str) -> Option<IpNet> {
    let (address, len) =
        text.split_once('/').map_or((text, None), |(address, len)| (address, Some(len)));
    let typed: IpAddr = address.trim_start_matches('[').trim_end_matches(']').parse().ok()?;
    let address = typed.to_canonical();
    let Some(len) = len else { return Some(address.into()) };
    let len = len.parse::<u8>().ok()?.checked_sub(if address == typed { 0 } else { 96 })?;
    IpNet::new(address, len).ok()
}

impl FromStr for Allow {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = || {
            Error::invalid(format!(
                "{text:?} is not a rule such as \"10.0.0.0/8 tag=prefill max=16\""
            ))
        };
        let mut words = text.split_whitespace();
        let network = words.next().and_then(parse_network).ok_or_else(bad)?;
        words.try_fold(Self { network, tag: None, max_connections: None }, |rule, word| {
            let (name, value) = word.split_once('=').ok_or_else(bad)?;
            match name.to_ascii_lowercase().as_str() {
                "tag" => Ok(rule.tag(value)),
                "max" => Ok(rule.max_connections(value.parse().map_err(|_| bad())?)),
                _ => Err(bad()),
            }
        })
    }
}

impl fmt::Display for Allow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.network)?;
        self.tag.iter().try_for_each(|tag| write!(f, " tag={tag}"))?;
        self.max_connections.iter().try_for_each(|limit| write!(f, " max={limit}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_read_as_people_type_them() {
        for (typed, printed) in [
            (" 10.1.2.3 ", "10.1.2.3/32"),
            ("[FD00::]/8  MAX=3 Tag=Decode", "fd00::/8 tag=Decode max=3"),
            ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
        ] {
            assert_eq!(typed.parse::<Allow>().unwrap().to_string(), printed);
        }
        for bad in
            ["", "host", "10.0.0.0/33", "10.0.0.1 max=-1", "10.0.0.1 10.0.0.2", "::ffff:1.2.3.4/8"]
        {
            assert!(bad.parse::<Allow>().is_err(), "{bad}");
        }
    }
}
