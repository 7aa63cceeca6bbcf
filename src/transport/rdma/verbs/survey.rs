//! Finds the host's RDMA ports, and says for each whether an engine can use it, or why not.

use std::path::Path;
use std::sync::Arc;

use super::ffi::{DeviceContext, ListedDevice, PortState, VerbsLibrary, failed};
use super::gid::{self, GidEntry};
use crate::config::{Config, DeviceRule};
use crate::error::{Error, Result};
use crate::limits;
use crate::transport::rdma::messages::Gid;

pub(crate) struct SurveyedPort {
    pub(crate) device: String,
    /// The port's number, or 0 for a device that was not opened.
    pub(crate) number: u8,
    pub(crate) numa_node: Option<u32>,
    pub(crate) pci_address: Option<String>,
    pub(crate) state: Option<PortState>,
    pub(crate) gids: Vec<GidEntry>,
    pub(crate) usable: Result<UsablePort>,
}

pub(crate) struct UsablePort {
    pub(super) context: Arc<DeviceContext>,
    pub(super) port: u8,
    pub(super) numa_node: Option<u32>,
    pub(crate) gid: GidEntry,
}

pub(crate) fn survey(config: &Config) -> Result<Vec<SurveyedPort>> {
    let library = VerbsLibrary::open(&config.rdma_library).map_err(|reason| {
        Error::unsupported(format!("libibverbs (from rdma-core) cannot be loaded: {reason}"))
    })?;
    let mut devices = library.devices().map_err(|error| match error.raw_os_error() {
        Some(libc::ENOSYS) => Error::unsupported("the kernel has no RDMA support loaded"),
        _ => Error::unsupported(format!("cannot list the RDMA devices: {error}")),
    })?;
    devices.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));

    let rules: Vec<_> =
        config.rdma_devices.iter().filter_map(|item| DeviceRule::parse(item)).collect();
    let exists = |rule: &DeviceRule| {
        devices.iter().any(|device| rule.name.eq_ignore_ascii_case(&device.name))
    };
    if let Some(unknown) = rules.iter().find(|rule| !rule.excludes && !exists(rule)) {
        let names: Vec<&str> = devices.iter().map(|device| device.name.as_str()).collect();
        return Err(Error::invalid(format!(
            "TOWLINE_RDMA_DEVICES names {:?}, but the RDMA devices here are {names:?}",
            unknown.name
        )));
    }
    let mut ports: Vec<SurveyedPort> =
        devices.iter().flat_map(|device| ports_of(device, &rules, config)).collect();
    for port in ports.iter_mut().filter(|port| port.usable.is_ok()).skip(limits::NICS) {
        port.usable =
            Err(Error::unsupported(format!("an engine uses at most {} ports", limits::NICS)));
    }
    Ok(ports)
}

/// The ports to use, or why there is none.
pub(super) fn usable(ports: Vec<SurveyedPort>) -> Result<Vec<UsablePort>> {
    let (mut usable, mut reasons) = (Vec::new(), Vec::new());
    for port in ports {
        match port.usable {
            Ok(opened) => usable.push(opened),
            Err(reason) => reasons.push(format!("{}: {reason}", port.device)),
        }
    }
    match (usable.is_empty(), reasons.is_empty()) {
        (false, _) => Ok(usable),
        (true, true) => Err(Error::unsupported("libibverbs finds no RDMA device")),
        (true, false) => {
            Err(Error::unsupported(format!("no RDMA port can be used ({})", reasons.join("; "))))
        }
    }
}

/// Whether the rules allow a port. Without `port`, whether they may allow any of the device's ports.
fn allows(rules: &[DeviceRule], device: &str, port: Option<u8>) -> bool {
    let named = || rules.iter().filter(|rule| rule.name.eq_ignore_ascii_case(device));
    let covers = |rule: &DeviceRule| rule.port.is_none() || rule.port == port;
    let included = rules.iter().all(|rule| rule.excludes)
        || named().any(|rule| !rule.excludes && (port.is_none() || covers(rule)));
    included && !named().any(|rule| rule.excludes && covers(rule))
}

fn ports_of(device: &ListedDevice, rules: &[DeviceRule], config: &Config) -> Vec<SurveyedPort> {
    let pci = device.sysfs.join("device");
    let numa_node = std::fs::read_to_string(pci.join("numa_node"))
        .ok()
        .and_then(|text| text.trim().parse().ok());
    let port = |number, state, gids, usable| SurveyedPort {
        device: device.name.clone(),
        number,
        numa_node,
        pci_address: pci_address(&pci),
        state,
        gids,
        usable,
    };
    let left_out = || Error::unsupported("TOWLINE_RDMA_DEVICES leaves it out");
    let opened = if !allows(rules, &device.name, None) {
        Err(left_out())
    } else if !device.is_infiniband_or_roce {
        Err(Error::unsupported("it is neither InfiniBand nor RoCE"))
    } else {
        DeviceContext::open(device).map_err(|error| failed("cannot open it", &error))
    };
    let context = match opened {
        Ok(context) => context,
        Err(reason) => return vec![port(0, None, Vec::new(), Err(reason))],
    };
    let examine = |number| match query_port(&context, number) {
        Err(reason) => port(number, None, Vec::new(), Err(reason)),
        Ok((state, gids)) => {
            let gid = if !allows(rules, &device.name, Some(number)) {
                Err(left_out())
            } else if config.rdma_port.is_some_and(|wanted| wanted != number) {
                Err(Error::unsupported("TOWLINE_RDMA_PORT leaves it out"))
            } else {
                address_for(&state, &gids, config, None)
            };
            port(
                number,
                Some(state),
                gids,
                gid.map(|gid| UsablePort {
                    context: Arc::clone(&context),
                    port: number,
                    numa_node,
                    gid,
                }),
            )
        }
    };
    (1..=context.limits.ports).map(examine).collect()
}

fn pci_address(link: &Path) -> Option<String> {
    let name = std::fs::read_link(link).ok()?.file_name()?.to_str()?.to_owned();
    name.contains(':').then_some(name)
}

pub(super) fn query_port(context: &DeviceContext, port: u8) -> Result<(PortState, Vec<GidEntry>)> {
    let state = context.port(port).map_err(|error| failed("cannot query the port", &error))?;
    let gids =
        context.gids(port, &state).map_err(|error| failed("cannot read the GID table", &error))?;
    Ok((state, gids))
}

pub(super) fn address_for(
    state: &PortState,
    gids: &[GidEntry],
    config: &Config,
    peer: Option<Gid>,
) -> Result<GidEntry> {
    if !state.active {
        let cause = if state.ethernet { "" } else { ", or has no subnet manager" };
        return Err(Error::unsupported(format!("the port is down{cause}")));
    }
    match config.rdma_gid_index {
        Some(index) => (gids.iter().copied().find(|entry| entry.index == index)).ok_or_else(|| {
            Error::unsupported(format!("it has no GID at index {index} (TOWLINE_RDMA_GID_INDEX)"))
        }),
        None => gid::choose(gids, peer)
            .ok_or_else(|| Error::unsupported("it has no GID: give its interface an address")),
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
                .map(|(name, port)| u8::from(allows(&rules, name, port)))
        };
        assert_eq!(allowed(""), [1, 1, 1, 1]);
        assert_eq!(allowed("A"), [1, 1, 1, 0]);
        assert_eq!(allowed("a:2 b"), [1, 0, 1, 1]);
        assert_eq!(allowed("^a"), [0, 0, 0, 1]);
        assert_eq!(allowed("^a:1"), [1, 0, 1, 1]);
    }
}
