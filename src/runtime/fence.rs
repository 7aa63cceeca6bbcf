//! How callers wait for a gate: by awaiting a fence, or by dropping a handle.

use std::sync::Arc;

use super::wakers;
use crate::error::{Error, Result};
use crate::sync::Gate;

/// For a quiet gate: whether the memory behind it is really out of every device's reach.
pub(crate) fn check(gate: &Gate) -> Result<()> {
    if gate.is_broken() { Err(Error::fence_failed()) } else { Ok(()) }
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
