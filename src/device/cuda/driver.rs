//! The functions of NVIDIA's `libcuda.so.1` that the engine calls, as `cuda.h` declares them.
//!
//! Results and enumerations are plain integers, since a newer driver may give values that no
//! declaration knows.
#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null;

use crate::device::vendor::RawHandle;
use crate::error::{Error, ErrorKind, Result};

const LIBRARY: &str = "libcuda.so.1";

/// `CUresult`
pub(super) type Code = c_int;

pub(super) const SUCCESS: Code = 0;
pub(super) const OUT_OF_MEMORY: Code = 2;
pub(super) const NOT_READY: Code = 600;
pub(super) const NOT_SUPPORTED: Code = 801;

pub(super) const ATTRIBUTE_MEMORY_TYPE: c_int = 2;
pub(super) const ATTRIBUTE_SYNC_MEMOPS: c_int = 6;
pub(super) const ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
pub(super) const MEMORY_TYPE_DEVICE: c_uint = 2;
pub(super) const CAPTURE_MODE_RELAXED: c_int = 2;
pub(super) const HOST_ALLOC_PORTABLE: c_uint = 1;
pub(super) const DMA_BUF_FD: c_int = 1;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

pub(super) const SOURCE_IN_STREAM_ORDER: c_int = 1;
/// Without this, the driver may make a batch's copies on the cores that inference needs.
pub(super) const OVERLAP_WITH_COMPUTE: c_uint = 1;

/// `CUmemcpyAttributes`
#[repr(C)]
pub(crate) struct CopyAttributes {
    pub(super) source_order: c_int,
    pub(super) hints: [c_int; 4],
    pub(super) flags: c_uint,
}

#[repr(C)]
pub(crate) struct IpcMemHandle(pub(super) [u8; 64]);

crate::library::functions! {
    CudaDriver
    required {
        pub fn cuInit(c_uint) -> Code;
        pub fn cuGetErrorName(Code, *mut *const c_char) -> Code;
        pub fn cuDeviceGet(*mut c_int, c_int) -> Code;
        pub fn cuDeviceGetCount(*mut c_int) -> Code;
        pub fn cuDeviceGetName(*mut c_char, c_int, c_int) -> Code;
        pub fn cuDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> Code;
        pub fn cuDevicePrimaryCtxRetain(*mut RawHandle, c_int) -> Code;
        pub fn cuDevicePrimaryCtxRelease_v2(c_int) -> Code;
        pub fn cuCtxGetDevice(*mut c_int) -> Code;
        pub fn cuCtxPushCurrent_v2(RawHandle) -> Code;
        pub fn cuCtxPopCurrent_v2(*mut RawHandle) -> Code;
        pub fn cuThreadExchangeStreamCaptureMode(*mut c_int) -> Code;
        pub fn cuPointerGetAttributes(c_uint, *mut c_int, *mut *mut c_void, u64) -> Code;
        pub fn cuPointerSetAttribute(*const c_void, c_int, u64) -> Code;
        pub fn cuMemGetAddressRange_v2(*mut u64, *mut usize, u64) -> Code;
        pub fn cuMemAlloc_v2(*mut u64, usize) -> Code;
        pub fn cuMemFree_v2(u64) -> Code;
        pub fn cuMemHostAlloc(*mut u64, usize, c_uint) -> Code;
        pub fn cuMemFreeHost(u64) -> Code;
        pub fn cuMemsetD8Async(u64, u8, usize, RawHandle) -> Code;
        pub fn cuMemcpyAsync(u64, u64, usize, RawHandle) -> Code;
        pub fn cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int) -> Code;
        pub fn cuStreamCreateWithPriority(*mut RawHandle, c_uint, c_int) -> Code;
        pub fn cuStreamSynchronize(RawHandle) -> Code;
        pub fn cuStreamDestroy_v2(RawHandle) -> Code;
        pub fn cuEventCreate(*mut RawHandle, c_uint) -> Code;
        pub fn cuEventRecord(RawHandle, RawHandle) -> Code;
        pub fn cuEventQuery(RawHandle) -> Code;
        pub fn cuEventDestroy_v2(RawHandle) -> Code;
        pub fn cuIpcGetMemHandle(*mut IpcMemHandle, u64) -> Code;
        pub fn cuIpcOpenMemHandle_v2(*mut u64, IpcMemHandle, c_uint) -> Code;
        pub fn cuIpcCloseMemHandle(u64) -> Code;
        pub fn cuModuleLoadData(*mut RawHandle, *const c_void) -> Code;
        pub fn cuModuleGetFunction(*mut RawHandle, RawHandle, *const c_char) -> Code;
        pub fn cuModuleUnload(RawHandle) -> Code;
        pub fn cuLaunchKernel(
            RawHandle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint,
            RawHandle, *mut *mut c_void, *mut *mut c_void
        ) -> Code;
    }
    optional {
        /// As CUDA 12.8 declared it. Later drivers keep it beside a `_v2`.
        pub fn cuMemcpyBatchAsync(
            *const u64, *const u64, *const usize, usize,
            *const CopyAttributes, *const usize, usize, *mut usize, RawHandle
        ) -> Code;
        /// From CUDA 11.7.
        pub fn cuMemGetHandleForAddressRange(*mut c_void, u64, usize, c_int, u64) -> Code;
    }
}

impl CudaDriver {
    pub(super) fn open(only_if_loaded: bool) -> Result<Self> {
        // SAFETY: the driver is safe to load, and each function has the type that `cuda.h` gives it.
        let loaded = unsafe {
            Self::load(LIBRARY.as_ref(), if only_if_loaded { libc::RTLD_NOLOAD } else { 0 })
        };
        loaded.map_err(|why| Error::unsupported(format!("NVIDIA's driver: {why}")))
    }

    pub(super) fn check(&self, call: &str, code: Code) -> Result<()> {
        let kind = match code {
            SUCCESS => return Ok(()),
            OUT_OF_MEMORY => ErrorKind::LimitExceeded,
            NOT_SUPPORTED => ErrorKind::Unsupported,
            _ if call == "cuInit" => ErrorKind::Unsupported,
            _ => ErrorKind::Io,
        };
        let mut name = null();
        // SAFETY: it writes only `name`: null, or a string that is never freed.
        let name = unsafe {
            (self.cuGetErrorName)(code, &raw mut name);
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
        };
        let name = name.unwrap_or_else(|| format!("error {code}").into());
        Err(Error::new(kind, format!("{call} failed with {name}")))
    }
}
