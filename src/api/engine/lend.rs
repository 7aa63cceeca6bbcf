//! The engine's `unsafe` calls. They take the program's own memory and GPU events, which the caller must
//! keep valid.

#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_void;

use super::Engine;
use crate::api::gpu_event::GpuEvent;
use crate::api::region::Region;
use crate::device::{Devices, RawHandle};
use crate::error::Result;
use crate::memory::{Mappings, Memory};

impl Engine {
    /// Registers `len` bytes of the caller's memory, on the host or on a GPU, without copying them.
    ///
    /// The engine keeps `owner` until it can no longer touch the memory, and then drops it, on any
    /// thread. Ranges may overlap other regions. For RDMA it is pinned as in [`alloc`](Self::alloc).
    ///
    /// A range that is not mapped is an error. So is one that is mapped read-only, with
    /// [`AccessDenied`](crate::ErrorKind::AccessDenied). A mapped file may be truncated later, or its file
    /// system may fill up. A copy that meets such a page fails with [`Io`](crate::ErrorKind::Io).
    ///
    /// # Safety
    ///
    /// - The bytes must be initialised, and stay valid until `owner` is dropped. Moving `owner`
    ///   must not move them.
    /// - No Rust reference to any of them may be live while a transfer, a grant or
    ///   [`Region::copy_in`] can write them, and no `&mut` while one can read them.
    pub unsafe fn lend(
        &self,
        start: *mut u8,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Region> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.lend_as(Some(&self.devices), start, len, true, Box::new(owner)) }
    }

    /// Like [`lend`](Self::lend), for memory that the engine must never write.
    ///
    /// # Safety
    ///
    /// As for `lend`.
    pub unsafe fn lend_read_only(
        &self,
        start: *const u8,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Region> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.lend_as(Some(&self.devices), start.cast_mut(), len, false, Box::new(owner)) }
    }

    /// Like [`lend`](Self::lend), for host memory only: no GPU driver is asked about the address.
    ///
    /// # Safety
    ///
    /// As for `lend`.
    pub unsafe fn lend_host(
        &self,
        start: *mut u8,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Region> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.lend_as(None, start, len, true, Box::new(owner)) }
    }

    /// Like [`lend_host`](Self::lend_host), for memory that the engine must never write.
    ///
    /// # Safety
    ///
    /// As for [`lend`](Self::lend).
    pub unsafe fn lend_host_read_only(
        &self,
        start: *const u8,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Region> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.lend_as(None, start.cast_mut(), len, false, Box::new(owner)) }
    }

    /// Like [`lend_host`](Self::lend_host) for each start and length, but several times faster when there are
    /// thousands. Unless they are `writable`, the engine never writes them. Each region keeps a clone of `owner`.
    ///
    /// # Safety
    ///
    /// As for [`lend`](Self::lend), for each range.
    pub unsafe fn lend_host_ranges(
        &self,
        ranges: impl IntoIterator<Item = (*mut u8, usize)>,
        writable: bool,
        owner: impl Clone + Send + 'static,
    ) -> Vec<Result<Region>> {
        // The iterator could map memory, so it must end before the mappings are looked at.
        let ranges: Vec<_> = ranges.into_iter().collect();
        let (allocator, mut mappings) = (&self.grants.allocator, Mappings::open());
        let lend = |(start, len): (*mut u8, usize)| {
            let (range, owner) = ((start, len as u64), Box::new(owner.clone()));
            // SAFETY: the caller's promise is the same.
            self.adopt(unsafe {
                Memory::lent(allocator, None, &mut mappings, range, writable, owner)
            }?)
        };
        ranges.into_iter().map(lend).collect()
    }

    unsafe fn lend_as(
        &self,
        probed: Option<&Devices>,
        start: *mut u8,
        len: usize,
        writable: bool,
        owner: Box<dyn Any + Send>,
    ) -> Result<Region> {
        // SAFETY: the callers above promise what `lent` requires.
        let memory = unsafe {
            Memory::lent(
                &self.grants.allocator,
                probed,
                &mut Mappings::open(),
                (start, len as u64),
                writable,
                owner,
            )
        };
        self.adopt(memory?)
    }

    /// Marks the present end of `stream`, which is a `cudaStream_t`, `hipStream_t` or `aclrtStream` of
    /// that GPU.
    ///
    /// # Safety
    ///
    /// `stream` must be null, for the default stream, or a live stream of the GPU's primary context.
    pub unsafe fn record_gpu_event(&self, gpu: u32, stream: *mut c_void) -> Result<GpuEvent> {
        let devices = &self.devices;
        // SAFETY: the caller's promise is the same.
        let marker = unsafe { devices.open(gpu)?.record(RawHandle(stream)) }?;
        devices.events.watch(marker).map(GpuEvent)
    }

    /// Takes a `cudaEvent_t`, `hipEvent_t` or `aclrtEvent` that the caller has recorded on a stream of that
    /// GPU.
    ///
    /// The engine keeps `owner` while it may look at the event, and then drops it, on any thread.
    ///
    /// # Safety
    ///
    /// `event` must stay valid until `owner` is dropped.
    pub unsafe fn lend_gpu_event(
        &self,
        gpu: u32,
        event: *mut c_void,
        owner: impl Send + 'static,
    ) -> Result<GpuEvent> {
        let devices = &self.devices;
        let device = devices.open(gpu)?;
        // SAFETY: the caller's promise is the same.
        let marker = unsafe { device.adopt(RawHandle(event), Box::new(owner)) }?;
        devices.events.watch(marker).map(GpuEvent)
    }
}
