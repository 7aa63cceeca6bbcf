//! Within one process a transfer's source and destination may overlap. Its slices have no order, so
//! it then goes through a buffer, in two legs: all of the source is read before anything is written.

use std::sync::Arc;

use super::job::{Job, Work};
use crate::error::Result;
use crate::memory::{Grants, Memory, Scatter};

#[derive(Clone)]
pub(crate) struct Leg {
    buffer: Arc<Memory>,
    /// Where its next slice lies in the buffer.
    position: u64,
    /// It is between the buffer and our own blocks, and not the peer's.
    pub(crate) is_near: bool,
    pub(super) is_last: bool,
}

impl Leg {
    /// The first leg, if the job needs a detour.
    pub(super) fn first(job: &Job, grants: &Grants) -> Result<Option<Self>> {
        if !job.plan.overlaps_itself() {
            return Ok(None);
        }
        let buffer = Arc::new(Memory::allocate(grants, job.plan.bytes())?);
        Ok(Some(Self {
            buffer,
            position: 0,
            is_near: matches!(job.work, Work::Write),
            is_last: false,
        }))
    }

    pub(super) fn second(&self) -> Self {
        Self {
            buffer: Arc::clone(&self.buffer),
            position: 0,
            is_near: !self.is_near,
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
        scatter.extend(&self.buffer, std::iter::once((self.position, bytes)));
    }
}
