//! Who may connect.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use ipnet::IpNet;
use rustix_futex_sync::Mutex;
use slab::Slab;

use crate::error::{Error, ErrorKind, Result};
use crate::limits;

/// One rule of an allow-list: an address or prefix, and perhaps a tag and a limit.
///
/// ```
/// let rule: towline::Allow = "10.0.0.0/8 tag=prefill max=16".parse()?;
/// # towline::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allow {
    network: IpNet,
    tag: Option<String>,
    max_connections: Option<usize>,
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

    fn matches(&self, address: IpAddr, tag: &str) -> bool {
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

/// An engine's list, and the incoming links that count against it.
#[derive(Default)]
pub(crate) struct AllowList(Mutex<State>);

#[derive(Default)]
struct State {
    rules: Option<Vec<Allow>>,
    admitted: Slab<(IpAddr, String)>,
}

/// Counts against the rules that match it, until it is dropped.
pub(crate) struct Pass(Arc<AllowList>, usize);

fn not_listed(what: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unauthorized, format!("not authorised: {what} is not on the allow-list"))
}

impl State {
    /// The first rule that matches decides. Without a list there is none.
    fn rule_for(&self, address: IpAddr, tag: &str) -> Result<Option<&Allow>> {
        let Some(rules) = &self.rules else { return Ok(None) };
        let rule = rules.iter().find(|rule| rule.matches(address, tag));
        rule.map(Some).ok_or_else(|| not_listed(format_args!("{address} with the tag {tag:?}")))
    }
}

impl AllowList {
    pub(crate) fn set(&self, rules: Option<Vec<Allow>>) -> Result<()> {
        if rules.as_ref().is_some_and(|rules| rules.len() > limits::ALLOW_RULES) {
            let message = format!("an allow-list has at most {} rules", limits::ALLOW_RULES);
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        self.0.lock().rules = rules;
        Ok(())
    }

    pub(crate) fn is_set(&self) -> bool {
        self.0.lock().rules.is_some()
    }

    /// What can be told before the peer has said anything.
    pub(crate) fn check_address(&self, address: IpAddr) -> Result<()> {
        let listed = |rules: &Vec<Allow>| rules.iter().any(|rule| rule.network.contains(&address));
        self.0
            .lock()
            .rules
            .as_ref()
            .is_none_or(listed)
            .then_some(())
            .ok_or_else(|| not_listed(address))
    }

    /// What can be told without counting connections.
    pub(crate) fn check(&self, address: IpAddr, tag: &str) -> Result<()> {
        self.0.lock().rule_for(address, tag).map(drop)
    }

    pub(crate) fn admit(self: &Arc<Self>, address: IpAddr, tag: &str) -> Result<Pass> {
        let state = &mut *self.0.lock();
        if let Some(rule) = state.rule_for(address, tag)? {
            let live = || {
                state
                    .admitted
                    .iter()
                    .filter(|(_, (address, tag))| rule.matches(*address, tag))
                    .count()
            };
            if let Some(limit) = rule.max_connections.filter(|&limit| live() >= limit) {
                let message = format!("the allow-list's limit of {limit} connections is reached");
                return Err(Error::new(ErrorKind::Refused, message));
            }
        }
        Ok(Pass(Arc::clone(self), state.admitted.insert((address, tag.into()))))
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.0.lock().admitted.remove(self.1);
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
