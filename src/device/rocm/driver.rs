//! The functions of AMD's `libamdhip64.so` that the engine calls, as ROCm 6 and 7 declare them.
#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::device::vendor::RawHandle;
use crate::error::{Error, ErrorKind, Result};

/// PyTorch's wheels carry a copy under the last name.
const LIBRARIES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

/// `hipError_t`
pub(super) type HipCode = c_int;

pub(super) const SUCCESS: HipCode = 0;
pub(super) const OUT_OF_MEMORY: HipCode = 2;
pub(super) const NOT_READY: HipCode = 600;
pub(super) const NOT_SUPPORTED: HipCode = 801;

pub(super) const MEMORY_TYPE_DEVICE: c_int = 2;
pub(super) const MEMORY_TYPE_MANAGED: c_int = 3;
pub(super) const COPY_BY_ADDRESS: c_int = 4;
pub(super) const CAPTURE_MODE_RELAXED: c_int = 2;
pub(super) const HOST_ALLOC_PORTABLE: c_uint = 1;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

/// `HSA_STATUS_ERROR_NOT_INITIALIZED`
const HSA_NOT_STARTED: c_int = 0x100b;
/// `HSA_SYSTEM_INFO_VERSION_MAJOR`, whose value has 16 bits.
const HSA_VERSION: c_int = 0;

/// `hipPointerAttribute_t`
#[derive(Default)]
#[repr(C)]
pub(crate) struct HipPointerFacts {
    pub(super) kind: c_int,
    pub(super) device: c_int,
    _rest: [u64; 3],
}

#[repr(C)]
pub(crate) struct HipIpcHandle(pub(super) [u8; 64]);

crate::library::functions! {
    HipDriver
    required {
        pub fn hipGetErrorName(HipCode) -> *const c_char;
        pub fn hipGetLastError() -> HipCode;
        pub fn hipGetDeviceCount(*mut c_int) -> HipCode;
        pub fn hipGetDevice(*mut c_int) -> HipCode;
        pub fn hipSetDevice(c_int) -> HipCode;
        pub fn hipDeviceGetName(*mut c_char, c_int, c_int) -> HipCode;
        pub fn hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> HipCode;
        pub fn hipThreadExchangeStreamCaptureMode(*mut c_int) -> HipCode;
        pub fn hipPointerGetAttributes(*mut HipPointerFacts, u64) -> HipCode;
        pub fn hipMemGetAddressRange(*mut u64, *mut usize, u64) -> HipCode;
        pub fn hipMalloc(*mut u64, usize) -> HipCode;
        pub fn hipFree(u64) -> HipCode;
        pub fn hipHostMalloc(*mut u64, usize, c_uint) -> HipCode;
        pub fn hipHostFree(u64) -> HipCode;
        pub fn hipMemsetAsync(u64, c_int, usize, RawHandle) -> HipCode;
        pub fn hipMemcpyAsync(u64, u64, usize, c_int, RawHandle) -> HipCode;
        pub fn hipStreamCreateWithFlags(*mut RawHandle, c_uint) -> HipCode;
        pub fn hipStreamSynchronize(RawHandle) -> HipCode;
        pub fn hipStreamDestroy(RawHandle) -> HipCode;
        pub fn hipEventCreateWithFlags(*mut RawHandle, c_uint) -> HipCode;
        pub fn hipEventRecord(RawHandle, RawHandle) -> HipCode;
        pub fn hipEventQuery(RawHandle) -> HipCode;
        pub fn hipEventDestroy(RawHandle) -> HipCode;
        pub fn hipIpcGetMemHandle(*mut HipIpcHandle, u64) -> HipCode;
        pub fn hipIpcOpenMemHandle(*mut u64, HipIpcHandle, c_uint) -> HipCode;
        pub fn hipIpcCloseMemHandle(u64) -> HipCode;
    }
    optional {
        /// From ROCm 6. It is never called.
        pub fn hipGetDevicePropertiesR0600(*mut c_void, c_int) -> HipCode;
        /// From ROCm 7.1.
        pub fn hipMemcpyBatchAsync(
            *const u64, *const u64, *const usize, usize,
            *const c_void, *const usize, usize, *mut usize, RawHandle
        ) -> HipCode;
        /// These two are of the HSA runtime, which HIP links.
        pub fn hsa_system_get_info(c_int, *mut c_void) -> c_int;
        pub fn hsa_amd_portable_export_dmabuf(u64, usize, *mut c_int, *mut u64) -> c_int;
    }
}

impl HipDriver {
    pub(super) fn open(only_if_loaded: bool) -> Result<Self> {
        // SAFETY: the library is safe to load, and each function has the type that its header gives it.
        let load = |name: &str, flags| unsafe { Self::load(name.as_ref(), flags) };
        let first = |flags| {
            let [newest, older @ ..] = LIBRARIES;
            load(newest, flags)
                .or_else(|why| older.iter().find_map(|name| load(name, flags).ok()).ok_or(why))
        };
        // A second copy beside the program's own would not know the program's memory.
        let loaded = first(libc::RTLD_NOLOAD)
            .or_else(|why| if only_if_loaded { Err(why) } else { first(0) });
        // Earlier releases number the types of memory otherwise.
        let is_recent = |driver: Self| match driver.hipGetDevicePropertiesR0600 {
            Some(_) => Ok(driver),
            None => Err("libamdhip64 is older".into()),
        };
        loaded
            .and_then(is_recent)
            .map_err(|why| Error::unsupported(format!("AMD's ROCm 6 or 7: {why}")))
    }

    /// Every HIP call starts the driver, after which the program can no longer fork workers that use it.
    pub(super) fn is_started(&self) -> bool {
        let mut version = 0u16;
        // SAFETY: it writes only `version`.
        let ask = |get: unsafe extern "C" fn(_, _) -> _| unsafe {
            get(HSA_VERSION, (&raw mut version).cast::<c_void>())
        };
        self.hsa_system_get_info.map(ask) != Some(HSA_NOT_STARTED)
    }

    pub(super) fn check(&self, call: &str, code: HipCode) -> Result<()> {
        let kind = match code {
            SUCCESS => return Ok(()),
            OUT_OF_MEMORY => ErrorKind::LimitExceeded,
            NOT_SUPPORTED => ErrorKind::Unsupported,
            _ => ErrorKind::Io,
        };
        self.forget_error();
        // SAFETY: it gives a string that is never freed, even for an unknown code.
        let name = unsafe { CStr::from_ptr((self.hipGetErrorName)(code)) }.to_string_lossy();
        Err(Error::new(kind, format!("{call} failed with {name}")))
    }

    /// HIP keeps each thread's last error, and PyTorch would blame its own next kernel for ours.
    pub(super) fn forget_error(&self) {
        // SAFETY: it takes nothing.
        unsafe { (self.hipGetLastError)() };
    }
}
