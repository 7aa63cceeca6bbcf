//! A link's control stream: the TLS socket for everything but slices. Only closing it waits.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use serde::Serialize;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;

use crate::error::{Error, Result};
use crate::limits;
use crate::net::tls::{Records, TlsSocket, whole_record};
use crate::wire::{Control, codec};

/// The least that one read asks for, and about what an idle connection keeps for each direction.
const CHUNK: usize = 4096;
/// How long closing waits for a peer that is not reading.
const LINGER: Duration = Duration::from_millis(100);

pub(super) struct ControlStream {
    socket: TcpStream,
    records: Records,
    /// What has arrived of the next record, and of the next message.
    unopened: Vec<u8>,
    incoming: Vec<u8>,
    /// Sealed records.
    outgoing: VecDeque<u8>,
}

fn broken(error: io::Error) -> Error {
    Error::connection_lost(format!("the connection broke: {error}"))
}

impl ControlStream {
    pub(super) fn new(socket: TlsSocket<std::net::TcpStream>) -> Result<Self> {
        let TlsSocket { io, records, unread: incoming, .. } = socket;
        let socket = TcpStream::from_std(io).map_err(broken)?;
        Ok(Self { socket, records, unopened: Vec::new(), incoming, outgoing: VecDeque::new() })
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
        self.unopened.reserve(CHUNK);
        let was_filled = match self.socket.try_read_buf(&mut self.unopened) {
            Ok(0) => {
                return Err(Error::connection_lost("the peer has gone: its connection closed"));
            }
            Ok(_) => self.unopened.len() == self.unopened.capacity(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => false,
            Err(error) => return Err(broken(error)),
        };
        // The messages before a bad record still count.
        let opened = self.open_records();
        let mut rest = self.incoming.as_slice();
        while let Some(message) = codec::decode(&mut rest)? {
            take(message)?;
        }
        self.incoming.drain(..self.incoming.len() - rest.len());
        if self.unopened.is_empty() && self.incoming.is_empty() && !was_filled {
            self.unopened.shrink_to(CHUNK);
            self.incoming.shrink_to(CHUNK);
        }
        opened.map_err(broken)
    }

    fn open_records(&mut self) -> io::Result<()> {
        let mut opened = 0;
        while let Some(len) = whole_record(&self.unopened[opened..])? {
            let record = &mut self.unopened[opened..][..len];
            let data = self.records.opener.open(record)?;
            self.incoming.extend_from_slice(&record[data]);
            opened += len;
        }
        self.unopened.drain(..opened);
        Ok(())
    }

    /// Queues the messages, and writes as much as the socket takes.
    pub(super) fn write(&mut self, messages: impl IntoIterator<Item: Serialize>) -> Result<()> {
        let (mut bytes, mut sealed) = (Vec::new(), Vec::new());
        messages.into_iter().for_each(|message| codec::encode(&message, &mut bytes));
        self.records.sealer.seal(&bytes, &mut sealed);
        self.outgoing.extend(&sealed);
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
