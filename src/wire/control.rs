//! The messages of the control stream.
//!
//! Fields travel by name and unknown ones are skipped, so a later release may add optional fields.
//! It may send a new message only to a peer that announced it in the handshake.

use serde::{Deserialize, Serialize};

use super::descriptor::{Access, Published};
use super::fault::Fault;
use crate::error::Error;
use crate::id::GrantId;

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
    /// Asks for a page of the published grants, from 0 or from the `next` of an earlier page.
    List {
        from: u64,
    },
    /// Answered by an empty page, which still has the revision.
    Probe {},
    /// Answered by two rows: a grant to read and one to write, on which to measure the link.
    Scratch {},
    Checksum {
        grant: GrantId,
        offset: u64,
        len: u64,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Page {
    pub(crate) rows: Vec<Published>,
    pub(crate) next: Option<u64>,
    /// Why the row that was found cannot be used.
    pub(crate) fault: Option<Fault>,
    pub(crate) revision: u64,
    pub(crate) checksum: Option<u128>,
}

impl Page {
    pub(crate) fn failed(error: &Error) -> Self {
        Self { fault: Some(Fault::new(error)), ..Self::default() }
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Control {
    Heartbeat {
        /// Asks the peer for a heartbeat in return.
        echo: bool,
    },

    /// Begins a disconnect. The sender starts nothing more, and asks the peer to do the same.
    Leaving {},
    /// All that the sender had started has ended.
    Drained {},
    Query {
        id: u64,
        query: Query,
    },
    Reply {
        id: u64,
        page: Page,
    },
    /// Answered by `Ready`, once the grant's GPU event has ended or the grant is revoked.
    Await {
        grant: GrantId,
    },
    Ready {
        grant: GrantId,
    },
    /// Lets the peer send this many more bytes of notifications.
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
    /// A message between the two ends of one of the link's data paths. Only that path can read the body.
    Path {
        transport: String,
        #[serde(with = "serde_bytes")]
        body: Vec<u8>,
    },
}
