//! One lane: the handle that its connection actor keeps, and what its reader and writer share.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::net::{Shutdown, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, OptionFuture};
use slab::Slab;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::Driver;
use super::reader::Reader;
use super::socket::Socket;
use super::writer::Writer;
use crate::error::{Error, Result};
use crate::limits;
use crate::memory::Grants;
use crate::protocol::{Event, Ledger, Slice};
use crate::transport::Shard;
use crate::wire::frame::Header;

/// A lane that never has to wait lets the rest of its thread run after copying this much.
const TURN_BYTES: usize = 4 << 20;
/// A call costs about as much as copying this.
const CALL_BYTES: usize = 16 << 10;

/// Shared across threads, between the handle and the task.
pub(super) struct Status {
    socket: Arc<socket2::Socket>,
    pub(super) stopped: CancellationToken,
    pub(super) bytes_in: AtomicU64,
}

impl Status {
    /// Shutting the socket down is what ends its operations in the ring.
    fn stop(&self) {
        self.stopped.cancel();
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

struct Handle {
    status: Arc<Status>,
    slices: flume::Sender<Slice>,
    /// Keeps the slices that the task has not taken.
    unsent: flume::Receiver<Slice>,
    exited: Option<oneshot::Receiver<Vec<Slice>>>,
}

impl Shard for Handle {
    fn post(&self, slice: Slice) {
        // The scheduler keeps to the channel's bound, and the channel is open while we live.
        let _ = self.slices.try_send(slice);
    }

    fn activity(&self) -> u64 {
        self.status.bytes_in.load(Ordering::Relaxed)
    }

    fn stop(mut self: Box<Self>) -> LocalBoxFuture<'static, Vec<Slice>> {
        let (exited, unsent) = (OptionFuture::from(self.exited.take()), self.unsent.clone());
        exited
            .map(move |sent| sent.into_iter().flatten().flatten().chain(unsent.drain()).collect())
            .boxed_local()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.status.stop();
    }
}

/// A lane that has yet to reach its worker.
pub(crate) struct Task {
    status: Arc<Status>,
    slices: flume::Receiver<Slice>,
    grants: Arc<Grants>,
    ledger: Arc<Ledger>,
    blocking: tokio::runtime::Handle,
    /// Its number and generation.
    name: (usize, u32),
    exit: oneshot::Sender<Vec<Slice>>,
}

/// `blocking` is where granted files are read.
pub(crate) fn open(
    stream: TcpStream,
    name: (usize, u32),
    grants: Arc<Grants>,
    ledger: Arc<Ledger>,
    blocking: tokio::runtime::Handle,
) -> (Box<dyn Shard>, Task) {
    let socket = Arc::new(socket2::Socket::from(stream));
    let status =
        Arc::new(Status { socket, stopped: CancellationToken::new(), bytes_in: AtomicU64::new(0) });
    let (post, slices) = flume::bounded(limits::SLICES_PER_SHARD);
    let (exit, exited) = oneshot::channel();
    let handle = Handle {
        status: Arc::clone(&status),
        slices: post,
        unsent: slices.clone(),
        exited: Some(exited),
    };
    (Box::new(handle), Task { status, slices, grants, ledger, blocking, name, exit })
}

impl Task {
    pub(crate) async fn run(self, driver: Rc<Driver>) {
        let Self { status, slices, grants, ledger, blocking, name: (shard, generation), exit } =
            self;
        // Without lingering, closing discards what is unsent, which is stale by then.
        let socket = (status.socket.set_linger(Some(Duration::ZERO)))
            .and_then(|()| Socket::new(Arc::clone(&status.socket), driver.kind()));
        let socket = match socket {
            Ok(socket) => socket,
            Err(error) => {
                return ledger.tell(Event::ShardLost { shard, generation, error: broken(error) });
            }
        };
        let (sent, owed, owing, turn) = Default::default();
        let lane =
            Lane { socket, driver, status, grants, ledger, blocking, sent, owed, owing, turn };
        let report = |result: Result<()>| {
            if let (Err(error), false) = (result, lane.status.stopped.is_cancelled()) {
                lane.ledger.tell(Event::ShardLost { shard, generation, error });
            }
            lane.status.stop();
        };
        // Both halves run to their end, so no operation is left in the ring.
        let (mut reader, mut writer) = (Reader::new(&lane), Writer::new(&lane, slices));
        tokio::join!(reader.run().map(report), writer.run().map(report));
        drop((reader, writer));
        let _ = exit.send(lane.sent.take().slices.drain().map(|(_, slice)| slice).collect());
    }
}

pub(super) fn broken(error: std::io::Error) -> Error {
    Error::new(crate::ErrorKind::ConnectionLost, format!("a lane broke: {error}"))
}

/// The reader never waits for the writer, or two peers that write at once would deadlock.
pub(super) struct Lane {
    pub(super) socket: Socket,
    pub(super) driver: Rc<Driver>,
    pub(super) status: Arc<Status>,
    pub(super) grants: Arc<Grants>,
    pub(super) ledger: Arc<Ledger>,
    pub(super) blocking: tokio::runtime::Handle,
    pub(super) sent: RefCell<Sent>,
    pub(super) owed: RefCell<Owed>,
    /// Wakes the writer when `owed` grows.
    pub(super) owing: Notify,
    /// How much of `TURN_BYTES` is used.
    turn: Cell<usize>,
}

/// What the reader has left for the writer to answer.
#[derive(Default)]
pub(super) struct Owed {
    pub(super) done: Vec<Header>,
    /// Each request with its table.
    pub(super) reads: VecDeque<(Header, Vec<u8>)>,
    pub(super) sign_of_life: bool,
}

impl Lane {
    /// Accounts for a call that moved `bytes`.
    pub(super) async fn share_thread(&self, bytes: usize) {
        self.turn.set(self.turn.get() + CALL_BYTES + bytes);
        if self.turn.get() > TURN_BYTES {
            self.turn.set(0);
            self.driver.breathe().await;
        }
    }

    pub(super) fn owe(&self, add: impl FnOnce(&mut Owed)) -> Result<()> {
        let mut owed = self.owed.borrow_mut();
        add(&mut owed);
        self.owing.notify_one();
        if owed.done.len() + owed.reads.len() > limits::SLICES_PER_SHARD {
            return Err(Error::protocol("more requests than the lane has credit for"));
        }
        Ok(())
    }
}

/// Our slices that await an answer. A tag is a slab key and a serial number, since keys are reused.
#[derive(Default)]
pub(super) struct Sent {
    slices: Slab<(u64, Slice)>,
    serial: u32,
}

impl Sent {
    pub(super) fn next_tag(&self) -> u64 {
        u64::from(self.serial) << 32 | self.slices.vacant_key() as u64
    }

    /// Files the slice under `next_tag`.
    pub(super) fn insert(&mut self, slice: Slice) {
        self.slices.insert((self.next_tag(), slice));
        self.serial = self.serial.wrapping_add(1);
    }

    pub(super) fn take(&mut self, tag: u64) -> Result<Slice> {
        let key = tag as u32 as usize;
        match self.slices.get(key) {
            Some(&(filed, _)) if filed == tag => Ok(self.slices.remove(key).1),
            _ => Err(Error::protocol("an answer to no request")),
        }
    }
}
