//! Whatever moves a connection's bytes.
//!
//! Ordering, credit, timeouts, notifications and messages are in `protocol`, and are the same for all
//! transports. A transport only moves slices. It has two parts:
//!
//! - a `Backend`, one for each engine, which registers memory and takes part in handshakes;
//! - a `DataPath`, one for each link, which the link's connection actor owns.
//!
//! Most of that is written already. `stream` makes a data path of any byte stream, and `rdma` makes one
//! of any RDMA provider. The actors reach them only through `TRANSPORTS`.

mod backend;
mod path;
mod paths;
pub(crate) mod rdma;
mod remote_lease;
pub(crate) mod stream;

use std::sync::Arc;

pub(crate) use self::backend::{
    Backend, Coverage, Environment, LinkInfo, ListenerInfo, OpenPath, PendingPath, Poller,
};
pub(crate) use self::path::InlinePath;
use self::path::{DataPath, Hints, PathContext, PathOutput};
pub(crate) use self::paths::Paths;
use self::rdma::{libfabric, verbs};
use self::remote_lease::RemoteLease;
use self::stream::{shm, tcp};
use crate::config::{Config, Transport, has_efa};
use crate::device::Devices;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Grants, Memory};

/// Tries a transport without starting it. The error says why it does not work.
type Probe = fn(&Config) -> Result<()>;
type Open = fn(&Config, &Arc<Grants>, &Arc<Devices>) -> Result<Arc<dyn Backend>>;

/// Best first.
const TRANSPORTS: &[(Transport, Probe, Open)] = &[
    (Transport::Local, shm::probe, shm::open),
    (Transport::Verbs, verbs::probe, verbs::open),
    (Transport::Libfabric, libfabric::probe, libfabric::open),
    (Transport::Tcp, tcp::probe, tcp::open),
];

impl Transport {
    /// Tries this transport on this machine, with default settings. The error says why it does not work.
    pub fn probe(self) -> Result<()> {
        self.probe_with(&Config::default())
    }

    /// Like [`probe`](Self::probe), on the devices that `config` allows.
    pub fn probe_with(self, config: &Config) -> Result<()> {
        config.validate()?;
        TRANSPORTS.iter().filter(|row| row.0 == self).try_for_each(|(_, probe, _)| probe(config))
    }
}

/// The transports that an engine allows and that work here, best first.
pub(crate) struct Transports {
    usable: Vec<(Transport, Arc<dyn Backend>)>,
    /// Why each of the others is left out.
    pub(crate) lacking: Vec<(Transport, String)>,
}

impl Transports {
    pub(crate) fn open(
        config: &Config,
        grants: &Arc<Grants>,
        devices: &Arc<Devices>,
    ) -> Result<Self> {
        let (mut usable, mut lacking, mut reasons) = (Vec::new(), Vec::new(), Vec::new());
        for &(transport, _, open) in TRANSPORTS {
            if !config.transports.contains(&transport) {
                let why = match transport == Transport::Libfabric && !has_efa() {
                    true => "there is no EFA device",
                    false => "TOWLINE_TRANSPORTS leaves it out",
                };
                lacking.push((transport, why.into()));
                continue;
            }
            match open(config, grants, devices) {
                Ok(backend) => usable.push((transport, backend)),
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                Err(reason) => {
                    // A machine that lacks a transport is ordinary, but one that is broken is not.
                    match reason.kind() {
                        ErrorKind::Unsupported => {
                            tracing::debug!(%transport, %reason, "transport unavailable")
                        }
                        _ => tracing::warn!(%transport, %reason, "transport unavailable"),
                    }
                    reasons.push(format!("{transport}: {reason}"));
                    lacking.push((transport, reason.to_string()));
                }
            }
        }
        if usable.is_empty() {
            return Err(Error::unsupported(format!(
                "no allowed transport works here ({})",
                reasons.join("; ")
            )));
        }
        Ok(Self { usable, lacking })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Transport, &Arc<dyn Backend>)> {
        self.usable.iter().map(|(transport, backend)| (*transport, backend))
    }

    /// Memory that one of the transports moves faster than private memory.
    pub(crate) fn allocate(&self, len: u64) -> Option<Memory> {
        self.iter().find_map(|(_, backend)| backend.allocate(len))
    }

    /// Readies new memory for every transport. It fails only if none could then move its bytes.
    pub(crate) fn register(&self, memory: &mut Memory) -> Result<()> {
        let mut refusals: Vec<_> = (self.iter())
            .filter_map(|(transport, backend)| Some((transport, backend.register(memory).err()?)))
            .collect();
        if refusals.len() == self.usable.len() {
            return Err(refusals.remove(0).1);
        }
        for (transport, reason) in refusals {
            memory.allocator().usage.lock().refused += 1;
            tracing::warn!(%reason, "a region will not move by {transport}");
        }
        Ok(())
    }
}
