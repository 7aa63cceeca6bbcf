//! When a job may leave without the protocol's knowledge, and how the protocol catches up with it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::job::{Job, Ticket};
use super::{Protocol, Record, Stage};
use crate::id::EngineId;

/// What a caller needs to do the protocol's checks itself.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Terms {
    engine: EngineId,
    peer: EngineId,
    slice_bytes: u64,
    within_process: bool,
    /// The failed writes of which nothing can land any more. One more voids the terms.
    failed_writes: u64,
}

impl Terms {
    /// Whether the protocol would start this READ or WRITE at once, as one plain slice.
    pub(crate) fn admit(&self, job: &Job) -> bool {
        job.ledger.failed_writes.load(Ordering::Relaxed) == self.failed_writes
            && job.plan.bytes() <= self.slice_bytes
            && job.check(self.engine).is_ok()
            && job.plan.check_remote(self.peer, job.remote_access()).is_ok()
            && !(self.within_process && job.plan.overlaps_itself())
    }
}

impl Protocol {
    /// Once they are withdrawn, tell it of what has departed before `advance` may say that we have drained.
    pub(crate) fn terms(&self) -> Option<Terms> {
        let link = self.link.as_ref().filter(|link| !link.scheduler.has_stragglers())?;
        (!self.is_draining()).then(|| Terms {
            engine: self.grants.engine(),
            peer: link.peer,
            slice_bytes: link.scheduler.shape.slice_bytes,
            within_process: link.scheduler.shape.within_process,
            failed_writes: self.failed_writes,
        })
    }

    /// Takes on a job that was admitted under the terms of this link, and is in flight on shard 0.
    pub(crate) fn departed(&mut self, ticket: Ticket, now: Instant) {
        let Some(link) = &mut self.link else { return };
        let (id, outcome) = (ticket.id, ticket.outcome());
        link.scheduler.add_sent(Arc::clone(&ticket), now);
        self.flushes.awaited.insert(id);
        let stage = Stage::Moving { offer: None, next_leg: None };
        self.records.insert(id, Record::new(ticket, stage, now));
        self.watch(id, now);
        if let Some(Err(error)) = outcome {
            self.settle(id, Err(error));
        }
    }
}
