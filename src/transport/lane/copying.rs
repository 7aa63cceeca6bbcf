//! A lane's copies that are not to or from its channel. Those of a device wait on another thread,
//! so the worker's other lanes go on meanwhile.

use std::sync::Arc;

use super::Lane;
use crate::error::{Error, Result};
use crate::memory::device::Accelerator;
use crate::memory::{Memory, Scatter};

impl Lane {
    /// It is awaited to its end even if the lane stops, so that nothing touches memory afterwards.
    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.blocking.spawn_blocking(work).await.unwrap_or_else(|_| Err(Error::engine_stopped()))
    }

    /// Both are leased, and are given up when the copy ends.
    pub(super) async fn copy(&self, from: Scatter, to: Scatter) -> Result<()> {
        if from.accelerator().or(to.accelerator()).is_some() {
            return self.off_thread(move || to.copy_from(&from)).await;
        }
        let (copied, len) = (to.copy_from(&from), to.remaining());
        drop((from, to));
        self.turn.set(self.turn.get() + len);
        copied
    }

    /// Host memory through which one slice reaches or leaves the device.
    pub(super) async fn staging(&self, accelerator: &Arc<Accelerator>) -> Result<Arc<Memory>> {
        if let Some(free) = accelerator.free_buffer() {
            return Ok(free);
        }
        let (accelerator, grants) = (Arc::clone(accelerator), Arc::clone(&self.grants));
        self.off_thread(move || accelerator.new_buffer(&grants)).await
    }

    /// Gives the leased `source`, or a copy of it on the host.
    pub(super) async fn on_host(&self, source: Scatter) -> Result<Scatter> {
        let Some(accelerator) = source.accelerator() else { return Ok(source) };
        let (buffer, len) = (self.staging(accelerator).await?, source.remaining());
        self.copy(source, Scatter::of_buffer(&buffer, len)).await?;
        Ok(Scatter::of_buffer(&buffer, len))
    }
}
