//! Device memory, which only its vendor's driver can touch.
//!
//! Another vendor implements `Vendor` and `Device`, and is added to `load`. Both must put device
//! memory in the process's one address space.
#![allow(unsafe_code)]

mod cuda;
mod events;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix_futex_sync::Mutex;

pub(crate) use events::{Marker, Signal};

use self::events::Watcher;
use super::{Grants, Memory};
use crate::error::{Error, Result};
use crate::{Gpu, IpcHandle, limits};

pub(crate) trait Vendor: Send + Sync {
    fn list(&self) -> Result<Vec<Gpu>>;

    /// The one that the calling thread works on. It must not start the driver.
    fn current(&self) -> Option<u32>;

    /// The device that an address is on, if any. It must not start the driver.
    fn locate(&self, address: u64) -> Option<u32>;

    fn open(self: Arc<Self>, index: u32) -> Result<Arc<dyn Device>>;
}

/// Any thread may call these, and they may block.
pub(crate) trait Device: Send + Sync {
    fn allocation_around(&self, address: u64) -> Result<Range<u64>>;

    /// Zeroed device memory, of more than no bytes.
    fn allocate(self: Arc<Self>, len: u64) -> Result<Held>;

    /// Host memory that the device copies to and from at full speed.
    fn allocate_pinned(self: Arc<Self>, len: u64) -> Result<Held>;

    /// Makes the copies, in any order. When it returns none is running, and with `Ok` all the
    /// bytes are in place.
    ///
    /// # Safety
    ///
    /// Each range must be valid: on the host, or on a device of this vendor.
    unsafe fn copy(&self, moves: &Moves) -> Result<()>;

    /// Marks the present end of one of the program's streams.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of this device.
    unsafe fn record(self: Arc<Self>, stream: *mut c_void) -> Result<Box<dyn Marker>>;

    /// Wraps an event that the program has recorded.
    ///
    /// # Safety
    ///
    /// `event` must stay valid until `owner` is dropped.
    unsafe fn adopt(
        self: Arc<Self>,
        event: *mut c_void,
        owner: Box<dyn Any + Send>,
    ) -> Result<Box<dyn Marker>>;

    /// What lets another process `import` the allocation around `address`.
    fn export(&self, address: u64) -> Result<IpcHandle>;

    fn import(self: Arc<Self>, handle: &[u8; 64]) -> Result<Held>;

    /// Readies whole pages for a NIC, and gives their dma-buf if there can be one.
    fn expose(&self, pages: Range<u64>) -> Result<OwnedFd>;
}

/// Memory that is valid until `owner` is dropped.
pub(crate) struct Held {
    pub(crate) range: Range<u64>,
    pub(crate) owner: Box<dyn Any + Send>,
}

/// Copies, as three lists of one length.
#[derive(Default)]
pub(crate) struct Moves {
    pub(crate) from: Vec<u64>,
    pub(crate) to: Vec<u64>,
    pub(crate) len: Vec<usize>,
}

impl Moves {
    pub(super) fn push(&mut self, from: *const u8, to: *mut u8, len: usize) {
        self.from.push(from.expose_provenance() as u64);
        self.to.push(to.expose_provenance() as u64);
        self.len.push(len);
    }
}

/// The error says what is missing.
pub(crate) fn load() -> Result<Arc<dyn Vendor>> {
    cuda::load(false)
}

/// A process that has not loaded a driver has no device memory, and need not pay for one.
pub(crate) fn already_loaded() -> Option<Arc<dyn Vendor>> {
    cuda::load(true).ok()
}

/// The devices that one engine has opened.
#[derive(Default)]
pub(crate) struct Accelerators {
    vendor: Mutex<Option<Arc<dyn Vendor>>>,
    opened: Mutex<HashMap<u32, Arc<Accelerator>>>,
    pub(crate) events: Watcher,
}

impl Accelerators {
    pub(crate) fn open(&self, index: u32) -> Result<Arc<Accelerator>> {
        let mut opened = self.opened.lock();
        if let Some(known) = opened.get(&index) {
            return Ok(Arc::clone(known));
        }
        let known = self.vendor.lock().clone();
        let vendor = known.map_or_else(load, Ok)?;
        let mut listed = vendor.list()?;
        let count = listed.len();
        listed.retain(|gpu| gpu.index == index);
        let gpu = listed.pop().ok_or_else(|| {
            Error::invalid(format!("there is no GPU {index}: this process sees {count}"))
        })?;
        let (staging, pinned) = Default::default();
        let accelerator = Accelerator { gpu, device: vendor.open(index)?, staging, pinned };
        Ok(Arc::clone(opened.entry(index).or_insert(Arc::new(accelerator))))
    }

    /// `None` if the range does not begin in device memory.
    pub(crate) fn holding(&self, range: Range<u64>) -> Result<Option<Arc<Accelerator>>> {
        let vendor = {
            let mut vendor = self.vendor.lock();
            *vendor = vendor.take().or_else(already_loaded);
            vendor.clone()
        };
        let Some(vendor) = vendor else { return Ok(None) };
        let Some(index) = vendor.locate(range.start) else { return Ok(None) };
        let (accelerator, mut next) = (self.open(index)?, range.start);
        while next < range.end {
            let found = (vendor.locate(next) == Some(index))
                .then(|| accelerator.device.allocation_around(next).ok());
            next = found
                .flatten()
                .map(|allocation| allocation.end)
                .filter(|&end| end > next)
                .ok_or_else(|| {
                    let (start, len) = (range.start, range.end - range.start);
                    Error::invalid(format!(
                        "{len} bytes at {start:#x} run past the memory of GPU {index}, at {next:#x}"
                    ))
                })?;
        }
        Ok(Some(accelerator))
    }
}

pub(crate) struct Accelerator {
    pub(crate) gpu: Gpu,
    pub(crate) device: Arc<dyn Device>,
    /// A buffer that nobody else holds is free.
    staging: Mutex<Vec<Arc<Memory>>>,
    /// How many have been asked for.
    pinned: AtomicUsize,
}

impl Accelerator {
    /// Pinned host memory for one slice.
    pub(crate) fn free_buffer(&self) -> Option<Arc<Memory>> {
        let mut pool = self.staging.lock();
        let free = pool.iter_mut().position(|buffer| Arc::get_mut(buffer).is_some())?;
        Some(Arc::clone(&pool[free]))
    }

    /// Stalled peers may hold every pinned buffer, so the others then get plain memory and do not
    /// wait. It may block.
    pub(crate) fn new_buffer(&self, grants: &Grants) -> Result<Arc<Memory>> {
        let len = limits::SLICE_BYTES as u64;
        if self.pinned.fetch_add(1, Ordering::Relaxed) < limits::PINNED_BUFFERS {
            match Arc::clone(&self.device).allocate_pinned(len) {
                Ok(held) => {
                    let buffer = Arc::new(Memory::held(grants, held, None));
                    self.staging.lock().push(Arc::clone(&buffer));
                    return Ok(buffer);
                }
                Err(error) => tracing::debug!(%error, "staging in memory that is not pinned"),
            }
        }
        Memory::allocate(grants, len).map(Arc::new)
    }
}
