//! The memory behind a region.
//!
//! The bytes are valid for as long as the `Memory` lives and its gate is not quiet, so a lease on
//! the gate is the right to touch them. Others may be writing at the same time, so no reference to
//! them is ever made.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;

use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;

use super::copy::racy_copy;
use super::places::SpareLists;
use super::{Grants, fits};
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::sync::{Gate, Lease};
use crate::wire::keys::KeyMap;

/// How this engine's NICs, and its peers', name a region's bytes.
pub(crate) struct Keys {
    pub(crate) local: KeyMap,
    pub(crate) remote: KeyMap,
}

/// A device's right to the bytes, which ends when this is dropped.
pub(crate) trait Pins: Send {
    /// Drops the pins and then what owns the bytes, perhaps later and on another thread.
    fn drop_before(self: Box<Self>, bytes: Box<dyn Any + Send>);
}

pub(crate) struct Memory {
    engine: EngineId,
    spare_lists: Arc<SpareLists>,
    base: *mut u8,
    len: u64,
    writable: bool,
    gate: Arc<Gate>,
    keys: Option<Result<Keys>>,
    pins: Mutex<Option<Box<dyn Pins>>>,
    mapping: Mutex<Option<MmapMut>>,
    lender: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `base` belongs to no thread, and is used only for racy copies under a lease.
unsafe impl Send for Memory {}
// SAFETY: as above; every other field is `Sync`.
unsafe impl Sync for Memory {}

impl Memory {
    fn new(engine: &Grants, base: *mut u8, len: u64, writable: bool) -> Self {
        let (engine, spare_lists) = (engine.engine(), Arc::clone(&engine.spare_lists));
        let (keys, pins, mapping, lender) = Default::default();
        Self {
            engine,
            spare_lists,
            base,
            len,
            writable,
            gate: Gate::new(),
            keys,
            pins,
            mapping,
            lender,
        }
    }

    pub(crate) fn allocate(engine: &Grants, len: u64) -> Result<Self> {
        let mut mapping = MmapMut::map_anon(len as usize)
            .map_err(|error| Error::io(format_args!("cannot allocate {len} bytes"), &error))?;
        // Scattered blocks miss the TLB otherwise. It is only a hint, so a refusal is no error.
        let _ = mapping.advise(Advice::HugePage);
        let memory = Self::new(engine, mapping.as_mut_ptr(), len, true);
        *memory.mapping.lock() = Some(mapping);
        Ok(memory)
    }

    /// # Safety
    ///
    /// The `len` bytes at `base` must stay valid for reads, and for writes if `writable`, until
    /// `lender` is dropped.
    pub(crate) unsafe fn lent(
        engine: &Grants,
        base: *mut u8,
        len: u64,
        writable: bool,
        lender: Box<dyn Any + Send>,
    ) -> Result<Self> {
        if base.is_null() || !fits(base as u64, len, u64::MAX) || len > isize::MAX as u64 {
            return Err(Error::invalid(format!("cannot lend {len} bytes at address {base:p}")));
        }
        let memory = Self::new(engine, base, len, writable);
        *memory.lender.lock() = Some(lender);
        Ok(memory)
    }

    #[inline]
    pub(super) fn spare_lists(&self) -> &Arc<SpareLists> {
        &self.spare_lists
    }

    pub(crate) fn engine(&self) -> EngineId {
        self.engine
    }

    #[inline]
    pub(crate) fn base(&self) -> *mut u8 {
        self.base
    }

    #[inline]
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    /// Keeps `pins` for as long as the bytes are valid, and no longer. Call it before the memory is shared.
    pub(crate) fn set_keys(&mut self, registered: Result<(Keys, Box<dyn Pins>)>) {
        self.keys = Some(registered.map(|(keys, pins)| {
            *self.pins.get_mut() = Some(pins);
            keys
        }));
    }

    /// The error says why RDMA cannot reach this memory.
    #[inline]
    pub(crate) fn keys(&self) -> Result<&Keys> {
        match &self.keys {
            Some(keys) => keys.as_ref().map_err(Error::clone),
            None => Err(Error::new(ErrorKind::Unsupported, "the engine has no RDMA device")),
        }
    }

    pub(crate) fn deregistered() -> Error {
        Error::new(ErrorKind::Deregistered, "the local region is deregistered")
    }

    pub(crate) fn read_only() -> Error {
        Error::new(ErrorKind::AccessDenied, "the local region was lent read-only")
    }

    pub(crate) fn copy_in(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        if !self.writable {
            return Err(Self::read_only());
        }
        let (at, _lease) = self.enter(offset, bytes.len())?;
        // SAFETY: the range is in bounds, writable and leased. `bytes` is a reference, and none
        // may point into a region.
        unsafe { racy_copy(bytes.as_ptr(), at, bytes.len()) };
        Ok(())
    }

    pub(crate) fn copy_out(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let (at, _lease) = self.enter(offset, bytes.len())?;
        // SAFETY: as in `copy_in`.
        unsafe { racy_copy(at, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn enter(&self, offset: u64, len: usize) -> Result<(*mut u8, Lease)> {
        if !fits(offset, len as u64, self.len) {
            let message =
                format!("{len} bytes at {offset} do not fit a region of {} bytes", self.len);
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        let lease = self.gate.enter().ok_or_else(Self::deregistered)?;
        Ok((self.base.wrapping_add(offset as usize), lease))
    }

    /// False, and does nothing, until the gate is quiet. The lock is held while the pins go, so
    /// that a second caller cannot give the bytes away sooner.
    fn unpin(&self) -> bool {
        let quiet = self.gate.is_quiet();
        if quiet {
            *self.pins.lock() = None;
        }
        quiet
    }

    /// Lets go of the pins and of the owner of lent memory. Does nothing until the gate is quiet.
    pub(crate) fn release(&self) {
        if self.unpin() {
            let _lender = self.lender.lock().take();
        }
    }

    /// Gives away allocated memory, once. Gives nothing until the gate is quiet.
    pub(crate) fn take_mapping(&self) -> Option<MmapMut> {
        self.unpin().then(|| self.mapping.lock().take())?
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(pins) = self.pins.get_mut().take() {
            pins.drop_before(Box::new((
                self.mapping.get_mut().take(),
                self.lender.get_mut().take(),
            )));
        }
    }
}
