//! What a program holds of a listener: the connections and requests that it has yet to take.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::ConnectionHandle;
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

pub(crate) struct ListenerHandle {
    pub(crate) address: SocketAddr,
    pub(crate) config: Config,
    /// These two go into its ticket.
    pub(crate) token: Secret,
    pub(crate) key: KeyHash,
    pub(crate) stop: CancellationToken,
    /// Cancelled once the port is free.
    pub(crate) stopped: CancellationToken,
    /// Live connections that `accept` has not yet given out, oldest first.
    unclaimed: Mutex<BTreeMap<u64, Weak<ConnectionHandle>>>,
    /// If the listening program decides who comes in.
    requests: Option<(flume::Sender<PendingRequest>, flume::Receiver<PendingRequest>)>,
    /// A connection or a request has come. It wakes every waiter, since some may never be polled again.
    arrived: Notify,
}

fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the listener has stopped")
}

impl ListenerHandle {
    pub(crate) fn new(
        address: SocketAddr,
        config: Config,
        (token, key): (Secret, KeyHash),
        screened: bool,
        [stop, stopped]: [CancellationToken; 2],
    ) -> Arc<Self> {
        let requests = screened.then(|| flume::bounded(limits::PENDING_REQUESTS));
        Arc::new(Self {
            address,
            config,
            token,
            key,
            stop,
            stopped,
            unclaimed: Mutex::default(),
            arrived: Notify::new(),
            requests,
        })
    }

    pub(crate) fn add(&self, connection: &Arc<ConnectionHandle>) {
        let mut unclaimed = self.unclaimed.lock();
        // Nobody calls `remove` for a connection that we dialled and the peer shares.
        if unclaimed.len().is_power_of_two() {
            unclaimed.retain(|_, connection| connection.strong_count() > 0);
        }
        unclaimed.insert(connection.serial, Arc::downgrade(connection));
        drop(unclaimed);
        self.arrived.notify_waiters();
    }

    pub(crate) fn remove(&self, serial: u64) {
        self.unclaimed.lock().remove(&serial);
    }

    pub(crate) fn is_screened(&self) -> bool {
        self.requests.is_some()
    }

    pub(crate) async fn ask(&self, request: PendingRequest) {
        if let Some((requests, _)) = &self.requests
            && requests.send_async(request).await.is_ok()
        {
            self.arrived.notify_waiters();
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
        let oldest_first = || std::iter::from_fn(|| self.unclaimed.lock().pop_first());
        self.wait_for(|| oldest_first().find_map(|(_, connection)| connection.upgrade())).await
    }

    async fn wait_for<T>(&self, mut take: impl FnMut() -> Option<T>) -> Result<T> {
        loop {
            let arrived = self.arrived.notified();
            if let Some(found) = take() {
                return Ok(found);
            }
            self.stop.run_until_cancelled(arrived).await.ok_or_else(stopped)?;
        }
    }
}
