//! What carries a lane's frames: a TCP socket, or a ring on this host.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::{Buffer, Driver};
use crate::memory::Scatter;
use crate::transport::local::{Duplex, End, Local, Ring};
use crate::transport::tcp::{Socket, Waits};

/// Below this mean block length, copying through the buffer beats one iovec for each block. It
/// was about a tenth faster at 2 and 4 KiB, and no faster at 8.
const BUFFERED_BLOCK: usize = 8 << 10;
/// Up to this length, a payload is copied so that it can share a call with other frames.
pub(super) const BUFFERED_PAYLOAD: usize = 16 << 10;

/// A lane that has joined its link, and belongs to no runtime yet.
pub(crate) struct Stream {
    pub(crate) socket: socket2::Socket,
    pub(crate) ring: Option<(Ring, Arc<Local>)>,
}

impl Stream {
    pub(crate) fn is_within_process(&self) -> bool {
        self.ring.as_ref().is_some_and(|(ring, _)| ring.is_within_process())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::transport) enum Direction {
    In,
    Out,
}

/// What one call moved.
pub(in crate::transport) struct Moved {
    pub(in crate::transport) bytes: usize,
    /// The channel could not fill the call, so the next one should wait first.
    pub(in crate::transport) drained: bool,
}

pub(super) enum Channel {
    Tcp(Waits),
    Local(Box<End>),
}

/// What a caller's thread may do with a channel whose lane rests.
pub(super) enum Port {
    Tcp(Arc<Socket>),
    Local(Arc<Duplex>),
}

impl Port {
    /// Sends the buffer's bytes, as far as it can without waiting.
    pub(super) fn send(&self, buffer: &mut Buffer, nothing: &mut Scatter) -> io::Result<Moved> {
        match self {
            Self::Tcp(socket) => socket.send(buffer, nothing),
            Self::Local(duplex) => duplex.send(buffer, nothing),
        }
    }

    /// Gives up to `most` bytes in `out`, and leaves them in the channel.
    pub(super) fn peek(&self, out: &mut Vec<u8>, most: usize) -> io::Result<()> {
        match self {
            Self::Tcp(socket) => socket.peek(out, most),
            Self::Local(duplex) => duplex.peek(out, most),
        }
    }

    /// Takes out the bytes that `peek` gave. An error ends the lane.
    pub(super) fn skip(&self, seen: &mut [u8]) -> io::Result<()> {
        match self {
            Self::Tcp(socket) => return socket.skip(seen),
            Self::Local(duplex) => duplex.skip(seen.len()),
        }
        Ok(())
    }

    /// While it is hushed, a short answer does not wake the lane. Afterwards whatever is left does.
    pub(super) fn hush(&self, hushed: bool) {
        match self {
            Self::Tcp(socket) => socket.hush(hushed),
            Self::Local(duplex) => duplex.hush(hushed),
        }
    }
}

impl Channel {
    pub(super) fn new(
        socket: Arc<socket2::Socket>,
        ring: Option<(Ring, Arc<Local>)>,
        driver: &Rc<Driver>,
    ) -> io::Result<Self> {
        if let Some((ring, local)) = ring {
            return Ok(Self::Local(Box::new(End::new(socket, ring, local)?)));
        }
        // Without lingering, closing discards what is unsent, which is stale by then.
        socket.set_linger(Some(Duration::ZERO))?;
        Waits::new(socket, driver).map(Self::Tcp)
    }

    pub(super) fn port(&self) -> Port {
        match self {
            Self::Tcp(waits) => Port::Tcp(Arc::clone(&waits.socket)),
            Self::Local(end) => Port::Local(Arc::clone(&end.duplex)),
        }
    }

    pub(super) fn local(&self) -> Option<&End> {
        let Self::Local(end) = self else { return None };
        Some(end)
    }

    /// Whether this payload should go through the lane's buffer.
    pub(super) fn buffers(&self, scatter: &Scatter) -> bool {
        scatter.remaining() <= BUFFERED_PAYLOAD
            || (self.local().is_none() && scatter.mean_span() < BUFFERED_BLOCK)
    }

    /// Waits until a call in this direction is worth making. Await it to the end.
    pub(super) async fn ready(&self, direction: Direction) -> io::Result<()> {
        match self {
            Self::Tcp(waits) => waits.ready(direction).await,
            Self::Local(end) => end.ready(direction).await,
        }
    }

    /// Sends the buffer's bytes and then the scatter's, as far as it can without waiting.
    pub(super) fn send(&self, buffer: &mut Buffer, scatter: &mut Scatter) -> io::Result<Moved> {
        match self {
            Self::Tcp(waits) => waits.socket.send(buffer, scatter),
            Self::Local(end) => end.duplex.send(buffer, scatter),
        }
    }

    /// Receives into the scatter, and then up to `room` bytes into the buffer, without waiting.
    pub(super) fn receive(
        &self,
        scatter: &mut Scatter,
        buffer: &mut Buffer,
        room: usize,
    ) -> io::Result<Moved> {
        match self {
            Self::Tcp(waits) => waits.socket.receive(scatter, buffer, room),
            Self::Local(end) => end.duplex.receive(scatter, buffer, room),
        }
    }

    /// Waits for the peer, and then receives up to `room` bytes, or none. Await it to the end.
    pub(super) async fn wait_and_receive(
        &self,
        buffer: &mut Buffer,
        room: usize,
    ) -> io::Result<Moved> {
        match self {
            Self::Tcp(waits) => waits.wait_and_receive(buffer, room).await,
            Self::Local(end) => {
                end.ready(Direction::In).await?;
                end.duplex.receive(&mut Scatter::default(), buffer, room)
            }
        }
    }

    /// Whether a receive would give something. Asking does not make the peer wake us.
    pub(super) fn has_news(&self) -> bool {
        match self {
            Self::Tcp(waits) => waits.socket.has_news(),
            Self::Local(end) => end.duplex.has_news(),
        }
    }
}
