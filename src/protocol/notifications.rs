//! Notifications, and the credit that bounds them.
//!
//! A batch's notification leaves only once all its slices are answered, and sending it decides the
//! transfer as a success. A sender spends credit that the receiver gave beforehand, so whatever is
//! sent has room, and whatever times out for lack of room is never delivered.

use std::collections::VecDeque;
use std::time::Instant;

use super::job::{Job, Work};
use super::requests::RequestQueue;
use super::{Outbox, Protocol};
use crate::error::{Error, Result};
use crate::limits::{self, NOTIFICATION_OVERHEAD, NOTIFICATION_WINDOW};
use crate::wire::{Control, Fault};

pub(crate) struct Delivery {
    pub(crate) payload: Vec<u8>,
    pub(crate) failure: Option<Error>,
}

pub(crate) fn notification_cost(payload: &[u8]) -> u64 {
    payload.len() as u64 + NOTIFICATION_OVERHEAD
}

pub(super) struct NotificationFlow {
    pub(super) queue: RequestQueue,
    /// What we may send.
    credit: u64,
    /// What the peer may send.
    granted: u64,
}

impl NotificationFlow {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            queue: RequestQueue::new((NOTIFICATION_WINDOW / NOTIFICATION_OVERHEAD) as usize, now),
            credit: 0,
            granted: 0,
        }
    }

    pub(super) fn credited(&mut self, bytes: u64, now: Instant) {
        self.credit = self.credit.saturating_add(bytes).min(NOTIFICATION_WINDOW);
        self.queue.moved_at = now;
    }

    pub(super) fn arrived(
        &mut self,
        id: u64,
        payload: Vec<u8>,
        failure: Option<Fault>,
        out: &mut Outbox,
    ) -> Result<()> {
        let left = self.granted.checked_sub(notification_cost(&payload));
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
pub(super) struct UnsentFailures {
    unsent: VecDeque<(Vec<u8>, Fault)>,
    cost: u64,
}

impl UnsentFailures {
    pub(super) fn report(&mut self, job: &Job, error: &Error) {
        let (Work::Write | Work::Read, Some(payload)) = (&job.work, &job.notification) else {
            return;
        };
        if payload.len() <= limits::NOTIFICATION_BYTES {
            self.cost += notification_cost(payload);
            self.unsent.push_back((payload.clone(), Fault::new(error)));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }
}

impl Protocol {
    pub(super) fn send_notifications(&mut self, now: Instant) -> Result<()> {
        if self.failures.cost > limits::UNSENT_FAILURE_BYTES {
            let message =
                "too many failed transfers could not be reported: the peer reads no notifications";
            return Err(Error::connection_lost(message));
        }
        // A receiver may reuse the memory on hearing from us, so what could still land goes first.
        while let Some(link) = self.link.as_mut().filter(|link| !link.scheduler.has_stragglers()) {
            let notifications = &mut link.notifications;
            if let Some((payload, _)) = self.failures.unsent.front() {
                let cost = notification_cost(payload);
                let Some((payload, fault)) =
                    self.failures.unsent.pop_front_if(|_| cost <= notifications.credit)
                else {
                    break;
                };
                notifications.credit -= cost;
                self.failures.cost -= cost;
                self.out.control.push(Control::Notify { id: 0, payload, failure: Some(fault) });
                continue;
            }
            let Some(id) = notifications.queue.front() else { break };
            let job = &self.records[&id].guard;
            let payload = job.notification.as_deref().unwrap_or_default();
            if notification_cost(payload) > notifications.credit {
                break;
            }
            // A notification on its own has proved nothing until the peer has noted it.
            let alone = matches!(job.work, Work::Notify);
            let standing =
                if alone { job.outcome().unwrap_or(Ok(())) } else { job.decide(Ok(()), now) };
            if standing.is_err() {
                self.settle(id, standing, now);
                continue;
            }
            notifications.credit -= notification_cost(payload);
            notifications.queue.sent(id);
            self.out.control.push(Control::Notify { id, payload: payload.to_vec(), failure: None });
        }
        Ok(())
    }

    /// Refills the peer's credit, given the cost of its notifications that are delivered but unread.
    pub(crate) fn refill_credit(&mut self, unread: u64) {
        let Some(link) = &mut self.link else { return };
        let bytes = NOTIFICATION_WINDOW.saturating_sub(link.notifications.granted + unread);
        if bytes >= NOTIFICATION_WINDOW / 4 {
            link.notifications.granted += bytes;
            self.out.control.push(Control::Credit { bytes });
        }
    }
}
