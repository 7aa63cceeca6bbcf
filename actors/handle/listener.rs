//! What a program holds of a listener: the connections and requests that it has yet to take.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::ConnectionHandle;
use super::services::Backlog;
use crate::config::{Config, Secret};
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::limits;
use crate::net::tls::KeyHash;

/// A peer that waits for the listening program's decision.
pub(crate) struct PendingRequest {
    pub(crate) from: SocketAddr,
    pub(crate) peer: EngineId,
    pub(crate) tag: String,
    pub(crate) data: Vec<u8>,
    pub(crate) decision: oneshot::Sender<Decision>,
}

pub(crate) enum Decision {
    Accept { data: Vec<u8>, reply: oneshot::Sender<Arc<ConnectionHandle>> },
    Reject(String),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ListenerKind {
    Plain,
    /// The listening program decides who comes in.
    Screened,
    /// Only its ticket admits, and its connections are private.
    Restricted,
}

pub(crate) struct ListenerHandle {
    pub(crate) kind: ListenerKind,
    pub(crate) address: SocketAddr,
    pub(crate) config: Config,
    /// These two go into its ticket.
    pub(crate) token: Secret,
    pub(crate) key: KeyHash,
    pub(crate) stop: CancellationToken,
    /// Cancelled once the port is free.
    pub(crate) stopped: CancellationToken,
    pub(crate) backlog: Arc<Backlog>,
    /// If it is screened. A request wakes the backlog's waiters, as a connection does.
    requests: Option<(flume::Sender<PendingRequest>, flume::Receiver<PendingRequest>)>,
}

fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the listener has stopped")
}

impl ListenerHandle {
    pub(crate) fn new(
        address: SocketAddr,
        config: Config,
        (token, key): (Secret, KeyHash),
        kind: ListenerKind,
        [stop, stopped]: [CancellationToken; 2],
    ) -> Arc<Self> {
        let requests =
            (kind == ListenerKind::Screened).then(|| flume::bounded(limits::PENDING_REQUESTS));
        let backlog = Arc::default();
        Arc::new(Self { kind, address, config, token, key, stop, stopped, backlog, requests })
    }

    pub(crate) fn is_screened(&self) -> bool {
        self.requests.is_some()
    }

    pub(crate) async fn ask(&self, request: PendingRequest) {
        if let Some((requests, _)) = &self.requests
            && requests.send_async(request).await.is_ok()
        {
            self.backlog.arrived.notify_waiters();
        }
    }

    pub(crate) async fn next_request(&self) -> Result<PendingRequest> {
        let unscreened = || Error::invalid("only a listener from `listen_screened` has requests");
        let (_, requests) = self.requests.as_ref().ok_or_else(unscreened)?;
        self.wait_for(|| requests.try_iter().find(|request| !request.decision.is_closed())).await
    }

    pub(crate) async fn accept(&self) -> Result<Arc<ConnectionHandle>> {
        if self.is_screened() {
            return Err(Error::invalid(
                "a screened listener gives its connections through `next_request`",
            ));
        }
        self.wait_for(|| self.backlog.take()).await
    }

    async fn wait_for<T>(&self, mut take: impl FnMut() -> Option<T>) -> Result<T> {
        // What came before the stop is still given out.
        if let Some(found) = take() {
            return Ok(found);
        }
        self.stop.run_until_cancelled(self.backlog.wait_for(take)).await.ok_or_else(stopped)
    }
}
