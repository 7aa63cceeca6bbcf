//! Requests and replies on one connection, as two-sided messages.
//!
//! Each is a length and then MessagePack. What does not fit in a short message follows in a second one.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::buffers::{Borrowed, Buffers};
use super::limits::{MESSAGE_BYTES, SHORT_MESSAGE_BYTES};
use super::messages::{ReaderRequest, SERVICE};
use crate::wire::{Fault, codec};
use crate::{Blocks, ConnectOptions, Connection, Error, ErrorKind, Result, Transfer};

const PREFIX: usize = 4;

/// Dropping it closes the connection.
pub(super) struct MessageChannel {
    pub(super) connection: Connection,
    pub(super) buffers: Arc<Buffers>,
}

/// A transfer that has started, with the buffer that it uses.
pub(super) struct Moving {
    pub(super) transfer: Transfer,
    /// After the transfer, so that it is quiet before it is reused.
    pub(super) buffer: Option<Borrowed>,
}

impl MessageChannel {
    pub(super) async fn connect(buffers: &Arc<Buffers>, address: &str) -> Result<Self> {
        let connection =
            buffers.engine.connect(address, ConnectOptions::new().service(SERVICE)).await?;
        Ok(Self { connection, buffers: Arc::clone(buffers) })
    }

    /// Names the peer in an error.
    pub(super) fn blame(&self, error: Error) -> Error {
        error.with_peer(&self.connection.peer_address().into())
    }

    pub(super) fn start_sending(&self, message: &impl Serialize) -> Result<Vec<Moving>> {
        let mut bytes = vec![0; PREFIX];
        rmp_serde::encode::write(&mut bytes, message).expect("writing to a Vec cannot fail");
        let len = bytes.len();
        if len as u64 > MESSAGE_BYTES {
            return Err(Error::over_limit(format!(
                "a manifest or a selection has at most {MESSAGE_BYTES} bytes, not {len}"
            )));
        }
        bytes[..PREFIX].copy_from_slice(&(len as u32).to_le_bytes());
        let (first, rest) = bytes.split_at(len.min(SHORT_MESSAGE_BYTES as usize));
        let start = |bytes: &[u8]| {
            let buffer = self.buffers.take(bytes.len() as u64)?;
            buffer.copy_in(0, bytes)?;
            // The peer may be busy with its disk for any time. Heartbeats find one that has gone.
            let transfer = self.connection.send(Blocks::single(&buffer, 0, bytes.len() as u64));
            Ok(Moving { transfer: transfer.timeout(Duration::MAX), buffer: Some(buffer) })
        };
        [first, rest].into_iter().filter(|bytes| !bytes.is_empty()).map(start).collect()
    }

    pub(super) async fn send(&self, message: &impl Serialize) -> Result<()> {
        finish(self.start_sending(message)?).await
    }

    /// Sends the reply to a request.
    pub(super) async fn reply<T: Serialize>(&self, reply: Result<T>) -> Result<()> {
        self.send(&reply.as_ref().map_err(Fault::new)).await?;
        reply.map(drop)
    }

    fn start_receiving_up_to(&self, len: u64) -> Result<Moving> {
        let buffer = self.buffers.take(len)?;
        Ok(Moving {
            transfer: self.connection.recv(Blocks::single(&buffer, 0, len)),
            buffer: Some(buffer),
        })
    }

    pub(super) fn start_receiving(&self) -> Result<Moving> {
        self.start_receiving_up_to(SHORT_MESSAGE_BYTES)
    }

    /// Ends what `start_receiving` began. If `may_be_long`, no other receive must have been started since.
    async fn finish_receiving<T: DeserializeOwned>(
        &self,
        first: Moving,
        may_be_long: bool,
    ) -> Result<T> {
        let mut bytes = Vec::new();
        append(first, &mut bytes).await?;
        let len = bytes.first_chunk().map_or(0, |prefix| u64::from(u32::from_le_bytes(*prefix)));
        if may_be_long && (SHORT_MESSAGE_BYTES + 1..=MESSAGE_BYTES).contains(&len) {
            append(self.start_receiving_up_to(len - SHORT_MESSAGE_BYTES)?, &mut bytes).await?;
        }
        let body = bytes.get(PREFIX..).filter(|_| bytes.len() as u64 == len);
        let decoded = body
            .ok_or_else(|| Error::protocol("a message of the wrong length"))
            .and_then(codec::decode_body);
        decoded.map_err(|error| self.blame(error))
    }

    pub(super) async fn next_request(&self, may_be_long: bool) -> Result<ReaderRequest> {
        self.finish_receiving(self.start_receiving()?, may_be_long).await
    }

    pub(super) async fn await_reply<T: DeserializeOwned>(
        &self,
        first: Moving,
        may_be_long: bool,
    ) -> Result<T> {
        let reply: Result<T, Fault> = self.finish_receiving(first, may_be_long).await?;
        reply.map_err(|fault| self.blame(fault.into_error("it says")))
    }

    /// Sends a request, and waits for its reply. No other request may be under way.
    pub(super) async fn ask<T: DeserializeOwned>(&self, request: &ReaderRequest) -> Result<T> {
        let reply = self.start_receiving()?;
        with_reply(self.send(request), self.await_reply(reply, true)).await
    }
}

/// Gives a request's reply. A source that replies with a fault then hangs up, which may fail the send too.
pub(super) async fn with_reply<T>(
    sent: impl Future<Output = Result<()>>,
    reply: impl Future<Output = Result<T>>,
) -> Result<T> {
    let sent = async {
        sent.await.or_else(|error| {
            if error.kind() == ErrorKind::ConnectionLost { Ok(()) } else { Err(error) }
        })
    };
    tokio::try_join!(biased; reply, sent).map(|(reply, ())| reply)
}

pub(super) async fn finish(transfers: Vec<Moving>) -> Result<()> {
    for mut moving in transfers {
        (&mut moving.transfer).await?;
    }
    Ok(())
}

async fn append(mut receive: Moving, bytes: &mut Vec<u8>) -> Result<()> {
    let (start, len) = (bytes.len(), (&mut receive.transfer).await?);
    bytes.resize(start + len as usize, 0);
    receive.buffer.iter().try_for_each(|buffer| buffer.copy_out(0, &mut bytes[start..]))
}

impl Drop for MessageChannel {
    fn drop(&mut self) {
        drop(self.connection.close());
    }
}
