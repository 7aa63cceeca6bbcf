//! A lane's socket: receive scattered and send gathered. No call here waits.
#![allow(unsafe_code)]

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec};

use super::options::{has_low_water, set_low_water};
use crate::memory::Scatter;
use crate::transport::lane::{Buffer, Direction, Moved};

/// The kernel takes 1,024 iovecs, and the buffer needs one.
const MAX_SPANS: usize = 1023;
/// More than any answer that a caller takes itself, and too little to make the kernel grow its buffer.
const HUSHED_BYTES: libc::c_int = 20 << 10;

pub(in crate::transport) struct Socket {
    socket: Arc<socket2::Socket>,
    can_hush: bool,
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl Socket {
    pub(super) fn new(socket: Arc<socket2::Socket>) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, can_hush: has_low_water() })
    }

    /// Unlike a receive, this takes no lock that arriving packets need.
    pub(in crate::transport) fn has_news(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::IN)];
        rustix::event::poll(&mut watched, Some(&Timespec::default())) != Ok(0)
    }

    /// Sends the buffer's bytes and then the scatter's, as far as it can without waiting.
    pub(in crate::transport) fn send(
        &self,
        buffer: &mut Buffer,
        scatter: &mut Scatter,
    ) -> io::Result<Moved> {
        let (filled, spans) = (buffer.filled(), scatter.source());
        let own =
            libc::iovec { iov_base: filled.as_ptr().cast_mut().cast(), iov_len: filled.len() };
        let moved = match spans {
            // SAFETY: the buffer is borrowed.
            [] => unsafe { self.call(Direction::Out, &[own]) },
            // SAFETY: and the spans are leased.
            _ => unsafe {
                self.call(Direction::Out, &[&[own], &spans[..spans.len().min(MAX_SPANS)]].concat())
            },
        }?;
        let from_buffer = moved.bytes.min(own.iov_len);
        buffer.consume(from_buffer);
        scatter.advance(moved.bytes - from_buffer);
        Ok(moved)
    }

    /// Receives into the scatter, and then up to `room` bytes into the buffer, without waiting. The end
    /// of the stream is an error.
    pub(in crate::transport) fn receive(
        &self,
        scatter: &mut Scatter,
        buffer: &mut Buffer,
        room: usize,
    ) -> io::Result<Moved> {
        let own = libc::iovec {
            iov_base: buffer.bytes.spare_capacity_mut()[..room].as_mut_ptr().cast(),
            iov_len: room,
        };
        // SAFETY: the spans are leased and writable, and the rest is the buffer's spare capacity.
        let moved = unsafe {
            match scatter.destination() {
                [] => self.call(Direction::In, &[own]),
                spans if spans.len() > MAX_SPANS => self.call(Direction::In, &spans[..MAX_SPANS]),
                spans => self.call(Direction::In, &[spans, &[own]].concat()),
            }
        }?;
        let in_place = moved.bytes.min(scatter.remaining());
        scatter.advance(in_place);
        // SAFETY: the kernel fills iovecs in order, so it wrote the rest to the spare capacity.
        unsafe { buffer.bytes.set_len(buffer.bytes.len() + moved.bytes - in_place) };
        Ok(moved)
    }

    /// Gives up to `most` bytes in `out`, and leaves them in the socket.
    pub(in crate::transport) fn peek(&self, out: &mut Vec<u8>, most: usize) -> io::Result<()> {
        out.clear();
        out.reserve(most);
        let len = moved(self.socket.peek(&mut out.spare_capacity_mut()[..most]), most)?.bytes;
        // SAFETY: the kernel wrote that much of the spare capacity.
        unsafe { out.set_len(len) };
        Ok(())
    }

    /// Takes out the bytes that `peek` gave in `seen`.
    pub(in crate::transport) fn skip(&self, seen: &mut [u8]) -> io::Result<()> {
        match io::Read::read(&mut &*self.socket, seen) {
            Ok(len) if len == seen.len() => Ok(()),
            // The stream may now stand within a frame, so nobody may read on.
            _ => self.socket.shutdown(Shutdown::Both).and(Err(io::ErrorKind::UnexpectedEof.into())),
        }
    }

    /// While it is hushed, a short answer wakes nobody. Afterwards the kernel tells of what is left.
    pub(in crate::transport) fn hush(&self, hushed: bool) {
        // Without the option, the lane only wakes for nothing.
        if self.can_hush {
            let _ = set_low_water(&self.socket, if hushed { HUSHED_BYTES } else { 1 });
        }
    }

    /// # Safety
    ///
    /// `iovecs` must be valid for reads to send, and for writes to receive.
    unsafe fn call(&self, direction: Direction, iovecs: &[libc::iovec]) -> io::Result<Moved> {
        // SAFETY: all zeros is a valid `msghdr`, and the caller vouches for what it then points to.
        let result = unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            (header.msg_iov, header.msg_iovlen) = (iovecs.as_ptr().cast_mut(), iovecs.len() as _);
            let fd = self.as_raw_fd();
            match direction {
                Direction::In => libc::recvmsg(fd, &raw mut header, 0),
                Direction::Out => libc::sendmsg(fd, &raw const header, libc::MSG_NOSIGNAL),
            }
        };
        let result = usize::try_from(result).map_err(|_| io::Error::last_os_error());
        moved(result, iovecs.iter().map(|iovec| iovec.iov_len).sum())
    }
}

pub(super) fn moved(result: io::Result<usize>, asked: usize) -> io::Result<Moved> {
    match result {
        Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "closed by the peer")),
        Ok(bytes) => Ok(Moved { bytes, drained: bytes < asked }),
        Err(error)
            if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
        {
            Ok(Moved { bytes: 0, drained: true })
        }
        Err(error) => Err(error),
    }
}
