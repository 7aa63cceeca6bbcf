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
    /// Ends the devices' access, and then drops the owner of lent memory. The gate must be quiet.
    pub(crate) async fn release(self: Arc<Self>) -> Result<()> {
        assert!(self.gate.is_quiet());
        let (memory, (running, ended)) = (Arc::clone(&self), oneshot::channel::<()>());
        self.allocator.release(move || {
            // Hold the lock while unpinning. Otherwise a second caller could find no pins, and give the
            // bytes away too soon.
            let mut pins = memory.pins.lock();
            let is_free = unpin(take(&mut pins), &memory.gate);
            drop(pins);
            let owner = is_free.then(|| memory.owner.lock().take());
            // A tuple drops in order, so the caller wakes only after the owner has been dropped.
            Some((owner, memory, running))
        });
        let _ = ended.await;
        fence::check(&self.gate)
    }

    /// Gives away the pages of allocated memory, once. `None` until the memory has been released.
    pub(crate) fn take_mapping(&self) -> Option<Pages> {
        let is_released = self.gate.is_quiet() && self.pins.lock().is_empty();
        (is_released && !self.gate.is_broken()).then(|| self.mapping.lock().take())?
    }
}

/// Ends the pins. False if a device can still reach the bytes, which then must never be freed.
fn unpin(pins: Vec<Box<dyn Pins>>, gate: &Gate) -> bool {
    for pins in pins {
        if !pins.unpin() {
            gate.mark_broken();
        }
    }
    !gate.is_broken()
}

impl Memory {
    /// Moves all that must be freed into a closure. That frees it, and returns the owner of lent memory
    /// for the caller to drop on a suitable thread.
    fn freeing(&mut self) -> impl FnOnce() -> Option<Box<dyn Any + Send>> + Send + use<> {
        // Closing the gate makes the lanes tell their peers to unmap this memory.
        self.gate.close();
        let (pins, device) = (take(self.pins.get_mut()), self.device.take());
        let (mapping, owner) = (self.mapping.get_mut().take(), self.owner.get_mut().take());
        let (gate, file) = (Arc::clone(&self.gate), self.file.take());
        move || {
            if device.is_some() {
                // Peers must close their handles before device memory is freed.
                fence::block(&gate);
            }
            if unpin(pins, &gate) {
                return owner;
            }
            std::mem::forget((mapping, owner, file));
            None
        }
    }

    /// Frees the memory on this thread, however long that takes.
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
