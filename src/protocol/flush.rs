//! A flush ends once every earlier job has ended and its memory is quiet. It also reports the failures
//! of detached transfers, which have no handle of their own.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;

use super::Protocol;
use super::job::Job;
use super::shared::JobId;
use crate::error::Error;
use crate::sync::Gate;

#[derive(Default)]
pub(super) struct Flushes {
    pub(super) waiting: BTreeSet<JobId>,
    /// The unfinished jobs that a flush waits for.
    pub(super) awaited: BTreeSet<JobId>,
    /// Failed jobs whose memory a shard may still be copying.
    pub(super) draining: Vec<(JobId, Arc<Gate>)>,
    /// The first failure of a detached transfer since the last flush.
    pub(super) unreported: Option<Error>,
}

impl Protocol {
    /// Takes over a transfer that no handle awaits any more.
    pub(crate) fn adopt(&mut self, job: &Job, permit: OwnedSemaphorePermit) {
        if let Some(record) = self.records.get_mut(&job.id) {
            record.detached = Some(permit);
        } else if let Some(Err(error)) = job.outcome() {
            self.flushes.unreported.get_or_insert(error);
        }
    }

    pub(super) fn finish_flushes(&mut self, now: Instant) {
        for (_, gate) in self.flushes.draining.extract_if(.., |(_, gate)| gate.is_quiet()) {
            if gate.is_broken() {
                // It outranks any other failure, since the caller would take the memory for quiet.
                self.flushes.unreported = Some(Error::fence_failed());
            }
        }
        while let Some(&flush) = self.flushes.waiting.first() {
            if self.flushes.awaited.first().is_some_and(|&id| id < flush) {
                break;
            }
            if self.flushes.draining.iter().any(|&(id, _)| id < flush) {
                // A lease lasts for one copy, so looking again shortly is simpler than a wake-up.
                self.sweep_by(now + Duration::from_millis(1));
                break;
            }
            let unreported = self.flushes.unreported.take();
            self.settle(flush, unreported.map_or(Ok(()), Err), now);
        }
    }
}
