//! A graceful disconnect.
//!
//! One end says `Leaving`. From then on neither starts anything new, and each says `Drained` once
//! all that it had started has ended. The link ends when both have.

use std::time::Instant;

use super::job::Work;
use super::{JobStage, Protocol};
use crate::error::{Error, ErrorKind, Result};
use crate::wire::Control;

#[derive(Default)]
pub(super) struct Drain {
    /// When either end asked.
    pub(super) since: Option<Instant>,
    drained: bool,
    peer_drained: bool,
    /// The peer's program has closed the connection or the engine, without draining.
    pub(super) closed_by_peer: bool,
}

impl Protocol {
    /// Jobs that were submitted before this still run.
    pub(crate) fn leave(&mut self) {
        self.leaving = true;
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.leaving
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.leaving || self.link.as_ref().is_some_and(|link| link.drain.since.is_some())
    }

    /// Whether we have told the peer that all of our work has ended.
    pub(crate) fn has_drained(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.drain.drained)
    }

    /// Whether the link ends because both ends have drained.
    pub(crate) fn has_parted(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.drain.drained && link.drain.peer_drained)
    }

    pub(crate) fn was_closed_by_peer(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.drain.closed_by_peer)
    }

    /// A receive may still be posted, since a send of the peer's may be waiting for it.
    pub(super) fn check_not_draining(&self, work: &Work) -> Result<()> {
        match work {
            Work::Receive | Work::Flush => Ok(()),
            _ if self.leaving => {
                Err(Error::new(ErrorKind::Closed, "the connection is disconnecting"))
            }
            _ if self.is_draining() => Err(Error::connection_lost("the peer is disconnecting")),
            _ => Ok(()),
        }
    }

    pub(super) fn peer_leaves(&mut self, now: Instant) {
        if let Some(link) = &mut self.link {
            link.drain.since.get_or_insert(now);
        }
    }

    /// The peer's `Close` may follow at once, so this cannot wait for `advance`.
    pub(super) fn peer_drained(&mut self) -> Result<()> {
        if let Some(link) = &mut self.link {
            link.drain.peer_drained = true;
        }
        self.part()
    }

    /// An error ends the link.
    pub(super) fn continue_drain(&mut self, now: Instant) -> Result<()> {
        let Some(link) = &mut self.link else { return Ok(()) };
        let drain = &mut link.drain;
        if self.leaving && drain.since.is_none() {
            drain.since = Some(now);
            self.out.control.push(Control::Leaving {});
        }
        if drain.since.is_some()
            && !drain.drained
            && !link.scheduler.has_stragglers()
            && self.failures.is_empty()
            && self.records.values().rev().all(|record| matches!(record.stage, JobStage::Posted))
        {
            drain.drained = true;
            self.out.control.push(Control::Drained {});
        }
        self.part()
    }

    fn part(&self) -> Result<()> {
        match (self.has_parted(), self.leaving) {
            (false, _) => Ok(()),
            (true, true) => Err(Error::disconnected()),
            (true, false) => Err(Error::connection_lost("the peer has disconnected")),
        }
    }
}
