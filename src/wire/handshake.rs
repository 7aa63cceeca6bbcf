//! The messages that open a control stream or a lane. They are encoded as control messages are.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::fault::Fault;
use crate::error::{Error, Result};
use crate::id::EngineId;
use crate::limits;

/// What each side tells the other about itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Capabilities {
    pub(crate) engine: EngineId,
    /// How long this engine lets its peer be silent before it gives the link up.
    pub(crate) peer_timeout_ms: u64,
    /// Best first. The dialler lists all that it can use, and the listener those that both can.
    pub(crate) transports: Vec<TransportOffer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TransportOffer {
    pub(crate) name: String,
    /// Only the named transport can read it.
    #[serde(with = "serde_bytes")]
    pub(crate) body: Vec<u8>,
}

/// The dialler's answer to `Welcome`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Choice {
    /// The link's data paths, best first.
    Chosen { transports: Vec<String> },
}

/// The listener's first message on every socket.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Challenge {
    pub(crate) engine: EngineId,
    /// On a control stream this is also the link's id.
    pub(crate) nonce: u128,
    /// Whether the listening program decides on each request.
    pub(crate) screened: bool,
}

/// The dialler's answer to a challenge.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Greeting {
    Hello(Hello),
    Join(Join),
}

/// Opens a control stream.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) capabilities: Capabilities,
    pub(crate) nonce: u128,
    pub(crate) proof: Option<ByteBuf>,
    /// This link supersedes the dialler's earlier links with the same `session`, and the link `after`.
    pub(crate) session: u64,
    pub(crate) after: Option<u128>,

    pub(crate) share: Share,

    pub(crate) tag: String,
    #[serde(with = "serde_bytes")]
    pub(crate) data: Vec<u8>,
}

/// Whether the dialler would take a link that the listener has dialled to it, in place of a new one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Share {
    Never,
    Any,
    Link(u128),
}

/// Opens a lane of the link that was welcomed with `token`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) token: u128,
    pub(crate) lane: u16,
    /// It counts from 0. A socket with a higher generation replaces the lane's present one.
    pub(crate) generation: u32,
    pub(crate) nonce: u128,
    pub(crate) proof: Option<ByteBuf>,
}

/// The listener's side of the handshake.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    Challenge(Challenge),
    Welcome {
        capabilities: Capabilities,
        /// The dialler's further sockets show this in order to join the link.
        token: u128,
        proof: Option<ByteBuf>,
        #[serde(with = "serde_bytes")]
        data: Vec<u8>,
    },
    /// Tells the dialler to share this link, which the listener has dialled, in place of a new one.
    Shared {
        link: u128,
        proof: Option<ByteBuf>,
    },
    Refused {
        fault: Fault,
    },
    /// Accepts a lane. No byte of the socket that it replaces can land any more.
    Joined {
        proof: Option<ByteBuf>,
    },
    /// Every lane has joined, and no byte of a superseded link can land any more.
    Ready {},
}

impl Answer {
    pub(crate) fn refusal(error: &Error) -> Self {
        Self::Refused { fault: Fault::new(error) }
    }
}

pub(crate) fn check_lengths(tag: &str, data: &[u8]) -> Result<()> {
    let lengths = [
        ("a tag", tag.len(), limits::TAG_BYTES),
        ("private data", data.len(), limits::PRIVATE_DATA_BYTES),
    ];
    lengths.into_iter().find(|(_, len, limit)| len > limit).map_or(Ok(()), |(what, len, limit)| {
        Err(Error::over_limit(format!("{what} of {len} bytes is above the limit of {limit}")))
    })
}
