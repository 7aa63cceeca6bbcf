//! A connection actor's sockets while it has a peer: the control stream and the shards.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;

use super::Context;
use super::handshake::Established;
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::limits;
use crate::protocol::{Ledger, Shape};
use crate::transport::{Shard, tcp};
use crate::wire::codec;
use crate::wire::control::Control;

/// The least that one read asks for, and about what an idle connection keeps for each direction.
const CHUNK: usize = 4096;
/// How long closing waits for a peer that is not reading.
const FAREWELL: Duration = Duration::from_millis(100);

pub(super) struct Link {
    pub(super) peer: EngineId,
    pub(super) shards: Vec<Box<dyn Shard>>,
    control: TcpStream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    /// How much of `outgoing` is written.
    written: usize,
    /// Writing has failed. The peer's last words may still be there to read, so reading decides.
    mute: bool,
}

impl Link {
    pub(super) async fn open(
        context: &Context,
        ledger: &Arc<Ledger>,
        worker: usize,
        established: Established,
    ) -> Result<(Self, Shape)> {
        let control = TcpStream::from_std(established.control).map_err(broken)?;
        let mut shards = Vec::new();
        for (index, stream) in established.lanes.into_iter().enumerate() {
            let (grants, blocking) = (Arc::clone(&context.grants), context.accept_runtime.clone());
            let (shard, task) = tcp::open_lane(stream, grants, Arc::clone(ledger), blocking);
            let name = format!("lane {index} {}", ledger.peer);
            context.workers.spawn(worker + index, name, |driver| task.run(driver)).await;
            shards.push(shard);
        }
        let config = &context.config;
        let shape = Shape {
            shards: shards.len(),
            slice_bytes: config.tcp_slice_size,
            window: config.tcp_window,
        };
        let (incoming, outgoing, written, mute) = Default::default();
        Ok((
            Self { peer: established.peer, shards, control, incoming, outgoing, written, mute },
            shape,
        ))
    }

    /// Cancel-safe.
    pub(super) async fn ready(&self) {
        let writing = !self.outgoing.is_empty();
        let interest =
            if writing { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        // An error shows again in `read`.
        let _ = self.control.ready(interest).await;
    }

    /// Reads once, without waiting, and hands over each whole message.
    pub(super) fn read(&mut self, mut handle: impl FnMut(Control) -> Result<()>) -> Result<()> {
        self.incoming.reserve(CHUNK);
        let full = match self.control.try_read_buf(&mut self.incoming) {
            Ok(0) => {
                return Err(Error::new(
                    ErrorKind::ConnectionLost,
                    "the peer has gone: its connection closed",
                ));
            }
            Ok(_) => self.incoming.len() == self.incoming.capacity(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
            Err(error) => return Err(broken(error)),
        };
        let mut rest = self.incoming.as_slice();
        while let Some(message) = codec::decode(&mut rest)? {
            handle(message)?;
        }
        self.incoming.drain(..self.incoming.len() - rest.len());
        if self.incoming.is_empty() && !full {
            self.incoming.shrink_to(CHUNK);
        }
        Ok(())
    }

    pub(super) fn queue(&mut self, message: &impl Serialize) {
        if !self.mute {
            codec::encode(message, &mut self.outgoing);
        }
    }

    /// Writes what it can without waiting.
    pub(super) fn write(&mut self) -> Result<()> {
        while self.written < self.outgoing.len() {
            match self.control.try_write(&self.outgoing[self.written..]) {
                Ok(len) => self.written += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => (self.mute, self.written) = (true, self.outgoing.len()),
            }
        }
        let backlog = self.outgoing.len() - self.written;
        if backlog <= self.written {
            self.outgoing.drain(..std::mem::take(&mut self.written));
        }
        if backlog == 0 {
            self.outgoing.shrink_to(CHUNK);
        } else if backlog > limits::CONTROL_BACKLOG {
            return Err(Error::protocol("the peer keeps asking and reads no answers"));
        }
        Ok(())
    }

    /// Sends what is queued, and stops the shards. Afterwards no byte of this link can land.
    pub(super) async fn close(mut self) {
        let _ =
            tokio::time::timeout(FAREWELL, self.control.write_all(&self.outgoing[self.written..]))
                .await;
        futures::future::join_all(self.shards.into_iter().map(Shard::stop)).await;
    }
}

fn broken(error: io::Error) -> Error {
    Error::new(ErrorKind::ConnectionLost, format!("the connection broke: {error}"))
}
