//! The control messages of the verbs transport. They are sent only if both cards name it.
//!
//! Either end may be an initiator, which opens queue pairs and asks for keys, and each is the other's
//! target. The initiator numbers its queue pairs and holds, and never reuses a number on a link.

use serde::{Deserialize, Serialize};

use super::fault::Fault;
use super::keys::KeyMap;
use crate::descriptor::Access;
use crate::id::GrantId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

/// A port's address.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Gid {
    pub(crate) value: u128,
    pub(crate) kind: GidKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NicCard {
    pub(crate) name: String,
    /// Its best at the engine's start. It only guides the choice of pairs.
    pub(crate) gid: Gid,
}

/// One end of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    pub(crate) gid: Gid,
    pub(crate) lid: u16,
    /// Whether its packets need a global route even within a subnet.
    pub(crate) global: bool,
    pub(crate) mtu: u32,
    pub(crate) message_bytes: u64,
    pub(crate) number: u32,
    pub(crate) first_packet: u32,
    /// How many READs it can have under way.
    pub(crate) reads: u8,
}

/// How an initiator may reach what it asked for.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Terms {
    Direct {
        access: Access,
        map: KeyMap,
    },
    /// It is not one range of memory, so each slice must be borrowed.
    Borrowed {},
    /// Not by RDMA.
    Unregistered {
        fault: Fault,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToTarget {
    /// Answered by `Opened` or `Closed`. `nic` counts in the target's card.
    Open { pair: u64, nic: u8, from: Endpoint },
    /// Answered by `Closed`, unless that is on its way already.
    Close { pair: u64 },
    /// Answered by `Keys` or `Denied`, as `Borrow` is.
    Resolve { hold: u64, grant: GrantId },
    /// Asks for the payload of one `Read` frame, as a range of its own.
    Borrow {
        hold: u64,
        #[serde(with = "serde_bytes")]
        frame: Vec<u8>,
    },
    /// Nothing that uses the hold's keys is running, or ever will be.
    Release { hold: u64 },
    /// Bytes since the last such message, which the target cannot count.
    Moved { written: u64, read: u64 },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToInitiator {
    /// `probe` is a page that the initiator may write and read, to try the path.
    Opened {
        pair: u64,
        at: Endpoint,
        probe: u64,
        probe_key: u32,
    },
    /// The target's end is destroyed, so nothing more can land through it.
    Closed {
        pair: u64,
        fault: Option<Fault>,
    },
    Keys {
        hold: u64,
        terms: Terms,
    },
    Denied {
        hold: u64,
        fault: Fault,
    },
    /// Post nothing more under the hold, and `Release` it.
    Recall {
        hold: u64,
    },
}
