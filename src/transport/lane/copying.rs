//! A lane's copies that are not to or from its channel. Those that may wait for a device or a disk
//! run on another thread, so the worker's other lanes go on meanwhile.

use std::sync::Arc;

use super::Lane;
use crate::error::{Error, Result};
use crate::memory::{Memory, Scatter};
use crate::wakers;

impl Lane {
    /// It is awaited to its end even if the lane stops, so that nothing touches memory afterwards.
    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let working = self.blocking.spawn_blocking(|| wakers::holding(work));
        working.await.unwrap_or_else(|_| Err(Error::engine_stopped()))
    }

    /// Gives the scatter's memory its huge pages. The kernel may have to compact memory for them.
    pub(super) async fn promote(&self, scatter: &Scatter) {
        if let Some(promote) = scatter.promotion() {
            let _ = self.blocking.spawn_blocking(|| wakers::holding(promote)).await;
        }
    }

    /// Both are leased, and are given up when the copy ends.
    pub(super) async fn copy(&self, from: Scatter, to: Scatter) -> Result<()> {
        if from.may_block() || to.may_block() {
            return self.off_thread(move || to.copy_from(&from)).await;
        }
        self.turn.set(self.turn.get() + to.remaining());
        wakers::postponed(move || to.copy_from(&from))
    }

    /// Plain host memory through which one slice reaches or leaves `scatter`.
    pub(super) async fn staging(&self, scatter: &Scatter) -> Result<Arc<Memory>> {
        let Some(accelerator) = scatter.accelerator() else {
            return self.driver.staging(&self.grants);
        };
        if let Some(free) = accelerator.free_buffer() {
            return Ok(free);
        }
        let (accelerator, grants) = (Arc::clone(accelerator), Arc::clone(&self.grants));
        self.off_thread(move || accelerator.new_buffer(&grants)).await
    }

    /// Copies the leased `source` to plain host memory, and gives that.
    pub(super) async fn stage(&self, source: Scatter) -> Result<Scatter> {
        let (buffer, len) = (self.staging(&source).await?, source.remaining());
        self.copy(source, Scatter::of_buffer(&buffer, len)).await?;
        Ok(Scatter::of_buffer(&buffer, len))
    }
}
