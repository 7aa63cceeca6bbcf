//! Lends leased bytes to the peer, and takes them back when their gate closes.
//!
//! A loan that the peer has not begun is withdrawn at once. A copy that is running is waited for. If
//! the peer's process is stopped or takes too long, the loan is seized, and the peer learns that its
//! copy does not count.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use slab::Slab;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{End, way};
use crate::id::GrantId;
use crate::limits;
use crate::memory::{Memory, Scatter};
use crate::sync::{Gate, Lease};
use crate::wakers::{self, Holding};
use crate::wire::codec;
use crate::wire::frame::{self, Header, Kind};
use crate::wire::origin::{ADDRESSES, Origin};

/// Up to this length, a payload in host memory costs less to copy twice than to lend.
const SHORT_PAYLOAD: usize = 16 << 10;
/// Below this mean block length, the ring beats cross-memory attach, which pins each block's pages. At
/// 32 KiB it was about a third faster.
const ATTACHED_BLOCK: usize = 128 << 10;

enum Duty {
    Loan {
        tag: u64,
        bytes: Box<(Scatter, Holding)>,
    },
    /// A GPU allocation stays leased until the peer has closed it.
    Origin {
        number: u64,
        gate: Arc<Gate>,
        lease: Option<(Lease, Holding)>,
    },
}

pub(in crate::transport) struct Lender {
    /// The tag of the loan in each.
    slots: RefCell<Slab<u64>>,
    serial: Cell<u64>,
    /// The regions that the peer has been told of, by the address of their gates.
    origins: RefCell<HashMap<usize, u64>>,
    /// Those that it must be told to forget.
    gone: RefCell<Vec<u64>>,
    /// Those that it has yet to confirm as forgotten, each with a line to whoever waits for that.
    leaving: RefCell<HashMap<u64, oneshot::Sender<()>>>,
    /// `slots` and `origins` bound it.
    duties: mpsc::UnboundedSender<Duty>,
    unattended: Cell<Option<mpsc::UnboundedReceiver<Duty>>>,
    /// The peer follows every loan that it ends with a frame.
    heard: Notify,
}

impl Default for Lender {
    fn default() -> Self {
        let (duties, unattended) = mpsc::unbounded();
        let (slots, serial, origins, gone, leaving, heard) = Default::default();
        Self {
            slots,
            serial,
            origins,
            gone,
            leaving,
            duties,
            unattended: Cell::new(Some(unattended)),
            heard,
        }
    }
}

impl Lender {
    pub(in crate::transport) fn frame_arrived(&self) {
        self.heard.notify_waiters();
    }

    pub(in crate::transport) fn add_forgets(&self, out: &mut Vec<u8>) {
        out.extend(
            self.gone.borrow_mut().drain(..).flat_map(|number| Header::forget(number).encode()),
        );
    }

    pub(in crate::transport) fn forgotten(&self, number: u64) {
        self.leaving.borrow_mut().remove(&number);
    }

    fn next_serial(&self) -> u64 {
        self.serial.set(self.serial.get() + 1);
        self.serial.get()
    }

    /// The origin's number. If it is new, its frame is added to `out`.
    fn announce(
        &self,
        memory: &Memory,
        origin: impl FnOnce() -> Option<Origin>,
        out: &mut Vec<u8>,
    ) -> Option<u64> {
        let (mut origins, key) = (self.origins.borrow_mut(), Arc::as_ptr(memory.gate()).addr());
        if let Some(&number) = origins.get(&key) {
            return Some(number);
        } else if origins.len() + self.leaving.borrow().len() >= limits::ORIGINS {
            return None;
        }
        let (mut body, number) = (Vec::new(), self.next_serial());
        let (origin, gate) = (origin()?, Arc::clone(memory.gate()));
        let lease = if let Origin::Ipc { .. } = origin {
            Some((gate.enter()?, Holding::new()))
        } else {
            None
        };
        codec::encode(&origin, &mut body);
        self.duties.unbounded_send(Duty::Origin { number, gate, lease }).ok()?;
        origins.insert(key, number);
        out.extend(Header::origin(number, body.len() as u32).encode().into_iter().chain(body));
        Some(number)
    }
}

impl End {
    /// Takes over the leased `bytes` if the peer can pull them, and gives the frame of the loan. What
    /// must go before its request or answer is added to `out`.
    pub(in crate::transport) fn lend(
        &self,
        bytes: &mut Scatter,
        out: &mut Vec<u8>,
    ) -> Option<Vec<u8>> {
        let lender = &self.lender;
        let on_host = bytes.accelerator().is_none();
        if (on_host && bytes.remaining() <= SHORT_PAYLOAD)
            || bytes.span_count() > limits::SLICE_BLOCKS
            || lender.slots.borrow().len() == limits::OPEN_LOANS
            || lender.duties.is_closed()
        {
            return None;
        }
        let attachable = on_host
            && self.ring.can_lend(way::ATTACH)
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
        let slot = lender.slots.borrow().vacant_key();
        let (tag, mut frame) =
            (lender.next_serial() * limits::OPEN_LOANS as u64 + slot as u64, Vec::new());
        frame::encode_request(Kind::Loan, tag, groups, &mut frame);
        lender.slots.borrow_mut().insert(tag);
        self.ring.our_loan(tag).offer(tag);
        let _ = lender.duties.unbounded_send(Duty::Loan {
            tag,
            bytes: Box::new((std::mem::take(bytes), Holding::new())),
        });
        Some(frame)
    }

    /// The key under which the peer can map `memory`, and the address from which its offsets count.
    fn name(&self, memory: &Memory, out: &mut Vec<u8>) -> Option<(u64, u64)> {
        let (lender, ring) = (&self.lender, &self.ring);
        match (memory.accelerator(), ring.can_lend(way::DIRECT)) {
            // The borrower's processor would follow these addresses.
            (None, true) => (!memory.may_fault()).then_some((ADDRESSES, 0)),
            (Some(accelerator), true) => {
                let origin = || Some(Origin::Gpu { index: accelerator.gpu.index });
                Some((lender.announce(memory, origin, out)?, 0))
            }
            (None, false) => {
                let file = memory.shared_file().filter(|_| ring.can_lend(way::MAP))?;
                let origin = || {
                    let (facts, descriptor) = (file.metadata().ok()?, file.as_raw_fd());
                    Some(Origin::File {
                        descriptor,
                        device: facts.dev(),
                        inode: facts.ino(),
                        len: memory.len(),
                    })
                };
                Some((lender.announce(memory, origin, out)?, memory.base() as u64))
            }
            (Some(_), false) => {
                let handle = ring.can_lend(way::IPC).then(|| memory.export().ok())??;
                let origin = || Some(Origin::Ipc { handle: handle.bytes.into() });
                Some((lender.announce(memory, origin, out)?, handle.base))
            }
        }
    }

    /// Looks after loans and origins until the lane has stopped and no loan is left. `owing` wakes
    /// whoever calls `add_forgets`.
    pub(in crate::transport) async fn attend(&self, stopped: &CancellationToken, owing: &Notify) {
        let (lender, ending) = (&self.lender, CancellationToken::new());
        let duties = lender.unattended.take().expect("a lane runs once");
        let attending = duties.for_each_concurrent(None, async |duty| match duty {
            Duty::Loan { tag, bytes } => self.keep(tag, bytes, &ending).await,
            Duty::Origin { number, gate, lease } => {
                let (line, confirmed) = oneshot::channel();
                let watching = async {
                    Gate::first_closed([&gate].into_iter()).await;
                    lender.origins.borrow_mut().remove(&Arc::as_ptr(&gate).addr());
                    lender.gone.borrow_mut().push(number);
                    lender.leaving.borrow_mut().insert(number, line);
                    owing.notify_one();
                    if lease.is_some() {
                        let _ = tokio::time::timeout(limits::FENCE_DRAIN, confirmed).await;
                    }
                };
                ending.run_until_cancelled(watching).await;
            }
        });
        let stopping = async {
            stopped.cancelled().await;
            self.ring.close();
            lender.duties.close_channel();
            ending.cancel();
        };
        let attending = pin!(attending);
        let _before_the_leases = Recall(self);
        tokio::join!(attending, stopping);
    }

    /// Holds the leases for as long as a copy from `bytes` could count.
    async fn keep(&self, tag: u64, bytes: Box<(Scatter, Holding)>, ending: &CancellationToken) {
        let (slot, heard) = (self.ring.our_loan(tag), &self.lender.heard);
        let mut recalled = pin!(ending.run_until_cancelled(bytes.0.recalled()));
        while !slot.is_over(tag) {
            tokio::select! {
                biased;
                _ = &mut recalled => break,
                () = heard.notified() => {}
            }
        }
        let mut due = None;
        while !slot.withdraw(tag) {
            let now = Instant::now();
            let is_late = *due.get_or_insert(now + limits::FENCE_DRAIN) < now;
            let why = if ending.is_cancelled() && self.ring.is_peer_dead() {
                Some("has died")
            } else if self.ring.is_within_process() {
                // A thread of this process cannot be frozen alone, and would read freed memory.
                None
            } else if self.ring.is_peer_stopped() {
                Some("is stopped")
            } else {
                is_late.then_some("is late")
            };
            if let Some(why) = why {
                if slot.seize() {
                    tracing::debug!("a copy will not count, since the peer {why}");
                }
                break;
            } else {
                let _ = tokio::time::timeout(Duration::from_millis(1), heard.notified()).await;
            }
        }
        self.lender.slots.borrow_mut().remove(tag as usize % limits::OPEN_LOANS);
        wakers::postponed(|| drop(bytes));
    }
}

/// Takes back the loans that a panic would leave on offer with no lease behind them.
struct Recall<'a>(&'a End);

impl Drop for Recall<'_> {
    fn drop(&mut self) {
        let (ring, due) = (&self.0.ring, Instant::now() + limits::FENCE_DRAIN);
        ring.close();
        for (_, &tag) in self.0.lender.slots.borrow().iter() {
            while !ring.our_loan(tag).withdraw(tag) && Instant::now() < due {
                std::thread::yield_now();
            }
            ring.our_loan(tag).seize();
        }
    }
}
