//! The messages that open a control stream or a lane. They are encoded as control messages are.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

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
    /// The names of transports that this end cannot use for this link, each with the reason.
    #[serde(default)]
    pub(crate) lacks: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TransportOffer {
    pub(crate) name: String,
    /// Only the named transport can read it.
    #[serde(with = "serde_bytes")]
    pub(crate) body: Vec<u8>,
}

/// An HMAC-SHA-256. `net::proof` makes and checks it.
pub(crate) type Proof = ByteArray<32>;

/// The dialler's first message on every socket.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Greeting {
    Authenticate(Authenticate),
    Join(Join),
}

/// Opens a control stream. It holds nothing of the user's, since the listener has not proved itself yet.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Authenticate {
    pub(crate) credential: CredentialKind,
    /// One for each of the dialler's keys.
    pub(crate) proofs: Vec<Proof>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum CredentialKind {
    Ticket,
    TicketAndSecret,
    Secret,
    KeyFile,
    /// The end would use the user's key file, but has none.
    NoKeyFile,
    /// The end trusts its network.
    Nothing,
}

impl CredentialKind {
    pub(crate) fn has_ticket(self) -> bool {
        matches!(self, Self::Ticket | Self::TicketAndSecret)
    }
}

impl fmt::Display for CredentialKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ticket => "a ticket",
            Self::TicketAndSecret => "a ticket with a secret",
            Self::Secret => "a secret",
            Self::KeyFile => "its user's key file",
            Self::NoKeyFile => "no secret and no key file",
            Self::Nothing => "TOWLINE_TRUST=network",
        })
    }
}

/// The dialler's later messages on a control stream.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum LinkRequest {
    Hello(Hello),
    /// Answers `Welcome` with the link's data paths, best first.
    Chosen {
        transports: Vec<String>,
    },
}

/// Asks for a link.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) capabilities: Capabilities,
    /// This link supersedes the dialler's earlier links with the same `session`, and the link `after`.
    pub(crate) session: u64,
    pub(crate) after: Option<u128>,
    pub(crate) share: Share,
    #[serde(default)]
    pub(crate) service: Option<String>,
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

/// Opens a lane of a link.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) link: u128,
    pub(crate) lane: u16,
    /// It counts from 0. A socket with a higher generation replaces the lane's present one.
    pub(crate) generation: u32,
    /// Of the link's token.
    pub(crate) proof: Proof,
}

/// The listener's side of the handshake.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    Authenticated {
        proof: Option<Proof>,
        engine: EngineId,
        /// The id of the link that this control stream may become.
        link: u128,
        /// Whether the listening program decides on each request.
        screened: bool,
    },
    Welcome {
        capabilities: Capabilities,
        /// The dialler's further sockets prove this in order to join the link.
        token: u128,
        #[serde(with = "serde_bytes")]
        data: Vec<u8>,
    },
    /// Tells the dialler to share this link, which the listener has dialled, in place of a new one.
    Shared {
        link: u128,
    },
    Refused {
        fault: Fault,
    },
    /// Accepts a lane. No byte of the socket that it replaces can land any more.
    Joined {
        proof: Proof,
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
