//! Holds a READ or WRITE back until the GPU streams at both ends have reached their events.
//!
//! Our own events are in the transfer's plan. A descriptor says whether its grant was made behind an
//! event of the peer's. We then send `Await`, and the peer answers `Ready` once the event has ended.
//! No slice leaves before that, so a waiting transfer holds no lease and takes no room on a lane.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use super::job::Job;
use super::shared::JobId;
use super::{JobStage, Protocol};
use crate::error::{Error, Result};
use crate::id::GrantId;
use crate::limits;
use crate::wire::Control;

#[derive(Default)]
pub(super) struct GpuWaits {
    /// Whether the peer has said that a grant is ready.
    known: foldhash::HashMap<GrantId, bool>,
    unasked: VecDeque<GrantId>,
    unanswered: foldhash::HashSet<GrantId>,
    /// Each waiting transfer, under one of the grants that it lacks.
    pub(super) waiting: BTreeSet<(GrantId, JobId)>,
}

impl GpuWaits {
    /// Asks about every grant of the job that is not known to be ready, and gives the last of them.
    pub(super) fn lacking(&mut self, job: &Job) -> Option<GrantId> {
        let is_crowded = self.known.len() > limits::READY_GRANTS;
        if is_crowded && (self.waiting.is_empty() || self.known.len() > limits::GRANTS) {
            self.known.retain(|_, is_ready| !*is_ready);
        }
        let mut last = None;
        for grant in job.plan.grants_after_events() {
            let entry = self.known.entry(grant);
            if matches!(entry, Entry::Vacant(_)) {
                self.unasked.push_back(grant);
            }
            last = if *entry.or_default() { last } else { Some(grant) };
        }
        self.waiting.extend(last.map(|grant| (grant, job.id)));
        last
    }
}

impl Protocol {
    pub(super) fn ask_for_readiness(&mut self) {
        let Some(gpu_waits) = self.link.as_mut().map(|link| &mut link.gpu_waits) else { return };
        while gpu_waits.unanswered.len() < limits::OPEN_AWAITS
            && let Some(grant) = gpu_waits.unasked.pop_front()
        {
            gpu_waits.unanswered.insert(grant);
            self.out.control.push(Control::Await { grant });
        }
    }

    /// An error ends the link.
    pub(super) fn grant_ready(&mut self, grant: GrantId, now: Instant) -> Result<()> {
        let Some(gpu_waits) = self.link.as_mut().map(|link| &mut link.gpu_waits) else {
            return Ok(());
        };
        if !gpu_waits.unanswered.remove(&grant) {
            return Err(Error::protocol("an answer to nothing that was asked"));
        }
        gpu_waits.known.insert(grant, true);
        let waiting = gpu_waits.waiting.extract_if((grant, 0)..=(grant, JobId::MAX), |_| true);
        for (_, id) in waiting.collect::<Vec<_>>() {
            self.start(id, now);
        }
        Ok(())
    }

    /// One of the job's own events has ended. Messages keep their place in line meanwhile.
    pub(crate) fn event_ended(&mut self, id: JobId, now: Instant) {
        let Some(record) = self.records.get(&id) else { return };
        if let Err(error) = record.guard.check(self.grants.engine()) {
            self.settle(id, Err(error), now);
        } else if matches!(record.stage, JobStage::Waiting { grant: None }) {
            self.start(id, now);
        }
    }
}
