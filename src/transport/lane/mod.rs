//! A lane: a stream of frames in each direction, with a reader and a writer on one worker.
//!
//! Here are the handle that its connection actor keeps, and what its two halves share.

mod buffer;
mod channel;
mod copying;
mod driver;
mod reader;
mod runnable;
mod shortcut;
mod writer;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::Shutdown;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use futures::FutureExt;
use futures::future::{OptionFuture, maybe_done};
use rustix_futex_sync::Mutex;
use slab::Slab;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

pub(super) use buffer::Buffer;
pub(crate) use channel::Stream;
pub(super) use channel::{Direction, Moved};
pub(crate) use driver::Driver;
pub(crate) use shortcut::{Collector, SHORTCUT_PATROL, Shortcut};

use self::channel::Channel;
use self::reader::Reader;
use self::shortcut::Opening;
use self::writer::Writer;
use super::local::{Local, Ring};
use crate::error::{Error, Result};
use crate::limits;
use crate::memory::Grants;
use crate::protocol::{Event, Ledger, Slice};
use crate::wire::frame::Header;

/// A lane that never has to wait lets the rest of its thread run after copying this much.
const TURN_BYTES: usize = 4 << 20;
/// A call costs about as much as copying this.
const CALL_BYTES: usize = 16 << 10;

/// Shared across threads, between the handle and the task.
struct Status {
    socket: Arc<socket2::Socket>,
    stopped: CancellationToken,
    heard_at: Mutex<Option<Instant>>,
}

impl Status {
    /// Shutting the socket down is what ends its operations in the ring.
    fn stop(&self) {
        self.stopped.cancel();
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

pub(crate) struct Shard {
    status: Arc<Status>,
    slices: flume::Sender<Slice>,
    /// Keeps the slices that the task has not taken.
    unsent: flume::Receiver<Slice>,
    exited: Option<oneshot::Receiver<Vec<Slice>>>,
}

impl Shard {
    /// Never waits.
    pub(crate) fn post(&self, slice: Slice) {
        // The scheduler keeps to the channel's bound, and the channel is open while we live.
        let _ = self.slices.try_send(slice);
    }

    /// When the peer last showed progress.
    pub(crate) fn heard_at(&self) -> Option<Instant> {
        *self.status.heard_at.lock()
    }

    /// Stops at once. When the future ends, the lane touches no memory and sends no event. It
    /// gives the slices that it has not answered.
    pub(crate) fn stop(mut self) -> impl Future<Output = Vec<Slice>> + use<> {
        let (exited, unsent) = (OptionFuture::from(self.exited.take()), self.unsent.clone());
        exited.map(move |sent| sent.into_iter().flatten().flatten().chain(unsent.drain()).collect())
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.status.stop();
    }
}

/// A lane that has yet to reach its worker.
pub(crate) struct Task {
    status: Arc<Status>,
    ring: Option<(Ring, Arc<Local>)>,
    slices: flume::Receiver<Slice>,
    grants: Arc<Grants>,
    ledger: Arc<Ledger>,
    blocking: tokio::runtime::Handle,
    /// Its number and generation.
    name: (usize, u32),
    shortcut: Option<Arc<Shortcut>>,
    exit: oneshot::Sender<Vec<Slice>>,
}

/// `blocking` is where granted files are read, and devices are waited for. The lane of short transfers
/// has the `shortcut`.
pub(crate) fn open(
    Stream { socket, ring }: Stream,
    name: (usize, u32),
    shortcut: Option<Arc<Shortcut>>,
    grants: Arc<Grants>,
    ledger: Arc<Ledger>,
    blocking: tokio::runtime::Handle,
) -> (Shard, Task) {
    let socket = Arc::new(socket);
    let status =
        Arc::new(Status { socket, stopped: CancellationToken::new(), heard_at: Mutex::default() });
    let (post, slices) = flume::bounded(limits::SLICES_PER_SHARD);
    let (exit, exited) = oneshot::channel();
    let shard = Shard {
        status: Arc::clone(&status),
        slices: post,
        unsent: slices.clone(),
        exited: Some(exited),
    };
    (shard, Task { status, ring, slices, grants, ledger, blocking, name, shortcut, exit })
}

impl Task {
    pub(crate) async fn run(self, driver: Rc<Driver>) {
        let Self {
            status,
            ring,
            slices,
            grants,
            ledger,
            blocking,
            name: (shard, generation),
            shortcut,
            exit,
        } = self;
        let channel = match Channel::new(Arc::clone(&status.socket), ring, &driver) {
            Ok(channel) => channel,
            Err(error) => {
                return ledger.tell(Event::ShardLost { shard, generation, error: broken(error) });
            }
        };
        let ((sent, owed, turn), owing) = (Default::default(), Arc::<Notify>::default());
        let opening =
            shortcut.map(|shortcut| Opening::new(shortcut, channel.port(), Arc::clone(&owing)));
        let mut lane = Lane {
            opening,
            channel,
            driver,
            status,
            grants,
            ledger,
            blocking,
            sent,
            owed,
            owing,
            turn,
        };
        let report = |result: Result<()>| {
            if let (Err(error), false) = (result, lane.status.stopped.is_cancelled()) {
                lane.ledger.tell(Event::ShardLost { shard, generation, error });
            }
            lane.status.stop();
        };
        // Both halves run to their end, so no operation is left in the ring.
        let (mut reader, mut writer) = (Reader::new(&lane), Writer::new(&lane, slices));
        let local = lane.channel.local().map(async |end| {
            tokio::join!(end.listen(&lane.driver), end.attend(&lane.status.stopped, &lane.owing))
        });
        // The reader comes last, since it may spin.
        tokio::join!(
            biased;
            OptionFuture::from(local),
            lane.join_halves(writer.run().map(report), reader.run().map(report)),
        );
        drop((reader, writer));
        let sent = lane.sent.take().slices.into_iter().map(|(_, (_, slice))| slice);
        // The successor opens the shortcut again, so this lane must be done with it first.
        lane.opening = None;
        let _ = exit.send(sent.chain(lane.owed.take().again).collect());
    }
}

fn broken(error: std::io::Error) -> Error {
    if error.kind() == std::io::ErrorKind::InvalidData {
        return Error::protocol(error);
    }
    Error::new(crate::ErrorKind::ConnectionLost, format!("a lane broke: {error}"))
}

/// The reader never waits for the writer, or two peers that write at once would deadlock.
struct Lane {
    opening: Option<Opening>,
    channel: Channel,
    driver: Rc<Driver>,
    status: Arc<Status>,
    grants: Arc<Grants>,
    ledger: Arc<Ledger>,
    blocking: tokio::runtime::Handle,
    sent: RefCell<Sent>,
    owed: RefCell<Owed>,
    /// Wakes the writer when `owed` grows.
    owing: Arc<Notify>,
    /// How much of `TURN_BYTES` is used.
    turn: Cell<usize>,
}

/// What the reader has left for the writer to answer.
#[derive(Default)]
struct Owed {
    done: Vec<Header>,
    /// Each request with its table.
    reads: VecDeque<(Header, Vec<u8>)>,
    /// Our own slices, whose loans were declined.
    again: VecDeque<Slice>,
    /// For origins that we have forgotten.
    receipts: Vec<Header>,
    sign_of_life: bool,
}

impl Owed {
    fn has_requests(&self) -> bool {
        !(self.done.is_empty() && self.reads.is_empty())
    }
}

impl Lane {
    /// What the reader has just asked of the writer leaves without another turn of the runtime.
    async fn join_halves(
        &self,
        writer: impl Future<Output = ()>,
        reader: impl Future<Output = ()>,
    ) {
        let (mut writer, mut reader) = (pin!(maybe_done(writer)), pin!(maybe_done(reader)));
        let both = poll_fn(|cx| {
            let (mut written, read) = (writer.as_mut().poll(cx), reader.as_mut().poll(cx));
            if self.owed.borrow().has_requests() {
                written = writer.as_mut().poll(cx);
            }
            if read.is_ready() { written } else { Poll::Pending }
        });
        both.await
    }

    /// Accounts for a call that moved `bytes`.
    async fn share_thread(&self, bytes: usize) {
        self.turn.set(self.turn.get() + CALL_BYTES + bytes);
        if self.turn.get() > TURN_BYTES {
            self.turn.set(0);
            self.driver.breathe().await;
        }
    }

    /// Until that half resumes, callers may use the channel.
    fn rest(&self, half: Direction) {
        if let Some(opening) = &self.opening {
            let sent = self.sent.borrow();
            opening.rest(half, sent.slices.is_empty().then(|| sent.next_tag()));
        }
    }

    /// The writer gives its empty buffer, for what a caller could not send.
    fn resume(&self, half: Direction, buffer: Option<&mut Buffer>) {
        if let Some(slice) = self.opening.as_ref().and_then(|opening| opening.resume(half, buffer))
        {
            self.sent.borrow_mut().insert(slice);
        }
    }

    fn owe(&self, add: impl FnOnce(&mut Owed)) -> Result<()> {
        let mut owed = self.owed.borrow_mut();
        add(&mut owed);
        self.owing.notify_one();
        if owed.done.len() + owed.reads.len() > limits::SLICES_PER_SHARD
            || owed.receipts.len() > limits::ORIGINS
        {
            return Err(Error::protocol("more requests than the lane has credit for"));
        }
        Ok(())
    }
}

/// Our slices that await an answer. A tag is a slab key and a serial number, since keys are reused.
#[derive(Default)]
struct Sent {
    slices: Slab<(u64, Slice)>,
    serial: u32,
}

impl Sent {
    fn next_tag(&self) -> u64 {
        u64::from(self.serial) << 32 | self.slices.vacant_key() as u64
    }

    /// Files the slice under `next_tag`.
    fn insert(&mut self, slice: Slice) {
        self.slices.insert((self.next_tag(), slice));
        self.serial = self.serial.wrapping_add(1);
    }

    fn take(&mut self, tag: u64) -> Result<Slice> {
        let key = tag as u32 as usize;
        match self.slices.get(key) {
            Some(&(filed, _)) if filed == tag => Ok(self.slices.remove(key).1),
            _ => Err(Error::protocol("an answer to no request")),
        }
    }
}
