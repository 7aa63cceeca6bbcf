//! What the accept actor is asked, and the links that handshakes hand over. A connection actor's commands
//! are in `handle`.

use std::mem::take;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::handle::{
    Backlog, ConnectionHandle, ConnectionState, ListenerHandle, ListenerKind, PeerData,
};
use super::registry::LinkEntry;
use crate::config::Transport;
use crate::error::Result;
use crate::id::EngineId;
use crate::net::tls::TlsSocket;
use crate::net::{Address, AllowPermit, Destination, JoinToken};
use crate::transport::OpenPath;

pub(crate) type ReplyTo<T> = oneshot::Sender<Result<Arc<T>>>;

pub(crate) enum AcceptRequest {
    Session {
        address: Destination,
        reply: ReplyTo<ConnectionHandle>,
    },
    Connect {
        address: Destination,
        options: DialOptions,
        reply: ReplyTo<ConnectionHandle>,
    },
    Listen {
        address: Address,
        kind: ListenerKind,
        reply: ReplyTo<ListenerHandle>,
    },
    /// A peer has passed a listener's handshake.
    Adopt {
        admitted: Box<Admitted>,
        from: SocketAddr,
    },
    /// An accepted connection has become the session for this address.
    Alias {
        address: Destination,
        serial: u64,
    },
}

#[derive(Clone, Default)]
pub(crate) struct DialOptions {
    /// Without one, the engine's tag is used.
    pub(crate) tag: Option<String>,
    pub(crate) data: Vec<u8>,
    pub(crate) service: Option<String>,
}

pub(crate) struct Admitted {
    /// Where the program finds the connection. A screened listener has `reply` in its place.
    pub(super) backlog: Weak<Backlog>,
    pub(super) is_private: bool,
    pub(super) link: Established,
    pub(super) permit: OwnedSemaphorePermit,
    /// Who waits for the connection, if the listening program accepted it.
    pub(super) reply: Option<oneshot::Sender<Arc<ConnectionHandle>>>,
}

/// A link whose handshake has ended, and whose sockets belong to no runtime yet.
pub(super) struct Established {
    pub(super) peer: EngineId,
    /// How long the peer puts up with silence.
    pub(super) peer_timeout: Duration,
    pub(super) peer_data: PeerData,
    pub(super) control: TlsSocket<std::net::TcpStream>,
    /// Best first, and at least one.
    pub(super) paths: Vec<(Transport, OpenPath)>,
    /// Why other transports are not among them.
    pub(super) left_out: Vec<(Transport, String)>,
    /// What a link that we accepted holds for as long as it lasts.
    pub(super) admission: Option<(AllowPermit, JoinToken)>,
    pub(super) entry: LinkEntry,
}

impl Established {
    /// Tells the connection's callers who is at the other end.
    pub(super) fn introduce(&mut self, handle: &ConnectionHandle) {
        *handle.peer_data.lock() = take(&mut self.peer_data);
        handle.shared.meter.counters.lock().link = Some((self.peer, self.paths[0].0));
        handle.enter(ConnectionState::Connected);
    }
}
