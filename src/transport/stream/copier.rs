//! A lane's copies from memory to memory. Those that may wait for a device or a disk run on another
//! thread, so that the I/O thread's other lanes go on meanwhile.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::memory::{PooledBuffer, Scatter};
use crate::runtime::{Driver, wakers};
use crate::transport::Environment;

/// A lane that never has to wait lets the rest of its thread run after copying this much.
const TURN_BYTES: usize = 4 << 20;
/// A system call costs about as much as copying this.
const CALL_BYTES: usize = 16 << 10;

/// What became of a payload that the peer sent or offered.
pub(super) enum PayloadOutcome {
    InPlace,
    /// A gate of ours closed.
    Fenced,
    /// The peer took its offer back.
    Withdrawn,
    /// We could not pull it.
    Declined,
    /// The device, or the file behind the memory, could not take it.
    Failed(Error),
}

pub(super) struct Copier {
    pub(super) env: Arc<Environment>,
    pub(super) driver: Rc<Driver>,
    /// How much of `TURN_BYTES` is used.
    used: Cell<usize>,
}

impl Copier {
    pub(super) fn new(env: Arc<Environment>, driver: Rc<Driver>) -> Self {
        Self { env, driver, used: Cell::new(0) }
    }

    pub(super) fn count(&self, bytes: usize) {
        self.used.set(self.used.get() + bytes);
    }

    /// Counts a call that moved `bytes`, and yields if the lane's turn is over.
    pub(super) async fn share_thread(&self, bytes: usize) {
        self.count(CALL_BYTES + bytes);
        if self.used.get() > TURN_BYTES {
            self.used.set(0);
            self.driver.submit_and_yield().await;
        }
    }

    /// Await it to its end even if the lane stops, so that nothing touches memory afterwards.
    pub(super) async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        self.env.blocking.run(|| wakers::holding(work)).await
    }

    /// Brings this thread near the scatter's memory, and gives that its huge pages. The kernel may have to
    /// compact memory for them.
    pub(super) async fn prepare(&self, scatter: &Scatter) {
        if let Some((affinity, address)) =
            self.driver.affinity.as_ref().zip(scatter.plain_address())
        {
            affinity.copies(address, scatter.remaining());
        }
        if let Some(promote) = scatter.promotion() {
            let _ = self.off_thread(promote).await;
        }
    }

    /// Both are leased, and are given up when the copy ends.
    pub(super) async fn copy(&self, from: Scatter, to: Scatter) -> Result<()> {
        if from.may_block() || to.may_block() {
            return self.off_thread(move || to.copy_from(&from)).await?;
        }
        self.count(to.remaining());
        wakers::postponed(move || to.copy_from(&from))
    }

    /// Leases `destination`, and fills it from the leased `source`.
    pub(super) async fn fill(&self, source: Scatter, mut destination: Scatter) -> PayloadOutcome {
        if !destination.enter() {
            return PayloadOutcome::Fenced;
        }
        self.copy(source, destination)
            .await
            .map_or_else(PayloadOutcome::Failed, |()| PayloadOutcome::InPlace)
    }

    /// Plain host memory through which one slice reaches or leaves `scatter`.
    pub(super) async fn staging(&self, scatter: &Scatter) -> Result<Arc<PooledBuffer>> {
        let staging = &self.env.staging;
        let Some(device) = scatter.device() else { return staging.plain() };
        if let Some(spare) = staging.spare_pinned(device) {
            return Ok(spare);
        }
        let (staging, device) = (Arc::clone(staging), Arc::clone(device));
        self.off_thread(move || staging.new_pinned(&device)).await?
    }

    /// Copies the leased `source` to plain host memory, and gives that.
    pub(super) async fn stage(&self, source: Scatter) -> Result<Scatter> {
        let (buffer, len) = (self.staging(&source).await?, source.remaining());
        self.copy(source, buffer.scatter(len)).await.map(|()| buffer.scatter(len))
    }
}
