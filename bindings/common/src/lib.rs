//! What the FlagCX and Mooncake layers share. Their callers name memory by virtual address, at both
//! ends, and transfers by number. This builds both on Towline's public API.

mod driver;
mod host;
pub mod logging;
mod node;
mod peer;
mod ranges;
mod registry;
mod tickets;

pub use host::{is_set, join_host_and_port, listen_everywhere, with_brackets};
pub use node::Node;
pub use peer::{Direction, Peer, Request};
pub use registry::{Entry, Overlap, Place, Registry, Table};
pub use tickets::{Status, Tickets};

use std::pin::pin;

use futures::future::{Either, select};
use tokio_util::sync::CancellationToken;
use towline::{Error, ErrorKind, Result};

pub fn invalid(message: impl AsRef<str>) -> Error {
    Error::new(ErrorKind::InvalidInput, message.as_ref())
}

/// Drops the future once `stop` is given, without another poll, which might take something from a queue.
pub async fn unless_stopped<T>(
    stop: &CancellationToken,
    future: impl Future<Output = Result<T>>,
) -> Result<T> {
    match select(pin!(stop.cancelled()), pin!(future)).await {
        Either::Left(_) => Err(Error::new(ErrorKind::Cancelled, "the call was cancelled")),
        Either::Right((outcome, _)) => outcome,
    }
}

/// Says which block of a batch an error is about.
pub fn in_block(index: usize, error: &Error) -> Error {
    Error::new(error.kind(), format!("block {index}: {error}"))
}
