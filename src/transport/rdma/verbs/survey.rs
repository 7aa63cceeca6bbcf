//! Finds the host's RDMA ports, and says for each whether an engine can use it, or why not.

use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use super::ffi::{DeviceContext, ListedDevice, PortState, VerbsLibrary, failed};
use super::gid::{self, GidEntry};
use crate::config::{Config, DeviceRule};
use crate::error::{Error, Result};
use crate::limits;
use crate::transport::rdma::messages::Gid;
use crate::transport::rdma::topology::{self, PortFacts, sysfs};

pub(crate) struct SurveyedPort {
    pub(crate) device: String,
    /// The port's number, or 0 for a device that was not opened.
    pub(crate) number: u8,
    pub(crate) facts: PortFacts,
    pub(crate) state: Option<PortState>,
    pub(crate) gids: Vec<GidEntry>,
    pub(crate) usable: Result<UsablePort>,
}

pub(crate) struct UsablePort {
    pub(super) context: Arc<DeviceContext>,
    pub(super) port: u8,
    pub(super) facts: PortFacts,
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

    let rules = config.device_rules();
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
    if !config.names_rdma_devices() {
        leave_out_spare(ports.iter_mut().filter(|port| port.usable.is_ok()).collect());
    }
    for port in ports.iter_mut().filter(|port| port.usable.is_ok()).skip(limits::NICS) {
        port.usable =
            Err(Error::unsupported(format!("an engine uses at most {} ports", limits::NICS)));
    }
    Ok(ports)
}

fn leave_out_spare(usable: Vec<&mut SurveyedPort>) {
    if usable.len() < 2 {
        return;
    }
    let facts: Vec<_> = usable.iter().map(|port| &port.facts).collect();
    let spare = topology::spare_ports(&sysfs::gpus(), &facts);
    for (port, why) in usable.into_iter().zip(spare) {
        let Some(why) = why else { continue };
        let advice =
            "so it seems to be for storage or management; TOWLINE_RDMA_DEVICES can name it";
        port.usable = Err(Error::unsupported(format!("{why}, {advice}")));
    }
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

fn ports_of(device: &ListedDevice, rules: &[DeviceRule], config: &Config) -> Vec<SurveyedPort> {
    let place = sysfs::place_of(&device.sysfs.join("device"));
    let facts = |number, state: Option<PortState>| PortFacts {
        place: place.clone(),
        gigabits: sysfs::gigabits(&device.sysfs, number),
        network: if state.is_some_and(|state| state.ethernet) { "RoCE" } else { "InfiniBand" }
            .into(),
    };
    let port = |number, state, gids, usable| SurveyedPort {
        device: device.name.clone(),
        number,
        facts: facts(number, state),
        state,
        gids,
        usable,
    };
    let left_out = || Error::unsupported("TOWLINE_RDMA_DEVICES leaves it out");
    let opened = if !DeviceRule::allows(rules, &device.name, None) {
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
            let gid = if !DeviceRule::allows(rules, &device.name, Some(number)) {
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
                    facts: facts(number, Some(state)),
                    gid,
                }),
            )
        }
    };
    (1..=context.limits.ports).map(examine).collect()
}

/// The entries that belong to this network namespace.
fn own_gids(gids: &[GidEntry]) -> Result<Vec<GidEntry>> {
    let unlisted = |error| Error::io("cannot list the network interfaces", &error);
    let interfaces = if_addrs::get_if_addrs().map_err(unlisted)?;
    let addresses: Vec<_> = interfaces.iter().filter_map(|it| Some((it.index?, it.ip()))).collect();
    let socket = UnixDatagram::unbound().map_err(unlisted)?;
    let exists = |index| rustix::net::netdevice::index_to_name(&socket, index).is_ok();
    Ok(gids.iter().copied().filter(|entry| entry.is_ours(&addresses, exists)).collect())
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
        None => gid::choose(&own_gids(gids)?, peer).ok_or_else(|| {
            Error::unsupported(
                "it has no GID in this network namespace: give its interface an address",
            )
        }),
    }
}
