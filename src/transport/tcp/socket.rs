//! Receive scattered and send gathered, on io_uring or on epoll. All that knows of tokio-uring's
//! operations is here.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::mem::{ManuallyDrop, take};
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::Arc;

use io_uring::types::Fd;
use io_uring::{cqueue, opcode, squeue};
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio_uring::{OneshotOutputTransform, UnsubmittedOneshot};

use super::splice::{self, Pipe};
use crate::config::IoDriver;
use crate::memory::Scatter;
use crate::transport::lane::{Buffer, Direction, Driver, Moved};

/// The kernel takes 1,024 iovecs, and the buffer needs one.
const MAX_SPANS: usize = 1023;

/// Calls that cannot block are made directly, and only waiting goes through the ring. A trip through
/// tokio-uring costs two system calls and a turn of the runtime.
pub(in crate::transport) struct Socket {
    socket: Arc<socket2::Socket>,
    waits: Waits,
    sent: Cell<u64>,
}

enum Waits {
    Uring(Rc<Driver>),
    Epoll(AsyncFd<Arc<socket2::Socket>>),
}

impl Socket {
    pub(in crate::transport) fn new(
        socket: Arc<socket2::Socket>,
        driver: &Rc<Driver>,
    ) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let waits = match driver.kind() {
            IoDriver::Uring => Waits::Uring(Rc::clone(driver)),
            IoDriver::Epoll => {
                Waits::Epoll(watch(Arc::clone(&socket), Interest::READABLE | Interest::WRITABLE)?)
            }
        };
        Ok(Self { socket, waits, sent: Cell::new(0) })
    }

    /// Waits until a call in this direction is worth making. Await it to the end, and make the call
    /// before waiting again.
    pub(in crate::transport) async fn ready(&self, direction: Direction) -> io::Result<()> {
        match &self.waits {
            Waits::Uring(driver) => {
                let events = if direction == Direction::In { libc::POLLIN } else { libc::POLLOUT };
                let entry =
                    opcode::PollAdd::new(Fd(self.socket.as_raw_fd()), events as u32).build();
                submit(driver, entry, ()).await.0.map(drop)
            }
            // An edge that is cleared before the call cannot be missed by it.
            Waits::Epoll(socket) => {
                socket.ready(interest(direction)).await.map(|mut edge| edge.clear_ready())
            }
        }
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
        self.sent.set(self.sent.get() + moved.bytes as u64);
        Ok(moved)
    }

    /// Sends what the pipe holds, as far as it can without waiting. `more` says that more will follow at once.
    pub(in crate::transport) fn splice(&self, pipe: &mut Pipe, more: bool) -> io::Result<Moved> {
        let bytes = moved(pipe.empty_into(&self.socket, more), 0)?.bytes;
        self.sent.set(self.sent.get() + bytes as u64);
        Ok(Moved { bytes, drained: bytes == 0 })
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

    /// Waits for the peer, and then receives up to `room` bytes, or none. Await it to the end.
    pub(in crate::transport) async fn wait_and_receive(
        &self,
        buffer: &mut Buffer,
        room: usize,
    ) -> io::Result<Moved> {
        if let Waits::Uring(driver) = &self.waits {
            let to = buffer.bytes.spare_capacity_mut()[..room].as_mut_ptr().cast();
            let entry = opcode::Recv::new(Fd(self.socket.as_raw_fd()), to, room as u32).build();
            // The operation owns the buffer until it completes. A dying tokio-uring runtime frees an
            // operation's data before it cancels the operation, so on that path the buffer must leak.
            let (result, kept) = submit(driver, entry, ManuallyDrop::new(take(buffer))).await;
            *buffer = ManuallyDrop::into_inner(kept);
            let moved = moved(result, room)?;
            // SAFETY: the kernel wrote that much of the spare capacity.
            unsafe { buffer.bytes.set_len(buffer.bytes.len() + moved.bytes) };
            // Older kernels will not wait in a receive on a non-blocking socket.
            if moved.bytes > 0 {
                return Ok(moved);
            }
        }
        self.ready(Direction::In).await?;
        self.receive(&mut Scatter::default(), buffer, room)
    }

    /// # Safety
    ///
    /// `iovecs` must be valid for reads to send, and for writes to receive.
    unsafe fn call(&self, direction: Direction, iovecs: &[libc::iovec]) -> io::Result<Moved> {
        // SAFETY: all zeros is a valid `msghdr`, and the caller vouches for what it then points to.
        let result = unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            (header.msg_iov, header.msg_iovlen) = (iovecs.as_ptr().cast_mut(), iovecs.len() as _);
            let fd = self.socket.as_raw_fd();
            match direction {
                Direction::In => libc::recvmsg(fd, &raw mut header, 0),
                Direction::Out => libc::sendmsg(fd, &raw const header, libc::MSG_NOSIGNAL),
            }
        };
        let result = usize::try_from(result).map_err(|_| io::Error::last_os_error());
        moved(result, iovecs.iter().map(|iovec| iovec.iov_len).sum())
    }

    /// The position in the stream that we have sent up to.
    pub(in crate::transport) fn sent(&self) -> u64 {
        self.sent.get()
    }

    /// The position up to which our kernel has let go of what we sent.
    pub(in crate::transport) fn acknowledged(&self) -> u64 {
        self.sent().saturating_sub(splice::unacknowledged(&self.socket).unwrap_or(0))
    }

    /// Empties the send queue at once, and tells the peer.
    pub(in crate::transport) fn reset(&self) {
        if let Err(error) = rustix::net::connect_unspec(&self.socket) {
            tracing::debug!(%error, "cannot reset a lane");
        }
    }

    /// Fails if the peer has reset the lane. A receive would first give all that is queued.
    pub(in crate::transport) fn check_not_reset(&self) -> io::Result<()> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        // Others may be soft, as from ICMP. A receive finds out about those that are not.
        let is_reset = |error: &io::Error| matches!(error.kind(), ConnectionReset | BrokenPipe);
        self.socket.take_error()?.filter(is_reset).map_or(Ok(()), Err)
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

/// Registers a socket with this thread's epoll.
pub(in crate::transport) fn watch(
    socket: Arc<socket2::Socket>,
    interest: Interest,
) -> io::Result<AsyncFd<Arc<socket2::Socket>>> {
    // SAFETY: the `Arc` keeps the descriptor open, and nothing replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}

fn interest(direction: Direction) -> Interest {
    if direction == Direction::In { Interest::READABLE } else { Interest::WRITABLE }
}

async fn submit<D: Unpin + 'static>(
    driver: &Driver,
    entry: squeue::Entry,
    data: D,
) -> (io::Result<usize>, D) {
    struct HandBack<D>(std::marker::PhantomData<D>);

    impl<D> OneshotOutputTransform for HandBack<D> {
        type Output = (i32, D);
        type StoredData = D;

        fn transform_oneshot_output(self, data: D, completion: cqueue::Entry) -> (i32, D) {
            (completion.result(), data)
        }
    }

    let operation = UnsubmittedOneshot::new(data, HandBack(std::marker::PhantomData), entry);
    let (result, data) = driver.through_ring(operation.submit()).await;
    (usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)), data)
}

/// Receives a byte through the ring, since a sandbox may allow rings and refuse their socket calls.
pub(in crate::transport) async fn try_ring(driver: &Rc<Driver>) -> io::Result<()> {
    let (near, mut far) = std::os::unix::net::UnixStream::pair()?;
    io::Write::write_all(&mut far, &[0])?;
    let mut buffer = Buffer::default();
    buffer.bytes.reserve(1);
    Socket::new(Arc::new(near.into()), driver)?.wait_and_receive(&mut buffer, 1).await.map(drop)
}
