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
    /// How long it puts up with silence.
    pub(crate) peer_timeout_ms: u64,
    /// Best first. The dialler lists all that it can use, and the listener those that both can.
    pub(crate) transports: Vec<TransportOffer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TransportOffer {
    pub(crate) name: String,
    /// Only the transport knows its form.
    #[serde(with = "serde_bytes")]
    pub(crate) body: Vec<u8>,
}

/// The dialler's answer to `Welcome`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Choice {
    /// The link's data paths, best first.
    Chosen { transports: Vec<String> },
}

/// It begins every socket.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Challenge {
    pub(crate) engine: EngineId,
    /// On a control stream this is also the link's id.
    pub(crate) nonce: u128,
    /// The listening program decides on each request.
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
    /// It supersedes the same engine's links with this session, and the link `after`.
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
    /// From 0. A higher one replaces the lane.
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
        /// What further sockets show in order to join the link.
        token: u128,
        proof: Option<ByteBuf>,
        #[serde(with = "serde_bytes")]
        data: Vec<u8>,
    },
    /// Use this link, which the listener has dialled.
    Shared {
        link: u128,
        proof: Option<ByteBuf>,
    },
    Refused {
        fault: Fault,
    },
    /// On a lane. No byte of its predecessor can land any more.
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
