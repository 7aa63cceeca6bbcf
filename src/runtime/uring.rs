//! One I/O thread's io_uring, which only that thread uses. No other module knows of tokio-uring.
//!
//! Only waits go through the ring. A trip through tokio-uring costs two system calls and a turn of the
//! runtime, so calls that cannot block are made directly.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, take};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use io_uring::types::Fd;
use io_uring::{cqueue, opcode, squeue};
use tokio_uring::{OneshotOutputTransform, UnsubmittedOneshot};

const RING_ENTRIES: u32 = 256;
/// Every socket may have an operation pending in each direction.
const COMPLETION_ENTRIES: u32 = 4096;

/// Counts operations. tokio-uring submits them only when its thread parks, so a task that spins needs to
/// know whether any is waiting for that.
#[derive(Default)]
pub(crate) struct Uring {
    queued: Cell<u64>,
    submitted: Cell<u64>,
}

/// Gives an operation's data back with its result.
struct HandBack<D>(PhantomData<D>);

impl<D> OneshotOutputTransform for HandBack<D> {
    type Output = (i32, D);
    type StoredData = D;

    fn transform_oneshot_output(self, data: D, completion: cqueue::Entry) -> (i32, D) {
        (completion.result(), data)
    }
}

impl Uring {
    /// Runs `main` on this thread, if a ring works here.
    pub(super) fn block_on<F: Future>(&self, main: F) -> io::Result<F::Output> {
        // tokio-uring panics if it cannot register a ring, so see first that one can be made at all.
        let mut ring = tokio_uring::uring_builder();
        ring.setup_cqsize(COMPLETION_ENTRIES);
        let trial = ring.build(RING_ENTRIES)?;
        // Without these features, each pending receive takes a kernel thread, and completions can be
        // lost.
        if !(trial.params().is_feature_fast_poll() && trial.params().is_feature_nodrop()) {
            return Err(io::Error::other("the kernel is older than 5.7"));
        }
        // A sandbox may refuse only `io_uring_enter`, and tokio-uring would then wait for ever.
        trial.submit()?;
        drop(trial);
        let runtime = tokio_uring::Runtime::new(
            tokio_uring::builder().entries(RING_ENTRIES).uring_builder(&ring),
        )?;
        runtime.block_on(async {
            self.try_socket().await?;
            Ok(main.await)
        })
    }

    /// Tries one receive, since a sandbox may allow rings but refuse their socket operations.
    async fn try_socket(&self) -> io::Result<usize> {
        let (near, mut far) = UnixStream::pair()?;
        io::Write::write_all(&mut far, &[0])?;
        self.recv(near.as_fd(), &mut Vec::with_capacity(1), 1).await
    }

    /// Waits for one of the `poll(2)` flags in `events`. Not cancel-safe.
    pub(crate) async fn poll(&self, socket: BorrowedFd<'_>, events: i16) -> io::Result<()> {
        let entry = opcode::PollAdd::new(Fd(socket.as_raw_fd()), events as u32).build();
        self.run(entry, ()).await.0.map(drop)
    }

    /// Appends up to `room` bytes to `bytes`, which must have the capacity. Not cancel-safe.
    pub(crate) async fn recv(
        &self,
        socket: BorrowedFd<'_>,
        bytes: &mut Vec<u8>,
        room: usize,
    ) -> io::Result<usize> {
        let to = bytes.spare_capacity_mut()[..room].as_mut_ptr().cast();
        let entry = opcode::Recv::new(Fd(socket.as_raw_fd()), to, room as u32).build();
        // The operation owns the bytes until it completes. A dying tokio-uring runtime frees an
        // operation's data before it cancels the operation, so on that path they must leak.
        let (result, kept) = self.run(entry, ManuallyDrop::new(take(bytes))).await;
        *bytes = ManuallyDrop::into_inner(kept);
        // SAFETY: the kernel wrote that much of the spare capacity.
        result.inspect(|len| unsafe { bytes.set_len(bytes.len() + len) })
    }

    pub(super) fn has_unsubmitted(&self) -> bool {
        self.submitted.get() < self.queued.get()
    }

    /// Parks the thread for an instant, which submits all that is queued.
    pub(super) async fn submit(&self) {
        let _ = self.run(opcode::Nop::new().build(), ()).await;
    }

    async fn run<D: Unpin + 'static>(
        &self,
        entry: squeue::Entry,
        data: D,
    ) -> (io::Result<usize>, D) {
        let number = self.queued.get() + 1;
        self.queued.set(number);
        let (result, data) =
            UnsubmittedOneshot::new(data, HandBack(PhantomData), entry).submit().await;
        self.submitted.set(self.submitted.get().max(number));
        (usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)), data)
    }
}
