//! `Arrival`, the wait for one notification. It holds a claim in the engine's inbox.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;

use super::connection::Connection;
use crate::actors::{ConnectionHandle, Inbox, InboxClaim, InboxContent};
use crate::error::{Error, Result};
use crate::id::EngineId;
use crate::protocol::Delivery;
use crate::runtime::wakers;

/// The wait for the notification with a given payload.
///
/// It comes from [`Engine::arrival`](crate::Engine::arrival) or [`Connection::arrival`]. `Ok` means that
/// all the bytes of the notification's transfer have moved. If that transfer has failed, the result is
/// the peer's error. An arrival has no timeout of its own.
///
/// It also finds a notification that came earlier, unless a [stream](crate::Notifications) has read that.
/// While it lives, no stream gets its notification. Dropping it leaves the notification for a stream or a
/// later arrival, so give each attempt at a request a payload of its own.
#[must_use = "an arrival does nothing unless it is awaited"]
pub struct Arrival {
    /// `None` once the arrival has ended.
    claim: Option<InboxClaim>,
    /// Ends when the arrival's connection is lost. It never ends for an arrival from any peer.
    loss: BoxFuture<'static, Error>,
}

/// Who sent what an [`Arrival`] waited for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sender {
    /// The engine.
    pub peer: EngineId,
    /// The connection that the notification came on.
    pub connection: Connection,
}

impl Connection {
    /// Waits for the notification with exactly this payload from this peer.
    ///
    /// It also fails once this connection has lost the peer. Other peers' losses do not end it.
    pub fn arrival(&self, payload: impl AsRef<[u8]>) -> Arrival {
        Arrival::new(&self.0.inbox(), payload.as_ref(), Some(&self.0))
    }
}

impl Arrival {
    pub(crate) fn new(
        inbox: &Arc<Inbox>,
        payload: &[u8],
        from: Option<&Arc<ConnectionHandle>>,
    ) -> Self {
        let loss = from.map_or_else(|| std::future::pending().boxed(), |from| from.loss().boxed());
        Self { claim: Some(inbox.claim(payload.to_vec(), from.cloned())), loss }
    }

    fn poll_outcome(&mut self, cx: &mut Context<'_>) -> Poll<Result<Sender>> {
        let Some(claim) = &mut self.claim else {
            return Poll::Ready(Err(Error::invalid("the arrival has ended already")));
        };
        // Check for the loss first. Every notification is delivered before its connection is lost, so in
        // this order none can be missed.
        let lost = self.loss.poll_unpin(cx);
        let outcome =
            match (Pin::new(&mut tokio::task::unconstrained(&mut claim.item)).poll(cx), lost) {
                (Poll::Ready(Ok(item)), _) => match item.content {
                    InboxContent::Delivered(from, Delivery { failure: None, .. }) => {
                        Ok(Sender { peer: item.peer, connection: Connection::new(from) })
                    }
                    InboxContent::Delivered(from, Delivery { failure: Some(error), .. }) => {
                        Err(error.with_peer(&from.shared.peer))
                    }
                    InboxContent::Lost { error, .. } => Err(error),
                },
                (Poll::Ready(Err(_)), _) => Err(Error::engine_stopped()),
                (Poll::Pending, Poll::Ready(error)) => Err(error),
                (Poll::Pending, Poll::Pending) => return Poll::Pending,
            };
        self.claim = None;
        Poll::Ready(outcome)
    }
}

impl Future for Arrival {
    type Output = Result<Sender>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        wakers::poll_guarded(cx, |cx| self.get_mut().poll_outcome(cx))
    }
}

impl fmt::Debug for Arrival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Arrival")
    }
}
