//! Chooses one of libfabric's providers, and its devices.

use std::collections::HashSet;

use super::ffi::{FabricInfo, FabricLibrary, FabricQuery};
use crate::config::{Config, DeviceRule, has_efa};
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::transport::rdma::topology::{PortFacts, sysfs};

pub(crate) struct FabricNic {
    pub(crate) name: String,
    pub(crate) facts: PortFacts,
    pub(super) info: FabricInfo,
}

/// The devices that an engine uses, or why there is none.
pub(crate) fn survey(config: &Config) -> Result<Vec<FabricNic>> {
    config.check_allows_rdma()?;
    if has_efa() {
        // A device that cannot be used is a fault, and not an ordinary lack.
        let fault = |error: Error| format!("there is an EFA device, but {}", error.message());
        return devices(config, true).map_err(|error| Error::new(ErrorKind::Io, fault(error)));
    }
    // Loading the library can start GPU drivers and threads, so it needs a reason.
    match variable("FI_PROVIDER").as_str() {
        "" => Err(Error::unsupported(
            "there is no EFA device, and FI_PROVIDER names no other provider",
        )),
        provider => {
            devices(config, provider == "efa").map_err(|error| Error::unsupported(error.message()))
        }
    }
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default().to_ascii_lowercase()
}

fn devices(config: &Config, wants_efa: bool) -> Result<Vec<FabricNic>> {
    let library = FabricLibrary::open(&config.libfabric_library)?;
    let list = |query| FabricInfo::list(&library, query);
    let mut found = match wants_efa {
        true => list(FabricQuery::EfaWithGpus).or_else(|_| list(FabricQuery::Efa))?,
        false => list(FabricQuery::Any)?,
    };
    // libfabric lists the best first. That is `efa-direct`, where the device can READ and WRITE by itself.
    // But once a `tcp` endpoint has closed, a peer that was still connecting to it makes the provider use freed
    // memory. Under the `ofi_rxm` layer nothing looks at that socket again.
    found.retain(|info| info.provider() != "tcp");
    let network = found.first().map(network_of).unwrap_or_default();
    check_is_fenced(&network, &library)?;
    let (rules, mut names) = (config.device_rules(), HashSet::new());
    found.retain(|info| network_of(info) == network && names.insert(info.device_name()));
    found.retain(|info| DeviceRule::allows(&rules, &info.device_name(), Some(1)));
    if found.len() > 1 && !config.names_rdma_devices() {
        found.retain(|info| info.device_name() != "lo");
    }
    if found.is_empty() {
        return Err(Error::unsupported(format!("TOWLINE_RDMA_DEVICES leaves none of {names:?}")));
    }
    let nic = |info: FabricInfo| {
        let place = info.pci_address().map(|address| sysfs::place_at(&address)).unwrap_or_default();
        let facts = PortFacts { place, gigabits: info.gigabits(), network: network.clone() };
        FabricNic { name: info.device_name(), facts, info }
    };
    Ok(found.into_iter().take(limits::NICS).map(nic).collect())
}

/// EFA's two fabrics speak different protocols. Other providers name a fabric after its subnet.
fn network_of(info: &FabricInfo) -> String {
    if info.is_efa() { info.fabric_name() } else { info.provider() }
}

/// In some providers a peer's process copies from and to our memory itself, which no call of ours can stop.
fn check_is_fenced(network: &str, library: &FabricLibrary) -> Result<()> {
    let is_on = |name| matches!(variable(name).as_str(), "1" | "true" | "yes" | "on");
    let why = match network.split(';').next().unwrap_or_default() {
        "efa-direct" | "tcp" => return Ok(()),
        // It closes an endpoint under the device's lock, and waits there for a peer that has died.
        "efa" => {
            "without holding up all others, unless the device can WRITE and libfabric is 2.1 or later"
        }
        // A peer can freeze while it holds a lock that we would spin on.
        "shm" if library.major_version() < 2 => "before libfabric 2.0",
        "shm" if is_on("FI_SHM_DISABLE_CMA") && !is_on("FI_SHM_USE_XPMEM") => return Ok(()),
        "shm" => "without FI_SHM_DISABLE_CMA=1, or with XPMEM",
        _ => "for all that is known; FI_PROVIDER can be efa, tcp or shm",
    };
    Err(Error::unsupported(format!("libfabric's {network} provider cannot fence a peer {why}")))
}
