//! The messages that open a control stream or a lane. They are encoded as control messages are.

use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::fault::{Fault, printable};
use super::rdma::NicCard;
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::limits;
use crate::secret::Claim;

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

impl Card {
    pub(crate) fn shares(&self, peer: &Card, transport: Transport) -> bool {
        [self, peer].iter().all(|card| card.transports.contains(&transport.to_string()))
    }

    /// The best transport and the number of lanes. Both sides work out the same from the two cards,
    /// and from whether the dialler has reached the listener's hatch.
    pub(crate) fn agree(&self, peer: &Card, same_host: bool) -> Result<(Transport, u16)> {
        if peer.lanes == 0 || peer.nics.len() > limits::NICS {
            return Err(Error::protocol("a card without lanes, or with too many NICs"));
        }
        let works = |transport| {
            self.shares(peer, transport) && (same_host || transport != Transport::Local)
        };
        let transport = Transport::ALL
            .iter()
            .copied()
            .find(|&transport| works(transport))
            .ok_or_else(|| {
                let (ours, theirs) =
                    (self.transports.join(", "), printable(&peer.transports.join(", ")));
                let apart = if self.shares(peer, Transport::Local) {
                    ": the two are on different hosts, or in different network namespaces"
                } else {
                    ""
                };
                let message = format!("no transport in common between {ours} and {theirs}{apart}");
                Error::new(ErrorKind::Unsupported, message)
            })?;
        let has_lanes = transport == Transport::Local || works(Transport::Tcp);
        Ok((transport, if has_lanes { peer.lanes.min(self.lanes) } else { 0 }))
    }
}

/// The dialler's answer to a `Welcome` that has a hatch.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Trial {
    Tried { reached: bool },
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
    pub(crate) card: Card,
    pub(crate) nonce: u128,
    pub(crate) proof: Option<ByteBuf>,
    /// It supersedes the same engine's links with this session, and the link `after`.
    pub(crate) session: u64,
    pub(crate) after: Option<u128>,
    #[serde(default)]
    pub(crate) share: Share,
    #[serde(default)]
    pub(crate) tag: String,
    #[serde(default, with = "serde_bytes")]
    pub(crate) data: Vec<u8>,
}

/// Whether the dialler would take a link that the listener has dialled to it, in place of a new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Share {
    #[default]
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

impl Hello {
    /// The dialler's and the listener's.
    pub(crate) fn claims(&self, listener: EngineId, challenge: u128) -> [Claim; 2] {
        let facts = [challenge, listener.0, self.nonce, self.card.engine.0, self.session.into()];
        ["towline hello", "towline welcome"].map(|role| Claim {
            role,
            facts,
            tag: self.tag.clone(),
        })
    }
}

impl Join {
    /// The dialler's and the listener's.
    pub(crate) fn claims(&self, listener: EngineId, challenge: u128) -> [Claim; 2] {
        let lane = u128::from(self.generation) << 16 | u128::from(self.lane);
        ["towline join", "towline joined"].map(|role| Claim {
            role,
            facts: [challenge, listener.0, self.nonce, self.token, lane],
            tag: String::new(),
        })
    }
}

/// Another address of the listener, at the same port.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Doorway {
    /// As IPv6.
    address: u128,
    /// Equal for the addresses of one interface.
    pub(crate) interface: u8,
}

impl Doorway {
    pub(crate) fn new(address: IpAddr, interface: u8) -> Self {
        let address = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        Self { address: address.to_bits(), interface }
    }

    pub(crate) fn address(&self) -> IpAddr {
        Ipv6Addr::from_bits(self.address).to_canonical()
    }
}

/// The listener's side of the handshake.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// It begins every socket. On a control stream the nonce is also the link's id.
    Challenge {
        engine: EngineId,
        nonce: u128,
        /// The listening program decides on each request.
        #[serde(default)]
        screened: bool,
    },
    Welcome {
        card: Card,
        token: u128,
        proof: Option<ByteBuf>,
        #[serde(default, with = "serde_bytes")]
        data: Vec<u8>,
        #[serde(default)]
        doorways: Vec<Doorway>,
        /// The name of a Unix socket for the lanes, if both cards name `local`.
        #[serde(default)]
        hatch: Option<u128>,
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
