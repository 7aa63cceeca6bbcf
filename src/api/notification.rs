//! `Notification` and `Notifications`, the public view of the engine's inbox.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use rustix_futex_sync::Mutex;

use super::connection::Connection;
use crate::actors::{Inbox, InboxContent, InboxItem};
use crate::error::Error;
use crate::id::EngineId;
use crate::protocol::Delivery;

/// Something that a peer has sent, or the loss of a peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Notification {
    /// The peer sent this. If it was attached to a batch, all of the batch's bytes have moved.
    #[non_exhaustive]
    Arrived {
        /// Who sent it.
        peer: EngineId,
        /// The connection that it came on.
        connection: Connection,
        /// What was sent.
        payload: Vec<u8>,
    },
    /// The transfer that this was attached to failed. Some of its bytes may have landed; no more will.
    #[non_exhaustive]
    Failed {
        /// Who started the transfer.
        peer: EngineId,
        /// The connection that it came on.
        connection: Connection,
        /// What was attached.
        payload: Vec<u8>,
        /// Why it failed, as the peer tells it.
        error: Error,
    },
    /// A connection ended, and not because this side closed it. Nothing more lands from it, and
    /// notifications that have not come from it will not.
    #[non_exhaustive]
    PeerLost {
        /// Who was at the other end.
        peer: EngineId,
        /// Why it ended.
        error: Error,
        /// Whether the peer ended it on purpose: it disconnected, closed it or stopped its engine. If not, the
        /// peer or the network has failed.
        goodbye: bool,
    },
}

fn from_item(item: InboxItem) -> Notification {
    let peer = item.peer;
    match item.content {
        InboxContent::Lost { error, goodbye } => Notification::PeerLost { peer, error, goodbye },
        InboxContent::Delivered(from, Delivery { payload, failure: None }) => {
            Notification::Arrived { peer, connection: Connection::new(from), payload }
        }
        InboxContent::Delivered(from, Delivery { payload, failure: Some(error) }) => {
            let error = error.with_peer(&from.shared.peer);
            Notification::Failed { peer, connection: Connection::new(from), payload, error }
        }
    }
}

/// The [`Stream`] of an engine's notifications. It ends after the engine has stopped.
///
/// It gives the notifications of every peer. To wait for one request, use an [`Arrival`](crate::Arrival).
///
/// Each peer may have about 4 MiB of notifications unread. Beyond that its transfers that notify
/// wait, and then time out.
pub struct Notifications {
    inbox: Arc<Inbox>,
    /// The lock is never taken. It is there only to make the type `Sync`.
    stream: Mutex<BoxStream<'static, InboxItem>>,
}

impl Notifications {
    pub(crate) fn new(inbox: &Arc<Inbox>) -> Self {
        let next = |inbox: Arc<Inbox>| async move { Some((inbox.next().await?, inbox)) };
        let stream = futures::stream::unfold(Arc::clone(inbox), next).fuse().boxed();
        Self { inbox: Arc::clone(inbox), stream: Mutex::new(stream) }
    }

    /// The next notification, or `None` after the engine has stopped.
    ///
    /// Cancel-safe.
    pub async fn recv(&self) -> Option<Notification> {
        self.inbox.next().await.map(from_item)
    }

    /// The next notification, if one is queued. It never blocks.
    pub fn try_recv(&self) -> Option<Notification> {
        self.inbox.try_next().map(from_item)
    }
}

impl Stream for Notifications {
    type Item = Notification;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Notification>> {
        self.stream.get_mut().poll_next_unpin(cx).map(|item| item.map(from_item))
    }
}

impl fmt::Debug for Notifications {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notifications").field("queued", &self.inbox.len()).finish()
    }
}
