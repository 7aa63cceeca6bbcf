//! What a program holds of a listener: the connections and requests that it has yet to take.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::ConnectionHandle;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::limits;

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
    pub(crate) stop: CancellationToken,
    /// Cancelled once the port is free.
    pub(crate) stopped: CancellationToken,
    /// Live connections that `accept` has not yet given out, oldest first.
    unclaimed: Mutex<BTreeMap<u64, Weak<ConnectionHandle>>>,
    arrived: Notify,
    /// If the listening program decides who comes in.
    requests:
        Option<(mpsc::Sender<PendingRequest>, tokio::sync::Mutex<mpsc::Receiver<PendingRequest>>)>,
}

fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the listener has stopped")
}

impl ListenerHandle {
    pub(crate) fn new(
        address: SocketAddr,
        config: Config,
        screened: bool,
        [stop, stopped]: [CancellationToken; 2],
    ) -> Arc<Self> {
        let requests = screened.then(|| mpsc::channel(limits::PENDING_REQUESTS));
        let requests = requests.map(|(sender, receiver)| (sender, receiver.into()));
        Arc::new(Self {
            address,
            config,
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

    pub(crate) fn screen(&self) -> Option<&mpsc::Sender<PendingRequest>> {
        self.requests.as_ref().map(|(sender, _)| sender)
    }

    pub(crate) async fn next_request(&self) -> Result<PendingRequest> {
        let unscreened = || Error::invalid("only a listener from `listen_screened` has requests");
        let (_, requests) = self.requests.as_ref().ok_or_else(unscreened)?;
        let next = async || requests.lock().await.recv().await;
        while let Some(Some(request)) = self.stop.run_until_cancelled(next()).await {
            if !request.decision.is_closed() {
                return Ok(request);
            }
        }
        Err(stopped())
    }

    pub(crate) async fn accept(&self) -> Result<Arc<ConnectionHandle>> {
        if self.requests.is_some() {
            return Err(Error::invalid(
                "a screened listener gives its connections through `next_request`",
            ));
        }
        loop {
            let arrived = self.arrived.notified();
            let mut oldest_first = std::iter::from_fn(|| self.unclaimed.lock().pop_first());
            if let Some(connection) = oldest_first.find_map(|(_, connection)| connection.upgrade())
            {
                return Ok(connection);
            }
            self.stop.run_until_cancelled(arrived).await.ok_or_else(stopped)?;
        }
    }
}
