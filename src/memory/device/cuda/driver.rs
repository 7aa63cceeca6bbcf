//! The functions of NVIDIA's `libcuda.so.1` that the engine calls, as `cuda.h` declares them.
//!
//! Results and enumerations are plain integers, since a newer driver may give values that no
//! declaration knows.
#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null;

use libloading::os::unix::Library;

use crate::error::{Error, ErrorKind, Result};

const LIBRARY: &str = "libcuda.so.1";

/// `CUresult`
pub(super) type Code = c_int;
/// A `CUcontext`, `CUstream` or `CUevent`.
pub(super) type Handle = *mut c_void;

const SUCCESS: Code = 0;
const OUT_OF_MEMORY: Code = 2;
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

/// `CUmemcpyAttributes`: the order of access to the source, two hints and flags.
type CopyAttributes = [c_int; 6];
pub(super) const IN_STREAM_ORDER: CopyAttributes = [1, 0, 0, 0, 0, 0];

#[repr(C)]
pub(super) struct IpcMemHandle(pub(super) [u8; 64]);

macro_rules! functions {
    (
        required { $($name:ident($($parameter:ty),*);)* }
        optional { $($(#[$doc:meta])* $newer:ident($($its_parameter:ty),*);)* }
    ) => {
        /// The library is never unloaded, so these stay valid.
        pub(super) struct Driver {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) -> Code,)*
            $($(#[$doc])* pub(super) $newer: Option<unsafe extern "C" fn($($its_parameter),*) -> Code>,)*
        }

        impl Driver {
            /// The error is the name of a function that is missing.
            fn find_in(library: &Library) -> Result<Self, &'static str> {
                // SAFETY: each function has the type that `cuda.h` gives it.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes()).or(Err(stringify!($name)))?,)*
                        $($newer: library.get(stringify!($newer).as_bytes()).ok().map(|found| *found),)*
                    })
                }
            }
        }
    };
}

functions! {
    required {
        cuInit(c_uint);
        cuGetErrorName(Code, *mut *const c_char);
        cuDeviceGet(*mut c_int, c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGetName(*mut c_char, c_int, c_int);
        cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
        cuDevicePrimaryCtxRetain(*mut Handle, c_int);
        cuDevicePrimaryCtxRelease_v2(c_int);
        cuCtxGetDevice(*mut c_int);
        cuCtxPushCurrent_v2(Handle);
        cuCtxPopCurrent_v2(*mut Handle);
        cuThreadExchangeStreamCaptureMode(*mut c_int);
        cuPointerGetAttributes(c_uint, *mut c_int, *mut *mut c_void, u64);
        cuPointerSetAttribute(*const c_void, c_int, u64);
        cuMemGetAddressRange_v2(*mut u64, *mut usize, u64);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFreeHost(*mut c_void);
        cuMemsetD8Async(u64, u8, usize, Handle);
        cuMemcpyAsync(u64, u64, usize, Handle);
        cuStreamCreate(*mut Handle, c_uint);
        cuStreamSynchronize(Handle);
        cuStreamDestroy_v2(Handle);
        cuEventCreate(*mut Handle, c_uint);
        cuEventRecord(Handle, Handle);
        cuEventQuery(Handle);
        cuEventDestroy_v2(Handle);
        cuIpcGetMemHandle(*mut IpcMemHandle, u64);
        cuIpcOpenMemHandle_v2(*mut u64, IpcMemHandle, c_uint);
        cuIpcCloseMemHandle(u64);
    }
    optional {
        /// As CUDA 12.8 declared it. Later drivers keep it beside a `_v2`.
        cuMemcpyBatchAsync(
            *const u64, *const u64, *const usize, usize,
            *const CopyAttributes, *const usize, usize, *mut usize, Handle
        );
        /// From CUDA 11.7.
        cuMemGetHandleForAddressRange(*mut c_int, u64, usize, c_int, u64);
    }
}

impl Driver {
    pub(super) fn load(only_if_loaded: bool) -> Result<Self> {
        let missing = |why: String| {
            let message = format!("GPU memory needs NVIDIA's driver, and {LIBRARY} {why}");
            Error::new(ErrorKind::Unsupported, message)
        };
        let no_load = if only_if_loaded { libc::RTLD_NOLOAD } else { 0 };
        // SAFETY: the driver is safe to load.
        let library =
            unsafe { Library::open(Some(LIBRARY), libc::RTLD_NOW | libc::RTLD_NODELETE | no_load) };
        let library = library.map_err(|error| missing(format!("cannot be loaded: {error}")))?;
        Self::find_in(&library).map_err(|name| missing(format!("is too old: it has no {name}")))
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
