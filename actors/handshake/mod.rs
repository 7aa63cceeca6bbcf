//! Turns sockets into a link: a control stream first, then its lanes.
//!
//! ```text
//! dialler                      listener
//!            ◀── control ──    Challenge, or Refused
//!   Hello    ── control ──▶
//!            ◀── control ──    Welcome, Shared, or Refused
//!   Tried    ── control ──▶                               if the Welcome named a hatch
//!            ◀─ each lane ─    Challenge
//!   Join     ── each lane ─▶
//!            ◀─ each lane ─    Joined
//!            ◀── control ──    Ready, sent by the new connection actor
//! ```

mod answer;
mod dial;
mod hatch;
mod join;

use std::io;
use std::net::TcpStream as StdStream;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_util::task::AbortOnDropHandle;

pub(super) use answer::{Admitted, answer, turn_away};
pub(crate) use answer::{Applicant, Verdict};
pub(super) use dial::{Dial, Dialled, dial};
pub(super) use join::{Joiner, Joining};

use super::Context;
use super::registry::Registration;
use crate::allow::Pass;
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::interface::Interface;
use crate::transport::lane::Stream;
use crate::wire::codec::{self, PREAMBLE};
use crate::wire::handshake::Card;

/// A link whose sockets belong to no runtime yet.
pub(super) struct Established {
    pub(super) card: Card,
    pub(super) transport: Transport,
    pub(super) control: StdStream,
    pub(super) lanes: Vec<Stream>,
    pub(super) renewal: Renewal,
    pub(super) introduction: Introduction,
    pub(super) registration: Registration,
}

/// Where the successors of lost lanes come from.
pub(super) enum Renewal {
    Dialled(Arc<Joiner>),
    Accepted { joins: mpsc::Receiver<Joining>, _pass: Pass, _hatch: Option<AbortOnDropHandle<()>> },
}

/// What the two ends told each other's programs.
#[derive(Default)]
pub(crate) struct Introduction {
    /// The dialler's.
    pub(crate) tag: String,
    /// The other end's.
    pub(crate) data: Vec<u8>,
}

impl Established {
    pub(super) fn patience(&self) -> Duration {
        Duration::from_millis(self.card.patience_ms)
    }

    pub(super) fn is_dialled(&self) -> bool {
        matches!(self.renewal, Renewal::Dialled(_))
    }
}

/// A TCP socket, or a Unix one.
trait Duplex: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

fn cut_short(error: io::Error) -> Error {
    Error::io("the handshake was cut short", &error)
}

impl Context {
    fn card(&self) -> Card {
        Card {
            engine: self.grants.engine(),
            transports: self.transports.usable.iter().map(Transport::to_string).collect(),
            nics: self.transports.fabric.as_ref().map(|fabric| fabric.cards()).unwrap_or_default(),
            // One more, for short transfers.
            lanes: self.config.tcp_lanes as u16 + 1,
            patience_ms: self.config.peer_timeout.as_millis() as u64,
        }
    }

    pub(super) fn admit(&self) -> Result<OwnedSemaphorePermit> {
        self.connections.clone().try_acquire_owned().map_err(|_| {
            let limit = self.config.max_connections;
            let message = format!(
                "the engine is at its limit of {limit} connections (TOWLINE_MAX_CONNECTIONS)"
            );
            Error::new(ErrorKind::Refused, message)
        })
    }

    pub(super) async fn in_time<T>(&self, handshake: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.config.connect_timeout;
        let late = |_| {
            Error::new(ErrorKind::TimedOut, format!("timed out: no handshake within {limit:?}"))
        };
        tokio::time::timeout(limit, handshake).await.map_err(late)?
    }
}

/// Without the list a link still works, on the control stream's addresses.
async fn interfaces() -> Vec<Interface> {
    tokio::task::spawn_blocking(Interface::list).await.ok().and_then(Result::ok).unwrap_or_default()
}

fn encoded(first: bool, message: &impl Serialize) -> Vec<u8> {
    let mut bytes = if first { PREAMBLE.to_vec() } else { Vec::new() };
    codec::encode(message, &mut bytes);
    bytes
}

/// Each side's `first` message on a socket follows its preamble.
async fn write(stream: &mut impl Duplex, first: bool, message: &impl Serialize) -> Result<()> {
    stream.write_all(&encoded(first, message)).await.map_err(cut_short)
}

async fn read_array<const N: usize>(stream: &mut impl Duplex) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await.map_err(cut_short)?;
    Ok(bytes)
}

/// Reads no further than the message, and allocates little more than what has arrived.
async fn read<T: DeserializeOwned>(stream: &mut impl Duplex, first: bool) -> Result<T> {
    if first {
        codec::check_preamble(read_array(stream).await?)?;
    }
    let len = codec::body_len(read_array(stream).await?)?;
    let mut body = Vec::with_capacity(len.min(1024));
    if stream.take(len as u64).read_to_end(&mut body).await.map_err(cut_short)? < len {
        return Err(cut_short(io::ErrorKind::UnexpectedEof.into()));
    }
    codec::decode_body(&body)
}
