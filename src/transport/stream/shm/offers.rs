//! Offers leased bytes for the peer to pull, and takes them back when their gate closes.
//!
//! An offer that the peer has not begun is withdrawn at once. A copy that is running is waited for. If
//! the peer's process is stopped, dead or too slow, the offer is invalidated, and the peer learns that its
//! copy does not count.
//!
//! An offer names its regions by their `Export`s, each of which is sent once. Only the lane's task
//! touches this.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::mem::take;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::select;
use slab::Slab;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::export::{ADDRESSES, Export};
use super::fallbacks::FallbackLog;
use super::method;
use super::ring::Ring;
use crate::error::Error;
use crate::id::GrantId;
use crate::limits;
use crate::memory::{Memory, Scatter};
use crate::runtime::wakers;
use crate::sync::Gate;
use crate::transport::RemoteLease;
use crate::wire::{FrameKind, Header, codec, frame};

/// Up to this length, a payload in host memory costs less to copy twice than to offer.
const SHORT_PAYLOAD: usize = 16 << 10;
/// Below this mean block length, the ring beats cross-memory attach, which pins each block's pages. At
/// 32 KiB it was about a third faster.
const ATTACHED_BLOCK: usize = 128 << 10;

/// Something of ours that the peer can reach, and that `run` watches.
enum Watched {
    Offer {
        tag: u64,
        lease: RemoteLease,
    },
    /// A GPU allocation has a lease, since it must not be freed until the peer has closed it.
    Export {
        number: u64,
        gate: Arc<Gate>,
        lease: Option<RemoteLease>,
    },
}

pub(super) struct Offers {
    ring: Arc<Ring>,
    fallbacks: Arc<FallbackLog>,
    /// The tag of the offer in each of the ring's slots.
    slots: RefCell<Slab<u64>>,
    serial: Cell<u64>,
    /// The regions that the peer has been told of, by the addresses of their gates.
    exports: RefCell<HashMap<usize, u64>>,
    /// Those that it has yet to confirm as forgotten. Dropping the sender tells whoever waits for that.
    forgetting: RefCell<HashMap<u64, oneshot::Sender<()>>>,
    /// The `Forget` and `Forgotten` frames that the writer has yet to take.
    pub(super) unsent: RefCell<Vec<Header>>,
    /// `None` once the lane has stopped. `slots` and `exports` bound the queue.
    watch: RefCell<Option<flume::Sender<Watched>>>,
    watched: flume::Receiver<Watched>,
    /// A frame has come from the peer, which may have ended an offer.
    pub(super) heard: Notify,
}

impl Offers {
    pub(super) fn new(ring: &Arc<Ring>, fallbacks: &Arc<FallbackLog>) -> Self {
        let ((watch, watched), ring) = (flume::unbounded(), Arc::clone(ring));
        let (slots, serial, exports, forgetting, unsent, heard) = Default::default();
        Self {
            ring,
            fallbacks: Arc::clone(fallbacks),
            slots,
            serial,
            exports,
            forgetting,
            unsent,
            watch: Some(watch).into(),
            watched,
            heard,
        }
    }

    pub(super) fn forgotten(&self, number: u64) {
        self.forgetting.borrow_mut().remove(&number);
    }

    fn next_serial(&self) -> u64 {
        self.serial.set(self.serial.get() + 1);
        self.serial.get()
    }

    /// As `ZeroCopy::offer`.
    pub(super) fn offer(&self, bytes: &mut Scatter, out: &mut Vec<u8>) -> Option<Vec<u8>> {
        let (on_host, watch) = (bytes.device().is_none(), self.watch.borrow());
        if (on_host && bytes.remaining() <= SHORT_PAYLOAD)
            || bytes.span_count() > limits::SLICE_BLOCKS
            || self.slots.borrow().len() == limits::OPEN_PULL_OFFERS
        {
            return None;
        }
        let watch = watch.as_ref()?;
        let attachable = on_host
            && self.ring.can_offer(method::ATTACH)
            && bytes.mean_span() >= ATTACHED_BLOCK
            && bytes.parts().all(|(memory, _)| !memory.may_stall());
        let named: Option<Vec<_>> =
            bytes.parts().map(|(memory, _)| self.name(memory, out)).collect();
        let by_address = || attachable.then(|| bytes.parts().map(|_| (ADDRESSES, 0)).collect());
        let groups = named.or_else(by_address)?.into_iter().zip(bytes.parts()).map(
            |((key, base), (_, spans))| {
                let extent = move |span: &libc::iovec| {
                    (span.iov_base.expose_provenance() as u64 - base, span.iov_len as u64)
                };
                (GrantId(key.into()), spans.iter().map(extent))
            },
        );
        let slot = self.slots.borrow().vacant_key();
        let tag = self.next_serial() * limits::OPEN_PULL_OFFERS as u64 + slot as u64;
        let mut frame = Vec::new();
        frame::encode_request(FrameKind::PullOffer, tag, groups, &mut frame);
        self.slots.borrow_mut().insert(tag);
        self.ring.our_offer(tag).offer(tag);
        let _ = watch.send(Watched::Offer { tag, lease: RemoteLease::of(take(bytes)) });
        Some(frame)
    }

    /// The key under which the peer can map `memory`, and the address from which its offsets count.
    fn name(&self, memory: &Memory, out: &mut Vec<u8>) -> Option<(u64, u64)> {
        match (memory.device(), self.ring.can_offer(method::DIRECT)) {
            // The peer's processor would follow these addresses.
            (None, true) => (!memory.may_fault()).then_some((ADDRESSES, 0)),
            (Some(device), true) => Some((
                self.export(memory, || Some(Export::Gpu { index: device.gpu.index }), out)?,
                0,
            )),
            (None, false) => {
                let file = memory.shared_file().filter(|_| self.ring.can_offer(method::MAP))?;
                let export = || {
                    let (facts, descriptor) = (file.metadata().ok()?, file.as_raw_fd());
                    Some(Export::File {
                        descriptor,
                        device: facts.dev(),
                        inode: facts.ino(),
                        len: memory.len(),
                    })
                };
                Some((self.export(memory, export, out)?, memory.base() as u64))
            }
            (Some(_), false) if !self.ring.can_offer(method::IPC) => {
                self.fallbacks.no_export("it is another user's, or TOWLINE_LOCAL_PULL is off");
                None
            }
            (Some(device), false) => {
                let log = |error: &Error| self.fallbacks.no_export(error);
                let handle = memory.export().inspect_err(log).ok()?;
                let export = || {
                    device.admit(&handle, self.ring.their_importer_id()).inspect_err(log).ok()?;
                    Some(Export::Ipc { handle: handle.bytes.into() })
                };
                Some((self.export(memory, export, out)?, handle.base))
            }
        }
    }

    /// The number of the memory's export. If that is new, its frame is added to `out`.
    fn export(
        &self,
        memory: &Memory,
        describe: impl FnOnce() -> Option<Export>,
        out: &mut Vec<u8>,
    ) -> Option<u64> {
        let (mut exports, key) = (self.exports.borrow_mut(), Arc::as_ptr(memory.gate()).addr());
        if let Some(&number) = exports.get(&key) {
            return Some(number);
        } else if exports.len() + self.forgetting.borrow().len() >= limits::EXPORTS {
            return None;
        }
        let (export, gate, number) = (describe()?, Arc::clone(memory.gate()), self.next_serial());
        let lease = match export {
            Export::Ipc { .. } => Some(RemoteLease::take(vec![Arc::clone(&gate)], ())?),
            _ => None,
        };
        self.watch.borrow().as_ref()?.send(Watched::Export { number, gate, lease }).ok()?;
        exports.insert(key, number);
        let mut body = Vec::new();
        codec::encode(&export, &mut body);
        out.extend(Header::export(number, body.len() as u32).encode().into_iter().chain(body));
        Some(number)
    }

    /// Watches offers and exports until the lane has stopped and no offer is left.
    pub(super) async fn run(&self, stopped: &CancellationToken, wake_writer: &Notify) {
        // The peer must see that the ring is closed before it sees its offers go, so this follows `stopped`.
        let closed = CancellationToken::new();
        let watching =
            pin!(self.watched.stream().for_each_concurrent(None, async |watched| match watched {
                Watched::Offer { tag, lease } => self.watch_offer(tag, lease, &closed).await,
                Watched::Export { number, gate, lease } => {
                    closed
                        .run_until_cancelled(self.watch_export(number, gate, lease, wake_writer))
                        .await;
                }
            }));
        let _before_the_leases = WithdrawOnDrop(self);
        let stopping = async {
            stopped.cancelled().await;
            self.ring.close();
            self.watch.take();
            closed.cancel();
        };
        tokio::join!(watching, stopping);
    }

    /// Tells the peer to forget the region once that has gone.
    async fn watch_export(
        &self,
        number: u64,
        gate: Arc<Gate>,
        lease: Option<RemoteLease>,
        wake_writer: &Notify,
    ) {
        Gate::first_closed([&gate].into_iter()).await;
        let (waiting, forgotten) = oneshot::channel();
        self.exports.borrow_mut().remove(&Arc::as_ptr(&gate).addr());
        self.forgetting.borrow_mut().insert(number, waiting);
        self.unsent.borrow_mut().push(Header::forget(number));
        wake_writer.notify_one();
        if let Some(lease) = lease {
            select(forgotten, pin!(lease.overdue(limits::FENCE_DRAIN, limits::FENCE_DRAIN))).await;
        }
    }

    /// Holds the lease for as long as a copy of the offer could count.
    async fn watch_offer(&self, tag: u64, lease: RemoteLease, closed: &CancellationToken) {
        let slot = self.ring.our_offer(tag);
        let ended = async {
            while !slot.is_over(tag) {
                self.heard.notified().await;
            }
        };
        closed.run_until_cancelled(select(pin!(ended), lease.recalled())).await;
        // A thread of this process cannot be frozen alone, and would read freed memory.
        let may_cut_off = !self.ring.is_within_process();
        let withdrawn = async {
            while !slot.withdraw(tag) {
                if closed.is_cancelled() && self.ring.is_peer_dead() {
                    return Err("has died");
                } else if may_cut_off && self.ring.is_peer_stopped() {
                    return Err("is stopped");
                }
                let _ = tokio::time::timeout(Duration::from_millis(1), self.heard.notified()).await;
            }
            Ok(())
        };
        let withdrawn = tokio::select! {
            biased;
            withdrawn = withdrawn => withdrawn,
            () = lease.overdue(limits::FENCE_DRAIN, limits::FENCE_DRAIN), if may_cut_off => Err("is late"),
        };
        if let Err(why) = withdrawn
            && slot.invalidate()
        {
            tracing::debug!("a copy will not count, since the peer {why}");
        }
        self.slots.borrow_mut().remove(tag as usize % limits::OPEN_PULL_OFFERS);
        wakers::postponed(|| drop(lease));
    }
}

/// Takes back the offers that a panic would leave open with no lease behind them.
struct WithdrawOnDrop<'a>(&'a Offers);

impl Drop for WithdrawOnDrop<'_> {
    fn drop(&mut self) {
        let (ring, due) = (&self.0.ring, Instant::now() + limits::FENCE_DRAIN);
        ring.close();
        for (_, &tag) in self.0.slots.borrow().iter() {
            while !ring.our_offer(tag).withdraw(tag) && Instant::now() < due {
                std::thread::yield_now();
            }
            ring.our_offer(tag).invalidate();
        }
    }
}
