//! The drivers and devices that one engine has opened. Any thread may use them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;

use super::VENDORS;
use super::events::EventWatcher;
use super::gpu::Gpu;
use super::open::OpenDevice;
use super::vendor::{LoadVendor, Vendor};
use crate::error::{Error, Result};
use crate::library;

pub(crate) struct Devices {
    loaders: Vec<LoadVendor>,
    loaded: Mutex<LoadedDrivers>,
    opened: Mutex<HashMap<u32, Arc<OpenDevice>>>,
    /// What a peer must `admit` before this process can import its memory, if an open device demands that.
    pub(crate) importer_id: OnceLock<u32>,
    pub(crate) events: EventWatcher,
}

/// The drivers that the process had when it had loaded that many libraries. Looking for one that it lacks
/// searches the disk, which would cost more than the rest of registering a region.
type LoadedDrivers = (Option<u64>, Vec<Arc<dyn Vendor>>);

impl Default for Devices {
    fn default() -> Self {
        Self::of(VENDORS.iter().map(|vendor| vendor.load).collect())
    }
}

impl Gpu {
    /// Loads and starts the driver, and lists its GPUs. The error says what is missing.
    pub fn list() -> Result<Vec<Self>> {
        Devices::default().first_with_gpus().map(|(_, gpus)| gpus)
    }

    /// The index of the GPU that the calling thread works on, if any. It starts no driver.
    pub fn current() -> Option<u32> {
        VENDORS.iter().find_map(|vendor| (vendor.load)(true).ok()?.current())
    }
}

impl Devices {
    pub(crate) fn of(loaders: Vec<LoadVendor>) -> Self {
        let (loaded, opened, importer_id, events) = Default::default();
        Self { loaders, loaded, opened, importer_id, events }
    }

    /// The drivers that the process has loaded already.
    fn loaded(&self) -> Vec<Arc<dyn Vendor>> {
        let (count, known) = (Some(library::loads_so_far()), self.loaded.lock().clone());
        if known.0 == count {
            return known.1;
        }
        let vendors: Vec<_> = self.loaders.iter().flat_map(|load| load(true)).collect();
        *self.loaded.lock() = (count, vendors.clone());
        vendors
    }

    /// Starts drivers in turn until one has a GPU, beginning with those that the program has loaded itself.
    fn first_with_gpus(&self) -> Result<(Arc<dyn Vendor>, Vec<Gpu>)> {
        let (mut without, mut reasons) = (None, Vec::new());
        let others = self.loaders.iter().map(|load| load(false));
        for vendor in self.loaded().into_iter().map(Ok).chain(others) {
            match vendor.and_then(|vendor| Ok((Arc::clone(&vendor), vendor.list()?))) {
                Ok((vendor, gpus)) if !gpus.is_empty() => return Ok((vendor, gpus)),
                Ok(empty) => without = Some(empty),
                Err(error) if reasons.iter().any(|known| known == error.message()) => {}
                Err(error) => reasons.push(error.message().to_owned()),
            }
        }
        let reasons = reasons.join("; ");
        without.ok_or_else(|| Error::unsupported(format!("no GPU's driver works here: {reasons}")))
    }

    pub(crate) fn open(&self, index: u32) -> Result<Arc<OpenDevice>> {
        let mut opened = self.opened.lock();
        if let Some(known) = opened.get(&index) {
            return Ok(Arc::clone(known));
        }
        let (vendor, gpus) = self.first_with_gpus()?;
        let missing =
            || Error::invalid(format!("there is no GPU {index}: this process sees {}", gpus.len()));
        let gpu = gpus.iter().find(|gpu| gpu.index == index).cloned().ok_or_else(missing)?;
        let device = Arc::new(OpenDevice::new(vendor, gpu)?);
        let _ = device.vendor.importer_id().map(|id| self.importer_id.set(id));
        Ok(Arc::clone(opened.entry(index).or_insert(device)))
    }

    /// The device that holds all of `range`, or `None` if it does not begin in device memory. A process
    /// that has not loaded a driver has no such memory, so this loads none.
    pub(crate) fn holding(&self, range: Range<u64>) -> Result<Option<Arc<OpenDevice>>> {
        let located = self.loaded().iter().find_map(|vendor| vendor.locate(range.start));
        let Some(index) = located else { return Ok(None) };
        // If another vendor's driver has located it, the loop refuses it.
        let (device, mut next) = (self.open(index)?, range.start);
        while next < range.end {
            let is_on_device = device.vendor.locate(next) == Some(index);
            match is_on_device.then(|| device.allocation_around(next)) {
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
