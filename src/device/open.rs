//! An open device of any vendor: its allocations, copies, events and IPC. Any thread may use it, and its
//! calls may block.

use std::any::Any;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::copy_list::CopyList;
use super::events::DeviceEvent;
use super::gpu::{Gpu, IpcHandle};
use super::vendor::{GpuContext, MemoryKind, RawHandle, Vendor};
use crate::error::{Error, Result};

pub(crate) struct OpenDevice {
    pub(crate) gpu: Gpu,
    pub(super) vendor: Arc<dyn Vendor>,
    context: Box<dyn GpuContext>,
    /// Our idle streams. There are as many streams as copies have ever run at once.
    streams: Mutex<Vec<RawHandle>>,
}

/// Memory that is valid until `owner` is dropped.
pub(crate) struct DeviceAllocation {
    pub(crate) range: Range<u64>,
    pub(crate) owner: Box<dyn Any + Send>,
}

/// An allocation that other processes can import. Drop it before the allocation is freed.
pub(crate) struct IpcExport {
    pub(crate) handle: IpcHandle,
    _end: ReleaseOnDrop,
}

type ReleaseCall = Box<dyn Fn(&dyn GpuContext) -> Result<()> + Send>;

/// Gives something back to the driver when it is dropped.
struct ReleaseOnDrop(Arc<OpenDevice>, ReleaseCall);

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        // This fails once the process has begun to exit, so it is not worth a warning.
        if let Err(error) = self.0.within(&self.1) {
            tracing::debug!(%error, "cannot give a GPU's resource back");
        }
    }
}

struct StreamEvent {
    device: Arc<OpenDevice>,
    handle: RawHandle,
    _owner: Box<dyn Any + Send>,
}

impl DeviceEvent for StreamEvent {
    fn is_reached(&self) -> Result<bool> {
        // SAFETY: its owner keeps the event valid.
        self.device.within(|context| unsafe { context.is_reached(self.handle) })
    }
}

impl OpenDevice {
    pub(super) fn new(vendor: Arc<dyn Vendor>, gpu: Gpu) -> Result<Self> {
        let context = Arc::clone(&vendor).open(gpu.index)?;
        Ok(Self { gpu, vendor, context, streams: Mutex::default() })
    }

    fn within<T>(&self, calls: impl FnOnce(&dyn GpuContext) -> Result<T>) -> Result<T> {
        let (mut calls, mut result) = (Some(calls), None);
        self.context.within(&mut || result = calls.take().map(|calls| calls(&*self.context)))?;
        result.expect("the calls have run")
    }

    /// Gives `start` a stream, and waits for the work that it has put there, even if it then fails.
    fn on_stream(
        &self,
        start: impl FnOnce(&dyn GpuContext, RawHandle) -> Result<()>,
    ) -> Result<()> {
        self.within(|context| {
            let idle = self.streams.lock().pop();
            let stream = idle.map_or_else(|| context.create_stream(), Ok)?;
            let started = start(context, stream);
            // SAFETY: the stream is of this context, and ours alone.
            let finished = unsafe { context.synchronise(stream) };
            self.streams.lock().push(stream);
            started.and(finished)
        })
    }

    fn on_drop(
        self: &Arc<Self>,
        release: impl Fn(&dyn GpuContext) -> Result<()> + Send + 'static,
    ) -> ReleaseOnDrop {
        ReleaseOnDrop(Arc::clone(self), Box::new(release))
    }

    pub(super) fn allocation_around(&self, address: u64) -> Result<Range<u64>> {
        self.within(|context| context.allocation_around(address))
    }

    fn allocate_as(self: &Arc<Self>, kind: MemoryKind, len: u64) -> Result<DeviceAllocation> {
        let start = self.within(|context| context.allocate(kind, len as usize))?;
        // SAFETY: it is what `allocate` gave, and only this frees it.
        let owner = self.on_drop(move |context| unsafe { context.free(kind, start) });
        Ok(DeviceAllocation { range: start..start + len, owner: Box::new(owner) })
    }

    /// Allocates zeroed device memory. `len` must not be 0.
    pub(crate) fn allocate(self: &Arc<Self>, len: u64) -> Result<DeviceAllocation> {
        let held = self.allocate_as(MemoryKind::Device, len)?;
        // SAFETY: the range is what was just allocated.
        self.on_stream(|context, stream| unsafe {
            context.start_zeroing(held.range.start, len as usize, stream)
        })?;
        Ok(held)
    }

    /// Allocates zeroed host memory that the device copies to and from at full speed.
    pub(crate) fn allocate_pinned(self: &Arc<Self>, len: u64) -> Result<DeviceAllocation> {
        let held = self.allocate_as(MemoryKind::Pinned, len)?;
        let start = std::ptr::with_exposed_provenance_mut::<u8>(held.range.start as usize);
        // SAFETY: the range is what was just allocated.
        unsafe { start.write_bytes(0, len as usize) };
        Ok(held)
    }

    /// Makes the copies, in any order. When it returns none is running, and with `Ok` all the bytes are
    /// in place.
    ///
    /// # Safety
    ///
    /// Each range must be valid, on the side that the list names.
    pub(crate) unsafe fn copy(&self, moves: &CopyList) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        self.on_stream(|context, stream| unsafe { context.start_copies(moves, stream) })
    }

    /// Marks the present end of one of the program's streams.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of this device.
    pub(crate) unsafe fn record(
        self: &Arc<Self>,
        stream: RawHandle,
    ) -> Result<Box<dyn DeviceEvent>> {
        let event = self.within(|context| context.create_event())?;
        // SAFETY: the event is ours until `owner` is dropped, and the caller vouches for the stream.
        unsafe {
            let owner = self.on_drop(move |context| context.destroy_event(event));
            self.within(|context| context.record(event, stream))?;
            self.adopt(event, Box::new(owner))
        }
    }

    /// Wraps an event that has been recorded.
    ///
    /// # Safety
    ///
    /// `event` must stay valid until `owner` is dropped.
    pub(crate) unsafe fn adopt(
        self: &Arc<Self>,
        event: RawHandle,
        owner: Box<dyn Any + Send>,
    ) -> Result<Box<dyn DeviceEvent>> {
        if event.0.is_null() {
            return Err(Error::invalid("the GPU event is null"));
        }
        Ok(Box::new(StreamEvent { device: Arc::clone(self), handle: event, _owner: owner }))
    }

    /// Exports the one allocation that holds `range`.
    pub(crate) fn export(self: &Arc<Self>, range: Range<u64>) -> Result<IpcExport> {
        let Range { start, end } = self.allocation_around(range.start)?;
        if end < range.end {
            return Err(Error::unsupported("the region spans several allocations"));
        }
        let bytes = self.within(|context| context.export(start..end))?;
        let handle = IpcHandle { bytes, base: start, len: end - start };
        Ok(IpcExport { handle, _end: self.on_drop(move |context| context.end_export(start)) })
    }

    /// Lets the process whose `Devices::importer_id` this is import an allocation that is exported.
    pub(crate) fn admit(&self, handle: &IpcHandle, importer: Option<u32>) -> Result<()> {
        self.within(|context| context.admit(handle.base, importer))
    }

    pub(crate) fn import(self: &Arc<Self>, handle: [u8; 64]) -> Result<DeviceAllocation> {
        let start = self.within(|context| context.import(&handle))?;
        // SAFETY: it is what `import` gave, and only this closes it.
        let owner = self.on_drop(move |context| unsafe { context.end_import(&handle, start) });
        // Ask the driver for the length, since the peer's word cannot be trusted.
        let range = start..self.allocation_around(start)?.end;
        Ok(DeviceAllocation { range, owner: Box::new(owner) })
    }

    /// Prepares whole pages for a NIC to reach, and gives their dma-buf and their offset in it.
    pub(crate) fn expose(&self, pages: Range<u64>) -> Result<(OwnedFd, u64)> {
        self.within(|context| context.expose(pages))
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        for stream in std::mem::take(self.streams.get_mut()) {
            // SAFETY: the stream is ours, and idle.
            let _ = self.within(|context| unsafe { context.destroy_stream(stream) });
        }
    }
}
