//! How callers wait for a gate: by awaiting a fence, or by dropping a handle.

use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::sync::Gate;
use crate::wakers;

/// For a quiet gate: whether the memory behind it is really out of every device's reach.
pub(crate) fn check(gate: &Gate) -> Result<()> {
    if gate.is_broken() { Err(failed()) } else { Ok(()) }
}

pub(crate) fn failed() -> Error {
    let message = "the fence failed: an RDMA device would not give up a queue pair or a \
        registration, and may still reach the memory, which stays held and must not be reused";
    Error::new(ErrorKind::FenceFailed, message)
}

/// Closes the gate now. The future ends when it is quiet.
pub(crate) fn begin(gate: &Arc<Gate>) -> impl Future<Output = Result<()>> + Send + use<> {
    let (quiet, gate) = (wakers::guarded(gate.fence()), Arc::clone(gate));
    async move {
        quiet.await;
        check(&gate)
    }
}

/// Closes the gate, has its holders cut their peers off, and blocks until it is quiet.
pub(crate) fn block(gate: &Arc<Gate>) {
    if !gate.is_quiet() {
        gate.close_urgently();
        wakers::block_on(gate.fence());
    }
}
