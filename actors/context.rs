//! What every actor of one engine shares. It lives until the last of them has ended.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, broadcast};

use super::handle::{ConnectionList, Inbox, PeerEvent, Services};
use super::messages::AcceptRequest;
use super::registry::LinkRegistry;
use super::scratch::ScratchMemory;
use crate::error::{Error, ErrorKind, Result};
use crate::net::{AllowList, Credentials, Warnings};
use crate::protocol::EngineMeter;
use crate::transport::{Environment, Transports};

pub(super) struct EngineContext {
    /// The part that data paths see too.
    pub(super) env: Arc<Environment>,
    pub(super) transports: Arc<Transports>,
    pub(super) started: Instant,
    pub(super) allow_list: Arc<AllowList>,
    pub(super) credentials: Credentials,
    /// These have a rate of their own, so that strangers cannot crowd out other warnings.
    pub(super) refusals: Warnings,
    pub(super) registry: Arc<LinkRegistry>,
    pub(super) inbox: Arc<Inbox>,
    pub(super) services: Arc<Services>,
    pub(super) list: Arc<ConnectionList>,
    pub(super) meter: Arc<EngineMeter>,
    pub(super) scratch: ScratchMemory,
    pub(super) peer_events: broadcast::Sender<PeerEvent>,
    /// The accept actor's mailbox.
    pub(super) parent: flume::Sender<AcceptRequest>,
    pub(super) connections: Arc<Semaphore>,
    pub(super) handshakes: Arc<Semaphore>,
    /// A socket is waiting for one of the `handshakes`.
    pub(super) crowded: Notify,
}

impl EngineContext {
    /// Counts one more connection, for as long as the permit lives.
    pub(super) fn admit(&self) -> Result<OwnedSemaphorePermit> {
        if self.list.is_shutting_down() {
            return Err(Error::new(ErrorKind::Refused, "the engine is shutting down"));
        }
        Arc::clone(&self.connections).try_acquire_owned().map_err(|_| {
            let limit = self.env.config.max_connections;
            let message = format!(
                "the engine is at its limit of {limit} connections (TOWLINE_MAX_CONNECTIONS)"
            );
            Error::new(ErrorKind::Refused, message)
        })
    }
}
