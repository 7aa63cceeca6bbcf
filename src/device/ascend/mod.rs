//! Huawei's Ascend NPUs, through AscendCL, which is loaded at run time.
//!
//! Each NPU is used through its default context, which is the one that `torch_npu` uses. We never reset a
//! device, since that can destroy the program's own streams. No NIC of the host can reach this memory.

mod driver;
mod exports;

use std::ffi::CStr;
use std::ops::Range;
use std::ptr::null;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use self::driver::*;
use self::exports::{ExportedKeys, key_of};
use super::copy_list::{CopyList, CopySide};
use super::gpu::{Gpu, GpuVendor};
use super::vendor::{GpuContext, MemoryKind, RawHandle, Vendor, VendorEntry, call, text, written};
use crate::error::Result;

pub(super) const ENTRY: VendorEntry = VendorEntry {
    load: |only_if_loaded| Ok(Arc::new(AclDriver::open(only_if_loaded)?)),
    pinned_files: &["/dev/davinci", "/dev/devmm_svm"],
};

impl AclDriver {
    fn current_context(&self) -> Result<RawHandle> {
        // SAFETY: it writes only `context`.
        written(|context| unsafe { call!(self, aclrtGetCurrentContext(context)) })
    }

    /// Runs `calls`, and then restores the thread's context. AscendCL has no way to leave it with none.
    fn restoring<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let (earlier, result) = (self.current_context(), calls());
        // SAFETY: the context was this thread's a moment ago.
        let _ = earlier.map(|context| unsafe { (self.aclrtSetCurrentContext)(context) });
        result
    }
}

impl Vendor for AclDriver {
    fn list(&self) -> Result<Vec<Gpu>> {
        // SAFETY: a null path means the default settings.
        match unsafe { (self.aclInit)(null()) } {
            STARTED_ALREADY => {}
            code => self.check("aclInit", code)?,
        }
        // SAFETY: it writes only `count`.
        let count = written(|count| unsafe { call!(self, aclrtGetDeviceCount(count)) })?;
        // SAFETY: it gives null, or a string that is never freed.
        let name = unsafe { (self.aclrtGetSocName)().as_ref().map(|name| CStr::from_ptr(name)) };
        let name = name.unwrap_or(c"Ascend").to_string_lossy();
        let describe = |index| {
            let address = self.aclrtDeviceGetPCIBusId.and_then(|ask| {
                // SAFETY: it writes at most `room` bytes.
                text(|to, room| self.check("", unsafe { ask(index as i32, to, room) })).ok()
            });
            let pci_address = address.unwrap_or_default().to_ascii_lowercase();
            Gpu { index, vendor: GpuVendor::Ascend, name: name.to_string(), pci_address }
        };
        Ok((0..count).map(describe).collect())
    }

    fn current(&self) -> Option<u32> {
        // SAFETY: it writes only `device`.
        written(|device| unsafe { call!(self, aclrtGetDevice(device)) }).ok()?.try_into().ok()
    }

    fn locate(&self, address: u64) -> Option<u32> {
        // SAFETY: it writes only `facts`. The address is only looked up.
        let facts =
            written(|facts| unsafe { call!(self, aclrtPointerGetAttributes(address, facts)) });
        let location = facts.ok()?.location;
        (location.kind == ON_DEVICE).then_some(location.id)
    }

    /// It is the process's number on the host, also inside a container.
    fn importer_id(&self) -> Option<u32> {
        // SAFETY: it writes only `id`.
        written(|id| unsafe { call!(self, aclrtDeviceGetBareTgid(id)) }).ok()?.try_into().ok()
    }

    fn open(self: Arc<Self>, index: u32) -> Result<Box<dyn GpuContext>> {
        let context = self.restoring(|| {
            // SAFETY: it takes a number.
            unsafe { call!(self, aclrtSetDevice(index as i32)) }?;
            self.current_context()
        })?;
        Ok(Box::new(AclDevice { driver: self, index, context, exports: Mutex::default() }))
    }
}

struct AclDevice {
    driver: Arc<AclDriver>,
    index: u32,
    context: RawHandle,
    exports: Mutex<ExportedKeys>,
}

impl GpuContext for AclDevice {
    fn within(&self, calls: &mut dyn FnMut()) -> Result<()> {
        self.driver.restoring(|| {
            let (exchange, mut mode) =
                (self.driver.aclmdlRICaptureThreadExchangeMode, CAPTURE_MODE_RELAXED);
            // SAFETY: the context lives as long as the process. `exchange` swaps `mode` with this thread's.
            unsafe {
                call!(self.driver, aclrtSetCurrentContext(self.context))?;
                exchange(&raw mut mode);
            }
            calls();
            // SAFETY: as above.
            unsafe { exchange(&raw mut mode) };
            Ok(())
        })
    }

    fn allocation_around(&self, address: u64) -> Result<Range<u64>> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: it writes only `start` and `len`.
        unsafe {
            call!(self.driver, aclrtMemGetAddressRange(address, &raw mut start, &raw mut len))
        }?;
        Ok(start..start + len as u64)
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<u64> {
        // SAFETY: each writes only `start`.
        written(|start| unsafe {
            match kind {
                MemoryKind::Device => call!(self.driver, aclrtMalloc(start, len, HUGE_PAGES_FIRST)),
                MemoryKind::Pinned => call!(self.driver, aclrtMallocHost(start, len)),
            }
        })
    }

    unsafe fn free(&self, kind: MemoryKind, start: u64) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe {
            match kind {
                MemoryKind::Device => call!(self.driver, aclrtFree(start)),
                MemoryKind::Pinned => call!(self.driver, aclrtFreeHost(start)),
            }
        }
    }

    fn create_stream(&self) -> Result<RawHandle> {
        // SAFETY: it writes only `stream`.
        written(|stream| unsafe { call!(self.driver, aclrtCreateStream(stream)) })
    }

    unsafe fn destroy_stream(&self, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.driver, aclrtDestroyStream(stream)) }
    }

    unsafe fn synchronise(&self, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.driver, aclrtSynchronizeStream(stream)) }
    }

    unsafe fn start_zeroing(&self, start: u64, len: usize, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the range and the stream.
        unsafe { call!(self.driver, aclrtMemsetAsync(start, len, 0, len, stream)) }
    }

    unsafe fn start_copies(&self, moves: &CopyList, stream: RawHandle) -> Result<()> {
        let (driver, count) = (&self.driver, moves.len.len());
        let host = AclLocation { id: 0, kind: ON_HOST };
        let device = AclLocation { id: self.index, kind: ON_DEVICE };
        let (direction, sides) = match moves.sides.map(CopySide::is_on_host) {
            [true, _] => (HOST_TO_DEVICE, Some((host, device))),
            [_, true] => (DEVICE_TO_HOST, Some((device, host))),
            _ => (DEVICE_TO_DEVICE, None),
        };
        // SAFETY: the caller vouches for the ranges and the stream. The batch's lists have `count` items,
        // and its one set of attributes applies from copy 0 on.
        unsafe {
            if let Some((batch, (from, to))) = driver.aclrtMemcpyBatchAsync.zip(sides)
                && count > 1
            {
                let sides = AclBatchSides { to, from, reserved: [0; 16] };
                let (to, from, len) = (moves.to.as_ptr(), moves.from.as_ptr(), moves.len.as_ptr());
                let code = batch(to, len, from, len, count, &sides, &0, 1, &mut 0, stream);
                if code != NOT_SUPPORTED {
                    return driver.check("aclrtMemcpyBatchAsync", code);
                }
            }
            moves.iter().try_for_each(|(from, to, len)| {
                call!(driver, aclrtMemcpyAsync(to, len, from, len, direction, stream))
            })
        }
    }

    fn create_event(&self) -> Result<RawHandle> {
        let flags = EVENT_TRACKS_PROGRESS;
        // SAFETY: it writes only `event`.
        written(|event| unsafe { call!(self.driver, aclrtCreateEventExWithFlag(event, flags)) })
    }

    unsafe fn destroy_event(&self, event: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        unsafe { call!(self.driver, aclrtDestroyEvent(event)) }
    }

    unsafe fn record(&self, event: RawHandle, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { call!(self.driver, aclrtRecordEvent(event, stream)) }
    }

    unsafe fn is_reached(&self, event: RawHandle) -> Result<bool> {
        // SAFETY: it writes only `status`, and the caller vouches for the event.
        let status =
            written(|status| unsafe { call!(self.driver, aclrtQueryEventStatus(event, status)) });
        Ok(status? == EVENT_COMPLETE)
    }

    fn export(&self, allocation: Range<u64>) -> Result<[u8; 64]> {
        self.exports.lock().add(&self.driver, allocation)
    }

    fn admit(&self, start: u64, importer: Option<u32>) -> Result<()> {
        self.exports.lock().admit(&self.driver, start, importer)
    }

    fn end_export(&self, start: u64) -> Result<()> {
        self.exports.lock().remove(&self.driver, start)
    }

    fn import(&self, handle: &[u8; 64]) -> Result<u64> {
        let (key, flags) = (key_of(handle), IMPORT_WITH_PEER_ACCESS);
        // SAFETY: the key ends in a NUL, and it writes only `start`.
        written(|start| unsafe { call!(self.driver, aclrtIpcMemImportByKey(start, &key, flags)) })
    }

    unsafe fn end_import(&self, handle: &[u8; 64], _: u64) -> Result<()> {
        // SAFETY: the key ends in a NUL, and the caller vouches that it is imported.
        unsafe { call!(self.driver, aclrtIpcMemClose(&key_of(handle))) }
    }
}
