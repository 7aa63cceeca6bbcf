//! Device memory, which only its vendor's driver can touch.
//!
//! A vendor is a folder that implements the two traits of `vendor`, and a row in `VENDORS`. It must put
//! device memory in the process's one address space. A process uses the GPUs of one vendor.

#![allow(unsafe_code)]

mod ascend;
mod copy_list;
mod cuda;
mod events;
mod gpu;
mod open;
mod registry;
mod rocm;
mod vendor;

pub(crate) use self::copy_list::{CopyList, CopySide};
pub(crate) use self::events::EventStatus;
pub use self::gpu::{Gpu, GpuVendor, IpcHandle};
pub(crate) use self::open::{DeviceAllocation, IpcExport, OpenDevice};
pub(crate) use self::registry::Devices;
pub(crate) use self::vendor::RawHandle;
use self::vendor::VendorEntry;
#[cfg(test)]
pub(crate) use self::vendor::{GpuContext, MemoryKind, Vendor};

/// In order of preference.
const VENDORS: &[VendorEntry] = &[cuda::ENTRY, rocm::ENTRY, ascend::ENTRY];

/// How the names begin of the files behind the host pages that drivers pin.
pub(crate) fn pinned_files() -> impl Iterator<Item = &'static str> {
    VENDORS.iter().flat_map(|vendor| vendor.pinned_files).copied()
}
