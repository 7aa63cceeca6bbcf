use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use crate::memory::device::Signal;
use crate::{Engine, Result};

/// A point in a CUDA stream, behind which transfers and grants can be ordered. Clones share it.
///
/// Give it to [`Batch::after`](crate::Batch::after), [`Blocks::after`](crate::Blocks::after) or
/// [`Region::grant_after`](crate::Region::grant_after). The work then waits for the kernels before it,
/// without blocking a thread or delaying a fence.
#[derive(Clone)]
pub struct GpuEvent(pub(crate) Arc<Signal>);

#[allow(unsafe_code)]
impl Engine {
    /// Marks the present end of `stream`, which is a `CUstream` or `cudaStream_t` of that GPU.
    ///
    /// # Safety
    ///
    /// `stream` must be null, for the default stream, or a live stream of the GPU's primary context.
    pub unsafe fn record_gpu_event(&self, gpu: u32, stream: *mut c_void) -> Result<GpuEvent> {
        let accelerators = &self.transports.accelerators;
        // SAFETY: the caller's promise is the same.
        let marker = unsafe { Arc::clone(&accelerators.open(gpu)?.device).record(stream) }?;
        accelerators.events.watch(marker).map(GpuEvent)
    }

    /// Takes a `CUevent` or `cudaEvent_t` that the caller has recorded on a stream of that GPU.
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
        let accelerators = &self.transports.accelerators;
        let device = Arc::clone(&accelerators.open(gpu)?.device);
        // SAFETY: the caller's promise is the same.
        let marker = unsafe { device.adopt(event, Box::new(owner)) }?;
        accelerators.events.watch(marker).map(GpuEvent)
    }
}

impl GpuEvent {
    /// Ends when the stream has reached the event, or with the error that the stream has met.
    ///
    /// Cancel-safe.
    pub async fn reached(&self) -> Result<()> {
        self.0.ended().await;
        self.0.is_reached().map(drop)
    }

    /// `None` if nothing needs to wait for it any more.
    pub(crate) fn unless_reached(&self) -> Option<Arc<Signal>> {
        (!matches!(self.0.is_reached(), Ok(true))).then(|| Arc::clone(&self.0))
    }
}

impl fmt::Debug for GpuEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuEvent").field("reached", &self.0.is_reached()).finish()
    }
}
