//! A TCP socket as a lane's byte stream, in clear. It sends gathered and receives scattered, and waits on io_uring
//! or on epoll.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::sockopt;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::Result;
use crate::memory::Scatter;
use crate::net::handshake::cut_short;
use crate::net::socket;
use crate::runtime::Driver;
use crate::transport::stream::buffer::Buffer;
use crate::transport::stream::byte_stream::{AttachedStream, ByteStream, Direction, Moved};

/// The kernel takes 1,024 iovecs, and the buffer needs one.
const MAX_SPANS: usize = 1023;
/// While wake-ups are off, the socket counts as readable only from this many bytes. It is more than any
/// answer that a caller polls for, and too little to make the kernel grow its buffer.
const MUTED_BYTES: libc::c_int = 20 << 10;

pub(super) struct TcpByteStream(Arc<OwnedFd>);

impl ByteStream for TcpByteStream {
    fn try_send(&self, buffer: &mut Buffer, scatter: &mut Scatter) -> io::Result<Moved> {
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

    fn try_recv(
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

    /// Unlike a receive, this takes no lock that arriving packets need.
    fn is_readable(&self) -> bool {
        let mut watched = [PollFd::new(&self.0, PollFlags::IN)];
        rustix::event::poll(&mut watched, Some(&Timespec::default())) != Ok(0)
    }

    fn set_wakeups(&self, on: bool) {
        // Without the option, the lane only wakes for nothing.
        let _ = socket::set_option(
            &self.0,
            (libc::SOL_SOCKET, libc::SO_RCVLOWAT),
            if on { 1 } else { MUTED_BYTES },
        );
    }

    /// Copying through the buffer was about a tenth faster at 2 and 4 KiB, and no faster at 8.
    fn least_direct_block(&self) -> usize {
        8 << 10
    }

    fn shutdown(&self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }

    fn attach(self: Arc<Self>, driver: &Rc<Driver>) -> io::Result<Box<dyn AttachedStream>> {
        let watch = || socket::watch(Arc::clone(&self.0), Interest::READABLE | Interest::WRITABLE);
        let epoll = driver.uring.is_none().then(watch).transpose()?;
        Ok(Box::new(AttachedSocket { stream: self, driver: Rc::clone(driver), epoll }))
    }
}

impl TcpByteStream {
    /// The socket must be non-blocking.
    pub(super) fn open(socket: Arc<OwnedFd>) -> Result<Arc<Self>> {
        // Without lingering, closing discards what is unsent, which is stale by then.
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))
            .map_err(|error| cut_short(error.into()))?;
        Ok(Arc::new(Self(socket)))
    }

    /// # Safety
    ///
    /// `iovecs` must be valid for reads to send, and for writes to receive.
    unsafe fn call(&self, direction: Direction, iovecs: &[libc::iovec]) -> io::Result<Moved> {
        // SAFETY: all zeros is a valid `msghdr`, and the caller vouches for what it then points to.
        let result = unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            (header.msg_iov, header.msg_iovlen) = (iovecs.as_ptr().cast_mut(), iovecs.len() as _);
            let fd = self.0.as_raw_fd();
            match direction {
                Direction::In => libc::recvmsg(fd, &raw mut header, 0),
                Direction::Out => libc::sendmsg(fd, &raw const header, libc::MSG_NOSIGNAL),
            }
        };
        let result = usize::try_from(result).map_err(|_| io::Error::last_os_error());
        moved(result, iovecs.iter().map(|iovec| iovec.iov_len).sum())
    }
}

struct AttachedSocket {
    stream: Arc<TcpByteStream>,
    driver: Rc<Driver>,
    /// `None` where the driver has io_uring.
    epoll: Option<AsyncFd<Arc<OwnedFd>>>,
}

#[async_trait(?Send)]
impl AttachedStream for AttachedSocket {
    async fn ready(&self, direction: Direction) -> io::Result<()> {
        let (events, interest) = match direction {
            Direction::In => (libc::POLLIN, Interest::READABLE),
            Direction::Out => (libc::POLLOUT, Interest::WRITABLE),
        };
        match (&self.epoll, &self.driver.uring) {
            // The edge is cleared before the caller's next call, so that call cannot miss it.
            (Some(epoll), _) => epoll.ready(interest).await.map(|mut edge| edge.clear_ready()),
            (None, Some(uring)) => uring.poll(self.stream.0.as_fd(), events).await,
            (None, None) => unreachable!("`attach` has made one of them"),
        }
    }

    async fn recv(&self, buffer: &mut Buffer, room: usize) -> io::Result<Moved> {
        if let Some(uring) = &self.driver.uring {
            let moved =
                moved(uring.recv(self.stream.0.as_fd(), &mut buffer.bytes, room).await, room)?;
            // Older kernels will not wait in a receive on a non-blocking socket.
            if moved.bytes > 0 {
                return Ok(moved);
            }
        }
        self.ready(Direction::In).await?;
        self.stream.try_recv(&mut Scatter::default(), buffer, room)
    }
}

fn moved(result: io::Result<usize>, asked: usize) -> io::Result<Moved> {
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
