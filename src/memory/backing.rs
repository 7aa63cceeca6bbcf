//! The memory behind a region.
//!
//! The bytes are valid for as long as the `Memory` lives and its gate is not quiet, so a lease on
//! the gate is the right to touch them. Others may be writing at the same time, so no reference to
//! them is ever made.
#![allow(unsafe_code)]

use std::any::Any;
use std::fs::File;
use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::copy::racy_copy;
use super::device::{Accelerator, Accelerators, Held, Moves};
use super::pages::{Pages, Promotion, sealed_file};
use super::places::SpareLists;
use super::{Grants, fits, rights};
use crate::IpcHandle;
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::sync::{Gate, Lease};
use crate::threads::is_on_shared_thread;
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

struct SharedFile {
    file: File,
    huge: Promotion,
    _permit: OwnedSemaphorePermit,
}

pub(crate) struct Memory {
    engine: EngineId,
    spare_lists: Arc<SpareLists>,
    base: *mut u8,
    len: u64,
    writable: bool,
    may_stall: bool,
    gate: Arc<Gate>,
    keys: Option<Result<Keys>>,
    pins: Mutex<Option<Box<dyn Pins>>>,
    mapping: Mutex<Option<Pages>>,
    lender: Mutex<Option<Box<dyn Any + Send>>>,
    file: Option<SharedFile>,
    accelerator: Option<Arc<Accelerator>>,
    export: OnceLock<Box<Result<IpcHandle>>>,
}

// SAFETY: `base` belongs to no thread, and is used only for racy copies under a lease.
unsafe impl Send for Memory {}
// SAFETY: as above; every other field is `Sync`.
unsafe impl Sync for Memory {}

impl Memory {
    fn new(engine: &Grants, base: *mut u8, len: u64, writable: bool) -> Self {
        let (engine, spare_lists) = (engine.engine(), Arc::clone(&engine.spare_lists));
        let (keys, pins, mapping, lender, file, accelerator, export) = Default::default();
        Self {
            engine,
            spare_lists,
            base,
            len,
            writable,
            may_stall: false,
            gate: Gate::new(),
            keys,
            pins,
            mapping,
            lender,
            file,
            accelerator,
            export,
        }
    }

    fn of_pages(engine: &Grants, mut pages: Pages, len: u64, writable: bool) -> Self {
        let memory = Self::new(engine, pages.start(), len, writable);
        *memory.mapping.lock() = Some(pages);
        memory
    }

    pub(crate) fn allocate(engine: &Grants, len: u64) -> Result<Self> {
        let pages = Pages::private(len as usize)
            .map_err(|error| Error::io(format_args!("cannot allocate {len} bytes"), &error))?;
        Ok(Self::of_pages(engine, pages, len, true))
    }

    /// In a memory file, which a peer can map. It keeps `permit` for as long as that is open.
    pub(crate) fn allocate_shared(
        engine: &Grants,
        len: u64,
        permit: OwnedSemaphorePermit,
    ) -> io::Result<Self> {
        let file = sealed_file("towline-region", len)?;
        let mut memory =
            Self::of_pages(engine, Pages::of_file(&file, len as usize, true)?, len, true);
        memory.file =
            Some(SharedFile { file, huge: Promotion::new(len as usize), _permit: permit });
        Ok(memory)
    }

    /// A peer's `SharedFile`, for reading.
    pub(crate) fn map(engine: &Grants, file: &File, len: u64) -> io::Result<Self> {
        Ok(Self::of_pages(engine, Pages::of_file(file, len as usize, false)?, len, false))
    }

    /// What a driver has given, on the host or on `accelerator`.
    pub(crate) fn held(engine: &Grants, held: Held, accelerator: Option<Arc<Accelerator>>) -> Self {
        let base = std::ptr::with_exposed_provenance_mut(held.range.start as usize);
        let mut memory = Self::new(engine, base, held.range.end - held.range.start, true);
        (memory.accelerator, *memory.lender.get_mut()) = (accelerator, Some(held.owner));
        memory
    }

    /// With `accelerators` it finds out whether the bytes are on one. It checks that host memory is mapped.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `base` must stay as they are mapped now until `lender` is dropped.
    pub(crate) unsafe fn lent(
        engine: &Grants,
        accelerators: Option<&Accelerators>,
        (base, len): (*mut u8, u64),
        writable: bool,
        lender: Box<dyn Any + Send>,
    ) -> Result<Self> {
        let start = base.expose_provenance() as u64;
        if start == 0 || !fits(start, len, u64::MAX) || len > isize::MAX as u64 {
            return Err(Error::invalid(format!("cannot lend {len} bytes at address {base:p}")));
        }
        let found = accelerators.map(|accelerators| accelerators.holding(start..start + len));
        let accelerator = found.transpose()?.flatten();
        let mut memory = Self::new(engine, base, len, writable);
        memory.may_stall = accelerator.is_none() && rights::check(start, len, writable)?.may_stall;
        (memory.accelerator, *memory.lender.get_mut()) = (accelerator, Some(lender));
        Ok(memory)
    }

    /// All of this process's addresses, for reading: on the host, or on `accelerator`.
    ///
    /// # Safety
    ///
    /// Whatever range of it is read must be there, and valid for that long.
    pub(crate) unsafe fn anywhere(engine: &Grants, accelerator: Option<Arc<Accelerator>>) -> Self {
        let zero = std::ptr::with_exposed_provenance_mut(0);
        let mut memory = Self::new(engine, zero, isize::MAX as u64, false);
        memory.accelerator = accelerator;
        memory
    }

    /// `None` for host memory.
    #[inline]
    pub(crate) fn accelerator(&self) -> Option<&Arc<Accelerator>> {
        self.accelerator.as_ref()
    }

    /// Whether a page fault may wait for a file system, which no peer should have to do.
    pub(crate) fn may_stall(&self) -> bool {
        self.may_stall
    }

    pub(crate) fn shared_file(&self) -> Option<&File> {
        self.file.as_ref().map(|shared| &shared.file)
    }

    /// The handle of the one GPU allocation that holds it.
    pub(crate) fn export(&self) -> Result<IpcHandle> {
        let on_host = || Error::invalid("only GPU memory has an IPC handle");
        let device = &self.accelerator.as_ref().ok_or_else(on_host)?.device;
        let (_lease, start) = (self.gate.enter().ok_or_else(Self::deregistered)?, self.base as u64);
        let export = || match device.export(start)? {
            handle if fits(start - handle.base, self.len, handle.len) => Ok(handle),
            _ => Err(Error::new(ErrorKind::Unsupported, "the region spans several allocations")),
        };
        self.export.get_or_init(|| Box::new(export())).as_ref().clone()
    }

    /// Call it, under a lease, before the engine touches `spans`.
    pub(super) fn promote(&self, spans: &[libc::iovec]) {
        self.file.iter().for_each(|file| file.huge.cover(self.base, spans));
    }

    /// Pinned pages cannot be promoted. Call it before the memory is shared.
    pub(crate) fn promote_all(&self) {
        self.promote(&[libc::iovec { iov_base: self.base.cast(), iov_len: self.len as usize }]);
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
        unsafe { self.copy(bytes.as_ptr(), at, bytes.len()) }
    }

    pub(crate) fn copy_out(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let (at, _lease) = self.enter(offset, bytes.len())?;
        // SAFETY: as in `copy_in`.
        unsafe { self.copy(at, bytes.as_mut_ptr(), bytes.len()) }
    }

    /// # Safety
    ///
    /// One range must be leased in this memory, and the other valid on the host.
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) -> Result<()> {
        match &self.accelerator {
            // SAFETY: the caller's promise is the same.
            None => unsafe { racy_copy(from, to, len) },
            Some(_) if len == 0 => {}
            Some(accelerator) => {
                let mut moves = Moves::default();
                moves.push(from, to, len);
                // SAFETY: as above.
                unsafe { accelerator.device.copy(&moves) }?;
            }
        }
        Ok(())
    }

    pub(super) fn check_bounds(&self, offset: u64, len: u64) -> Result<()> {
        fits(offset, len, self.len).then_some(()).ok_or_else(|| {
            let message =
                format!("{len} bytes at {offset} do not fit a region of {} bytes", self.len);
            Error::new(ErrorKind::OutOfBounds, message)
        })
    }

    pub(super) fn enter(&self, offset: u64, len: usize) -> Result<(*mut u8, Lease)> {
        self.check_bounds(offset, len as u64)?;
        let lease = self.gate.enter().ok_or_else(Self::deregistered)?;
        let start = self.base.wrapping_add(offset as usize);
        self.promote(&[libc::iovec { iov_base: start.cast(), iov_len: len }]);
        Ok((start, lease))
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
    pub(crate) fn take_mapping(&self) -> Option<Pages> {
        self.unpin().then(|| self.mapping.lock().take())?
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // It tells peers to unmap it.
        let quiet = self.gate.fence();
        let (pins, accelerator) = (self.pins.get_mut().take(), self.accelerator.take());
        let bytes = (self.mapping.get_mut().take(), self.lender.get_mut().take());
        // Peers must close device memory before it is freed, and freeing waits for the program's kernels.
        if accelerator.is_some() && (is_on_shared_thread() || !self.gate.is_quiet()) {
            let _ = std::thread::Builder::new().name("towline-free".into()).spawn(move || {
                futures::executor::block_on(quiet);
                drop((pins, bytes, accelerator));
            });
        } else if let Some(pins) = pins {
            pins.drop_before(Box::new(bytes));
        }
    }
}
