//! How a lane waits for its socket, on io_uring or on epoll. All that knows of tokio-uring's operations
//! is here.
#![allow(unsafe_code)]

use std::io;
use std::mem::{ManuallyDrop, take};
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::Arc;

use io_uring::types::Fd;
use io_uring::{cqueue, opcode, squeue};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio_uring::{OneshotOutputTransform, UnsubmittedOneshot};

use super::socket::{Socket, moved};
use crate::config::IoDriver;
use crate::memory::Scatter;
use crate::transport::lane::{Buffer, Direction, Driver, Moved};

/// Calls that cannot block are made directly, and only waiting goes through the ring. A trip through
/// tokio-uring costs two system calls and a turn of the runtime.
pub(in crate::transport) struct Waits {
    pub(in crate::transport) socket: Arc<Socket>,
    by: By,
}

enum By {
    Uring(Rc<Driver>),
    Epoll(AsyncFd<Arc<socket2::Socket>>),
}

impl Waits {
    pub(in crate::transport) fn new(
        socket: Arc<socket2::Socket>,
        driver: &Rc<Driver>,
    ) -> io::Result<Self> {
        let by = match driver.kind() {
            IoDriver::Uring => By::Uring(Rc::clone(driver)),
            IoDriver::Epoll => {
                By::Epoll(watch(Arc::clone(&socket), Interest::READABLE | Interest::WRITABLE)?)
            }
        };
        Ok(Self { socket: Arc::new(Socket::new(socket)?), by })
    }

    /// Waits until a call in this direction is worth making. Await it to the end, and make the call
    /// before waiting again.
    pub(in crate::transport) async fn ready(&self, direction: Direction) -> io::Result<()> {
        match &self.by {
            By::Uring(driver) => {
                let events = if direction == Direction::In { libc::POLLIN } else { libc::POLLOUT };
                let entry =
                    opcode::PollAdd::new(Fd(self.socket.as_raw_fd()), events as u32).build();
                submit(driver, entry, ()).await.0.map(drop)
            }
            // An edge that is cleared before the call cannot be missed by it.
            By::Epoll(socket) => {
                socket.ready(interest(direction)).await.map(|mut edge| edge.clear_ready())
            }
        }
    }

    /// Waits for the peer, and then receives up to `room` bytes, or none. Await it to the end.
    pub(in crate::transport) async fn wait_and_receive(
        &self,
        buffer: &mut Buffer,
        room: usize,
    ) -> io::Result<Moved> {
        if let By::Uring(driver) = &self.by {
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
        self.socket.receive(&mut Scatter::default(), buffer, room)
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
    Waits::new(Arc::new(near.into()), driver)?.wait_and_receive(&mut buffer, 1).await.map(drop)
}
