//! The memory behind a region.
//!
//! The bytes are valid for as long as the `Memory` lives and its gate is not quiet, so any thread that
//! has a lease on the gate may touch them. Others may be writing at the same time, so no Rust reference
//! to them is ever made.
#![allow(unsafe_code)]

mod disk;
mod release;

use std::any::Any;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::allocator::{Allocator, UsageShare};
use super::copy::racy_copy;
use super::faults::CheckedCopy;
use super::pages::{Pages, Promotion, sealed_file};
use super::{fits, rights};
use crate::config::Transport;
use crate::device::{
    CopyList, CopySide, DeviceAllocation, Devices, IpcExport, IpcHandle, OpenDevice,
};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{Gate, Lease};

/// The registrations that let a device, such as a NIC, reach the bytes.
pub(crate) trait Pins: Send {
    /// Ends the registrations, which is slow. False if the device can still reach some of the bytes.
    fn unpin(self: Box<Self>) -> bool;
}

impl Pins for IpcExport {
    fn unpin(self: Box<Self>) -> bool {
        true
    }
}

struct SharedFile {
    file: File,
    huge: Promotion,
    _permit: OwnedSemaphorePermit,
}

pub(crate) struct Memory {
    allocator: Arc<Allocator>,
    base: *mut u8,
    len: u64,
    writable: bool,
    pages: rights::Checked,
    gate: Arc<Gate>,
    /// The gates of the grants that deregistering has revoked, and that reach into other regions too.
    pub(super) wider_gates: Mutex<Vec<Arc<Gate>>>,
    /// Each transport's data about this memory, such as its keys. Only that transport knows the type.
    registrations: Vec<(Transport, Box<dyn Any + Send + Sync>)>,
    pins: Mutex<Vec<Box<dyn Pins>>>,
    mapping: Mutex<Option<Pages>>,
    owner: Mutex<Option<Box<dyn Any + Send>>>,
    file: Option<SharedFile>,
    device: Option<Arc<OpenDevice>>,
    export: OnceLock<Box<Result<IpcHandle>>>,
    /// It is host memory that a GPU's driver has allocated.
    is_pinned: bool,
    usage: Mutex<Option<UsageShare>>,
}

// SAFETY: `base` belongs to no thread, and is used only for racy copies under a lease.
unsafe impl Send for Memory {}
// SAFETY: as above; every other field is `Sync`.
unsafe impl Sync for Memory {}

impl Memory {
    fn new(allocator: &Arc<Allocator>, base: *mut u8, len: u64, writable: bool) -> Self {
        let (registrations, pins, mapping, owner, file, device, export, usage) = Default::default();
        Self {
            allocator: Arc::clone(allocator),
            base,
            len,
            writable,
            pages: rights::Checked::default(),
            gate: Gate::new(),
            wider_gates: Mutex::default(),
            registrations,
            pins,
            mapping,
            owner,
            file,
            device,
            export,
            is_pinned: false,
            usage,
        }
    }

    fn of_pages(allocator: &Arc<Allocator>, mut pages: Pages, len: u64, writable: bool) -> Self {
        let memory = Self::new(allocator, pages.start(), len, writable);
        *memory.mapping.lock() = Some(pages);
        memory
    }

    pub(crate) fn allocate(allocator: &Arc<Allocator>, len: u64) -> Result<Self> {
        let pages = Pages::private(len as usize)
            .map_err(|error| Error::io(format_args!("cannot allocate {len} bytes"), &error))?;
        Ok(Self::of_pages(allocator, pages, len, true))
    }

    /// Allocates in a memory file, which a peer can map. `permit` is kept for as long as the file is
    /// open.
    pub(crate) fn allocate_shared(
        allocator: &Arc<Allocator>,
        len: u64,
        permit: OwnedSemaphorePermit,
    ) -> io::Result<Self> {
        let file = sealed_file("towline-region", len)?;
        let mut memory =
            Self::of_pages(allocator, Pages::of_file(&file, len as usize, true)?, len, true);
        memory.file =
            Some(SharedFile { file, huge: Promotion::new(len as usize), _permit: permit });
        Ok(memory)
    }

    /// Maps a peer's `SharedFile` for reading.
    pub(crate) fn map(allocator: &Arc<Allocator>, file: &File, len: u64) -> io::Result<Self> {
        Ok(Self::of_pages(allocator, Pages::of_file(file, len as usize, false)?, len, false))
    }

    /// Wraps memory that a GPU's driver has allocated or opened, on the host or on `device`.
    pub(crate) fn held(
        allocator: &Arc<Allocator>,
        held: DeviceAllocation,
        device: Option<Arc<OpenDevice>>,
    ) -> Self {
        let base = std::ptr::with_exposed_provenance_mut(held.range.start as usize);
        let mut memory = Self::new(allocator, base, held.range.end - held.range.start, true);
        memory.is_pinned = device.is_none();
        (memory.device, *memory.owner.get_mut()) = (device, Some(held.owner));
        memory
    }

    /// Wraps the program's own memory. With `devices`, it finds out whether the bytes are on one of them.
    /// For host memory it checks that the range is mapped.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `base` must stay as they are mapped now until `owner` is dropped.
    pub(crate) unsafe fn lent(
        allocator: &Arc<Allocator>,
        devices: Option<&Devices>,
        mappings: &mut rights::Mappings,
        (base, len): (*mut u8, u64),
        writable: bool,
        owner: Box<dyn Any + Send>,
    ) -> Result<Self> {
        // An empty buffer may have any address, or none.
        let (start, devices) = (base.expose_provenance() as u64, devices.filter(|_| len > 0));
        if (start == 0 && len > 0) || !fits(start, len, u64::MAX) || len > isize::MAX as u64 {
            return Err(Error::invalid(format!("cannot lend {len} bytes at address {base:p}")));
        }
        let found = devices.map(|devices| devices.holding(start..start + len));
        let device = found.transpose()?.flatten();
        let mut memory = Self::new(allocator, base, len, writable);
        if device.is_none() {
            memory.pages = mappings.check(start, len, writable)?;
        }
        (memory.device, *memory.owner.get_mut()) = (device, Some(owner));
        Ok(memory)
    }

    /// Maps a `SharedFile` again as private, so that this process's writes no longer reach the file.
    ///
    /// # Safety
    ///
    /// No thread may be using the memory.
    pub(crate) unsafe fn unshare(&self) -> io::Result<()> {
        let Some(file) = self.shared_file() else { return Ok(()) };
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: it replaces our own mapping of the file with another that shows the same bytes.
        let mapped = unsafe {
            libc::mmap(self.base.cast(), self.len as usize, rights, flags, file.as_raw_fd(), 0)
        };
        if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// A read-only view of this process's whole address space, on the host or on `device`. Its offsets
    /// are addresses. It serves to pull from another engine in the same process.
    ///
    /// # Safety
    ///
    /// Every range that is read through it must be valid for the whole read.
    pub(crate) unsafe fn anywhere(
        allocator: &Arc<Allocator>,
        device: Option<Arc<OpenDevice>>,
    ) -> Self {
        let zero = std::ptr::with_exposed_provenance_mut(0);
        let mut memory = Self::new(allocator, zero, isize::MAX as u64, false);
        memory.device = device;
        memory
    }

    /// `None` for host memory.
    #[inline]
    pub(crate) fn device(&self) -> Option<&Arc<OpenDevice>> {
        self.device.as_ref()
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    /// Whether a page fault may wait for a file system. Such a wait must not hold up other peers.
    pub(crate) fn may_stall(&self) -> bool {
        self.pages.may_stall
    }

    /// Whether only the kernel may touch the bytes, because the processor could raise SIGBUS.
    #[inline]
    pub(crate) fn may_fault(&self) -> bool {
        self.pages.may_fault
    }

    /// Whether an ordinary copy by the processor is safe: it is host memory, and cannot fault.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.device.is_none() && !self.may_fault()
    }

    pub(crate) fn shared_file(&self) -> Option<&File> {
        self.file.as_ref().map(|shared| &shared.file)
    }

    /// The handle of the one GPU allocation that holds it.
    pub(crate) fn export(&self) -> Result<IpcHandle> {
        let on_host = || Error::invalid("only GPU memory has an IPC handle");
        let device = self.device.as_ref().ok_or_else(on_host)?;
        let (_lease, start) = (self.gate.enter().ok_or_else(Self::deregistered)?, self.base as u64);
        let export = || {
            let export = device.export(start..start + self.len)?;
            let handle = export.handle;
            self.pins.lock().push(Box::new(export));
            Ok(handle)
        };
        self.export.get_or_init(|| Box::new(export())).as_ref().clone()
    }

    /// The numbers of the 2 MiB ranges that `spans` touch and that have no huge page yet.
    pub(super) fn unpromoted(&self, spans: &[libc::iovec]) -> Vec<usize> {
        self.file.as_ref().map(|file| file.huge.lacking(self.base, spans)).unwrap_or_default()
    }

    /// Gives those ranges their huge pages. It is slow, and needs a lease.
    pub(super) fn promote(&self, pages: &[usize]) {
        let Some(file) = &self.file else { return };
        pages.iter().for_each(|&page| file.huge.promote(self.base, page));
    }

    fn promote_range(&self, start: *mut u8, len: usize) {
        self.promote(&self.unpromoted(&[libc::iovec { iov_base: start.cast(), iov_len: len }]));
    }

    /// Gives all of the memory huge pages. Call it before pinning, since pinned pages cannot be promoted,
    /// and before another thread can reach the memory, since it takes no lease.
    pub(crate) fn promote_all(&self) {
        self.promote_range(self.base, self.len as usize);
    }

    #[inline]
    pub(crate) fn allocator(&self) -> &Arc<Allocator> {
        &self.allocator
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

    /// Counts it as one of the program's regions, until it is closed or dropped.
    pub(crate) fn count_as_region(&mut self) {
        let share = UsageShare::new(&self.allocator, self.len, self.device.is_some());
        *self.usage.get_mut() = Some(share);
    }

    /// Closes its gate.
    pub(super) fn close(&self) {
        self.gate.close();
        *self.usage.lock() = None;
    }

    /// Records what a transport has registered. `pins` are ended before the bytes are freed.
    pub(crate) fn add_registration(
        &mut self,
        by: Transport,
        notes: impl Any + Send + Sync,
        pins: Option<Box<dyn Pins>>,
    ) {
        self.registrations.push((by, Box::new(notes)));
        self.pins.get_mut().extend(pins);
    }

    #[inline]
    pub(crate) fn registration<T: Any>(&self, by: Transport) -> Option<&T> {
        self.registrations.iter().find(|(its, _)| *its == by)?.1.downcast_ref()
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
        let is_inward = to.addr().wrapping_sub(self.base.addr()) < self.len as usize;
        match &self.device {
            _ if len == 0 => {}
            None if self.may_fault() => {
                let mut copy = CheckedCopy::new(is_inward);
                // SAFETY: the caller's promise is the same.
                unsafe { copy.push(from, to, len) }?;
                copy.finish()?;
            }
            // SAFETY: as above.
            None => unsafe { racy_copy(from, to, len) },
            Some(device) => {
                let (host, gpu) = (CopySide::Host, CopySide::Device);
                let mut moves = CopyList::new(if is_inward { [host, gpu] } else { [gpu, host] });
                moves.push(from, to, len);
                // SAFETY: as above.
                unsafe { device.copy(&moves) }?;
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
}
