//! AMD GPUs, through the HIP runtime, which is loaded at run time.

mod driver;
#[cfg(test)]
mod tests;

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null;
use std::sync::Arc;

use self::driver::*;
use super::copy_list::CopyList;
use super::gpu::{Gpu, GpuVendor};
use super::vendor::{GpuContext, MemoryKind, RawHandle, Vendor, VendorEntry, call, text, written};
use crate::error::{Error, Result};

pub(super) const ENTRY: VendorEntry = VendorEntry {
    load: |only_if_loaded| Ok(Arc::new(HipDriver::open(only_if_loaded)?)),
    pinned_files: &["/dev/kfd", "/dev/dri/renderD"],
};

impl HipDriver {
    fn current_device(&self) -> Result<c_int> {
        // SAFETY: it writes only `device`.
        written(|device| unsafe { call!(self, hipGetDevice(device)) })
    }
}

impl Vendor for HipDriver {
    fn list(&self) -> Result<Vec<Gpu>> {
        // SAFETY: it writes only `count`.
        let count = written(|count| unsafe { call!(self, hipGetDeviceCount(count)) })?;
        let describe = |device| {
            // SAFETY: each writes at most `room` bytes.
            let (name, address) = unsafe {
                (
                    text(|to, room| call!(self, hipDeviceGetName(to, room, device)))?,
                    text(|to, room| call!(self, hipDeviceGetPCIBusId(to, room, device)))?,
                )
            };
            let pci_address = address.to_ascii_lowercase();
            Ok(Gpu { index: device as u32, vendor: GpuVendor::Rocm, name, pci_address })
        };
        (0..count).map(describe).collect()
    }

    fn current(&self) -> Option<u32> {
        self.is_started().then(|| self.current_device().ok())??.try_into().ok()
    }

    fn locate(&self, address: u64) -> Option<u32> {
        // SAFETY: it writes only `facts`. The address is only looked up.
        let ask =
            || written(|facts| unsafe { call!(self, hipPointerGetAttributes(facts, address)) });
        let facts = self.is_started().then(ask)?.ok()?;
        let is_on_device = matches!(facts.kind, MEMORY_TYPE_DEVICE | MEMORY_TYPE_MANAGED);
        facts.device.try_into().ok().filter(|_| is_on_device)
    }

    fn open(self: Arc<Self>, index: u32) -> Result<Box<dyn GpuContext>> {
        Ok(Box::new(HipDevice { driver: self, device: index as c_int }))
    }
}

struct HipDevice {
    driver: Arc<HipDriver>,
    device: c_int,
}

impl GpuContext for HipDevice {
    fn within(&self, calls: &mut dyn FnMut()) -> Result<()> {
        let (earlier, mut mode) = (self.driver.current_device()?, CAPTURE_MODE_RELAXED);
        // SAFETY: the first takes a number, and the second swaps `mode` with this thread's.
        unsafe {
            call!(self.driver, hipSetDevice(self.device))?;
            let _ = call!(self.driver, hipThreadExchangeStreamCaptureMode(&raw mut mode));
        }
        calls();
        // SAFETY: as above.
        unsafe {
            let _ = call!(self.driver, hipThreadExchangeStreamCaptureMode(&raw mut mode));
            let _ = call!(self.driver, hipSetDevice(earlier));
        }
        Ok(())
    }

    fn allocation_around(&self, address: u64) -> Result<Range<u64>> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: it writes only `start` and `len`.
        unsafe {
            call!(self.driver, hipMemGetAddressRange(&raw mut start, &raw mut len, address))
        }?;
        Ok(start..start + len as u64)
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<u64> {
        let (driver, for_all_devices) = (&self.driver, HOST_ALLOC_PORTABLE);
        // SAFETY: each writes only `start`.
        written(|start| unsafe {
            match kind {
                MemoryKind::Device => call!(driver, hipMalloc(start, len)),
                MemoryKind::Pinned => call!(driver, hipHostMalloc(start, len, for_all_devices)),
            }
        })
    }

    unsafe fn free(&self, kind: MemoryKind, start: u64) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe {
            match kind {
                MemoryKind::Device => call!(self.driver, hipFree(start)),
                MemoryKind::Pinned => call!(self.driver, hipHostFree(start)),
            }
        }
    }

    fn create_stream(&self) -> Result<RawHandle> {
        // SAFETY: it writes only `to`.
        written(|to| unsafe {
            call!(self.driver, hipStreamCreateWithFlags(to, STREAM_NON_BLOCKING))
        })
    }

    unsafe fn destroy_stream(&self, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.driver, hipStreamDestroy(stream)) }
    }

    unsafe fn synchronise(&self, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.driver, hipStreamSynchronize(stream)) }
    }

    unsafe fn start_zeroing(&self, start: u64, len: usize, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the range and the stream.
        unsafe { call!(self.driver, hipMemsetAsync(start, 0, len, stream)) }
    }

    unsafe fn start_copies(&self, moves: &CopyList, stream: RawHandle) -> Result<()> {
        let (driver, count) = (&self.driver, moves.len.len());
        // SAFETY: the caller vouches for the ranges and the stream. The batch's lists have `count` items.
        unsafe {
            if let Some(batch) = driver.hipMemcpyBatchAsync.filter(|_| count > 1) {
                let (to, from, len) = (moves.to.as_ptr(), moves.from.as_ptr(), moves.len.as_ptr());
                // Its first releases take no attributes.
                match batch(to, from, len, count, null(), &0, 0, &mut 0, stream) {
                    NOT_SUPPORTED => driver.forget_error(),
                    code => return driver.check("hipMemcpyBatchAsync", code),
                }
            }
            moves.iter().try_for_each(|(from, to, len)| {
                call!(driver, hipMemcpyAsync(to, from, len, COPY_BY_ADDRESS, stream))
            })
        }
    }

    fn create_event(&self) -> Result<RawHandle> {
        // SAFETY: it writes only `to`.
        written(|to| unsafe {
            call!(self.driver, hipEventCreateWithFlags(to, EVENT_DISABLE_TIMING))
        })
    }

    unsafe fn destroy_event(&self, event: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        unsafe { call!(self.driver, hipEventDestroy(event)) }
    }

    unsafe fn record(&self, event: RawHandle, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { call!(self.driver, hipEventRecord(event, stream)) }
    }

    unsafe fn is_reached(&self, event: RawHandle) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        let code = unsafe { (self.driver.hipEventQuery)(event) };
        match self.driver.check("the GPU's stream", code) {
            Err(_) if code == NOT_READY => Ok(false),
            reached => reached.map(|()| true),
        }
    }

    fn export(&self, allocation: Range<u64>) -> Result<[u8; 64]> {
        let mut handle = HipIpcHandle([0; 64]);
        // SAFETY: it writes only `handle`.
        unsafe { call!(self.driver, hipIpcGetMemHandle(&raw mut handle, allocation.start)) }?;
        Ok(handle.0)
    }

    fn import(&self, handle: &[u8; 64]) -> Result<u64> {
        let (handle, flags) = (HipIpcHandle(*handle), LAZY_ENABLE_PEER_ACCESS);
        // SAFETY: it writes only `start`, and the driver checks the handle.
        written(|start| unsafe { call!(self.driver, hipIpcOpenMemHandle(start, handle, flags)) })
    }

    unsafe fn end_import(&self, _: &[u8; 64], start: u64) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe { call!(self.driver, hipIpcCloseMemHandle(start)) }
    }

    /// HSA exports the driver's whole buffer, and alone says where the pages lie in it. HIP's own call drops
    /// that offset.
    fn expose(&self, pages: Range<u64>) -> Result<(OwnedFd, u64)> {
        let too_old = || Error::unsupported("this ROCm makes no dma-buf");
        let export = self.driver.hsa_amd_portable_export_dmabuf.ok_or_else(too_old)?;
        let (mut fd, mut offset, len) = (-1, 0, (pages.end - pages.start) as usize);
        // SAFETY: it writes only `fd` and `offset`. On success `fd` is a new descriptor.
        match unsafe { export(pages.start, len, &raw mut fd, &raw mut offset) } {
            // SAFETY: as above.
            SUCCESS => Ok((unsafe { OwnedFd::from_raw_fd(fd) }, offset)),
            code => Err(Error::unsupported(format!("HSA makes no dma-buf: error {code:#x}"))),
        }
    }
}
