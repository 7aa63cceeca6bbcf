//! Takes in the peer's control messages.

use std::time::Instant;

use super::job::Work;
use super::{Protocol, Question, messages};
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::wire::{Control, Page, Query};

impl Protocol {
    /// The other queries tell a peer nothing, or need a descriptor that we have given it.
    fn refusal_of(&self, query: &Query) -> Option<Page> {
        let is_search = !matches!(query, Query::Probe {} | Query::Checksum { .. });
        let why = match self.is_private {
            true => "a private connection shows no published grants",
            false => "whoever dials a ticket shows no published grants",
        };
        (self.hides_published && is_search).then(|| Page::failed(&Error::unauthorized(why)))
    }

    /// An error ends the link.
    pub(crate) fn receive(&mut self, message: Control, now: Instant) -> Result<()> {
        let Some(link) = &mut self.link else { return Ok(()) };
        match message {
            Control::Heartbeat { echo } => link.liveness.heartbeat_arrived(echo, now),
            Control::Leaving {} => self.peer_leaves(now),
            Control::Drained {} => self.peer_drained()?,
            Control::Query { id, query } => {
                link.queries_heard += 1;
                if link.queries_heard > limits::OPEN_QUERIES {
                    return Err(Error::protocol("too many unanswered queries"));
                }
                match self.refusal_of(&query).or_else(|| self.grants.answer(&query)) {
                    Some(page) => self.out.control.push(Control::Reply { id, page }),
                    None => self.out.questions.push(Question::Query { id, query }),
                }
            }
            Control::Await { grant } => self.out.questions.push(Question::Await { grant }),
            Control::Ready { grant } => self.grant_ready(grant, now)?,
            Control::Reply { id, page } => {
                link.queries.answered(id)?;
                link.queries.moved_at = now;
                if let Some(Work::Query(_, reply)) =
                    self.records.get(&id).map(|record| &record.guard.work)
                {
                    let _ = reply.set(page);
                }
                self.settle(id, Ok(()), now);
            }
            Control::Credit { bytes } => link.notifications.credited(bytes, now),
            Control::Notify { .. } if self.is_private => {
                return Err(Error::protocol("a notification on a private connection"));
            }
            Control::Notify { id, payload, failure } => {
                link.notifications.arrived(id, payload, failure, &mut self.out)?
            }
            Control::Noted { id } => {
                link.notifications.queue.answered(id)?;
                link.notifications.queue.moved_at = now;
                self.settle(id, Ok(()), now);
            }
            Control::Offer { id, grant, bytes } => {
                link.messages.offered(messages::MessageOffer { id, grant, bytes })?
            }
            Control::Withdraw { id } => self.out.control.extend(link.messages.withdrawn(id)),
            Control::Taken { id, failure } => {
                link.messages.sends.answered(id)?;
                // The answer to a withdrawal does not show that the peer is receiving.
                if self.records.contains_key(&id) {
                    link.messages.sends.moved_at = now;
                }
                self.settle(
                    id,
                    failure.map_or(Ok(()), |fault| Err(fault.into_error("the receive failed"))),
                    now,
                );
            }
            Control::Path { .. } => {
                return Err(Error::protocol("a message of a transport that was not agreed"));
            }
            Control::Close { fault } => {
                let said = fault.into_error("the peer ended the connection");
                link.drain.closed_by_peer =
                    matches!(said.kind(), ErrorKind::Closed | ErrorKind::Cancelled);
                return Err(Error::connection_lost(said.message()));
            }
        }
        Ok(())
    }
}
