//! Device memory, which only its vendor's driver can touch.
//!
//! A vendor is a folder that implements `Vendor` and `Device`, and a row in `VENDORS`. It must put
//! device memory in the process's one address space. A process uses the GPUs of one vendor.
//!
//! Only one other module names a vendor: `memory::rights` knows the file behind CUDA's pinned pages.

#![allow(unsafe_code)]

mod cuda;
mod events;
mod gpu;

use std::any::Any;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

pub(crate) use events::{DeviceEvent, EventStatus};
use rustix_futex_sync::Mutex;

use self::events::EventWatcher;
pub use self::gpu::{Gpu, IpcHandle};
use crate::error::{Error, Result};

/// Loads a vendor's driver. With `only_if_loaded`, it succeeds only if the process has the driver
/// already. The error says what is missing.
type LoadVendor = fn(only_if_loaded: bool) -> Result<Arc<dyn Vendor>>;

/// The vendors, in order of preference. GPU indices are those of the first vendor that has a GPU.
const VENDORS: &[LoadVendor] = &[cuda::load];

pub(crate) trait Vendor: Send + Sync {
    fn list(&self) -> Result<Vec<Gpu>>;

    /// The device that the calling thread works on. It must not start the driver.
    fn current(&self) -> Option<u32>;

    /// The device that an address is on, if any. It must not start the driver.
    fn locate(&self, address: u64) -> Option<u32>;

    fn open(self: Arc<Self>, index: u32) -> Result<Arc<dyn Device>>;
}

/// One open device. Any thread may call its methods, and they may block.
pub(crate) trait Device: Send + Sync {
    fn allocation_around(&self, address: u64) -> Result<Range<u64>>;

    /// Allocates zeroed device memory. `len` must not be 0.
    fn allocate(self: Arc<Self>, len: u64) -> Result<DeviceAllocation>;

    /// Allocates host memory that the device copies to and from at full speed.
    fn allocate_pinned(self: Arc<Self>, len: u64) -> Result<DeviceAllocation>;

    /// Makes the copies, in any order. When it returns none is running, and with `Ok` all the
    /// bytes are in place.
    ///
    /// # Safety
    ///
    /// Each range must be valid: on the host, or on a device of this vendor.
    unsafe fn copy(&self, moves: &CopyList) -> Result<()>;

    /// Marks the present end of one of the program's streams.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of this device.
    unsafe fn record(self: Arc<Self>, stream: *mut c_void) -> Result<Box<dyn DeviceEvent>>;

    /// Wraps an event that the program has recorded.
    ///
    /// # Safety
    ///
    /// `event` must stay valid until `owner` is dropped.
    unsafe fn adopt(
        self: Arc<Self>,
        event: *mut c_void,
        owner: Box<dyn Any + Send>,
    ) -> Result<Box<dyn DeviceEvent>>;

    /// A handle with which another process can `import` the allocation that holds `address`.
    fn export(&self, address: u64) -> Result<IpcHandle>;

    fn import(self: Arc<Self>, handle: &[u8; 64]) -> Result<DeviceAllocation>;

    /// Prepares whole pages for a NIC to reach, and gives their dma-buf if there can be one.
    fn expose(&self, pages: Range<u64>) -> Result<OwnedFd>;
}

/// Memory that is valid until `owner` is dropped.
pub(crate) struct DeviceAllocation {
    pub(crate) range: Range<u64>,
    pub(crate) owner: Box<dyn Any + Send>,
}

/// A list of copies, as three lists of equal length.
#[derive(Default)]
pub(crate) struct CopyList {
    pub(crate) from: Vec<u64>,
    pub(crate) to: Vec<u64>,
    pub(crate) len: Vec<usize>,
}

impl CopyList {
    pub(super) fn push(&mut self, from: *const u8, to: *mut u8, len: usize) {
        self.from.push(from.expose_provenance() as u64);
        self.to.push(to.expose_provenance() as u64);
        self.len.push(len);
    }
}

/// Starts drivers in turn, until one has a GPU. If none has, the result is that of the first.
fn first_with_gpus(
    vendors: impl Iterator<Item = Result<Arc<dyn Vendor>>>,
) -> Result<(Arc<dyn Vendor>, Vec<Gpu>)> {
    let mut first = None;
    for vendor in vendors {
        match vendor.and_then(|vendor| Ok((Arc::clone(&vendor), vendor.list()?))) {
            Ok((vendor, gpus)) if !gpus.is_empty() => return Ok((vendor, gpus)),
            without => _ = first.get_or_insert(without),
        }
    }
    first.expect("there is a vendor")
}

impl Gpu {
    /// Loads and starts the driver, and lists its GPUs. The error says what is missing.
    pub fn list() -> Result<Vec<Self>> {
        first_with_gpus(VENDORS.iter().map(|load| load(false))).map(|(_, gpus)| gpus)
    }

    /// The index of the GPU that the calling thread works on, if any. It starts no driver.
    pub fn current() -> Option<u32> {
        VENDORS.iter().find_map(|load| load(true).ok()?.current())
    }
}

/// The drivers and devices that one engine has opened. Any thread may use it.
pub(crate) struct Devices {
    vendors: Vec<(LoadVendor, OnceLock<Arc<dyn Vendor>>)>,
    opened: Mutex<HashMap<u32, Arc<OpenDevice>>>,
    pub(crate) events: EventWatcher,
}

pub(crate) struct OpenDevice {
    pub(crate) gpu: Gpu,
    pub(crate) driver: Arc<dyn Device>,
    vendor: Arc<dyn Vendor>,
}

impl Default for Devices {
    fn default() -> Self {
        Self::of(VENDORS)
    }
}

impl Devices {
    pub(crate) fn of(vendors: &[LoadVendor]) -> Self {
        let vendors = vendors.iter().map(|&load| (load, OnceLock::new())).collect();
        Self { vendors, opened: Mutex::default(), events: EventWatcher::default() }
    }

    fn vendors(&self, only_if_loaded: bool) -> impl Iterator<Item = Result<Arc<dyn Vendor>>> {
        self.vendors.iter().map(move |(load, known)| {
            let vendor = known.get().cloned().map_or_else(|| load(only_if_loaded), Ok)?;
            Ok(Arc::clone(known.get_or_init(|| vendor)))
        })
    }

    pub(crate) fn open(&self, index: u32) -> Result<Arc<OpenDevice>> {
        let mut opened = self.opened.lock();
        if let Some(known) = opened.get(&index) {
            return Ok(Arc::clone(known));
        }
        let (vendor, gpus) = first_with_gpus(self.vendors(false))?;
        let missing =
            || Error::invalid(format!("there is no GPU {index}: this process sees {}", gpus.len()));
        let gpu = gpus.iter().find(|gpu| gpu.index == index).cloned().ok_or_else(missing)?;
        let device = OpenDevice { gpu, driver: Arc::clone(&vendor).open(index)?, vendor };
        Ok(Arc::clone(opened.entry(index).or_insert(Arc::new(device))))
    }

    /// The device that holds all of `range`, or `None` if it does not begin in device memory. A process
    /// that has not loaded a driver has no such memory, so this loads none.
    pub(crate) fn holding(&self, range: Range<u64>) -> Result<Option<Arc<OpenDevice>>> {
        let located = self.vendors(true).flatten().find_map(|vendor| vendor.locate(range.start));
        let Some(index) = located else { return Ok(None) };
        // If another vendor's driver has located it, the loop refuses it.
        let (device, mut next) = (self.open(index)?, range.start);
        while next < range.end {
            let is_on_device = device.vendor.locate(next) == Some(index);
            match is_on_device.then(|| device.driver.allocation_around(next)) {
                Some(Ok(allocation)) if allocation.end > next => next = allocation.end,
                _ => {
                    let (start, len) = (range.start, range.end - range.start);
                    return Err(Error::invalid(format!(
                        "{len} bytes at {start:#x} run past the memory of GPU {index}, at {next:#x}"
                    )));
                }
            }
        }
        Ok(Some(device))
    }
}
