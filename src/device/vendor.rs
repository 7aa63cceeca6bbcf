//! What a vendor's driver must provide. `OpenDevice` builds the rest from these calls.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::copy_list::CopyList;
use super::gpu::Gpu;
use crate::error::{Error, Result};

/// Loads a vendor's driver. With `only_if_loaded`, it succeeds only if the process has the driver
/// already. The error says what is missing.
pub(super) type LoadVendor = fn(only_if_loaded: bool) -> Result<Arc<dyn Vendor>>;

pub(super) struct VendorEntry {
    pub(super) load: LoadVendor,
    pub(super) pinned_files: &'static [&'static str],
}

/// A driver's context, stream or event.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct RawHandle(pub(crate) *mut c_void);

// SAFETY: any thread may use a driver's handles.
unsafe impl Send for RawHandle {}
// SAFETY: as above.
unsafe impl Sync for RawHandle {}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MemoryKind {
    Device,
    /// Host memory that the device reaches at full speed.
    Pinned,
}

pub(crate) trait Vendor: Send + Sync {
    /// Starts the driver.
    fn list(&self) -> Result<Vec<Gpu>>;

    /// The device that the calling thread works on. It must not start the driver.
    fn current(&self) -> Option<u32>;

    /// The device that an address is on, if any. It must not start the driver.
    fn locate(&self, address: u64) -> Option<u32>;

    /// The number by which another process must `admit` this one, for a driver that demands that.
    fn importer_id(&self) -> Option<u32> {
        None
    }

    fn open(self: Arc<Self>, index: u32) -> Result<Box<dyn GpuContext>>;
}

/// One open device. Any thread may call its methods, and they may block. Every other method is called
/// inside `within`.
///
/// For each unsafe method, the handles must be live ones of this context, and the addresses valid.
pub(crate) trait GpuContext: Send + Sync {
    /// Runs `calls` on this device, without breaking a graph that another thread is capturing. The thread
    /// may be the program's own, so its earlier device is restored afterwards.
    fn within(&self, calls: &mut dyn FnMut()) -> Result<()>;

    fn allocation_around(&self, address: u64) -> Result<Range<u64>>;

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<u64>;

    unsafe fn free(&self, kind: MemoryKind, start: u64) -> Result<()>;

    /// The stream never waits for the program's own streams.
    fn create_stream(&self) -> Result<RawHandle>;

    unsafe fn destroy_stream(&self, stream: RawHandle) -> Result<()>;

    unsafe fn synchronise(&self, stream: RawHandle) -> Result<()>;

    unsafe fn start_zeroing(&self, start: u64, len: usize, stream: RawHandle) -> Result<()>;

    /// The copies may run in any order.
    unsafe fn start_copies(&self, moves: &CopyList, stream: RawHandle) -> Result<()>;

    fn create_event(&self) -> Result<RawHandle>;

    /// The driver keeps an event that is pending until it is reached.
    unsafe fn destroy_event(&self, event: RawHandle) -> Result<()>;

    unsafe fn record(&self, event: RawHandle, stream: RawHandle) -> Result<()>;

    unsafe fn is_reached(&self, event: RawHandle) -> Result<bool>;

    /// A handle with which another process can `import` this whole allocation.
    fn export(&self, allocation: Range<u64>) -> Result<[u8; 64]>;

    /// Lets the process with this `Vendor::importer_id` import the exported allocation at `start`.
    fn admit(&self, _start: u64, _importer: Option<u32>) -> Result<()> {
        Ok(())
    }

    /// Called once for each `export`, before the allocation is freed.
    fn end_export(&self, _start: u64) -> Result<()> {
        Ok(())
    }

    /// Gives the allocation's address in this process.
    fn import(&self, handle: &[u8; 64]) -> Result<u64>;

    unsafe fn end_import(&self, handle: &[u8; 64], start: u64) -> Result<()>;

    /// Prepares whole pages for a NIC to reach, and gives their dma-buf and their offset in it.
    fn expose(&self, _pages: Range<u64>) -> Result<(OwnedFd, u64)> {
        Err(Error::unsupported("its driver makes no dma-buf"))
    }
}

/// Calls a driver that has a `check` method, and turns its code into a `Result`. Use it inside an `unsafe`
/// block.
macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),*)) => {
        $driver.check(stringify!($function), ($driver.$function)($($argument),*))
    };
}

pub(super) use call;

/// The value that `fill` writes through its pointer.
pub(super) fn written<T: Default>(fill: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    fill(&raw mut value).map(|()| value)
}

/// The text that `fill` writes to a buffer of the given length.
pub(super) fn text(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut bytes = [0u8; 256];
    fill(bytes.as_mut_ptr().cast(), bytes.len() as c_int - 1)?;
    Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into())
}
