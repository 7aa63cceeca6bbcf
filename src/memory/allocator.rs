//! What all of one engine's memory shares: the engine's id, its totals, recycled block lists, and two
//! background threads. Freeing can be slow, so those threads do it in place of an I/O thread or a caller's executor.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::places::SpareLists;
use crate::error::Result;
use crate::id::EngineId;
use crate::limits;
use crate::runtime::{BackgroundThread, KeepAlive};

pub(crate) struct Allocator {
    pub(crate) engine: EngineId,
    pub(crate) usage: Mutex<Usage>,
    /// They are kept here because a batch can reach its engine only through its regions.
    pub(super) spare_lists: Arc<SpareLists>,
    /// Unpins and unmaps. It runs none of the program's code, so anyone may wait for it.
    own: BackgroundThread,
    /// Runs the program's destructors, which may take any lock. Only `deregister` waits for it.
    foreign: BackgroundThread,
}

/// The totals of the program's regions.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) regions: u64,
    pub(crate) host_bytes: u64,
    pub(crate) gpu_bytes: u64,
    /// How often a transport has refused one.
    pub(crate) refused: u64,
}

/// Keeps one region in the `Usage` until it is dropped.
pub(super) struct UsageShare {
    allocator: Arc<Allocator>,
    host_bytes: u64,
    gpu_bytes: u64,
}

impl UsageShare {
    pub(super) fn new(allocator: &Arc<Allocator>, len: u64, is_on_gpu: bool) -> Self {
        let (host_bytes, gpu_bytes) = if is_on_gpu { (0, len) } else { (len, 0) };
        let mut usage = allocator.usage.lock();
        usage.regions += 1;
        usage.host_bytes += host_bytes;
        usage.gpu_bytes += gpu_bytes;
        Self { allocator: Arc::clone(allocator), host_bytes, gpu_bytes }
    }
}

impl Drop for UsageShare {
    fn drop(&mut self) {
        let mut usage = self.allocator.usage.lock();
        usage.regions -= 1;
        usage.host_bytes -= self.host_bytes;
        usage.gpu_bytes -= self.gpu_bytes;
    }
}

impl Allocator {
    pub(crate) fn new(engine: EngineId) -> Arc<Self> {
        let [own, foreign] = ["towline-release", "towline-owners"].map(BackgroundThread::new);
        Arc::new(Self {
            engine,
            usage: Mutex::default(),
            spare_lists: Arc::default(),
            own,
            foreign,
        })
    }

    pub(crate) fn keep(&self) -> Result<[KeepAlive; 2]> {
        Ok([self.own.keep()?, self.foreign.keep()?])
    }

    /// Runs `work` on the `own` thread, and then drops its result on the `foreign` one.
    pub(crate) fn release<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Option<T> + Send + 'static,
    ) {
        if self.foreign.is_this_thread() {
            // We are inside one of the program's destructors, which may wait for this release. Queued
            // behind that destructor, the release would never end.
            return drop(work());
        }
        let foreign = self.foreign.clone();
        self.own.run(move || work().into_iter().for_each(|owner| foreign.run(move || drop(owner))));
    }

    pub(super) fn drop_foreign(&self, owner: impl Send + 'static) {
        self.foreign.run(move || drop(owner));
    }

    pub(super) fn is_behind(&self) -> bool {
        self.own.backlog() >= limits::RELEASE_BACKLOG
    }

    /// Blocks until all that was dropped so far has been unpinned and unmapped.
    pub(crate) fn catch_up(&self) {
        self.own.catch_up();
    }
}
