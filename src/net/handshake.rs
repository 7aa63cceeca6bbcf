//! Reads and writes the messages of a handshake, on a TCP socket or a Unix one.
//!
//! Each side's `first` message on a socket follows the preamble, which names the protocol's version.

use std::io;
use std::os::fd::AsFd;

use rustix::net::SendFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::config::Config;
use crate::error::{Error, Result};
use crate::wire::codec::PREAMBLE;
use crate::wire::{Answer, Challenge, codec};

pub(crate) trait AsyncSocket: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncSocket for T {}

pub(crate) fn cut_short(error: io::Error) -> Error {
    Error::io("the handshake was cut short", &error)
}

/// Fails `handshake` if it takes longer than the connect timeout.
pub(crate) async fn in_time<T>(
    config: &Config,
    handshake: impl Future<Output = Result<T>>,
) -> Result<T> {
    let limit = config.connect_timeout;
    let late = |_| Error::timed_out(format!("timed out: no handshake within {limit:?}"));
    tokio::time::timeout(limit, handshake).await.map_err(late)?
}

fn encoded(first: bool, message: &impl Serialize) -> Vec<u8> {
    let mut bytes = if first { PREAMBLE.to_vec() } else { Vec::new() };
    codec::encode(message, &mut bytes);
    bytes
}

pub(crate) async fn write(
    socket: &mut impl AsyncSocket,
    first: bool,
    message: &impl Serialize,
) -> Result<()> {
    socket.write_all(&encoded(first, message)).await.map_err(cut_short)
}

/// Writes without waiting. The socket must be new, so that it has room.
pub(crate) fn write_now(socket: impl AsFd, first: bool, message: &impl Serialize) -> Result<()> {
    let sent = rustix::net::send(socket, &encoded(first, message), SendFlags::NOSIGNAL);
    sent.map(drop).map_err(|error| cut_short(error.into()))
}

/// Tells the dialler why it is refused, and gives the same error.
pub(crate) async fn refuse<T>(socket: &mut impl AsyncSocket, error: Error) -> Result<T> {
    write(socket, false, &Answer::refusal(&error)).await.and(Err(error))
}

async fn read_array<const N: usize>(socket: &mut impl AsyncSocket) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).await.map_err(cut_short)?;
    Ok(bytes)
}

/// Reads no further than the message, and allocates little more than what has arrived.
pub(crate) async fn read<T: DeserializeOwned>(
    socket: &mut impl AsyncSocket,
    first: bool,
) -> Result<T> {
    if first {
        codec::check_preamble(read_array(socket).await?)?;
    }
    let len = codec::body_len(read_array(socket).await?)?;
    let mut body = Vec::with_capacity(len.min(1024));
    if socket.take(len as u64).read_to_end(&mut body).await.map_err(cut_short)? < len {
        return Err(cut_short(io::ErrorKind::UnexpectedEof.into()));
    }
    codec::decode_body(&body)
}

/// Reads the listener's next message, and turns a refusal into an error.
pub(crate) async fn read_answer(socket: &mut impl AsyncSocket, first: bool) -> Result<Answer> {
    match read(socket, first).await? {
        Answer::Refused { fault } => Err(fault.into_error("the peer refused the connection")),
        answer => Ok(answer),
    }
}

pub(crate) async fn read_challenge(socket: &mut impl AsyncSocket) -> Result<Challenge> {
    match read_answer(socket, true).await? {
        Answer::Challenge(challenge) => Ok(challenge),
        _ => Err(Error::protocol("the listener began without a Challenge")),
    }
}
