//! Holds a READ or WRITE back until the GPU streams at both ends have reached their events.
//!
//! Our own events are in the transfer's plan. A descriptor says whether its grant was made behind an
//! event of the peer's. We then send `Await`, and the peer answers `Ready` once the event has ended.
//! No slice leaves before that, so a waiting transfer holds no lease and takes no room on a lane.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use super::job::{Job, JobId};
use super::{Protocol, Stage};
use crate::error::{Error, Result};
use crate::id::GrantId;
use crate::limits;
use crate::wire::control::Control;

#[derive(Default)]
pub(super) struct Readiness {
    /// Whether the peer has said that a grant is ready.
    known: foldhash::HashMap<GrantId, bool>,
    unasked: VecDeque<GrantId>,
    unanswered: foldhash::HashSet<GrantId>,
    /// Each waiting transfer, under one of the grants that it lacks.
    pub(super) waiting: BTreeSet<(GrantId, JobId)>,
}

impl Readiness {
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
        let Some(readiness) = self.link.as_mut().map(|link| &mut link.readiness) else { return };
        while readiness.unanswered.len() < limits::OPEN_AWAITS
            && let Some(grant) = readiness.unasked.pop_front()
        {
            readiness.unanswered.insert(grant);
            self.out.control.push(Control::Await { grant });
        }
    }

    /// An error ends the link.
    pub(super) fn grant_ready(&mut self, grant: GrantId, now: Instant) -> Result<()> {
        let Some(readiness) = self.link.as_mut().map(|link| &mut link.readiness) else {
            return Ok(());
        };
        if !readiness.unanswered.remove(&grant) {
            return Err(Error::protocol("an answer to nothing that was asked"));
        }
        readiness.known.insert(grant, true);
        let waiting = readiness.waiting.extract_if((grant, 0)..=(grant, JobId::MAX), |_| true);
        for (_, id) in waiting.collect::<Vec<_>>() {
            self.start(id, now);
        }
        Ok(())
    }

    /// One of the job's own events has ended. Messages keep their place in line meanwhile.
    pub(crate) fn event_ended(&mut self, id: JobId, now: Instant) {
        let Some(record) = self.records.get(&id) else { return };
        if let Err(error) = record.ticket.check(self.grants.engine()) {
            self.settle(id, Err(error));
        } else if matches!(record.stage, Stage::Waiting { grant: None }) {
            self.start(id, now);
        }
    }
}
