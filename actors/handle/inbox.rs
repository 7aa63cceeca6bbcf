//! The engine's queue of notifications and lost peers, from every connection.
//!
//! Connection actors add items, and any thread may take them, under one lock. Adding never waits, because
//! a peer needs credit to send a notification, and the credit returns only when it is read.
//!
//! A *claim* is what an `Arrival` holds: a wait for one payload. A new item goes to the oldest claim on
//! its payload, and otherwise into the queue. There it waits for a `Notifications` stream to read it, or
//! for a later claim.
//!
//! In a program that only makes claims, the items of abandoned requests would use up the credit. So in
//! such a program queued items return their credit at once, and only the newest are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix_futex_sync::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};

use super::ConnectionHandle;
use crate::error::Error;
use crate::id::EngineId;
use crate::limits;
use crate::protocol::{Delivery, notification_cost};
use crate::runtime::wakers;

pub(crate) struct InboxItem {
    pub(crate) peer: EngineId,
    pub(crate) content: InboxContent,
    /// The hash of its payload, if it has one.
    key: Option<u64>,
    /// Its position in the queue. An item that a dropped claim gives back returns to that position.
    serial: u64,
    charge: Option<Charge>,
}

pub(crate) enum InboxContent {
    Delivered(Arc<ConnectionHandle>, Delivery),
    Lost { error: Error, goodbye: bool },
}

/// What an item counts against the inbox's limits. Dropping the item gives it back.
enum Charge {
    Credit { cost: u64, from: Arc<ConnectionHandle>, total: Arc<AtomicU64> },
    Loss { _permit: OwnedSemaphorePermit },
}

impl Drop for Charge {
    fn drop(&mut self) {
        let Charge::Credit { cost, from, total } = self else { return };
        total.fetch_sub(*cost, Ordering::Relaxed);
        // While less than half the window is unread, the actor refills credit whenever a notification
        // arrives. So it needs waking only when the total falls below half.
        let before = from.unread.fetch_sub(*cost, Ordering::Relaxed);
        let half = limits::NOTIFICATION_WINDOW / 2;
        if before >= half && before - *cost < half {
            from.shared.wake();
        }
    }
}

struct Wanted {
    payload: Vec<u8>,
    /// The connection whose peer must have sent the item, or `None` for any peer.
    from: Option<Arc<ConnectionHandle>>,
}

impl Wanted {
    /// Compares engine ids where it can, since the peer may answer on another of its connections to us.
    fn matches(&self, item: &InboxItem) -> bool {
        let InboxContent::Delivered(sender, delivery) = &item.content else { return false };
        // A session outlives its peer's engine. What an earlier engine sent must not match a claim on the
        // present one.
        let is_sender = |ours: &Arc<ConnectionHandle>| {
            ours.peer_id().map_or_else(|| Arc::ptr_eq(ours, sender), |peer| peer == item.peer)
        };
        delivery.payload == self.payload && self.from.as_ref().is_none_or(is_sender)
    }
}

pub(crate) struct Inbox {
    state: Mutex<InboxState>,
    changed: Notify,
    hasher: foldhash::quality::RandomState,
    unread: Arc<AtomicU64>,
    losses: Arc<Semaphore>,
}

/// Items and claims have serial numbers, and are found by their payload's hash and that number.
#[derive(Default)]
struct InboxState {
    next_serial: u64,
    queue: BTreeMap<u64, InboxItem>,
    queued_keys: BTreeSet<(u64, u64)>,
    claims: BTreeMap<(u64, u64), (Wanted, oneshot::Sender<InboxItem>)>,
    /// The cost of each queued item that has returned its credit already, by serial number.
    unclaimed: BTreeMap<u64, u64>,
    unclaimed_cost: u64,
    readers: Readers,
    is_closed: bool,
}

/// How the program has read the inbox so far. Once it has used a stream, that is final.
#[derive(Clone, Copy, Default, PartialEq)]
enum Readers {
    #[default]
    NoneYet,
    OnlyClaims,
    Stream,
}

fn with_key(key: u64) -> std::ops::RangeInclusive<(u64, u64)> {
    (key, 0)..=(key, u64::MAX)
}

impl InboxState {
    fn new_serial(&mut self) -> u64 {
        self.next_serial += 1;
        self.next_serial
    }

    fn take(&mut self, serial: u64) -> Option<InboxItem> {
        let item = self.queue.remove(&serial)?;
        item.key.inspect(|&key| _ = self.queued_keys.remove(&(key, serial)));
        self.unclaimed_cost -= self.unclaimed.remove(&serial).unwrap_or(0);
        Some(item)
    }

    fn put(&mut self, mut item: InboxItem) {
        if let (Some(key), InboxContent::Delivered(_, delivery)) = (item.key, &item.content) {
            let claim = self
                .claims
                .extract_if(with_key(key), |_, (wanted, _)| wanted.matches(&item))
                .next();
            if let Some((_, (_, claimant))) = claim {
                // The send cannot fail, because a claim leaves the map before its receiver is dropped.
                return drop(claimant.send(item));
            }
            self.queued_keys.insert((key, item.serial));
            if self.readers == Readers::OnlyClaims {
                let cost = notification_cost(&delivery.payload);
                self.unclaimed.insert(item.serial, cost);
                (self.unclaimed_cost, item.charge) = (self.unclaimed_cost + cost, None);
            }
        }
        self.queue.insert(item.serial, item);
        while self.unclaimed_cost > limits::UNCLAIMED_BYTES
            && let Some((&oldest, _)) = self.unclaimed.first_key_value()
        {
            self.take(oldest);
        }
    }

    fn add(&mut self, peer: EngineId, content: InboxContent, key: Option<u64>, charge: Charge) {
        let serial = self.new_serial();
        self.put(InboxItem { peer, content, key, serial, charge: Some(charge) });
    }
}

/// The right to the next item with a given payload. Dropping it puts an unread item back.
pub(crate) struct InboxClaim {
    inbox: Arc<Inbox>,
    place: (u64, u64),
    /// Receives the item. It fails once the engine has stopped.
    pub(crate) item: oneshot::Receiver<InboxItem>,
}

impl Drop for InboxClaim {
    fn drop(&mut self) {
        let Self { inbox, place, item } = self;
        inbox.change(|state| {
            state.claims.remove(place);
            // A loss is not put back, because `report_loss` queues a separate item for the stream.
            if let Ok(unread @ InboxItem { content: InboxContent::Delivered(..), .. }) =
                item.try_recv()
            {
                state.put(unread);
            }
        });
    }
}

impl Inbox {
    pub(crate) fn new() -> Arc<Self> {
        let (state, changed, hasher, unread) = Default::default();
        let losses = Arc::new(Semaphore::new(limits::UNREAD_LOSSES));
        Arc::new(Self { state, changed, hasher, unread, losses })
    }

    /// Changes the state, and wakes the readers. No waker runs under the lock, since it might drop a
    /// claim, which takes the lock too.
    fn change(&self, change: impl FnOnce(&mut InboxState)) {
        wakers::postponed(|| change(&mut self.state.lock()));
        self.changed.notify_waiters();
    }

    pub(crate) fn has_room(&self) -> bool {
        self.unread.load(Ordering::Relaxed) < limits::INBOX_BYTES
    }

    pub(crate) fn deliver(&self, from: &Arc<ConnectionHandle>, peer: EngineId, delivery: Delivery) {
        let cost = notification_cost(&delivery.payload);
        let key = self.hasher.hash_one(&delivery.payload);
        self.unread.fetch_add(cost, Ordering::Relaxed);
        from.unread.fetch_add(cost, Ordering::Relaxed);
        let charge =
            Charge::Credit { cost, from: Arc::clone(from), total: Arc::clone(&self.unread) };
        let content = InboxContent::Delivered(Arc::clone(from), delivery);
        self.change(|state| state.add(peer, content, Some(key), charge));
    }

    /// Queues the loss of a peer. At the limit of unread losses, further ones are dropped.
    pub(crate) fn report_loss(&self, peer: EngineId, error: Error, goodbye: bool) {
        if let Ok(_permit) = Arc::clone(&self.losses).try_acquire_owned() {
            self.change(|state| {
                state.add(
                    peer,
                    InboxContent::Lost { error, goodbye },
                    None,
                    Charge::Loss { _permit },
                )
            });
        }
    }

    /// Fails every claim that names `peer`, on whichever connection it was made. The item that it waits
    /// for may have been on the connection that was lost.
    pub(crate) fn fail_claims_on(&self, peer: EngineId, error: &Error) {
        let is_on_peer =
            |wanted: &Wanted| wanted.from.as_ref().is_some_and(|from| from.peer_id() == Some(peer));
        self.change(|state| {
            for ((_, serial), (_, claimant)) in
                state.claims.extract_if(.., |_, (wanted, _)| is_on_peer(wanted))
            {
                let content = InboxContent::Lost { error: error.clone(), goodbye: false };
                drop(claimant.send(InboxItem { peer, content, key: None, serial, charge: None }));
            }
        });
    }

    pub(crate) fn close(&self) {
        self.change(|state| {
            state.is_closed = true;
            state.claims.clear();
        });
    }

    pub(crate) fn len(&self) -> usize {
        self.state.lock().queue.len()
    }

    pub(crate) fn try_next(&self) -> Option<InboxItem> {
        let mut state = self.state.lock();
        state.readers = Readers::Stream;
        let oldest = *state.queue.first_key_value()?.0;
        state.take(oldest)
    }

    /// The oldest item, or `None` once the engine has stopped and the queue is empty. Cancel-safe.
    pub(crate) async fn next(&self) -> Option<InboxItem> {
        loop {
            let (changed, was_closed) = (self.changed.notified(), self.state.lock().is_closed);
            match self.try_next() {
                None if !was_closed => wakers::guarded(changed).await,
                item => return item,
            }
        }
    }

    /// Claims the oldest item with this payload, whether it is queued already or comes later.
    pub(crate) fn claim(
        self: &Arc<Self>,
        payload: Vec<u8>,
        from: Option<Arc<ConnectionHandle>>,
    ) -> InboxClaim {
        let (key, (claimant, item)) = (self.hasher.hash_one(&payload), oneshot::channel());
        let (wanted, mut state) = (Wanted { payload, from }, self.state.lock());
        let place = (key, state.new_serial());
        if state.readers == Readers::NoneYet {
            state.readers = Readers::OnlyClaims;
            // Queue the earlier items again, so that they return their credit too.
            std::mem::take(&mut state.queue).into_values().for_each(|item| state.put(item));
        }
        let mut queued = state.queued_keys.range(with_key(key)).map(|&(_, serial)| serial);
        let found = queued.find(|serial| wanted.matches(&state.queue[serial]));
        match found.and_then(|serial| state.take(serial)) {
            Some(found) => drop(claimant.send(found)),
            None if state.is_closed => {}
            None => drop(state.claims.insert(place, (wanted, claimant))),
        }
        InboxClaim { inbox: Arc::clone(self), place, item }
    }
}
