//! Jobs that each send one control message and await its answer, a limited number at a time.

use std::collections::BTreeSet;
use std::time::Instant;

use super::shared::JobId;
use crate::error::{Error, Result};

pub(super) struct RequestQueue {
    queued: BTreeSet<JobId>,
    /// Keeps jobs that have ended too: the peer still holds what they sent.
    unanswered: foldhash::HashSet<JobId>,
    window: usize,
    /// When the peer last answered. A job that waits behind others has not stalled while they are answered.
    pub(super) moved_at: Instant,
}

impl RequestQueue {
    pub(super) fn new(window: usize, now: Instant) -> Self {
        Self { queued: BTreeSet::new(), unanswered: Default::default(), window, moved_at: now }
    }

    pub(super) fn join(&mut self, id: JobId) {
        self.queued.insert(id);
    }

    pub(super) fn leave(&mut self, id: JobId) {
        self.queued.remove(&id);
    }

    /// The job whose turn it is, if the window has room.
    pub(super) fn front(&self) -> Option<JobId> {
        self.queued.first().copied().filter(|_| self.unanswered.len() < self.window)
    }

    pub(super) fn sent(&mut self, id: JobId) {
        self.leave(id);
        self.unanswered.insert(id);
    }

    pub(super) fn is_unanswered(&self, id: JobId) -> bool {
        self.unanswered.contains(&id)
    }

    pub(super) fn answered(&mut self, id: JobId) -> Result<()> {
        let asked = self.unanswered.remove(&id);
        asked.then_some(()).ok_or_else(|| Error::protocol("an answer to nothing that was asked"))
    }
}
