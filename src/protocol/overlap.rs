//! Within one process a transfer's source and destination may overlap. Its slices have no order, so it
//! then goes through a buffer in two phases: all of the source is read before anything is written.

use std::sync::{Arc, OnceLock};

use super::job::{Job, Work};
use crate::error::Result;
use crate::memory::{Memory, Scatter};

#[derive(Clone)]
pub(crate) struct OverlapPhase {
    /// The data path provides it, since the protocol maps no memory.
    buffer: Arc<OnceLock<Result<Arc<Memory>>>>,
    /// Where its next slice lies in the buffer.
    position: u64,
    /// It is between the buffer and our own blocks, and not the peer's.
    pub(crate) is_local: bool,
    pub(super) is_last: bool,
}

impl OverlapPhase {
    /// The first phase, if the job overlaps itself.
    pub(super) fn first(job: &Job) -> Option<Self> {
        let is_local = matches!(job.work, Work::Write);
        job.plan.overlaps_itself().then(|| Self {
            buffer: Arc::default(),
            position: 0,
            is_local,
            is_last: false,
        })
    }

    /// Call it before placing a slice. Only the transfer's first call allocates.
    pub(crate) fn provide_buffer(&self, allocate: impl FnOnce() -> Result<Memory>) -> Result<()> {
        self.buffer.get_or_init(|| allocate().map(Arc::new)).clone().map(drop)
    }

    pub(super) fn second(&self) -> Self {
        Self {
            buffer: Arc::clone(&self.buffer),
            position: 0,
            is_local: !self.is_local,
            is_last: true,
        }
    }

    /// The part for a slice of `bytes`.
    pub(super) fn split_front(&mut self, bytes: u64) -> Self {
        let front = self.clone();
        self.position += bytes;
        front
    }

    pub(super) fn place(&self, bytes: u64, scatter: &mut Scatter) {
        let Some(Ok(buffer)) = self.buffer.get() else { unreachable!("it has been provided") };
        scatter.extend(buffer, std::iter::once((self.position, bytes)));
    }
}
