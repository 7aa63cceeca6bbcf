//! One end of a lane on this host: a ring that sends and receives as a socket does.
//!
//! The lane's Unix socket carries no frames. A byte on it wakes the other end, and its closing shows
//! that the peer has gone.

use std::cell::Cell;
use std::io::{self, Read};
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use super::{Lender, Local, Ring};
use crate::memory::Scatter;
use crate::transport::lane::{Buffer, Direction, Driver, Moved};
use crate::transport::tcp::watch;

/// The most that one call moves, so that the peer starts on a part while we copy the next.
const STRIDE: usize = 256 << 10;

pub(in crate::transport) struct End {
    pub(super) ring: Ring,
    pub(super) local: Arc<Local>,
    pub(in crate::transport) lender: Lender,
    bell: AsyncFd<Arc<socket2::Socket>>,
    rung: Notify,
    hung_up: Cell<bool>,
}

fn impossible() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "an impossible position in the shared ring")
}

impl End {
    pub(in crate::transport) fn new(
        socket: Arc<socket2::Socket>,
        ring: Ring,
        local: Arc<Local>,
    ) -> io::Result<Self> {
        let (bell, (lender, rung, hung_up)) =
            (watch(socket, Interest::READABLE)?, Default::default());
        Ok(Self { ring, local, lender, bell, rung, hung_up })
    }

    /// Runs until the socket closes, at either end.
    pub(in crate::transport) async fn listen(&self, driver: &Driver) {
        let mut bytes = [0; 64];
        while let Ok(mut ready) = self.bell.readable().await {
            match (&**self.bell.get_ref()).read(&mut bytes) {
                Ok(0) => break,
                // An honest peer rings twice at most before we look.
                Ok(len) if len == bytes.len() => driver.breathe().await,
                Ok(_) if ready.ready().is_read_closed() => {}
                Ok(_) => ready.clear_ready(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => ready.clear_ready(),
                Err(_) => break,
            }
            self.rung.notify_waiters();
        }
        self.hung_up.set(true);
        self.rung.notify_waiters();
    }

    pub(in crate::transport) async fn ready(&self, direction: Direction) -> io::Result<()> {
        // Asking would make the peer ring for nothing.
        if direction == Direction::In && self.has_news() {
            return Ok(());
        }
        loop {
            let rung = self.rung.notified();
            let bytes = if direction == Direction::In {
                self.ring.ask_for_bytes();
                self.ring.readable()
            } else {
                self.ring.ask_for_room();
                self.ring.writable()
            };
            if bytes.ok_or_else(impossible)? > 0 {
                return Ok(());
            } else if self.hung_up.get() {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "closed by the peer"));
            }
            rung.await;
        }
    }

    pub(in crate::transport) fn has_news(&self) -> bool {
        self.ring.readable() != Some(0)
    }

    pub(in crate::transport) fn send(
        &self,
        buffer: &mut Buffer,
        scatter: &mut Scatter,
    ) -> io::Result<Moved> {
        let room = self.ring.writable().ok_or_else(impossible)?;
        let bytes = self.rang(self.ring.write(room.min(STRIDE), |window| {
            let len = window.put(buffer.filled());
            buffer.consume(len);
            window.put_scatter(scatter);
        }));
        Ok(Moved { bytes, drained: room == 0 })
    }

    pub(in crate::transport) fn receive(
        &self,
        scatter: &mut Scatter,
        buffer: &mut Buffer,
        room: usize,
    ) -> io::Result<Moved> {
        let there = self.ring.readable().ok_or_else(impossible)?;
        let bytes = self.rang(self.ring.read(there.min(STRIDE), |window| {
            window.take_scatter(scatter);
            window.take(&mut buffer.bytes, room);
        }));
        Ok(Moved { bytes, drained: self.ring.readable() == Some(0) })
    }

    fn rang(&self, (bytes, must_wake): (usize, bool)) -> usize {
        if must_wake {
            // A full socket will wake it anyway, and a closed one shows in `listen`.
            let _ = self.bell.get_ref().send_with_flags(&[0], libc::MSG_NOSIGNAL);
        }
        bytes
    }
}
