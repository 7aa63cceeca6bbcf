//! Decides which addresses and tags may connect, and counts their live links against each rule's limit.
//!
//! All of an engine's listeners share one `AllowList`, and any thread may replace its rules.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use slab::Slab;

use crate::config::Allow;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;

/// An engine's list, and the incoming links that count against it.
#[derive(Default)]
pub(crate) struct AllowList(Mutex<Rules>);

#[derive(Default)]
struct Rules {
    rules: Option<Vec<Allow>>,
    admitted: Slab<(IpAddr, String)>,
}

/// One admitted link. It counts against the rules that match it, until it is dropped.
pub(crate) struct AllowPermit(Arc<AllowList>, usize);

fn not_listed(what: impl fmt::Display) -> Error {
    Error::unauthorized(format_args!("{what} is not on the allow-list (TOWLINE_ALLOW)"))
}

impl Rules {
    /// The first rule that matches, which is the one that decides. `None` if no list is set.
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
            return Err(Error::over_limit(message));
        }
        self.0.lock().rules = rules;
        Ok(())
    }

    pub(crate) fn is_set(&self) -> bool {
        self.0.lock().rules.is_some()
    }

    /// Checks the address alone, which can be done before the peer has sent anything.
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

    /// Checks the address and the tag, but not the rule's limit on connections.
    pub(crate) fn check(&self, address: IpAddr, tag: &str) -> Result<()> {
        self.0.lock().rule_for(address, tag).map(drop)
    }

    pub(crate) fn admit(self: &Arc<Self>, address: IpAddr, tag: &str) -> Result<AllowPermit> {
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
        Ok(AllowPermit(Arc::clone(self), state.admitted.insert((address, tag.into()))))
    }
}

impl Drop for AllowPermit {
    fn drop(&mut self) {
        self.0.0.lock().admitted.remove(self.1);
    }
}
