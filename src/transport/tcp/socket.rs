//! Receive scattered and send gathered, on io_uring or on epoll. All that knows of tokio-uring's
//! operations is here.
#![allow(unsafe_code)]

use std::io;
use std::mem::{ManuallyDrop, take};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use io_uring::types::Fd;
use io_uring::{cqueue, opcode, squeue};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio_uring::{OneshotOutputTransform, UnsubmittedOneshot};

use crate::config::IoDriver;
use crate::memory::Scatter;
use crate::transport::lane::{Buffer, Direction, Moved};

/// The kernel takes 1,024 iovecs, and the buffer needs one.
const MAX_SPANS: usize = 1023;
/// A call for more than this is made directly, and never waits. A trip through tokio-uring costs two
/// system calls and a turn of the runtime, with caches that the last copy has just flushed.
const LONG_CALL: usize = 64 << 10;

pub(in crate::transport) enum Socket {
    Uring(Arc<socket2::Socket>),
    Epoll(AsyncFd<Arc<socket2::Socket>>),
}

/// A call's arguments, and everything that they point into.
struct Call {
    header: libc::msghdr,
    iovecs: Vec<libc::iovec>,
    buffer: Buffer,
    scatter: Scatter,
}

impl Socket {
    pub(in crate::transport) fn new(
        socket: Arc<socket2::Socket>,
        driver: IoDriver,
    ) -> io::Result<Self> {
        // Older kernels will not wait in the ring on a non-blocking socket.
        socket.set_nonblocking(driver == IoDriver::Epoll)?;
        Ok(match driver {
            IoDriver::Uring => Self::Uring(socket),
            IoDriver::Epoll => Self::Epoll(watch(socket, Interest::READABLE | Interest::WRITABLE)?),
        })
    }

    /// Waits until a call in this direction is worth making. Await it to the end.
    pub(in crate::transport) async fn ready(&self, direction: Direction) -> io::Result<()> {
        match self {
            Self::Uring(socket) => {
                let events = if direction == Direction::In { libc::POLLIN } else { libc::POLLOUT };
                let entry = opcode::PollAdd::new(Fd(socket.as_raw_fd()), events as u32).build();
                submit(entry, ()).await.0.map(drop)
            }
            Self::Epoll(socket) => socket.ready(interest(direction)).await.map(drop),
        }
    }

    /// Sends the buffer's bytes and then the scatter's, as far as it can without waiting.
    pub(in crate::transport) async fn send(
        &self,
        buffer: &mut Buffer,
        scatter: &mut Scatter,
    ) -> io::Result<Moved> {
        let (filled, spans) = (buffer.filled(), scatter.source());
        let own =
            libc::iovec { iov_base: filled.as_ptr().cast_mut().cast(), iov_len: filled.len() };
        let iovecs = [&[own], &spans[..spans.len().min(MAX_SPANS)]].concat();
        let moved = self.call(Direction::Out, iovecs, buffer, scatter).await?;
        let from_buffer = moved.bytes.min(own.iov_len);
        buffer.consume(from_buffer);
        scatter.advance(moved.bytes - from_buffer);
        Ok(moved)
    }

    /// Receives into the scatter, and then up to `room` bytes into the buffer. It may wait for the
    /// peer only if the scatter is empty. The end of the stream is an error.
    pub(in crate::transport) async fn receive(
        &self,
        scatter: &mut Scatter,
        buffer: &mut Buffer,
        room: usize,
    ) -> io::Result<Moved> {
        let own = libc::iovec {
            iov_base: buffer.bytes.spare_capacity_mut()[..room].as_mut_ptr().cast(),
            iov_len: room,
        };
        let iovecs = match scatter.destination() {
            spans if spans.len() > MAX_SPANS => spans[..MAX_SPANS].to_vec(),
            spans => [spans, &[own]].concat(),
        };
        let moved = self.call(Direction::In, iovecs, buffer, scatter).await?;
        let in_place = moved.bytes.min(scatter.remaining());
        scatter.advance(in_place);
        // SAFETY: the kernel fills iovecs in order, so it wrote the rest to the spare capacity.
        unsafe { buffer.bytes.set_len(buffer.bytes.len() + moved.bytes - in_place) };
        Ok(moved)
    }

    /// `iovecs` must point into `buffer` and the leased `scatter`, and ask for at least one byte.
    async fn call(
        &self,
        direction: Direction,
        iovecs: Vec<libc::iovec>,
        buffer: &mut Buffer,
        scatter: &mut Scatter,
    ) -> io::Result<Moved> {
        let asked: usize = iovecs.iter().map(|iovec| iovec.iov_len).sum();
        // SAFETY: all zeros is a valid `msghdr`.
        let header = unsafe { std::mem::zeroed() };
        let mut call =
            Box::new(Call { header, iovecs, buffer: take(buffer), scatter: take(scatter) });
        call.header.msg_iov = call.iovecs.as_mut_ptr();
        call.header.msg_iovlen = call.iovecs.len() as _;
        let (result, call) = match self {
            Self::Uring(socket) if asked > LONG_CALL => {
                (directly(socket.as_raw_fd(), direction, &mut call), call)
            }
            Self::Uring(socket) => through_ring(socket.as_raw_fd(), direction, call).await,
            Self::Epoll(socket) => (
                socket.try_io(interest(direction), |socket| {
                    directly(socket.as_raw_fd(), direction, &mut call)
                }),
                call,
            ),
        };
        (*buffer, *scatter) = (call.buffer, call.scatter);
        match result {
            Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "closed by the peer")),
            Ok(bytes) => Ok(Moved { bytes, drained: bytes < asked }),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                Ok(Moved { bytes: 0, drained: true })
            }
            Err(error) => Err(error),
        }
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

const SEND_FLAGS: libc::c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

fn directly(fd: RawFd, direction: Direction, call: &mut Call) -> io::Result<usize> {
    // SAFETY: the header points only into what `call` owns or has leased.
    let result = unsafe {
        match direction {
            Direction::In => libc::recvmsg(fd, &raw mut call.header, libc::MSG_DONTWAIT),
            Direction::Out => libc::sendmsg(fd, &raw const call.header, SEND_FLAGS),
        }
    };
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// The operation owns `call` until it completes, so the kernel's pointers stay valid.
async fn through_ring(
    fd: RawFd,
    direction: Direction,
    mut call: Box<Call>,
) -> (io::Result<usize>, Box<Call>) {
    let header = &raw mut call.header;
    match direction {
        Direction::Out => {
            submit(opcode::SendMsg::new(Fd(fd), header).flags(SEND_FLAGS as u32).build(), call)
                .await
        }
        Direction::In if call.scatter.remaining() > 0 => {
            submit(
                opcode::RecvMsg::new(Fd(fd), header).flags(libc::MSG_DONTWAIT as u32).build(),
                call,
            )
            .await
        }
        // Only this one stays in the kernel. A dying tokio-uring runtime frees an operation's data
        // before it cancels the operation, so on that path the data must leak.
        Direction::In => {
            let (result, call) =
                submit(opcode::RecvMsg::new(Fd(fd), header).build(), ManuallyDrop::new(call)).await;
            (result, ManuallyDrop::into_inner(call))
        }
    }
}

async fn submit<D: Unpin + 'static>(entry: squeue::Entry, data: D) -> (io::Result<usize>, D) {
    struct HandBack<D>(std::marker::PhantomData<D>);

    impl<D> OneshotOutputTransform for HandBack<D> {
        type Output = (i32, D);
        type StoredData = D;

        fn transform_oneshot_output(self, data: D, completion: cqueue::Entry) -> (i32, D) {
            (completion.result(), data)
        }
    }

    let (result, data) =
        UnsubmittedOneshot::new(data, HandBack(std::marker::PhantomData), entry).submit().await;
    (usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)), data)
}

/// Sends a byte through the ring, since a sandbox may allow rings and refuse their socket calls.
pub(in crate::transport) async fn try_ring() -> io::Result<()> {
    let (near, _far) = std::os::unix::net::UnixStream::pair()?;
    let mut buffer = Buffer::default();
    buffer.bytes.push(0);
    let near = Socket::new(Arc::new(near.into()), IoDriver::Uring)?;
    near.send(&mut buffer, &mut Scatter::default()).await.map(drop)
}
