//! `GpuEvent`, which orders transfers and grants behind a GPU's kernels. `device::events` watches it.

use std::fmt;
use std::sync::Arc;

use crate::device::EventStatus;
use crate::error::Result;

/// A point in a GPU's stream, behind which transfers and grants can be ordered. Clones share it.
///
/// Give it to [`Batch::after`](crate::Batch::after), [`Blocks::after`](crate::Blocks::after) or
/// [`Region::grant_after`](crate::Region::grant_after). The work then waits for the kernels before it,
/// without blocking a thread or delaying a fence.
#[derive(Clone)]
pub struct GpuEvent(pub(crate) Arc<EventStatus>);

impl GpuEvent {
    /// Ends when the stream has reached the event, or with the error that the stream has met.
    ///
    /// Cancel-safe.
    pub async fn reached(&self) -> Result<()> {
        self.0.ended().await;
        self.0.is_reached().map(drop)
    }

    /// The status to wait on, or `None` if the event has been reached already.
    pub(crate) fn unless_reached(&self) -> Option<Arc<EventStatus>> {
        (!matches!(self.0.is_reached(), Ok(true))).then(|| Arc::clone(&self.0))
    }
}

impl fmt::Debug for GpuEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuEvent").field("reached", &self.0.is_reached()).finish()
    }
}
