//! Two-sided messages, built from one-sided reads so that every transport has them.
//!
//! The sender offers a private grant of its blocks. The receiver pairs offers with posted receives
//! in order, reads the bytes straight into place, and says `Taken`. Pairing is the receiver's own
//! affair, so cancelling a receive that has no message yet loses nothing.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::job::Work;
use super::requests::RequestQueue;
use super::shared::JobId;
use super::{JobStage, Protocol};
use crate::error::{Error, ErrorKind, Result};
use crate::id::GrantId;
use crate::limits;
use crate::memory::GrantTarget;
use crate::wire::{Access, Control, Fault};

#[derive(Clone, Copy)]
pub(super) struct MessageOffer {
    pub(super) id: u64,
    pub(super) grant: GrantId,
    pub(super) bytes: u64,
}

pub(super) struct Messages {
    pub(super) sends: RequestQueue,
    pub(super) posted: BTreeSet<JobId>,
    offers: VecDeque<MessageOffer>,
}

pub(super) fn taken(offer: u64, outcome: &Result<()>) -> Control {
    Control::Taken { id: offer, failure: outcome.as_ref().err().map(Fault::new) }
}

fn given_up() -> Error {
    Error::new(ErrorKind::Cancelled, "the sender gave the message up")
}

impl Messages {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            sends: RequestQueue::new(limits::OPEN_OFFERS, now),
            posted: BTreeSet::new(),
            offers: VecDeque::new(),
        }
    }

    pub(super) fn offered(&mut self, offer: MessageOffer) -> Result<()> {
        if self.offers.len() == limits::OPEN_OFFERS {
            return Err(Error::protocol("too many offered messages"));
        }
        self.offers.push_back(offer);
        Ok(())
    }

    /// Our send has ended.
    pub(super) fn withdraw(&mut self, id: JobId) -> Option<Control> {
        self.sends.leave(id);
        self.sends.is_unanswered(id).then_some(Control::Withdraw { id })
    }

    /// The peer's send has ended. If we are already reading it, that read ends by itself.
    pub(super) fn withdrawn(&mut self, id: u64) -> Option<Control> {
        self.offers.remove(self.offers.iter().position(|offer| offer.id == id)?);
        Some(taken(id, &Err(given_up())))
    }
}

impl Protocol {
    pub(super) fn offer_messages(&mut self, now: Instant) {
        // The peer would read at once, perhaps into the very blocks where a failed write may land.
        while let Some(link) = &mut self.link
            && !link.scheduler.has_stragglers()
            && let Some(id) = link.messages.sends.front()
            && self.records[&id].guard.plan.is_ready()
        {
            let record = self.records.get_mut(&id).expect("a queued send has a record");
            let job = &record.guard;
            let target = GrantTarget::Blocks {
                plan: Arc::clone(&job.plan),
                served: Some(Arc::clone(&job.moved)),
            };
            match self.grants.issue(target, Access::Read, Arc::clone(job.gate()), Vec::new()) {
                Ok(issued) => {
                    let grant = issued.entry().descriptor.grant;
                    self.out.control.push(Control::Offer { id, grant, bytes: job.plan.bytes() });
                    link.messages.sends.sent(id);
                    record.stage = JobStage::Offering { _grant: Some(issued) };
                }
                Err(error) => self.settle(id, Err(error), now),
            }
        }
    }

    pub(super) fn match_messages(&mut self, now: Instant) {
        while let Some(link) = &mut self.link
            && let Some(&offer) = link.messages.offers.front()
            && link.messages.posted.first().is_some_and(|id| self.records[id].guard.plan.is_ready())
            && let Some(id) = link.messages.posted.pop_first()
        {
            let job = Arc::clone(&self.records[&id].guard);
            if let Err(error) = job.outcome().unwrap_or_else(|| job.check(self.grants.engine())) {
                self.settle(id, Err(error), now);
                continue;
            }
            link.messages.offers.pop_front();
            let (bytes, room) = (offer.bytes, job.plan.bytes());
            if bytes > room {
                let message =
                    format!("a message of {bytes} bytes does not fit a buffer of {room} bytes");
                let outcome = Err(Error::new(ErrorKind::MessageTooLarge, message));
                self.out.control.push(taken(offer.id, &outcome));
                self.settle(id, outcome, now);
            } else {
                job.total.store(bytes, Ordering::Relaxed);
                self.start_moving(job, Some(offer), now);
            }
        }
    }

    /// The caller of a receive knows of no grant. So to it, a revoked one means that the sender gave up.
    pub(super) fn explain(&self, id: JobId, error: Error) -> Error {
        let receives =
            self.records.get(&id).is_some_and(|record| matches!(record.guard.work, Work::Receive));
        if receives && error.kind() == ErrorKind::Revoked { given_up() } else { error }
    }
}
