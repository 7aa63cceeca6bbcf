//! Keeps the leases of payloads that were sent by reference, until the peer has copied them.
//!
//! A fence waits briefly for that. Then the lane is reset, which empties its send queue and stops
//! its answers, and only then do the leases go. So an answer shows that the bytes were true.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use futures::channel::{mpsc, oneshot};
use futures::{StreamExt, TryStreamExt};

use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::memory::Scatter;
use crate::sync::FirstClosed;
use crate::transport::tcp::Socket;

/// The tag of the request that a payload belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Tag {
    OurWrite(u64),
    TheirRead(u64),
}

struct Pledge {
    _leases: Scatter,
    /// Where the payload ends in the stream.
    end: u64,
    _open: oneshot::Sender<()>,
}

type Duty = (FirstClosed, oneshot::Receiver<()>);

pub(super) struct Pledges<'a> {
    socket: &'a Socket,
    open: RefCell<HashMap<Tag, Pledge>>,
    /// The frames between two turns of `attend` bound it.
    duties: mpsc::UnboundedSender<Duty>,
    unattended: Cell<Option<mpsc::UnboundedReceiver<Duty>>>,
}

impl<'a> Pledges<'a> {
    pub(super) fn new(socket: &'a Socket) -> Self {
        let (duties, unattended) = mpsc::unbounded();
        Self { socket, open: RefCell::default(), duties, unattended: Cell::new(Some(unattended)) }
    }

    /// For a payload that will follow `ahead` more bytes. False if it must be copied.
    pub(super) fn give(&self, tag: Tag, payload: &Scatter, ahead: usize) -> bool {
        let mut open = self.open.borrow_mut();
        let has_room = open.len() < 2 * limits::SLICES_PER_SHARD && !open.contains_key(&tag);
        let Some(leases) = has_room.then(|| payload.share_leases()).flatten() else { return false };
        let (_open, redeemed) = oneshot::channel();
        let _ = self.duties.unbounded_send((leases.recalled(), redeemed));
        let end = self.socket.sent() + (ahead + payload.remaining()) as u64;
        open.insert(tag, Pledge { _leases: leases, end, _open });
        true
    }

    /// The peer says that it has the payload. False if that had no pledge.
    pub(super) fn redeem(&self, tag: Tag) -> Result<bool> {
        let mut open = self.open.borrow_mut();
        // Its kernel acknowledges the bytes no later than that, and ours then lets go of the pages.
        if open.get(&tag).is_some_and(|pledge| self.socket.acknowledged() < pledge.end) {
            return Err(Error::protocol("an answer to bytes that have not arrived"));
        }
        Ok(open.remove(&tag).is_some())
    }

    /// Ends only if the lane must.
    pub(super) async fn attend(&self) -> Result<()> {
        let duties = self.unattended.take().expect("a lane runs once");
        let keep = async |(recalled, redeemed): Duty| {
            let overdue = async {
                recalled.await;
                tokio::time::sleep(limits::FENCE_DRAIN).await;
            };
            tokio::select! {
                biased;
                _ = redeemed => Ok(()),
                () = overdue => Err(Error::new(
                    ErrorKind::ConnectionLost,
                    "a lane was reset, to take back memory that the peer has not read",
                )),
            }
        };
        duties.map(Ok).try_for_each_concurrent(None, keep).await
    }
}

impl Drop for Pledges<'_> {
    fn drop(&mut self) {
        if !self.open.get_mut().is_empty() {
            self.socket.reset();
        }
    }
}
