//! What the two ends of an RDMA data path say to each other, on the link's control stream.
//!
//! An initiator opens endpoints and asks for keys, and the other end is its target. A *hold* is the
//! initiator's right to use some keys. The initiator numbers its endpoints and holds, and never reuses a
//! number. In these messages `pair` is an endpoint's number.

use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::keys::KeyMap;
use crate::id::GrantId;
use crate::wire::{Access, Fault};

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
pub(crate) struct NicInfo {
    pub(crate) name: String,
    /// The kind of its network, such as `RoCE`. Only NICs on one kind can reach each other.
    pub(crate) network: String,
    /// On verbs, the NIC's best address when its engine started. It only guides the choice of rails.
    pub(crate) gid: Option<Gid>,
}

/// How an initiator may reach what it asked for.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum KeyReply {
    Direct {
        access: Access,
        map: KeyMap,
    },
    /// The grant is a file or a message, or has too many pieces for one map. So each slice must ask for its
    /// keys with `ResolveSlice`.
    PerSlice {},
    /// The memory is not registered, so RDMA cannot reach it.
    Unregistered {
        fault: Fault,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum RdmaMessage {
    ToTarget(ToTarget),
    ToInitiator(ToInitiator),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToTarget {
    /// Answered by `Opened` or `Closed`. `nic` is an index into the NICs that the target listed in the
    /// handshake.
    Open {
        pair: u64,
        nic: u8,
        #[serde(with = "serde_bytes")]
        from: Vec<u8>,
    },
    /// Answered by `Closed`, unless that is on its way already.
    Close { pair: u64 },
    /// Asks for the keys to a grant. Answered by `Keys` or `Denied`, as `ResolveSlice` is.
    Resolve { hold: u64, grant: GrantId },
    /// Asks for the keys to the payload of one `Read` or `Write` frame, as a range of its own.
    ResolveSlice {
        hold: u64,
        #[serde(with = "serde_bytes")]
        frame: Vec<u8>,
    },
    /// Nothing that uses the hold's keys is running, or ever will be.
    Release { hold: u64 },
    /// The bytes moved since the last such message. The target's processor does not see them move, so it
    /// cannot count them itself.
    Moved { written: u64, read: u64 },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToInitiator {
    Opened {
        pair: u64,
        #[serde(with = "serde_bytes")]
        at: Vec<u8>,
    },
    /// The target's end is destroyed, so nothing more can land through it.
    Closed {
        pair: u64,
        fault: Option<Fault>,
    },
    Keys {
        hold: u64,
        reply: KeyReply,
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

impl Gid {
    pub(crate) fn address(self) -> IpAddr {
        Ipv6Addr::from_bits(self.value).to_canonical()
    }

    pub(crate) fn is_link_local(self) -> bool {
        match self.address() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }

    pub(crate) fn is_ethernet(self) -> bool {
        self.kind != GidKind::InfiniBand
    }

    pub(crate) fn shared_prefix(self, other: Self) -> u32 {
        (self.value ^ other.value).leading_zeros()
    }
}
