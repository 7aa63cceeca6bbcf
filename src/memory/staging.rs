//! Buffers of plain host memory, for bytes that a transport cannot reach where they are.
//!
//! Making such a buffer costs more than filling it, so each goes back to its pool when it is dropped.
//! Nobody ever waits for a buffer: a stalled peer could hold them all.

use std::collections::HashMap;
use std::sync::{Arc, Once};

use rustix_futex_sync::Mutex;
use tokio::sync::Semaphore;

use super::allocator::Allocator;
use super::backing::Memory;
use super::scatter::Scatter;
use crate::device::OpenDevice;
use crate::error::{Error, Result};
use crate::limits;

/// A pool of spare buffers, oldest first. Any thread may use it.
pub(crate) struct BufferPool {
    spare: Mutex<Vec<Arc<Memory>>>,
    most_spare_bytes: u64,
}

pub(crate) struct PooledBuffer {
    pub(crate) memory: Arc<Memory>,
    pool: Arc<BufferPool>,
}

impl BufferPool {
    pub(crate) fn new(most_spare_bytes: u64) -> Arc<Self> {
        Arc::new(Self { spare: Mutex::default(), most_spare_bytes })
    }

    /// A spare buffer of `len` bytes, or else the one that `make` gives.
    pub(crate) fn take(
        self: &Arc<Self>,
        len: u64,
        make: impl FnOnce() -> Result<Memory>,
    ) -> Result<Arc<PooledBuffer>> {
        let mut spare = self.spare.lock();
        let found = spare.iter().rposition(|memory| memory.len() == len).map(|at| spare.remove(at));
        drop(spare);
        let memory = found.map_or_else(|| make().map(Arc::new), Ok)?;
        Ok(Arc::new(PooledBuffer { memory, pool: Arc::clone(self) }))
    }
}

impl PooledBuffer {
    /// Its first `len` bytes, leased.
    pub(crate) fn scatter(self: &Arc<Self>, len: usize) -> Scatter {
        Scatter::of_buffer(&self.memory, len, Arc::clone(self) as _)
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        let mut spare = self.pool.spare.lock();
        spare.push(Arc::clone(&self.memory));
        while spare.iter().map(|memory| memory.len()).sum::<u64>() > self.pool.most_spare_bytes {
            spare.remove(0);
        }
    }
}

const SLICE: u64 = limits::SLICE_BYTES as u64;

/// One engine's buffers for whole slices, on their way to or from a GPU or a mapped file.
pub(crate) struct Staging {
    allocator: Arc<Allocator>,
    plain: Arc<BufferPool>,
    /// By the GPU's index.
    pinned: Mutex<HashMap<u32, PinnedPool>>,
    not_pinned: Once,
}

/// A GPU's pinned buffers, and a permit for each further one that may be pinned.
type PinnedPool = (Arc<BufferPool>, Arc<Semaphore>);

impl Staging {
    pub(crate) fn new(allocator: &Arc<Allocator>) -> Arc<Self> {
        let plain = BufferPool::new(limits::SPARE_STAGING_BYTES);
        let (allocator, pinned) = (Arc::clone(allocator), Mutex::default());
        Arc::new(Self { allocator, plain, pinned, not_pinned: Once::new() })
    }

    pub(crate) fn plain(&self) -> Result<Arc<PooledBuffer>> {
        self.plain.take(SLICE, || Memory::allocate(&self.allocator, SLICE))
    }

    /// A buffer that `device` copies to at full speed, if one is spare.
    pub(crate) fn spare_pinned(&self, device: &OpenDevice) -> Option<Arc<PooledBuffer>> {
        let (pool, _) = self.pinned.lock().get(&device.gpu.index)?.clone();
        pool.take(SLICE, || Err(Error::unsupported("none is spare"))).ok()
    }

    /// Pins another buffer. Above the limit it gives a plain one. It may block.
    pub(crate) fn new_pinned(&self, device: &Arc<OpenDevice>) -> Result<Arc<PooledBuffer>> {
        let new = || (BufferPool::new(u64::MAX), Arc::new(Semaphore::new(limits::PINNED_BUFFERS)));
        let (pool, room) = self.pinned.lock().entry(device.gpu.index).or_insert_with(new).clone();
        let pin = || {
            // A failure uses up its permit too, so that a driver which refuses is not asked for ever.
            room.try_acquire().map_err(|_| Error::over_limit("no more may be pinned"))?.forget();
            Ok(Memory::held(&self.allocator, device.allocate_pinned(SLICE)?, None))
        };
        pool.take(SLICE, pin).or_else(|error| {
            self.not_pinned.call_once(|| {
                tracing::warn!(%error, "some GPU blocks are staged in memory that is not pinned, which is slower")
            });
            self.plain()
        })
    }
}
