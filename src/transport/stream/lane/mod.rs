//! A lane: frames in both directions on one byte stream, with a reader and a writer in one task.
//!
//! The reader never waits for the writer, or two peers that write at once would deadlock. It leaves the
//! answers that we owe in `Owed`.
//!
//! | Who | Touches |
//! |---|---|
//! | The connection actor | only the `LaneHandle` |
//! | The reader and the writer | the `Lane`, and each its own `Half` |
//! | A caller's thread | a `Half` that it has borrowed while its owner is idle; see `inline` |

mod inline;
mod reader;
mod writer;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use futures::FutureExt;
use futures::future::maybe_done;
use rustix_futex_sync::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::reader::Reader;
use self::writer::Writer;
use super::buffer::Buffer;
use super::byte_stream::{AttachedStream, ByteStream};
use super::copier::Copier;
use crate::error::{Error, Result};
use crate::limits;
use crate::memory::Scatter;
use crate::protocol::{ConnectionShared, Slice};
use crate::runtime::Driver;
use crate::sync::TaskLock;
use crate::transport::{Environment, InlinePath};
use crate::wire::{Header, frame};

/// Up to this length, a payload is copied so that it can share a call with other frames.
const BUFFERED_PAYLOAD: usize = 16 << 10;

/// Takes a slice to the link's RDMA path.
pub(super) type ForNics = Box<dyn Fn(Slice) + Send>;

/// What every thread may reach.
struct LaneShared {
    stream: Arc<dyn ByteStream>,
    connection: Arc<ConnectionShared>,
    stopped: CancellationToken,
    heard_at: Mutex<Option<Instant>>,
    /// Our slices that await an answer, by tag. Only the holder of the writing half adds new ones.
    sent: Mutex<foldhash::HashMap<u64, Slice>>,
    reading: TaskLock<Half>,
    writing: TaskLock<Half>,
    wake_reader: Notify,
    wake_writer: Notify,
}

/// The right to use one direction of the stream, with the bytes that are on their way.
#[derive(Default)]
struct Half {
    buffer: Buffer,
    /// The rest of the payload under way.
    scatter: Scatter,
    /// The tag of the writer's next request.
    next_tag: u64,
}

impl LaneShared {
    /// Shutting the stream down is what ends its operations in io_uring.
    fn stop(&self) {
        self.stopped.cancel();
        self.stream.shutdown();
    }

    fn has_unsent(&self, buffer: &Buffer) -> bool {
        buffer.len() > 0 || self.stream.has_unsent()
    }

    /// Adds the slice's request to the writing half, and files the slice under its tag.
    fn add_request(&self, half: &mut Half, slice: Slice, flags: u8) {
        let (start, tag) = (half.buffer.bytes.len(), half.next_tag);
        half.next_tag += 1;
        slice.encode_request(tag, &mut half.buffer.bytes);
        frame::set_flags(&mut half.buffer.bytes[start..], flags);
        self.sent.lock().insert(tag, slice);
    }
}

/// Dropping it stops the lane.
pub(super) struct LaneHandle {
    shared: Arc<LaneShared>,
    slices: flume::Sender<Slice>,
    /// Keeps the slices that the task has not taken.
    unsent: flume::Receiver<Slice>,
    exited: CancellationToken,
}

impl LaneHandle {
    pub(super) fn post(&self, slice: Slice) {
        // The scheduler keeps to the channel's bound, and the channel is open while we live.
        let _ = self.slices.try_send(slice);
    }

    /// When the peer's bytes last reached the lane.
    pub(super) fn heard_at(&self) -> Option<Instant> {
        *self.shared.heard_at.lock()
    }

    pub(super) fn inline(&self) -> Arc<dyn InlinePath> {
        Arc::clone(&self.shared) as _
    }

    /// Stops at once. When the future ends, the lane touches no memory and finishes no slice. It gives
    /// the slices that are unfinished.
    pub(super) fn stop(self) -> impl Future<Output = Vec<Slice>> {
        self.shared.stop();
        async move {
            self.exited.cancelled().await;
            let mut sent: Vec<_> = self.shared.sent.lock().drain().collect();
            sent.sort_by_key(|&(tag, _)| tag);
            sent.into_iter().map(|(_, slice)| slice).chain(self.unsent.drain()).collect()
        }
    }
}

impl Drop for LaneHandle {
    fn drop(&mut self) {
        self.shared.stop();
    }
}

/// A lane that has yet to reach its I/O thread.
pub(super) struct LaneTask {
    shared: Arc<LaneShared>,
    env: Arc<Environment>,
    slices: (flume::Sender<Slice>, flume::Receiver<Slice>),
    is_for_short_transfers: bool,
    exited: DropGuard,
}

pub(super) fn open(
    stream: Arc<dyn ByteStream>,
    env: &Arc<Environment>,
    connection: &Arc<ConnectionShared>,
    is_for_short_transfers: bool,
) -> (LaneHandle, LaneTask) {
    let (stopped, heard_at, sent, wake_reader, wake_writer) = Default::default();
    let (connection, reading, writing) = (Arc::clone(connection), TaskLock::new(), TaskLock::new());
    let shared = Arc::new(LaneShared {
        stream,
        connection,
        stopped,
        heard_at,
        sent,
        reading,
        writing,
        wake_reader,
        wake_writer,
    });
    let (slices, unsent) = flume::bounded(limits::SLICES_PER_SHARD);
    let exited = CancellationToken::new();
    let task = LaneTask {
        shared: Arc::clone(&shared),
        env: Arc::clone(env),
        slices: (slices.clone(), unsent.clone()),
        is_for_short_transfers,
        exited: exited.clone().drop_guard(),
    };
    (LaneHandle { shared, slices, unsent, exited }, task)
}

impl LaneTask {
    /// Calls `on_loss` if the lane ends before it is told to stop.
    pub(super) async fn run(
        self,
        driver: Rc<Driver>,
        on_loss: impl Fn(Error),
        for_nics: Option<ForNics>,
    ) {
        let Self { exited: _exited, shared, env, slices: (again, slices), is_for_short_transfers } =
            self;
        let attached = match Arc::clone(&shared.stream).attach(&driver) {
            Ok(attached) => attached,
            Err(error) => return on_loss(broken(error)),
        };
        let lane = Lane {
            shared,
            attached,
            copier: Copier::new(env, driver),
            owed: RefCell::default(),
            again,
            for_nics,
        };
        let report = |result: Result<()>| {
            if let (Err(error), false) = (result, lane.shared.stopped.is_cancelled()) {
                on_loss(error);
            }
            lane.shared.stop();
        };
        let mut reader = Reader::new(&lane, is_for_short_transfers);
        let mut writer = Writer::new(&lane, slices);
        // Everything runs to its end, so that no operation is left in io_uring. The reader comes last,
        // since it may spin.
        tokio::join!(
            biased;
            lane.attached.run(&lane.shared.stopped, &lane.shared.wake_writer),
            lane.join_halves(writer.run().map(report), reader.run().map(report)),
        );
        reader.finish().await;
    }
}

fn broken(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::InvalidData => Error::protocol(error),
        _ => Error::connection_lost(format!("a lane broke: {error}")),
    }
}

/// What the reader and the writer share, on their thread.
struct Lane {
    shared: Arc<LaneShared>,
    attached: Box<dyn AttachedStream>,
    copier: Copier,
    owed: RefCell<Owed>,
    /// The writer's queue, for a slice whose offer was declined.
    again: flume::Sender<Slice>,
    for_nics: Option<ForNics>,
}

/// What the reader has left for the writer to answer.
#[derive(Default)]
struct Owed {
    done: Vec<Header>,
    /// Each request with its table.
    reads: VecDeque<(Header, Vec<u8>)>,
    sign_of_life: bool,
}

impl Lane {
    /// Whether a NIC should move this slice if its source is on a device and cannot be pulled. Staging it
    /// would take four copies.
    fn prefers_nics(&self, slice: &Slice) -> bool {
        self.for_nics.is_some() && !slice.was_left_to_nics && slice.phase.is_none()
    }

    /// `prefers_nics` must hold.
    fn leave_to_nics(&self, mut slice: Slice) {
        slice.was_left_to_nics = true;
        self.for_nics.as_ref().expect("there are NICs")(slice);
    }

    fn owes_answers(&self) -> bool {
        let owed = self.owed.borrow();
        !(owed.done.is_empty() && owed.reads.is_empty())
    }

    fn owe(&self, add: impl FnOnce(&mut Owed)) -> Result<()> {
        let mut owed = self.owed.borrow_mut();
        add(&mut owed);
        self.shared.wake_writer.notify_one();
        if owed.done.len() + owed.reads.len() > limits::SLICES_PER_SHARD {
            return Err(Error::protocol("more requests than the lane has credit for"));
        }
        Ok(())
    }

    /// Whether this payload should go through the lane's buffer.
    fn buffers(&self, scatter: &Scatter) -> bool {
        scatter.remaining() <= BUFFERED_PAYLOAD
            || scatter.mean_span() < self.shared.stream.least_direct_block()
    }

    /// Runs both. An answer that the reader has just left is written without another turn of the runtime.
    async fn join_halves(
        &self,
        writer: impl Future<Output = ()>,
        reader: impl Future<Output = ()>,
    ) {
        let (mut writer, mut reader) = (pin!(maybe_done(writer)), pin!(maybe_done(reader)));
        let both = poll_fn(|cx| {
            let (mut written, read) = (writer.as_mut().poll(cx), reader.as_mut().poll(cx));
            if self.owes_answers() {
                written = writer.as_mut().poll(cx);
            }
            if read.is_ready() { written } else { Poll::Pending }
        });
        both.await
    }
}
