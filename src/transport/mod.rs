//! The seam between a connection and whatever moves its bytes.
//!
//! A transport is a set of shards that take slices and answer them. Ordering, credit, deadlines,
//! notifications and messages are in `protocol`, and the same for all. Verbs stands in front of the
//! shards, and passes on only the slices that it cannot move.

pub(crate) mod tcp;
pub(crate) mod verbs;

use std::sync::Arc;

use futures::future::LocalBoxFuture;

use self::verbs::Fabric;
use crate::config::{Config, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Grants, Memory};
use crate::protocol::Slice;

pub(crate) trait Shard {
    /// Never waits: the scheduler keeps to the shard's credit.
    fn post(&self, slice: Slice);

    /// A count that grows whenever the peer shows progress.
    fn activity(&self) -> u64;

    /// Stops at once. When the future ends, the shard touches no memory and sends no event. It
    /// gives the slices that it has not answered.
    fn stop(self: Box<Self>) -> LocalBoxFuture<'static, Vec<Slice>>;
}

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
            Transport::Local => {
                Err(Error::new(ErrorKind::Unsupported, "not implemented in this release"))
            }
        }
    }
}

/// The transports of one engine.
pub(crate) struct Transports {
    /// Those that are allowed and work here, best first.
    pub(crate) usable: Vec<Transport>,
    pub(crate) fabric: Option<Arc<Fabric>>,
}

impl Transports {
    pub(crate) fn open(config: &Config, grants: &Arc<Grants>) -> Result<Self> {
        let (mut usable, mut fabric, mut reasons) = (Vec::new(), None, Vec::new());
        for &transport in
            Transport::ALL.iter().filter(|transport| config.transports.contains(transport))
        {
            let tried = match transport {
                Transport::Verbs => {
                    Fabric::open(config, grants).map(|opened| fabric = Some(opened))
                }
                _ => transport.probe(),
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
        Ok(Self { usable, fabric })
    }

    /// Readies new memory for every transport. It fails only if none could then move its bytes.
    pub(crate) fn register(&self, memory: &mut Memory) -> Result<()> {
        match self.fabric.as_ref().map_or(Ok(()), |fabric| fabric.pin(memory)) {
            Err(reason) if self.usable.contains(&Transport::Tcp) => {
                tracing::warn!(%reason, "a region will move over TCP");
                Ok(())
            }
            pinned => pinned,
        }
    }
}
