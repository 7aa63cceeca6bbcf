//! `PeerEvents`, one subscriber to the events that connection actors broadcast.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use crate::actors::PeerEvent;
use crate::runtime::wakers;

/// A [`Stream`] of every [`PeerEvent`] since it was made. It ends after the engine has stopped.
pub struct PeerEvents(BoxStream<'static, PeerEvent>);

impl PeerEvents {
    pub(crate) fn new(events: Receiver<PeerEvent>) -> Self {
        let next = |mut events: Receiver<PeerEvent>| async move {
            match wakers::guarded(events.recv()).await {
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
