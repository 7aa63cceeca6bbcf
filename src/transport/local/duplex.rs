//! A ring that sends and receives as a socket does. No call here waits.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::Notify;

use super::Ring;
use super::ring::CAPACITY;
use crate::memory::Scatter;
use crate::transport::lane::{Buffer, Direction, Moved};

/// The most that one call moves, so that the peer starts on a part while we copy the next. A quarter
/// of the ring was about a tenth slower, since two ends that share a core then take turns more often.
const STRIDE: usize = CAPACITY / 2;

/// In each direction, one thread at a time moves bytes.
pub(in crate::transport) struct Duplex {
    ring: Arc<Ring>,
    bell: Arc<socket2::Socket>,
    pub(super) rung: Notify,
    is_hushed: AtomicBool,
}

fn impossible() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "an impossible position in the shared ring")
}

impl Duplex {
    pub(super) fn new(ring: Arc<Ring>, bell: Arc<socket2::Socket>) -> Self {
        Self { ring, bell, rung: Notify::new(), is_hushed: false.into() }
    }

    /// If it is false, `rung` will tell when to ask again. An impossible position is left for the call to find.
    pub(super) fn is_ready_or_asks(&self, direction: Direction) -> bool {
        if direction == Direction::Out {
            self.ring.ask_for_room();
            return self.ring.writable() != Some(0);
        }
        // Asking would make the peer ring for nothing.
        if !self.is_hushed.load(Ordering::SeqCst) && !self.has_news() {
            self.ring.ask_for_bytes();
        }
        self.has_news()
    }

    pub(in crate::transport) fn has_news(&self) -> bool {
        !self.is_hushed.load(Ordering::SeqCst) && self.ring.readable() != Some(0)
    }

    /// While it is hushed, the peer's bytes wake nobody. Afterwards those that are left do.
    pub(in crate::transport) fn hush(&self, hushed: bool) {
        self.is_hushed.store(hushed, Ordering::SeqCst);
        if hushed {
            return self.ring.stop_asking_for_bytes();
        }
        self.ring.ask_for_bytes();
        if self.has_news() {
            self.rung.notify_waiters();
        }
    }

    /// Gives up to `most` bytes in `out`, and leaves them in the ring.
    pub(in crate::transport) fn peek(&self, out: &mut Vec<u8>, most: usize) -> io::Result<()> {
        out.clear();
        out.reserve(most);
        self.ring.peek(self.ring.readable().ok_or_else(impossible)?).take(out, most);
        Ok(())
    }

    /// Takes out bytes that `peek` gave.
    pub(in crate::transport) fn skip(&self, len: usize) {
        self.rang(self.ring.read(len, |window| window.pass()));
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
            let _ = self.bell.send_with_flags(&[0], libc::MSG_NOSIGNAL);
        }
        bytes
    }
}
