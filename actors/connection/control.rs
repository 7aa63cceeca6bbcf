//! A link's control stream: the TCP socket for everything but slices. Only closing it waits.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use serde::Serialize;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;

use crate::error::{Error, Result};
use crate::limits;
use crate::wire::{Control, codec};

/// The least that one read asks for, and about what an idle connection keeps for each direction.
const CHUNK: usize = 4096;
/// How long closing waits for a peer that is not reading.
const LINGER: Duration = Duration::from_millis(100);

pub(super) struct ControlStream {
    socket: TcpStream,
    incoming: Vec<u8>,
    outgoing: VecDeque<u8>,
}

fn broken(error: io::Error) -> Error {
    Error::connection_lost(format!("the connection broke: {error}"))
}

impl ControlStream {
    pub(super) fn new(socket: std::net::TcpStream) -> Result<Self> {
        let socket = TcpStream::from_std(socket).map_err(broken)?;
        Ok(Self { socket, incoming: Vec::new(), outgoing: VecDeque::new() })
    }

    /// Ends when `read` or `write` has something to do. Cancel-safe.
    pub(super) async fn ready(&self) {
        let interest = if self.outgoing.is_empty() {
            Interest::READABLE
        } else {
            Interest::READABLE | Interest::WRITABLE
        };
        // An error shows again in `read`.
        let _ = self.socket.ready(interest).await;
    }

    /// Reads once, and gives `take` each whole message.
    pub(super) fn read(&mut self, mut take: impl FnMut(Control) -> Result<()>) -> Result<()> {
        self.incoming.reserve(CHUNK);
        let was_filled = match self.socket.try_read_buf(&mut self.incoming) {
            Ok(0) => {
                return Err(Error::connection_lost("the peer has gone: its connection closed"));
            }
            Ok(_) => self.incoming.len() == self.incoming.capacity(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
            Err(error) => return Err(broken(error)),
        };
        let mut rest = self.incoming.as_slice();
        while let Some(message) = codec::decode(&mut rest)? {
            take(message)?;
        }
        self.incoming.drain(..self.incoming.len() - rest.len());
        if self.incoming.is_empty() && !was_filled {
            self.incoming.shrink_to(CHUNK);
        }
        Ok(())
    }

    /// Queues the messages, and writes as much as the socket takes.
    pub(super) fn write(&mut self, messages: impl IntoIterator<Item: Serialize>) -> Result<()> {
        let mut bytes = Vec::new();
        messages.into_iter().for_each(|message| codec::encode(&message, &mut bytes));
        self.outgoing.extend(&bytes);
        while !self.outgoing.is_empty() {
            match self.socket.try_write(self.outgoing.as_slices().0) {
                Ok(len) => drop(self.outgoing.drain(..len)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // No later message may leave after one that was lost. But the peer's last messages may still be
                // there to read, so it is reading that ends the link.
                Err(_) => {
                    let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
                    self.outgoing.clear();
                }
            }
        }
        match self.outgoing.len() {
            0 => self.outgoing.shrink_to(CHUNK),
            1..=limits::CONTROL_BACKLOG => {}
            _ => return Err(Error::protocol("the peer keeps asking and reads no answers")),
        }
        Ok(())
    }

    /// Writes what is queued, unless the peer is not reading.
    pub(super) async fn flush(&mut self) {
        let _ =
            tokio::time::timeout(LINGER, self.socket.write_all(self.outgoing.make_contiguous()))
                .await;
    }
}
