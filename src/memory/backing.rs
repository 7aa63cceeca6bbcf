//! The memory behind a region.
//!
//! The bytes are valid for as long as the `Memory` lives and its gate is not quiet, so a lease on
//! the gate is the right to touch them. Others may be writing at the same time, so no reference to
//! them is ever made.
#![allow(unsafe_code)]

use std::any::Any;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::oneshot;

use super::Releaser;
use super::copy::racy_copy;
use super::device::{Accelerator, Accelerators, Held, Moves};
use super::faults::CheckedCopy;
use super::pages::{HUGE_PAGE, Pages, Promotion, sealed_file};
use super::places::SpareLists;
use super::{Grants, fits, rights};
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::sync::{Gate, Lease};
use crate::threads::is_on_engine_thread;
use crate::wire::keys::KeyMap;
use crate::{IpcHandle, fence};

/// How this engine's NICs, and its peers', name a region's bytes.
pub(crate) struct Keys {
    pub(crate) local: KeyMap,
    pub(crate) remote: KeyMap,
}

/// A device's right to the bytes.
pub(crate) trait Pins: Send {
    /// Slow. False if the device has kept some of it.
    fn unpin(self: Box<Self>) -> bool;
}

struct SharedFile {
    file: File,
    huge: Promotion,
    _permit: OwnedSemaphorePermit,
}

pub(crate) struct Memory {
    engine: EngineId,
    spare_lists: Arc<SpareLists>,
    releaser: Releaser,
    base: *mut u8,
    len: u64,
    writable: bool,
    pages: rights::Checked,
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
        let (spare_lists, releaser) = (Arc::clone(&engine.spare_lists), engine.releaser.clone());
        let (keys, pins, mapping, lender, file, accelerator, export) = Default::default();
        Self {
            engine: engine.engine(),
            spare_lists,
            releaser,
            base,
            len,
            writable,
            pages: rights::Checked::default(),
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
        if accelerator.is_none() {
            memory.pages = rights::check(start, len, writable)?;
        }
        (memory.accelerator, *memory.lender.get_mut()) = (accelerator, Some(lender));
        Ok(memory)
    }

    /// Makes this process's writes to a `SharedFile` its own.
    ///
    /// # Safety
    ///
    /// No thread may be using the memory.
    pub(crate) unsafe fn unshare(&self) -> io::Result<()> {
        let Some(file) = self.shared_file() else { return Ok(()) };
        let (rights, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE,
        );
        // SAFETY: it replaces our own mapping of the file with another that shows the same bytes.
        let mapped = unsafe {
            libc::mmap(self.base.cast(), self.len as usize, rights, flags, file.as_raw_fd(), 0)
        };
        if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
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
        self.pages.may_stall
    }

    /// Whether only the kernel may touch the bytes, because the processor could raise SIGBUS.
    #[inline]
    pub(crate) fn may_fault(&self) -> bool {
        self.pages.may_fault
    }

    /// Whether the processor can touch the bytes.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.accelerator.is_none() && !self.may_fault()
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

    /// The huge pages that `spans` lie in and do not have yet.
    pub(super) fn unpromoted(&self, spans: &[libc::iovec]) -> Vec<usize> {
        self.file.as_ref().map(|file| file.huge.lacking(self.base, spans)).unwrap_or_default()
    }

    /// Slow. Call it under a lease.
    pub(super) fn promote(&self, pages: &[usize]) {
        let Some(file) = &self.file else { return };
        pages.iter().for_each(|&page| file.huge.promote(self.base, page));
    }

    fn promote_range(&self, start: *mut u8, len: usize) {
        self.promote(&self.unpromoted(&[libc::iovec { iov_base: start.cast(), iov_len: len }]));
    }

    /// Pinned pages cannot be promoted. Call it before the memory is shared.
    pub(crate) fn promote_all(&self) {
        self.promote_range(self.base, self.len as usize);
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
            _ if len == 0 => {}
            None if self.may_fault() => {
                let mut copy =
                    CheckedCopy::new(to.addr().wrapping_sub(self.base.addr()) < self.len as usize);
                // SAFETY: the caller's promise is the same.
                unsafe { copy.push(from, to, len) }?;
                copy.finish()?;
            }
            // SAFETY: as above.
            None => unsafe { racy_copy(from, to, len) },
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
        self.promote_range(start, len);
        Ok((start, lease))
    }

    /// Lets go of the pins, and then of the owner of lent memory. The gate must be quiet.
    pub(crate) async fn release(self: Arc<Self>) -> Result<()> {
        assert!(self.gate.is_quiet());
        let (memory, (running, ended)) = (Arc::clone(&self), oneshot::channel::<()>());
        self.releaser.run(move || {
            // The lock is held throughout, so that a second caller cannot give the bytes away sooner.
            let mut pins = memory.pins.lock();
            let is_free = unpin(pins.take(), &memory.gate);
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
        let is_released = self.gate.is_quiet() && self.pins.lock().is_none();
        (is_released && !self.gate.is_broken()).then(|| self.mapping.lock().take())?
    }
}

/// Whether no device can reach the bytes any more. If one can, they must never be freed.
fn unpin(pins: Option<Box<dyn Pins>>, gate: &Gate) -> bool {
    if pins.is_some_and(|pins| !pins.unpin()) {
        gate.mark_broken();
    }
    !gate.is_broken()
}

impl Memory {
    /// Takes out all that must be freed. The work that frees it gives back the owner of lent bytes.
    fn freeing(&mut self) -> impl FnOnce() -> Option<Box<dyn Any + Send>> + Send + use<> {
        // It tells peers to unmap it.
        self.gate.close();
        let (pins, accelerator) = (self.pins.get_mut().take(), self.accelerator.take());
        let (mapping, lender) = (self.mapping.get_mut().take(), self.lender.get_mut().take());
        let (gate, file) = (Arc::clone(&self.gate), self.file.take());
        move || {
            if accelerator.is_some() {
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
        let is_slow = self.pins.get_mut().is_some()
            || self.accelerator.is_some()
            || (is_large && !self.releaser.is_behind());
        let free = self.freeing();
        if is_slow {
            self.releaser.run(free);
        } else if let Some(owner) = free().filter(|_| is_on_engine_thread()) {
            self.releaser.drop_foreign(owner);
        }
    }
}
