//! NVIDIA GPUs, through the driver API, which is loaded at run time.
//!
//! Each GPU is used through its primary context, which is the one that the runtime API and PyTorch use.

mod context;
mod driver;
mod kernel;
#[cfg(test)]
mod tests;

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use self::context::PrimaryContext;
use self::driver::*;
use super::gpu::{Gpu, GpuVendor};
use super::vendor::{GpuContext, Vendor, VendorEntry, call, text, written};
use crate::error::Result;

pub(super) const ENTRY: VendorEntry = VendorEntry {
    load: |only_if_loaded| Ok(Arc::new(CudaDriver::open(only_if_loaded)?)),
    pinned_files: &["/dev/nvidia"],
};

impl CudaDriver {
    fn handle_of(&self, index: u32) -> Result<c_int> {
        // SAFETY: it writes only `device`.
        written(|device| unsafe { call!(self, cuDeviceGet(device, index as c_int)) })
    }
}

impl Vendor for CudaDriver {
    fn list(&self) -> Result<Vec<Gpu>> {
        // SAFETY: they write only `count`.
        let count = written(|count| unsafe {
            call!(self, cuInit(0)).and_then(|()| call!(self, cuDeviceGetCount(count)))
        })?;
        let describe = |index| {
            let device = self.handle_of(index)?;
            // SAFETY: each writes at most `room` bytes.
            let (name, address) = unsafe {
                (
                    text(|to, room| call!(self, cuDeviceGetName(to, room, device)))?,
                    text(|to, room| call!(self, cuDeviceGetPCIBusId(to, room, device)))?,
                )
            };
            let pci_address = address.to_ascii_lowercase();
            Ok(Gpu { index, vendor: GpuVendor::Cuda, name, pci_address })
        };
        (0..count as u32).map(describe).collect()
    }

    fn current(&self) -> Option<u32> {
        // SAFETY: it writes only `device`.
        let device = written(|device| unsafe { call!(self, cuCtxGetDevice(device)) }).ok()?;
        let mut handles = (0..).map_while(|index| self.handle_of(index).ok());
        handles.position(|its| its == device)?.try_into().ok()
    }

    fn locate(&self, address: u64) -> Option<u32> {
        let mut asked = [ATTRIBUTE_MEMORY_TYPE, ATTRIBUTE_DEVICE_ORDINAL];
        let (mut kind, mut index) = (0u32, 0 as c_int);
        let mut answers: [*mut c_void; 2] = [(&raw mut kind).cast(), (&raw mut index).cast()];
        let (asked, answers) = (asked.as_mut_ptr(), answers.as_mut_ptr());
        // SAFETY: each answer has its attribute's type. The address is only looked up. It needs no
        // context, leaves zeros for an unknown address, and fails if the driver has not been started.
        unsafe { call!(self, cuPointerGetAttributes(2, asked, answers, address)) }.ok()?;
        // Managed memory reports this type too, and so counts as device memory.
        index.try_into().ok().filter(|_| kind == MEMORY_TYPE_DEVICE)
    }

    fn open(self: Arc<Self>, index: u32) -> Result<Box<dyn GpuContext>> {
        let device = self.handle_of(index)?;
        Ok(Box::new(PrimaryContext::retain(self, device)?))
    }
}
