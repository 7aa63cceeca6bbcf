//! Reads and writes the messages of a handshake, inside TLS or on a Unix socket.
//!
//! Each side's `first` message on a socket follows the preamble, which names the protocol's version.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::wire::codec::PREAMBLE;
use crate::wire::{Answer, codec, field};

pub(crate) trait AsyncSocket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> AsyncSocket for T {}

/// What carries a handshake's messages.
pub(crate) trait Channel {
    fn send(&mut self, bytes: &[u8]) -> impl Future<Output = io::Result<()>> + Send;

    /// Gives exactly `len` bytes, and allocates little more than what has arrived.
    fn receive(&mut self, len: usize) -> impl Future<Output = io::Result<Vec<u8>>> + Send;
}

impl Channel for UnixStream {
    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes).await
    }

    async fn receive(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len.min(1024));
        let is_whole = self.take(len as u64).read_to_end(&mut bytes).await? == len;
        if is_whole { Ok(bytes) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }
}

pub(super) async fn read_array<const N: usize>(io: &mut impl AsyncSocket) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    io.read_exact(&mut bytes).await.map(|_| bytes)
}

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

pub(super) fn encoded(first: bool, message: &impl Serialize) -> Vec<u8> {
    let mut bytes = if first { PREAMBLE.to_vec() } else { Vec::new() };
    codec::encode(message, &mut bytes);
    bytes
}

pub(crate) async fn write(
    channel: &mut impl Channel,
    first: bool,
    message: &impl Serialize,
) -> Result<()> {
    channel.send(&encoded(first, message)).await.map_err(cut_short)
}

/// Tells the dialler why it is refused, and gives the same error.
pub(crate) async fn refuse<T>(channel: &mut impl Channel, first: bool, error: Error) -> Result<T> {
    let _ = write(channel, first, &Answer::refusal(&error)).await;
    Err(error)
}

/// Reads no further than the message.
pub(crate) async fn read<T: DeserializeOwned>(
    channel: &mut impl Channel,
    first: bool,
) -> Result<T> {
    if first {
        codec::check_preamble(field(
            &channel.receive(PREAMBLE.len()).await.map_err(cut_short)?,
            0,
        ))?;
    }
    let len = codec::body_len(field(&channel.receive(codec::PREFIX).await.map_err(cut_short)?, 0))?;
    codec::decode_body(&channel.receive(len).await.map_err(cut_short)?)
}

/// Reads the listener's next message, and turns a refusal into an error.
pub(crate) async fn read_answer(channel: &mut impl Channel, first: bool) -> Result<Answer> {
    match read(channel, first).await? {
        Answer::Refused { fault } => Err(fault.into_error("the peer refused the connection")),
        answer => Ok(answer),
    }
}
