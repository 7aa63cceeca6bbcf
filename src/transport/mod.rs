//! The seam between a connection and whatever moves its bytes.
//!
//! A transport is a set of shards that take slices and answer them. Ordering, credit, deadlines,
//! notifications and messages are in `protocol`, and the same for all.

pub(crate) mod tcp;

use futures::future::LocalBoxFuture;

use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::Slice;

pub(crate) trait Shard {
    /// Never waits: the scheduler keeps to the shard's credit.
    fn post(&self, slice: Slice);

    /// A count that grows whenever the peer shows progress.
    fn activity(&self) -> u64;

    /// Stops at once. When the future ends, the shard touches no memory and sends no event.
    fn stop(self: Box<Self>) -> LocalBoxFuture<'static, ()>;
}

impl Transport {
    /// Tries this transport on this machine. The error says why it does not work.
    pub fn probe(self) -> Result<()> {
        match self {
            Transport::Tcp => tcp::probe(),
            Transport::Verbs | Transport::Local => {
                Err(Error::new(ErrorKind::Unsupported, "not implemented in this release"))
            }
        }
    }
}

/// Those of `allowed` that work here, best first.
pub(crate) fn usable(allowed: &[Transport]) -> Result<Vec<Transport>> {
    let (mut usable, mut reasons) = (Vec::new(), Vec::new());
    for &transport in Transport::ALL.iter().filter(|transport| allowed.contains(transport)) {
        match transport.probe() {
            Ok(()) => usable.push(transport),
            Err(reason) => {
                tracing::debug!(%transport, %reason, "transport unavailable");
                reasons.push(format!("{transport}: {reason}"));
            }
        }
    }
    if usable.is_empty() {
        let message = format!("no allowed transport works here ({})", reasons.join("; "));
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(usable)
}
