//! How memory is given back: first devices lose their access, and then the bytes or their owner go.
//!
//! Unpinning can take seconds, and an owner's destructor is the program's own code. So neither runs on
//! an I/O thread. If a device keeps its access, the bytes are never freed.

use std::any::Any;
use std::mem::take;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::{Memory, Pins};
use crate::error::Result;
use crate::memory::pages::{HUGE_PAGE, Pages};
use crate::runtime::{fence, is_on_engine_thread, wakers};
use crate::sync::Gate;

impl Memory {
    /// Lets go of the pins, and then of the owner of lent memory. The gate must be quiet.
    pub(crate) async fn release(self: Arc<Self>) -> Result<()> {
        assert!(self.gate.is_quiet());
        let (memory, (running, ended)) = (Arc::clone(&self), oneshot::channel::<()>());
        self.allocator.release(move || {
            // The lock is held throughout, so that a second caller cannot give the bytes away sooner.
            let mut pins = memory.pins.lock();
            let is_free = unpin(take(&mut pins), &memory.gate);
            drop(pins);
            let lender = is_free.then(|| memory.lender.lock().take());
            // In this order, so that the caller wakes after the owner has gone.
            Some((lender, memory, running))
        });
        let _ = ended.await;
        fence::check(&self.gate)
    }

    /// Gives away allocated memory, once. Gives nothing until it has been released.
    pub(crate) fn take_mapping(&self) -> Option<Pages> {
        let is_released = self.gate.is_quiet() && self.pins.lock().is_empty();
        (is_released && !self.gate.is_broken()).then(|| self.mapping.lock().take())?
    }
}

/// Whether no device can reach the bytes any more. If one can, they must never be freed.
fn unpin(pins: Vec<Box<dyn Pins>>, gate: &Gate) -> bool {
    for pins in pins {
        if !pins.unpin() {
            gate.mark_broken();
        }
    }
    !gate.is_broken()
}

impl Memory {
    /// Takes out all that must be freed. The work that frees it gives back the owner of lent bytes.
    fn freeing(&mut self) -> impl FnOnce() -> Option<Box<dyn Any + Send>> + Send + use<> {
        // It tells peers to unmap it.
        self.gate.close();
        let (pins, device) = (take(self.pins.get_mut()), self.device.take());
        let (mapping, lender) = (self.mapping.get_mut().take(), self.lender.get_mut().take());
        let (gate, file) = (Arc::clone(&self.gate), self.file.take());
        move || {
            if device.is_some() {
                // Peers must close their handles before device memory is freed.
                fence::block(&gate);
            }
            if unpin(pins, &gate) {
                return lender;
            }
            std::mem::forget((mapping, lender, file));
            None
        }
    }

    /// Frees it before it returns, however long that takes.
    pub(crate) fn free_here(mut self) {
        self.freeing()();
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let is_large = self.mapping.get_mut().is_some() && self.len >= HUGE_PAGE as u64;
        let is_slow = !self.pins.get_mut().is_empty()
            || self.device.is_some()
            || (is_large && !self.allocator.is_behind());
        let free = self.freeing();
        if is_slow {
            self.allocator.release(free);
        } else if let Some(owner) =
            free().filter(|_| is_on_engine_thread() || wakers::is_postponing())
        {
            self.allocator.drop_foreign(owner);
        }
    }
}
