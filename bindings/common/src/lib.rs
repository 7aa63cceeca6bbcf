//! What the FlagCX, Mooncake and NIXL layers share. Their callers name memory by virtual address, and
//! transfers by number. This builds both on Towline's public API.

mod driver;
mod host;
mod lend;
pub mod logging;
mod node;
mod peer;
mod ranges;
mod registry;
mod stop;
mod transfer_ids;

pub use host::{is_set, join_host_and_port, listen_everywhere, with_brackets};
pub use lend::{Place, lend_range};
pub use node::Node;
pub use peer::{Direction, Peer, Request};
pub use registry::{Entry, Overlap, Registry, Table};
pub use stop::Stop;
pub use transfer_ids::{Status, TransferIds};

use towline::{Error, ErrorKind};

pub fn invalid(message: impl AsRef<str>) -> Error {
    Error::new(ErrorKind::InvalidInput, message.as_ref())
}

/// Says which block of a batch an error is about.
pub fn in_block(index: usize, error: &Error) -> Error {
    Error::new(error.kind(), format!("block {index}: {error}"))
}
