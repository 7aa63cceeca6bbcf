use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tokio::sync::broadcast::{Receiver, error::RecvError};

use crate::{EngineId, Error};

/// A change in who is at the other end of a connection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PeerEvent {
    /// A connection, dialled or accepted, has a link to this peer.
    #[non_exhaustive]
    Connected {
        /// The engine at the other end.
        peer: EngineId,
        /// As [`Connection::peer_address`](crate::Connection::peer_address) gives it.
        address: Arc<str>,
    },
    /// The link has ended: either end disconnected gracefully, or this end closed it.
    #[non_exhaustive]
    Disconnected {
        /// The engine that was at the other end.
        peer: EngineId,
        /// The connection's address.
        address: Arc<str>,
    },
    /// The link has ended in any other way.
    #[non_exhaustive]
    Lost {
        /// The engine that was at the other end.
        peer: EngineId,
        /// The connection's address.
        address: Arc<str>,
        /// Why.
        error: Error,
    },
    /// A connection has dialled again and found another engine. `Connected` follows.
    #[non_exhaustive]
    Restarted {
        /// The engine that is there now.
        peer: EngineId,
        /// The one that was there. Its descriptors are void.
        previous: EngineId,
        /// The connection's address.
        address: Arc<str>,
    },
    /// This stream was not read in time, and has lost its oldest events.
    #[non_exhaustive]
    Missed {
        /// How many.
        count: u64,
    },
}

/// A [`Stream`] of every [`PeerEvent`] since it was made. It ends after the engine has stopped.
pub struct PeerEvents(BoxStream<'static, PeerEvent>);

impl PeerEvents {
    pub(crate) fn new(events: Receiver<PeerEvent>) -> Self {
        let next = |mut events: Receiver<PeerEvent>| async move {
            match crate::wakers::guarded(events.recv()).await {
                Ok(event) => Some((event, events)),
                Err(RecvError::Lagged(count)) => Some((PeerEvent::Missed { count }, events)),
                Err(RecvError::Closed) => None,
            }
        };
        Self(futures::stream::unfold(events, next).fuse().boxed())
    }

    /// The next event, or `None` after the engine has stopped.
    ///
    /// Cancel-safe.
    pub async fn recv(&mut self) -> Option<PeerEvent> {
        self.0.next().await
    }
}

impl Stream for PeerEvents {
    type Item = PeerEvent;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<PeerEvent>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for PeerEvents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PeerEvents")
    }
}
