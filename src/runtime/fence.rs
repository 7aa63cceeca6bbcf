//! The two ways in which a caller closes a gate and waits until it is quiet: by awaiting a future, as
//! `revoke` does, or by blocking, as dropping a handle does.

use std::sync::Arc;

use super::wakers;
use crate::error::{Error, Result};
use crate::sync::Gate;

/// Call it on a quiet gate. It fails if a device could not be stopped, and so may still reach the memory.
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

/// Closes the gate urgently, so that lease holders wait for no peer, and blocks until it is quiet.
pub(crate) fn block(gate: &Arc<Gate>) {
    if !gate.is_quiet() {
        gate.close_urgently();
        wakers::block_on(gate.fence());
    }
}
