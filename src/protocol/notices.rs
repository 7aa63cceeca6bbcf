//! Notifications, and the credit that bounds them.
//!
//! A batch's notification leaves only once all its slices are answered, and sending it decides the
//! transfer as a success. A sender spends credit that the receiver gave beforehand, so whatever is
//! sent has room, and whatever times out for lack of room is never delivered.

use std::collections::VecDeque;
use std::time::Instant;

use super::job::{Job, Work};
use super::line::Line;
use super::{Outbox, Protocol};
use crate::error::{Error, ErrorKind, Result};
use crate::limits::{self, NOTICE_OVERHEAD, NOTICE_WINDOW};
use crate::wire::control::Control;
use crate::wire::fault::Fault;

pub(crate) struct Delivery {
    pub(crate) payload: Vec<u8>,
    pub(crate) failure: Option<Error>,
}

pub(crate) fn notice_cost(payload: &[u8]) -> u64 {
    payload.len() as u64 + NOTICE_OVERHEAD
}

pub(super) struct Notices {
    pub(super) line: Line,
    /// What we may send.
    credit: u64,
    /// What the peer may send.
    granted: u64,
}

impl Notices {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            line: Line::new((NOTICE_WINDOW / NOTICE_OVERHEAD) as usize, now),
            credit: 0,
            granted: 0,
        }
    }

    pub(super) fn credited(&mut self, bytes: u64, now: Instant) {
        self.credit = self.credit.saturating_add(bytes).min(NOTICE_WINDOW);
        self.line.moved_at = now;
    }

    pub(super) fn arrived(
        &mut self,
        id: u64,
        payload: Vec<u8>,
        failure: Option<Fault>,
        out: &mut Outbox,
    ) -> Result<()> {
        let left = self.granted.checked_sub(notice_cost(&payload));
        self.granted = left
            .filter(|_| payload.len() <= limits::NOTIFICATION_BYTES)
            .ok_or_else(|| Error::protocol("a notification above its limit or its credit"))?;
        if failure.is_none() {
            out.control.push(Control::Noted { id });
        }
        let failure = failure.map(|fault| fault.into_error("the peer's transfer failed"));
        out.deliveries.push(Delivery { payload, failure });
        Ok(())
    }
}

/// The notifications of failed transfers, until there is a link and credit for them.
#[derive(Default)]
pub(super) struct Failures {
    unsent: VecDeque<(Vec<u8>, Fault)>,
    cost: u64,
}

impl Failures {
    pub(super) fn report(&mut self, job: &Job, error: &Error) {
        let (Work::Write | Work::Read, Some(payload)) = (&job.work, &job.notice) else { return };
        if payload.len() <= limits::NOTIFICATION_BYTES {
            self.cost += notice_cost(payload);
            self.unsent.push_back((payload.clone(), Fault::new(error)));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }
}

impl Protocol {
    pub(super) fn send_notices(&mut self) -> Result<()> {
        if self.failures.cost > limits::UNSENT_FAILURE_BYTES {
            let message =
                "too many failed transfers could not be reported: the peer reads no notifications";
            return Err(Error::new(ErrorKind::ConnectionLost, message));
        }
        // A receiver may reuse the memory on hearing from us, so what could still land goes first.
        while let Some(link) = self.link.as_mut().filter(|link| !link.scheduler.has_stragglers()) {
            let notices = &mut link.notices;
            if let Some((payload, _)) = self.failures.unsent.front() {
                let cost = notice_cost(payload);
                let Some((payload, fault)) =
                    self.failures.unsent.pop_front_if(|_| cost <= notices.credit)
                else {
                    break;
                };
                notices.credit -= cost;
                self.failures.cost -= cost;
                self.out.control.push(Control::Notify { id: 0, payload, failure: Some(fault) });
                continue;
            }
            let Some(id) = notices.line.front() else { break };
            let job = &self.records[&id].ticket;
            let payload = job.notice.as_deref().unwrap_or_default();
            if notice_cost(payload) > notices.credit {
                break;
            }
            // A notification on its own has proved nothing until the peer has noted it.
            let alone = matches!(job.work, Work::Notify);
            let standing = if alone { job.outcome().unwrap_or(Ok(())) } else { job.decide(Ok(())) };
            if standing.is_err() {
                self.settle(id, standing);
                continue;
            }
            notices.credit -= notice_cost(payload);
            notices.line.sent(id);
            self.out.control.push(Control::Notify { id, payload: payload.to_vec(), failure: None });
        }
        Ok(())
    }

    /// Refills the peer's credit, given the cost of its notifications that are delivered but unread.
    pub(crate) fn refill_credit(&mut self, unread: u64) {
        let Some(link) = &mut self.link else { return };
        let bytes = NOTICE_WINDOW.saturating_sub(link.notices.granted + unread);
        if bytes >= NOTICE_WINDOW / 4 {
            link.notices.granted += bytes;
            self.out.control.push(Control::Credit { bytes });
        }
    }
}
