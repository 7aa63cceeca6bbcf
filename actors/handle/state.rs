//! What programs are told of a connection's life.

use std::sync::Arc;

use crate::error::Error;
use crate::id::EngineId;

/// Where a [`Connection`](crate::Connection) is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConnectionState {
    /// It has no link, and will dial when it is next used.
    Idle,
    /// It is dialling, or shaking hands.
    Connecting,
    /// Transfers can move.
    Connected,
    /// One end has asked to disconnect, and the transfers of both are draining.
    Disconnecting,
    /// It has ended for good, and so have its transfers.
    Closed,
}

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
        /// Whether the peer has closed the connection or its engine on purpose.
        goodbye: bool,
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
