//! The calls on one GPU's primary context.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use super::driver::*;
use super::kernel::CopyKernel;
use crate::device::copy_list::CopyList;
use crate::device::vendor::{GpuContext, MemoryKind, RawHandle, call, written};
use crate::error::{Error, Result};

pub(super) struct PrimaryContext {
    driver: Arc<CudaDriver>,
    device: c_int,
    context: RawHandle,
    /// It is loaded when a copy first suits it, and is `None` if it does not work here.
    kernel: OnceLock<Option<CopyKernel>>,
}

impl PrimaryContext {
    pub(super) fn retain(driver: Arc<CudaDriver>, device: c_int) -> Result<Self> {
        // SAFETY: it writes only `context`.
        let context =
            written(|context| unsafe { call!(driver, cuDevicePrimaryCtxRetain(context, device)) })?;
        Ok(Self { driver, device, context, kernel: OnceLock::new() })
    }

    /// # Safety
    ///
    /// `stream` must be a live stream of this context.
    unsafe fn kernel(&self, stream: RawHandle) -> Option<&CopyKernel> {
        // SAFETY: the caller's promise is the same.
        let load = || match unsafe { CopyKernel::load(&self.driver, stream) } {
            Ok(kernel) => Some(kernel),
            Err(reason) => {
                tracing::warn!(%reason, "small GPU blocks will move by slower copies of the driver");
                None
            }
        };
        self.kernel.get_or_init(load).as_ref()
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        let mut kernel = self.kernel.take();
        let _ = self.within(&mut || kernel = None);
        // SAFETY: nothing of ours is left in the context.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

impl GpuContext for PrimaryContext {
    fn within(&self, calls: &mut dyn FnMut()) -> Result<()> {
        let (mut mode, mut popped) = (CAPTURE_MODE_RELAXED, RawHandle::default());
        // SAFETY: we have retained the context. The second call swaps `mode` with this thread's.
        unsafe {
            call!(self.driver, cuCtxPushCurrent_v2(self.context))?;
            (self.driver.cuThreadExchangeStreamCaptureMode)(&raw mut mode);
        }
        calls();
        // SAFETY: they write only `mode` and `popped`.
        unsafe {
            (self.driver.cuThreadExchangeStreamCaptureMode)(&raw mut mode);
            (self.driver.cuCtxPopCurrent_v2)(&raw mut popped);
        }
        Ok(())
    }

    /// For memory from `cuMemMap`, that is one mapping.
    fn allocation_around(&self, address: u64) -> Result<Range<u64>> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: it writes only `start` and `len`.
        unsafe {
            call!(self.driver, cuMemGetAddressRange_v2(&raw mut start, &raw mut len, address))
        }?;
        Ok(start..start + len as u64)
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<u64> {
        let (driver, for_all_contexts) = (&self.driver, HOST_ALLOC_PORTABLE);
        // SAFETY: each writes only `start`.
        written(|start| unsafe {
            match kind {
                MemoryKind::Device => call!(driver, cuMemAlloc_v2(start, len)),
                MemoryKind::Pinned => call!(driver, cuMemHostAlloc(start, len, for_all_contexts)),
            }
        })
    }

    unsafe fn free(&self, kind: MemoryKind, start: u64) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe {
            match kind {
                MemoryKind::Device => call!(self.driver, cuMemFree_v2(start)),
                MemoryKind::Pinned => call!(self.driver, cuMemFreeHost(start)),
            }
        }
    }

    /// It has the highest priority, so that our kernel need not wait for all of the program's.
    fn create_stream(&self) -> Result<RawHandle> {
        let (driver, mut lowest, mut highest) = (&self.driver, 0, 0);
        // SAFETY: they write only the two priorities, and `stream`.
        written(|stream| unsafe {
            call!(driver, cuCtxGetStreamPriorityRange(&raw mut lowest, &raw mut highest))?;
            call!(driver, cuStreamCreateWithPriority(stream, STREAM_NON_BLOCKING, highest))
        })
    }

    unsafe fn destroy_stream(&self, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.driver, cuStreamDestroy_v2(stream)) }
    }

    unsafe fn synchronise(&self, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.driver, cuStreamSynchronize(stream)) }
    }

    unsafe fn start_zeroing(&self, start: u64, len: usize, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the range and the stream.
        unsafe { call!(self.driver, cuMemsetD8Async(start, 0, len, stream)) }
    }

    unsafe fn start_copies(&self, moves: &CopyList, stream: RawHandle) -> Result<()> {
        let (driver, count) = (&self.driver, moves.len.len());
        // SAFETY: the caller vouches for the ranges and the stream. The batch's lists have `count` items,
        // and its one set of attributes applies from copy 0 on.
        unsafe {
            if CopyKernel::suits(moves)
                && let Some(kernel) = self.kernel(stream)
            {
                return kernel.copy(moves, stream);
            }
            if let Some(batch) = driver.cuMemcpyBatchAsync.filter(|_| count > 1) {
                let (to, from, len) = (moves.to.as_ptr(), moves.from.as_ptr(), moves.len.as_ptr());
                let (source_order, flags) = (SOURCE_IN_STREAM_ORDER, OVERLAP_WITH_COMPUTE);
                let how = CopyAttributes { source_order, hints: [0; 4], flags };
                let code = batch(to, from, len, count, &how, &0, 1, &mut 0, stream);
                if code != NOT_SUPPORTED {
                    return driver.check("cuMemcpyBatchAsync", code);
                }
            }
            let copy = |(from, to, len)| call!(driver, cuMemcpyAsync(to, from, len, stream));
            moves.iter().try_for_each(copy)
        }
    }

    fn create_event(&self) -> Result<RawHandle> {
        // SAFETY: it writes only `event`.
        written(|event| unsafe { call!(self.driver, cuEventCreate(event, EVENT_DISABLE_TIMING)) })
    }

    unsafe fn destroy_event(&self, event: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        unsafe { call!(self.driver, cuEventDestroy_v2(event)) }
    }

    unsafe fn record(&self, event: RawHandle, stream: RawHandle) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { call!(self.driver, cuEventRecord(event, stream)) }
    }

    unsafe fn is_reached(&self, event: RawHandle) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        match unsafe { (self.driver.cuEventQuery)(event) } {
            NOT_READY => Ok(false),
            code => self.driver.check("the GPU's stream", code).map(|()| true),
        }
    }

    fn export(&self, allocation: Range<u64>) -> Result<[u8; 64]> {
        let mut handle = IpcMemHandle([0; 64]);
        // SAFETY: it writes only `handle`, and is given an allocation's base as it must be.
        unsafe { call!(self.driver, cuIpcGetMemHandle(&raw mut handle, allocation.start)) }?;
        Ok(handle.0)
    }

    fn import(&self, handle: &[u8; 64]) -> Result<u64> {
        let (handle, flags) = (IpcMemHandle(*handle), LAZY_ENABLE_PEER_ACCESS);
        // SAFETY: it writes only `start`, and the driver checks the handle.
        written(|start| unsafe { call!(self.driver, cuIpcOpenMemHandle_v2(start, handle, flags)) })
    }

    unsafe fn end_import(&self, _: &[u8; 64], start: u64) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe { call!(self.driver, cuIpcCloseMemHandle(start)) }
    }

    fn expose(&self, pages: Range<u64>) -> Result<(OwnedFd, u64)> {
        let (set, on, mut next) = (self.driver.cuPointerSetAttribute, 1u32, pages.start);
        // GPUDirect asks for this on each allocation. Memory from `cuMemMap` refuses it, and works all the
        // same.
        while next < pages.end
            // SAFETY: the attribute's value is an unsigned integer.
            && unsafe { set((&raw const on).cast(), ATTRIBUTE_SYNC_MEMOPS, next) } == SUCCESS
        {
            next = self.allocation_around(next)?.end.max(next + 1);
        }
        let too_old = || Error::unsupported("a dma-buf needs CUDA 11.7");
        let handle_for_range = self.driver.cuMemGetHandleForAddressRange.ok_or_else(too_old)?;
        let (mut fd, len) = (-1, (pages.end - pages.start) as usize);
        // SAFETY: it writes only `fd`, which on success is a new descriptor.
        unsafe {
            let code = handle_for_range((&raw mut fd).cast(), pages.start, len, DMA_BUF_FD, 0);
            self.driver.check("cuMemGetHandleForAddressRange", code)?;
            Ok((OwnedFd::from_raw_fd(fd), 0))
        }
    }
}
