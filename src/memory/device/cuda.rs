//! NVIDIA's driver API, loaded at run time.
//!
//! Each GPU is used through its primary context, which is the one that the runtime API and PyTorch
//! use. Copies go on streams of our own, which never wait for the program's.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUpointer_attribute as Attribute, CUresult};
use libloading::os::unix::Library;
use parking_lot::Mutex;

use super::{Device, Held, Moves, Vendor};
use crate::error::{Error, ErrorKind, Result};
use crate::{Gpu, IpcHandle};

const LIBRARY: &str = "libcuda.so.1";
/// cudarc panics on a missing function, so each that we call through it is looked for first.
const REQUIRED: &str = "cuInit cuGetErrorName cuDeviceGet cuDeviceGetCount cuDeviceGetName \
    cuDeviceGetPCIBusId cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxGetDevice \
    cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuPointerGetAttributes cuPointerSetAttribute \
    cuMemGetAddressRange_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemsetD8Async cuMemHostAlloc cuMemFreeHost \
    cuMemcpyAsync cuStreamCreate cuStreamSynchronize cuStreamDestroy_v2 cuIpcGetMemHandle \
    cuIpcOpenMemHandle_v2 cuIpcCloseMemHandle cuThreadExchangeStreamCaptureMode";

/// `CUmemcpyAttributes`: the order of access to the source, two hints and flags.
type CopyAttributes = [c_int; 6];
const IN_STREAM_ORDER: CopyAttributes = [1, 0, 0, 0, 0, 0];
const DMA_BUF_FD: c_int = 1;
const STREAM_NON_BLOCKING: u32 = 1;
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// `cuMemcpyBatchAsync` as CUDA 12.8 declared it. Later drivers keep it beside a `_v2`.
type CopyBatch = unsafe extern "C" fn(
    to: *const u64,
    from: *const u64,
    len: *const usize,
    count: usize,
    attributes: *const CopyAttributes,
    firsts: *const usize,
    attribute_count: usize,
    failed: *mut usize,
    stream: sys::CUstream,
) -> CUresult;
/// `cuMemGetHandleForAddressRange`, from CUDA 11.7.
type HandleForRange = unsafe extern "C" fn(*mut c_int, u64, usize, c_int, u64) -> CUresult;

/// It has the functions that only some versions do. The library is never unloaded.
#[derive(Clone, Copy)]
struct Cuda {
    copy_batch: Option<CopyBatch>,
    handle_for_range: Option<HandleForRange>,
}

pub(super) fn load(only_if_loaded: bool) -> Result<Arc<dyn Vendor>> {
    let missing = |why: String| {
        let message = format!("GPU memory needs NVIDIA's driver, and {LIBRARY} {why}");
        Error::new(ErrorKind::Unsupported, message)
    };
    let flags =
        libc::RTLD_NOW | libc::RTLD_NODELETE | if only_if_loaded { libc::RTLD_NOLOAD } else { 0 };
    // SAFETY: the driver is safe to load, and the two functions have the types above.
    unsafe {
        let library = Library::open(Some(LIBRARY), flags)
            .map_err(|error| missing(format!("cannot be loaded: {error}")))?;
        let lacks = |name: &&str| library.get::<*const c_void>(name.as_bytes()).is_err();
        if let Some(name) = REQUIRED.split_whitespace().find(lacks) {
            return Err(missing(format!("is too old: it has no {name}")));
        }
        // cudarc would take this name first.
        let start =
            |library: &Library| library.get::<*const c_void>(b"cuInit").ok().map(|found| *found);
        if Library::new("libcuda.so").is_ok_and(|other| start(&other) != start(&library)) {
            return Err(missing(
                "is hidden by another libcuda.so, such as a stub on LD_LIBRARY_PATH".into(),
            ));
        }
        Ok(Arc::new(Cuda {
            copy_batch: library.get(b"cuMemcpyBatchAsync").ok().map(|found| *found),
            handle_for_range: library
                .get(b"cuMemGetHandleForAddressRange")
                .ok()
                .map(|found| *found),
        }))
    }
}

fn check(call: &str, code: CUresult) -> Result<()> {
    let kind = match code {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::LimitExceeded,
        CUresult::CUDA_ERROR_NOT_SUPPORTED => ErrorKind::Unsupported,
        _ if call == "cuInit" => ErrorKind::Unsupported,
        _ => ErrorKind::Io,
    };
    let mut name = null();
    // SAFETY: it writes only `name`: null, or a string that is never freed.
    let name = unsafe {
        sys::cuGetErrorName(code, &raw mut name);
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    Err(Error::new(kind, format!("{call} failed with {}", name.to_string_lossy())))
}

/// Calls the driver. It must stand in an `unsafe` block.
macro_rules! cuda {
    ($call:ident($($argument:expr),*)) => {
        check(stringify!($call), sys::$call($($argument),*))
    };
}

fn handle_of(index: u32) -> Result<sys::CUdevice> {
    let mut device = 0;
    // SAFETY: it writes only `device`.
    unsafe { cuda!(cuDeviceGet(&raw mut device, index as c_int)) }.map(|()| device)
}

fn text(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut bytes = [0u8; 256];
    fill(bytes.as_mut_ptr().cast(), bytes.len() as c_int - 1)?;
    Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into())
}

impl Vendor for Cuda {
    fn list(&self) -> Result<Vec<Gpu>> {
        let mut count = 0;
        // SAFETY: they write only `count`.
        unsafe { cuda!(cuInit(0)).and_then(|()| cuda!(cuDeviceGetCount(&raw mut count))) }?;
        let describe = |index| {
            let device = handle_of(index)?;
            // SAFETY: each writes at most `room` bytes.
            let (name, address) = unsafe {
                (
                    text(|to, room| cuda!(cuDeviceGetName(to, room, device)))?,
                    text(|to, room| cuda!(cuDeviceGetPCIBusId(to, room, device)))?,
                )
            };
            Ok(Gpu { index, name, pci_address: address.to_ascii_lowercase() })
        };
        (0..count as u32).map(describe).collect()
    }

    fn current(&self) -> Option<u32> {
        let mut device = 0;
        // SAFETY: it writes only `device`.
        unsafe { cuda!(cuCtxGetDevice(&raw mut device)) }.ok()?;
        (0..)
            .map_while(|index| handle_of(index).ok())
            .position(|its| its == device)?
            .try_into()
            .ok()
    }

    fn locate(&self, address: u64) -> Option<u32> {
        let mut asked = [
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        ];
        let (mut kind, mut index) = (0u32, 0 as c_int);
        let mut answers: [*mut c_void; 2] = [(&raw mut kind).cast(), (&raw mut index).cast()];
        // SAFETY: each answer has its attribute's type. The address is only looked up. It needs no
        // context, leaves zeros for an unknown address, and fails if the driver has not been started.
        unsafe {
            cuda!(cuPointerGetAttributes(2, asked.as_mut_ptr(), answers.as_mut_ptr(), address))
        }
        .ok()?;
        // Managed memory reports this type too.
        index.try_into().ok().filter(|_| kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32)
    }

    fn open(self: Arc<Self>, index: u32) -> Result<Arc<dyn Device>> {
        let (device, mut context) = (handle_of(index)?, null_mut());
        // SAFETY: it writes only `context`.
        unsafe { cuda!(cuDevicePrimaryCtxRetain(&raw mut context, device)) }?;
        Ok(Arc::new(Context { cuda: *self, device, context, streams: Mutex::default() }))
    }
}

struct Context {
    cuda: Cuda,
    device: sys::CUdevice,
    context: sys::CUcontext,
    /// Those that are idle. There is one for each copy that has ever run beside others.
    streams: Mutex<Vec<sys::CUstream>>,
}

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// The thread may be the caller's, so its own context is current again afterwards.
    fn within<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: we have retained the context.
        unsafe { cuda!(cuCtxPushCurrent_v2(self.context)) }?;
        // Otherwise our calls would break a graph that another thread is capturing.
        let (mut mode, mut popped) =
            (sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, null_mut());
        // SAFETY: it swaps `mode` with this thread's.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&raw mut mode) };
        let result = calls();
        // SAFETY: they write only `mode` and `popped`.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&raw mut mode);
            sys::cuCtxPopCurrent_v2(&raw mut popped);
        }
        result
    }

    /// Waits for what `enqueue` has started, also if it then fails.
    fn on_stream(&self, enqueue: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<()> {
        self.within(|| {
            let mut stream = self.streams.lock().pop().unwrap_or(null_mut());
            if stream.is_null() {
                // SAFETY: it writes only `stream`.
                unsafe { cuda!(cuStreamCreate(&raw mut stream, STREAM_NON_BLOCKING)) }?;
            }
            let enqueued = enqueue(stream);
            // SAFETY: the stream is of this context, and ours alone.
            let finished = unsafe { cuda!(cuStreamSynchronize(stream)) };
            self.streams.lock().push(stream);
            enqueued.and(finished)
        })
    }

    fn hold(self: &Arc<Self>, start: u64, len: u64, free: unsafe fn(u64) -> CUresult) -> Held {
        let owner = Box::new(Owned { context: Arc::clone(self), start, free });
        Held { range: start..start + len, owner }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the streams are idle, and nothing else of ours is left in the context.
        unsafe {
            let destroy = |stream| cuda!(cuStreamDestroy_v2(stream));
            let _ = self.within(|| self.streams.lock().drain(..).try_for_each(destroy));
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

struct Owned {
    context: Arc<Context>,
    start: u64,
    free: unsafe fn(u64) -> CUresult,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `free` undoes the call that gave `start`, and no copy outlives its call.
        let freed = self.context.within(|| check("freeing", unsafe { (self.free)(self.start) }));
        // It fails once the process has begun to exit.
        let _ = freed.inspect_err(|error| tracing::debug!(%error, "cannot give GPU memory back"));
    }
}

impl Device for Context {
    fn allocation_around(&self, address: u64) -> Result<Range<u64>> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: it writes only `start` and `len`.
        self.within(|| unsafe {
            cuda!(cuMemGetAddressRange_v2(&raw mut start, &raw mut len, address))
        })?;
        Ok(start..start + len as u64)
    }

    fn allocate(self: Arc<Self>, len: u64) -> Result<Held> {
        let mut start = 0;
        // SAFETY: it writes only `start`.
        self.within(|| unsafe { cuda!(cuMemAlloc_v2(&raw mut start, len as usize)) })?;
        let held = self.hold(start, len, sys::cuMemFree_v2);
        // SAFETY: the range is what was just allocated.
        self.on_stream(|stream| unsafe { cuda!(cuMemsetD8Async(start, 0, len as usize, stream)) })?;
        Ok(held)
    }

    fn allocate_pinned(self: Arc<Self>, len: u64) -> Result<Held> {
        let (mut start, for_all_contexts) = (null_mut(), sys::CU_MEMHOSTALLOC_PORTABLE);
        // SAFETY: the first writes only `start`, and the second what it has allocated.
        self.within(|| unsafe {
            cuda!(cuMemHostAlloc(&raw mut start, len as usize, for_all_contexts))
                .map(|()| start.cast::<u8>().write_bytes(0, len as usize))
        })?;
        // SAFETY: it is given only what `cuMemHostAlloc` gave.
        let free = |start| unsafe { sys::cuMemFreeHost(start as *mut c_void) };
        Ok(self.hold(start as u64, len, free))
    }

    unsafe fn copy(&self, Moves { from, to, len }: &Moves) -> Result<()> {
        self.on_stream(|stream| {
            if let Some(batch) = self.cuda.copy_batch.filter(|_| len.len() > 1) {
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
                if code != CUresult::CUDA_ERROR_NOT_SUPPORTED {
                    return check("cuMemcpyBatchAsync", code);
                }
            }
            // SAFETY: the caller vouches for the ranges.
            (0..len.len()).try_for_each(|at| unsafe {
                cuda!(cuMemcpyAsync(to[at], from[at], len[at], stream))
            })
        })
    }

    fn export(&self, address: u64) -> Result<IpcHandle> {
        self.within(|| {
            let Range { start, end } = self.allocation_around(address)?;
            let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
            // SAFETY: it writes only `handle`, and is given an allocation's base as it must be.
            unsafe { cuda!(cuIpcGetMemHandle(&raw mut handle, start)) }?;
            let bytes = handle.reserved.map(|byte| byte.to_ne_bytes()[0]);
            Ok(IpcHandle { bytes, base: start, len: end - start })
        })
    }

    fn import(self: Arc<Self>, handle: &[u8; 64]) -> Result<Held> {
        let reserved = handle.map(|byte| c_char::from_ne_bytes([byte]));
        let (handle, mut start) = (sys::CUipcMemHandle { reserved }, 0);
        // SAFETY: it writes only `start`, and the driver checks the handle.
        self.within(|| unsafe {
            cuda!(cuIpcOpenMemHandle_v2(&raw mut start, handle, LAZY_ENABLE_PEER_ACCESS))
        })?;
        let held = self.hold(start, 0, sys::cuIpcCloseMemHandle);
        // The length is the driver's word, and not the peer's.
        let end = self.allocation_around(start)?.end;
        Ok(Held { range: start..end, ..held })
    }

    fn expose(&self, pages: Range<u64>) -> Result<OwnedFd> {
        let (on, mut fd) = (1u32, -1);
        self.within(|| {
            // GPUDirect asks for this. Memory from `cuMemMap` refuses it, and works all the same.
            let attribute = Attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
            // SAFETY: the attribute's value is an unsigned integer.
            unsafe { sys::cuPointerSetAttribute((&raw const on).cast(), attribute, pages.start) };
            let too_old = || Error::new(ErrorKind::Unsupported, "a dma-buf needs CUDA 11.7");
            let handle_for_range = self.cuda.handle_for_range.ok_or_else(too_old)?;
            let len = (pages.end - pages.start) as usize;
            // SAFETY: it writes only `fd`, which on success is a new descriptor.
            unsafe {
                let code = handle_for_range(&raw mut fd, pages.start, len, DMA_BUF_FD, 0);
                check("cuMemGetHandleForAddressRange", code).map(|()| OwnedFd::from_raw_fd(fd))
            }
        })
    }
}
