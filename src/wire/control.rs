//! The messages of the handshake and of the control stream.
//!
//! Fields travel by name and unknown ones are skipped, so a later release may add optional fields.
//! It may send a new message only to a peer that announced it in the handshake.

use serde::{Deserialize, Serialize};

use super::fault::Fault;
use super::rdma::{NicCard, ToInitiator, ToTarget};
use crate::descriptor::{Access, Published};
use crate::id::{EngineId, GrantId};

/// What each side tells the other about itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) engine: EngineId,
    /// The transports that it allows and can use.
    pub(crate) transports: Vec<String>,
    pub(crate) lanes: u16,
    /// How long it puts up with silence.
    pub(crate) patience_ms: u64,
    #[serde(default)]
    pub(crate) nics: Vec<NicCard>,
}

/// The dialler's first message on a socket.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Greeting {
    /// Opens a control stream. It supersedes the same engine's link with the same `session`.
    Hello { card: Card, session: u64 },
    /// Opens a lane of the link that was welcomed with `token`.
    Join { token: u128, lane: u16 },
}

/// The listener's side of the handshake, on the control stream.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    Welcome {
        card: Card,
        token: u128,
    },
    Refused {
        fault: Fault,
    },
    /// Every lane has joined, and no byte of a superseded link can land any more.
    Ready {},
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Query {
    Name {
        name: String,
    },
    Address {
        address: u64,
        len: u64,
        access: Access,
    },
    /// A page of the table, from a position that an earlier page gave.
    List {
        from: u64,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Page {
    pub(crate) rows: Vec<Published>,
    pub(crate) next: Option<u64>,
    /// Why the row that was found cannot be used.
    pub(crate) fault: Option<Fault>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Control {
    Heartbeat {},
    Query {
        id: u64,
        query: Query,
    },
    Reply {
        id: u64,
        page: Page,
    },
    /// Room for this many more bytes of notifications.
    Credit {
        bytes: u64,
    },
    /// A notification. One without a failure is answered by `Noted`.
    Notify {
        id: u64,
        #[serde(with = "serde_bytes")]
        payload: Vec<u8>,
        failure: Option<Fault>,
    },
    Noted {
        id: u64,
    },
    /// A two-sided message, ready to be read under `grant`. Always answered by `Taken`.
    Offer {
        id: u64,
        grant: GrantId,
        bytes: u64,
    },
    Withdraw {
        id: u64,
    },
    Taken {
        id: u64,
        failure: Option<Fault>,
    },
    Close {
        fault: Fault,
    },
    ToTarget(ToTarget),
    ToInitiator(ToInitiator),
}
