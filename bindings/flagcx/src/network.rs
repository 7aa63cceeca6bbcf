//! Applies `FLAGCX_SOCKET_IFNAME` and `FLAGCX_IB_HCA`. Each is a list of name prefixes. A leading `^`
//! excludes the names, and a leading `=` makes them whole names.

use std::net::IpAddr;

use towline::{Config, Error, ErrorKind, Interface, RdmaPort, Result, Transport};
use towline_bindings::{invalid, is_set};

use crate::settings::variable;

struct Names {
    typed: String,
    excludes: bool,
    whole: bool,
    items: Vec<String>,
}

impl Names {
    fn from_env(name: &str) -> Option<Self> {
        let typed = variable(name)?;
        let (excludes, rest) = (typed.starts_with('^'), typed.trim_start_matches(['^', ' ']));
        let items = rest.trim_start_matches('=').split([',', ' ']).filter(|item| !item.is_empty());
        let (whole, items) = (rest.starts_with('='), items.map(str::to_ascii_lowercase).collect());
        Some(Self { typed, excludes, whole, items })
    }

    fn allows(&self, port: &RdmaPort) -> bool {
        let device = port.device.to_ascii_lowercase();
        let named = self.items.iter().any(|item| {
            let (name, number) = item.split_once(':').unwrap_or((item, ""));
            let fits = if self.whole { device == name } else { device.starts_with(name) };
            fits && (number.is_empty() || number.parse() == Ok(port.port))
        });
        named != self.excludes
    }
}

/// Applies `FLAGCX_SOCKET_IFNAME`. If that is set, this gives the only address to listen on.
pub(crate) fn choose_interface(config: &mut Config) -> Result<Option<IpAddr>> {
    let Some(names) = Names::from_env("FLAGCX_SOCKET_IFNAME") else { return Ok(None) };
    let marks =
        format!("{}{}", if names.excludes { "^" } else { "" }, if names.whole { "=" } else { "" });
    let mut named = config.clone();
    named.interfaces = names.items.iter().map(|item| format!("{marks}{item}")).collect();
    let best = Interface::chosen(&named)
        .ok()
        .and_then(|chosen| Some(chosen.first()?.addresses.first()?.0));
    let best = best.ok_or_else(|| {
        invalid(format!("FLAGCX_SOCKET_IFNAME is {:?}, but no such interface is up", names.typed))
    })?;
    if !is_set("TOWLINE_INTERFACES") {
        *config = named;
    }
    Ok(Some(best))
}

pub(crate) fn choose_devices(config: &mut Config) -> Result<()> {
    let names = Names::from_env("FLAGCX_IB_HCA").filter(|_| !is_set("TOWLINE_RDMA_DEVICES"));
    let Some(names) = names.filter(|_| config.transports.contains(&Transport::Verbs)) else {
        return Ok(());
    };
    let ports = RdmaPort::list(config).unwrap_or_default();
    let allowed = ports.iter().filter(|port| names.allows(port));
    config.rdma_devices = allowed.map(|port| format!("{}:{}", port.device, port.port)).collect();
    if config.rdma_devices.is_empty() {
        let message = format!("FLAGCX_IB_HCA is {:?}, which leaves no RDMA device", names.typed);
        config.transports.retain(|&transport| transport != Transport::Verbs);
        if config.transports.is_empty() {
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        tracing::warn!("{message}");
    }
    Ok(())
}
