//! The functions of Huawei's `libascendcl.so` that the engine calls, as CANN's manual describes them.
#![allow(non_snake_case)]

use std::ffi::{c_char, c_int};

use crate::device::vendor::RawHandle;
use crate::error::{Error, ErrorKind, Result};

const LIBRARY: &str = "libascendcl.so";

/// `aclError`
pub(super) type AclCode = c_int;

const SUCCESS: AclCode = 0;
pub(super) const STARTED_ALREADY: AclCode = 100_002;
const NO_HOST_MEMORY: AclCode = 200_000;
pub(super) const NOT_SUPPORTED: AclCode = 207_000;
const NO_DEVICE_MEMORY: AclCode = 207_001;

pub(super) const ON_HOST: c_int = 0;
pub(super) const ON_DEVICE: c_int = 1;
pub(super) const HOST_TO_DEVICE: c_int = 1;
pub(super) const DEVICE_TO_HOST: c_int = 2;
pub(super) const DEVICE_TO_DEVICE: c_int = 3;
pub(super) const HUGE_PAGES_FIRST: c_int = 0;
pub(super) const CAPTURE_MODE_RELAXED: c_int = 2;
pub(super) const EVENT_TRACKS_PROGRESS: u32 = 2;
pub(super) const EVENT_COMPLETE: c_int = 1;
/// Only the processes that `aclrtIpcMemSetImportPid` names may import the memory.
pub(super) const EXPORT_TO_LISTED: u64 = 0;
pub(super) const IMPORT_WITH_PEER_ACCESS: u64 = 1;

/// An IPC key is a text of up to 64 bytes, and a NUL.
pub(super) type IpcKey = [u8; 65];

/// `aclrtMemLocation`
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct AclLocation {
    pub(super) id: u32,
    pub(super) kind: c_int,
}

/// `aclrtPtrAttributes`
#[derive(Default)]
#[repr(C)]
pub(crate) struct AclPointerFacts {
    pub(super) location: AclLocation,
    _rest: [u32; 5],
}

/// `aclrtMemcpyBatchAttr`
#[repr(C)]
pub(crate) struct AclBatchSides {
    pub(super) to: AclLocation,
    pub(super) from: AclLocation,
    pub(super) reserved: [u8; 16],
}

crate::library::functions! {
    AclDriver
    required {
        pub fn aclInit(*const c_char) -> AclCode;
        pub fn aclrtGetDeviceCount(*mut u32) -> AclCode;
        pub fn aclrtGetSocName() -> *const c_char;
        pub fn aclrtGetDevice(*mut i32) -> AclCode;
        pub fn aclrtSetDevice(i32) -> AclCode;
        pub fn aclrtGetCurrentContext(*mut RawHandle) -> AclCode;
        pub fn aclrtSetCurrentContext(RawHandle) -> AclCode;
        pub fn aclmdlRICaptureThreadExchangeMode(*mut c_int) -> AclCode;
        pub fn aclrtPointerGetAttributes(u64, *mut AclPointerFacts) -> AclCode;
        pub fn aclrtMemGetAddressRange(u64, *mut u64, *mut usize) -> AclCode;
        pub fn aclrtMalloc(*mut u64, usize, c_int) -> AclCode;
        pub fn aclrtFree(u64) -> AclCode;
        pub fn aclrtMallocHost(*mut u64, usize) -> AclCode;
        pub fn aclrtFreeHost(u64) -> AclCode;
        pub fn aclrtMemsetAsync(u64, usize, i32, usize, RawHandle) -> AclCode;
        pub fn aclrtMemcpyAsync(u64, usize, u64, usize, c_int, RawHandle) -> AclCode;
        pub fn aclrtCreateStream(*mut RawHandle) -> AclCode;
        pub fn aclrtSynchronizeStream(RawHandle) -> AclCode;
        pub fn aclrtDestroyStream(RawHandle) -> AclCode;
        pub fn aclrtCreateEventExWithFlag(*mut RawHandle, u32) -> AclCode;
        pub fn aclrtRecordEvent(RawHandle, RawHandle) -> AclCode;
        pub fn aclrtQueryEventStatus(RawHandle, *mut c_int) -> AclCode;
        pub fn aclrtDestroyEvent(RawHandle) -> AclCode;
        pub fn aclrtDeviceGetBareTgid(*mut i32) -> AclCode;
        pub fn aclrtIpcMemGetExportKey(u64, usize, *mut IpcKey, usize, u64) -> AclCode;
        pub fn aclrtIpcMemSetImportPid(*const IpcKey, *mut i32, usize) -> AclCode;
        pub fn aclrtIpcMemImportByKey(*mut u64, *const IpcKey, u64) -> AclCode;
        pub fn aclrtIpcMemClose(*const IpcKey) -> AclCode;
    }
    optional {
        pub fn aclrtDeviceGetPCIBusId(i32, *mut c_char, i32) -> AclCode;
        /// It copies only between the host and a device.
        pub fn aclrtMemcpyBatchAsync(
            *const u64, *const usize, *const u64, *const usize, usize,
            *const AclBatchSides, *const usize, usize, *mut usize, RawHandle
        ) -> AclCode;
    }
}

impl AclDriver {
    pub(super) fn open(only_if_loaded: bool) -> Result<Self> {
        let flags = if only_if_loaded { libc::RTLD_NOLOAD } else { 0 };
        // SAFETY: the library is safe to load, and each function has the type that the manual gives it.
        let loaded = unsafe { Self::load(LIBRARY.as_ref(), flags) };
        loaded.map_err(|why| Error::unsupported(format!("Huawei's CANN: {why}")))
    }

    pub(super) fn check(&self, call: &str, code: AclCode) -> Result<()> {
        let (kind, meaning) = match code {
            SUCCESS => return Ok(()),
            NO_HOST_MEMORY | NO_DEVICE_MEMORY => (ErrorKind::LimitExceeded, ": out of memory"),
            NOT_SUPPORTED => (ErrorKind::Unsupported, ": not supported"),
            _ => (ErrorKind::Io, ""),
        };
        Err(Error::new(kind, format!("{call} failed with error {code}{meaning}")))
    }
}
