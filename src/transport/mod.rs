//! Whatever moves a connection's bytes.
//!
//! Ordering, credit, deadlines, notifications and messages are in `protocol`, and the same for all.
//! It deals slices to lanes, which run over `tcp` or `local`. Verbs stands in front of the lanes, and
//! passes on only the slices that it cannot move.

pub(crate) mod lane;
pub(crate) mod local;
pub(crate) mod tcp;
pub(crate) mod verbs;

use std::sync::Arc;

use self::local::Local;
use self::verbs::Fabric;
use crate::config::{Config, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::device::Accelerators;
use crate::memory::{Grants, Memory};

impl Transport {
    /// Tries this transport on this machine, with default settings. The error says why it does not work.
    pub fn probe(self) -> Result<()> {
        self.probe_with(&Config::default())
    }

    /// Like [`probe`](Self::probe), on the devices that `config` allows.
    pub fn probe_with(self, config: &Config) -> Result<()> {
        config.validate()?;
        match self {
            Transport::Tcp => tcp::probe(),
            Transport::Verbs => verbs::probe(config),
            Transport::Local => local::probe(),
        }
    }
}

/// The transports of one engine.
pub(crate) struct Transports {
    /// Those that are allowed and work here, best first.
    pub(crate) usable: Vec<Transport>,
    pub(crate) fabric: Option<Arc<Fabric>>,
    pub(crate) local: Option<Arc<Local>>,
    pub(crate) accelerators: Arc<Accelerators>,
}

impl Transports {
    pub(crate) fn open(config: &Config, grants: &Arc<Grants>) -> Result<Self> {
        let (mut usable, mut fabric, mut reasons) = (Vec::new(), None, Vec::new());
        let (mut local, accelerators) = (None, Arc::default());
        for &transport in
            Transport::ALL.iter().filter(|transport| config.transports.contains(transport))
        {
            let tried = match transport {
                Transport::Verbs => {
                    Fabric::open(config, grants).map(|opened| fabric = Some(opened))
                }
                Transport::Local => {
                    Local::open(config, grants, &accelerators).map(|opened| local = Some(opened))
                }
                Transport::Tcp => tcp::probe(),
            };
            match tried {
                Ok(()) => usable.push(transport),
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                Err(reason) => {
                    // Having no RDMA is ordinary, but not if it is there and broken, or was asked for.
                    let asked_for = transport == Transport::Verbs
                        && config.rdma_devices.iter().any(|item| !item.starts_with('^'));
                    if asked_for || reason.kind() != ErrorKind::Unsupported {
                        tracing::warn!(%transport, %reason, "transport unavailable");
                    } else {
                        tracing::debug!(%transport, %reason, "transport unavailable");
                    }
                    reasons.push(format!("{transport}: {reason}"));
                }
            }
        }
        if usable.is_empty() {
            let message = format!("no allowed transport works here ({})", reasons.join("; "));
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(Self { usable, fabric, local, accelerators })
    }

    /// Readies new memory for every transport. It fails only if none could then move its bytes.
    pub(crate) fn register(&self, memory: &mut Memory) -> Result<()> {
        match self.fabric.as_ref().map_or(Ok(()), |fabric| fabric.pin(memory)) {
            Err(reason) if self.usable != [Transport::Verbs] => {
                tracing::warn!(%reason, "a region will not move by RDMA");
                Ok(())
            }
            pinned => pinned,
        }
    }
}
