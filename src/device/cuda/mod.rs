//! NVIDIA GPUs, through the driver API, which is loaded at run time. Any thread may make these calls.
//!
//! Each GPU is used through its primary context, which is the one that the runtime API and PyTorch
//! use. Copies go on streams of our own, which never wait for the program's.
#![allow(unsafe_code)]

mod driver;

use std::any::Any;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use self::driver::*;
use super::gpu::{Gpu, IpcHandle};
use super::{CopyList, Device, DeviceAllocation, DeviceEvent, Vendor};
use crate::error::{Error, Result};

pub(super) fn load(only_if_loaded: bool) -> Result<Arc<dyn Vendor>> {
    Ok(Arc::new(CudaDriver::open(only_if_loaded)?))
}

/// Calls the driver, and turns its code into a `Result`. Use it inside an `unsafe` block.
macro_rules! cuda {
    ($driver:expr, $call:ident($($argument:expr),*)) => {
        $driver.check(stringify!($call), ($driver.$call)($($argument),*))
    };
}

impl CudaDriver {
    fn handle_of(&self, index: u32) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: it writes only `device`.
        unsafe { cuda!(self, cuDeviceGet(&raw mut device, index as c_int)) }.map(|()| device)
    }
}

fn text(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut bytes = [0u8; 256];
    fill(bytes.as_mut_ptr().cast(), bytes.len() as c_int - 1)?;
    Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into())
}

impl Vendor for CudaDriver {
    fn list(&self) -> Result<Vec<Gpu>> {
        let mut count = 0;
        // SAFETY: they write only `count`.
        unsafe {
            cuda!(self, cuInit(0)).and_then(|()| cuda!(self, cuDeviceGetCount(&raw mut count)))
        }?;
        let describe = |index| {
            let device = self.handle_of(index)?;
            // SAFETY: each writes at most `room` bytes.
            let (name, address) = unsafe {
                (
                    text(|to, room| cuda!(self, cuDeviceGetName(to, room, device)))?,
                    text(|to, room| cuda!(self, cuDeviceGetPCIBusId(to, room, device)))?,
                )
            };
            Ok(Gpu { index, name, pci_address: address.to_ascii_lowercase() })
        };
        (0..count as u32).map(describe).collect()
    }

    fn current(&self) -> Option<u32> {
        let mut device = 0;
        // SAFETY: it writes only `device`.
        unsafe { cuda!(self, cuCtxGetDevice(&raw mut device)) }.ok()?;
        (0..)
            .map_while(|index| self.handle_of(index).ok())
            .position(|its| its == device)?
            .try_into()
            .ok()
    }

    fn locate(&self, address: u64) -> Option<u32> {
        let mut asked = [ATTRIBUTE_MEMORY_TYPE, ATTRIBUTE_DEVICE_ORDINAL];
        let (mut kind, mut index) = (0u32, 0 as c_int);
        let mut answers: [*mut c_void; 2] = [(&raw mut kind).cast(), (&raw mut index).cast()];
        // SAFETY: each answer has its attribute's type. The address is only looked up. It needs no
        // context, leaves zeros for an unknown address, and fails if the driver has not been started.
        unsafe {
            cuda!(
                self,
                cuPointerGetAttributes(2, asked.as_mut_ptr(), answers.as_mut_ptr(), address)
            )
        }
        .ok()?;
        // Managed memory reports this type too, and so counts as device memory.
        index.try_into().ok().filter(|_| kind == MEMORY_TYPE_DEVICE)
    }

    fn open(self: Arc<Self>, index: u32) -> Result<Arc<dyn Device>> {
        let (device, mut context) = (self.handle_of(index)?, null_mut());
        // SAFETY: it writes only `context`.
        unsafe { cuda!(self, cuDevicePrimaryCtxRetain(&raw mut context, device)) }?;
        Ok(Arc::new(PrimaryContext { driver: self, device, context, streams: Mutex::default() }))
    }
}

struct PrimaryContext {
    driver: Arc<CudaDriver>,
    device: c_int,
    context: RawHandle,
    /// Our idle streams. There are as many streams as copies have ever run at once.
    streams: Mutex<Vec<RawHandle>>,
}

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for PrimaryContext {}
// SAFETY: as above.
unsafe impl Sync for PrimaryContext {}

impl PrimaryContext {
    /// Runs `calls` with this context current. The thread may be the program's own, so its earlier
    /// context is restored afterwards.
    fn within<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: we have retained the context.
        unsafe { cuda!(self.driver, cuCtxPushCurrent_v2(self.context)) }?;
        // Without relaxed capture mode, our calls would break a graph that another thread is capturing.
        let (mut mode, mut popped) = (CAPTURE_MODE_RELAXED, null_mut());
        // SAFETY: it swaps `mode` with this thread's.
        unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(&raw mut mode) };
        let result = calls();
        // SAFETY: they write only `mode` and `popped`.
        unsafe {
            (self.driver.cuThreadExchangeStreamCaptureMode)(&raw mut mode);
            (self.driver.cuCtxPopCurrent_v2)(&raw mut popped);
        }
        result
    }

    /// Gives `enqueue` a stream, and waits for the work that it has put there, even if it then fails.
    fn on_stream(&self, enqueue: impl FnOnce(RawHandle) -> Result<()>) -> Result<()> {
        self.within(|| {
            let mut stream = self.streams.lock().pop().unwrap_or(null_mut());
            if stream.is_null() {
                // SAFETY: it writes only `stream`.
                unsafe {
                    cuda!(self.driver, cuStreamCreate(&raw mut stream, STREAM_NON_BLOCKING))
                }?;
            }
            let enqueued = enqueue(stream);
            // SAFETY: the stream is of this context, and ours alone.
            let finished = unsafe { cuda!(self.driver, cuStreamSynchronize(stream)) };
            self.streams.lock().push(stream);
            enqueued.and(finished)
        })
    }

    fn hold(self: &Arc<Self>, start: u64, len: u64, free: Free) -> DeviceAllocation {
        let owner = Box::new(FreeOnDrop { context: Arc::clone(self), start, free });
        DeviceAllocation { range: start..start + len, owner }
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        // SAFETY: the streams are idle, and nothing else of ours is left in the context.
        unsafe {
            let destroy = |stream| cuda!(self.driver, cuStreamDestroy_v2(stream));
            let _ = self.within(|| self.streams.lock().drain(..).try_for_each(destroy));
            (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device);
        }
    }
}

/// The driver call that frees, or closes, the memory at an address.
type Free = fn(&CudaDriver, u64) -> Code;

struct FreeOnDrop {
    context: Arc<PrimaryContext>,
    start: u64,
    free: Free,
}

impl Drop for FreeOnDrop {
    fn drop(&mut self) {
        let driver = &self.context.driver;
        let freed =
            self.context.within(|| driver.check("freeing", (self.free)(driver, self.start)));
        // Freeing fails once the process has begun to exit, so this is not worth a warning.
        let _ = freed.inspect_err(|error| tracing::debug!(%error, "cannot give GPU memory back"));
    }
}

struct CudaEvent {
    context: Arc<PrimaryContext>,
    handle: RawHandle,
    /// `None` for an event that we made, and must destroy.
    owner: Option<Box<dyn Any + Send>>,
}

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for CudaEvent {}

impl DeviceEvent for CudaEvent {
    fn is_reached(&self) -> Result<bool> {
        let driver = &self.context.driver;
        // SAFETY: the event is ours, or its owner keeps it valid.
        self.context.within(|| match unsafe { (driver.cuEventQuery)(self.handle) } {
            NOT_READY => Ok(false),
            code => driver.check("the GPU's stream", code).map(|()| true),
        })
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        if self.owner.is_none() {
            let driver = &self.context.driver;
            // SAFETY: the event is ours. The driver keeps one that is pending until it is reached.
            let _ =
                self.context.within(|| unsafe { cuda!(driver, cuEventDestroy_v2(self.handle)) });
        }
    }
}

impl Device for PrimaryContext {
    unsafe fn record(self: Arc<Self>, stream: *mut c_void) -> Result<Box<dyn DeviceEvent>> {
        let mut handle = null_mut();
        // SAFETY: it writes only `handle`.
        self.within(|| unsafe {
            cuda!(self.driver, cuEventCreate(&raw mut handle, EVENT_DISABLE_TIMING))
        })?;
        let event = CudaEvent { context: Arc::clone(&self), handle, owner: None };
        // SAFETY: the event is ours, and the caller vouches for the stream.
        self.within(|| unsafe { cuda!(self.driver, cuEventRecord(handle, stream)) })?;
        Ok(Box::new(event))
    }

    unsafe fn adopt(
        self: Arc<Self>,
        event: *mut c_void,
        owner: Box<dyn Any + Send>,
    ) -> Result<Box<dyn DeviceEvent>> {
        if event.is_null() {
            return Err(Error::invalid("the GPU event is null"));
        }
        Ok(Box::new(CudaEvent { context: self, handle: event, owner: Some(owner) }))
    }

    fn allocation_around(&self, address: u64) -> Result<Range<u64>> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: it writes only `start` and `len`.
        self.within(|| unsafe {
            cuda!(self.driver, cuMemGetAddressRange_v2(&raw mut start, &raw mut len, address))
        })?;
        Ok(start..start + len as u64)
    }

    fn allocate(self: Arc<Self>, len: u64) -> Result<DeviceAllocation> {
        let mut start = 0;
        // SAFETY: it writes only `start`.
        self.within(|| unsafe { cuda!(self.driver, cuMemAlloc_v2(&raw mut start, len as usize)) })?;
        let held = self.hold(start, len, |driver, start| {
            // SAFETY: it is given only what `cuMemAlloc_v2` gave.
            unsafe { (driver.cuMemFree_v2)(start) }
        });
        // SAFETY: the range is what was just allocated.
        self.on_stream(|stream| unsafe {
            cuda!(self.driver, cuMemsetD8Async(start, 0, len as usize, stream))
        })?;
        Ok(held)
    }

    fn allocate_pinned(self: Arc<Self>, len: u64) -> Result<DeviceAllocation> {
        let (mut start, for_all_contexts) = (null_mut(), HOST_ALLOC_PORTABLE);
        // SAFETY: the first writes only `start`, and the second what it has allocated.
        self.within(|| unsafe {
            cuda!(self.driver, cuMemHostAlloc(&raw mut start, len as usize, for_all_contexts))
                .map(|()| start.cast::<u8>().write_bytes(0, len as usize))
        })?;
        // SAFETY: it is given only what `cuMemHostAlloc` gave.
        let free: Free = |driver, start| unsafe { (driver.cuMemFreeHost)(start as *mut c_void) };
        Ok(self.hold(start as u64, len, free))
    }

    unsafe fn copy(&self, CopyList { from, to, len }: &CopyList) -> Result<()> {
        self.on_stream(|stream| {
            if let Some(batch) = self.driver.cuMemcpyBatchAsync.filter(|_| len.len() > 1) {
                let (to, from, count, mut failed) = (to.as_ptr(), from.as_ptr(), len.len(), 0);
                // SAFETY: the lists have `count` items, and the caller vouches for the ranges. One
                // set of attributes applies from copy 0 on.
                let code = unsafe {
                    batch(
                        to,
                        from,
                        len.as_ptr(),
                        count,
                        &IN_STREAM_ORDER,
                        &0,
                        1,
                        &mut failed,
                        stream,
                    )
                };
                if code != NOT_SUPPORTED {
                    return self.driver.check("cuMemcpyBatchAsync", code);
                }
            }
            // SAFETY: the caller vouches for the ranges.
            (0..len.len()).try_for_each(|at| unsafe {
                cuda!(self.driver, cuMemcpyAsync(to[at], from[at], len[at], stream))
            })
        })
    }

    fn export(&self, address: u64) -> Result<IpcHandle> {
        self.within(|| {
            let Range { start, end } = self.allocation_around(address)?;
            let mut handle = IpcMemHandle([0; 64]);
            // SAFETY: it writes only `handle`, and is given an allocation's base as it must be.
            unsafe { cuda!(self.driver, cuIpcGetMemHandle(&raw mut handle, start)) }?;
            let bytes = handle.0;
            Ok(IpcHandle { bytes, base: start, len: end - start })
        })
    }

    fn import(self: Arc<Self>, handle: &[u8; 64]) -> Result<DeviceAllocation> {
        let (handle, mut start) = (IpcMemHandle(*handle), 0);
        // SAFETY: it writes only `start`, and the driver checks the handle.
        self.within(|| unsafe {
            cuda!(
                self.driver,
                cuIpcOpenMemHandle_v2(&raw mut start, handle, LAZY_ENABLE_PEER_ACCESS)
            )
        })?;
        let held = self.hold(start, 0, |driver, start| {
            // SAFETY: it is given only what `cuIpcOpenMemHandle_v2` gave.
            unsafe { (driver.cuIpcCloseMemHandle)(start) }
        });
        // Ask the driver for the length, since the peer's word cannot be trusted.
        let end = self.allocation_around(start)?.end;
        Ok(DeviceAllocation { range: start..end, ..held })
    }

    fn expose(&self, pages: Range<u64>) -> Result<OwnedFd> {
        let (on, mut fd) = (1u32, -1);
        self.within(|| {
            // GPUDirect asks for this. Memory from `cuMemMap` refuses it, and works all the same.
            let attribute = ATTRIBUTE_SYNC_MEMOPS;
            // SAFETY: the attribute's value is an unsigned integer.
            unsafe {
                (self.driver.cuPointerSetAttribute)((&raw const on).cast(), attribute, pages.start)
            };
            let too_old = || Error::unsupported("a dma-buf needs CUDA 11.7");
            let handle_for_range = self.driver.cuMemGetHandleForAddressRange.ok_or_else(too_old)?;
            let len = (pages.end - pages.start) as usize;
            // SAFETY: it writes only `fd`, which on success is a new descriptor.
            unsafe {
                let code = handle_for_range(&raw mut fd, pages.start, len, DMA_BUF_FD, 0);
                self.driver
                    .check("cuMemGetHandleForAddressRange", code)
                    .map(|()| OwnedFd::from_raw_fd(fd))
            }
        })
    }
}
