//! The engine's queue of notifications, from every connection. Credit bounds it, so that adding
//! to it never waits.
//!
//! A letter goes to the oldest claim on its payload, and otherwise into the queue. There it waits for
//! a stream to read it, or for a later claim. In a program that only makes claims, the letters of
//! abandoned requests would use up the credit. So there they return it at once, and the newest are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix_futex_sync::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};

use super::Handle;
use crate::error::Error;
use crate::id::EngineId;
use crate::protocol::{Delivery, Event, notice_cost};
use crate::{limits, wakers};

pub(crate) struct Letter {
    pub(crate) peer: EngineId,
    pub(crate) news: News,
    /// The hash of its payload, if it has one.
    key: Option<u64>,
    /// Its place in the queue, also when a claim gives it back.
    serial: u64,
    room: Option<Room>,
}

pub(crate) enum News {
    Delivered(Arc<Handle>, Delivery),
    Lost(Error),
}

/// The letter's share of the bounds, returned when it is read.
enum Room {
    Credit { cost: u64, from: Arc<Handle>, total: Arc<AtomicU64> },
    Loss { _permit: OwnedSemaphorePermit },
}

impl Drop for Room {
    fn drop(&mut self) {
        let Room::Credit { cost, from, total } = self else { return };
        total.fetch_sub(*cost, Ordering::Relaxed);
        // Below half, the actor refills by itself whenever a notification arrives.
        let (before, half) =
            (from.unread.fetch_sub(*cost, Ordering::Relaxed), limits::NOTICE_WINDOW / 2);
        if before >= half && before - *cost < half {
            from.ledger.tell(Event::Nudge);
        }
    }
}

struct Wanted {
    payload: Vec<u8>,
    /// `None` takes it from any peer.
    from: Option<Arc<Handle>>,
}

impl Wanted {
    /// The peer may answer on another of its connections to us.
    fn matches(&self, letter: &Letter) -> bool {
        let News::Delivered(sender, delivery) = &letter.news else { return false };
        // A session outlives its peer, and what the last engine sent says nothing of the next.
        let is_sender = |ours: &Arc<Handle>| {
            ours.peer_id().map_or_else(|| Arc::ptr_eq(ours, sender), |peer| peer == letter.peer)
        };
        delivery.payload == self.payload && self.from.as_ref().is_none_or(is_sender)
    }
}

pub(crate) struct Inbox {
    state: Mutex<State>,
    changed: Notify,
    hasher: foldhash::quality::RandomState,
    unread: Arc<AtomicU64>,
    losses: Arc<Semaphore>,
}

/// Letters and claims have serial numbers, and are found by their key and that number.
#[derive(Default)]
struct State {
    next_serial: u64,
    queue: BTreeMap<u64, Letter>,
    queued_keys: BTreeSet<(u64, u64)>,
    claims: BTreeMap<(u64, u64), (Wanted, oneshot::Sender<Letter>)>,
    /// The cost of each queued letter that has returned its credit, by serial.
    unclaimed: BTreeMap<u64, u64>,
    unclaimed_cost: u64,
    readers: Readers,
    is_closed: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Readers {
    #[default]
    NoneYet,
    OnlyClaims,
    Stream,
}

fn under(key: u64) -> std::ops::RangeInclusive<(u64, u64)> {
    (key, 0)..=(key, u64::MAX)
}

impl State {
    fn new_serial(&mut self) -> u64 {
        self.next_serial += 1;
        self.next_serial
    }

    fn take(&mut self, serial: u64) -> Option<Letter> {
        let letter = self.queue.remove(&serial)?;
        letter.key.inspect(|&key| _ = self.queued_keys.remove(&(key, serial)));
        self.unclaimed_cost -= self.unclaimed.remove(&serial).unwrap_or(0);
        Some(letter)
    }

    fn put(&mut self, mut letter: Letter) {
        if let (Some(key), News::Delivered(_, delivery)) = (letter.key, &letter.news) {
            let claim =
                self.claims.extract_if(under(key), |_, (wanted, _)| wanted.matches(&letter)).next();
            if let Some((_, (_, claimant))) = claim {
                // A claim leaves the map before its receiver is dropped.
                return drop(claimant.send(letter));
            }
            self.queued_keys.insert((key, letter.serial));
            if self.readers == Readers::OnlyClaims {
                let cost = notice_cost(&delivery.payload);
                self.unclaimed.insert(letter.serial, cost);
                (self.unclaimed_cost, letter.room) = (self.unclaimed_cost + cost, None);
            }
        }
        self.queue.insert(letter.serial, letter);
        while self.unclaimed_cost > limits::UNCLAIMED_BYTES
            && let Some((&oldest, _)) = self.unclaimed.first_key_value()
        {
            self.take(oldest);
        }
    }

    fn add(&mut self, peer: EngineId, news: News, key: Option<u64>, room: Room) {
        let serial = self.new_serial();
        self.put(Letter { peer, news, key, serial, room: Some(room) });
    }
}

/// The right to the next letter with one payload.
pub(crate) struct Claim {
    inbox: Arc<Inbox>,
    place: (u64, u64),
    /// It fails once the engine has stopped.
    pub(crate) letter: oneshot::Receiver<Letter>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Self { inbox, place, letter } = self;
        inbox.change(|state| {
            state.claims.remove(place);
            // The stream has a letter of its own for a loss.
            if let Ok(unread @ Letter { news: News::Delivered(..), .. }) = letter.try_recv() {
                state.put(unread);
            }
        });
    }
}

impl Inbox {
    pub(super) fn new() -> Arc<Self> {
        let (state, changed, hasher, unread) = Default::default();
        let losses = Arc::new(Semaphore::new(limits::UNREAD_LOSSES));
        Arc::new(Self { state, changed, hasher, unread, losses })
    }

    /// No waker runs under the lock, since one might drop a claim.
    fn change(&self, change: impl FnOnce(&mut State)) {
        wakers::postponed(|| change(&mut self.state.lock()));
        self.changed.notify_waiters();
    }

    pub(super) fn has_room(&self) -> bool {
        self.unread.load(Ordering::Relaxed) < limits::INBOX_BYTES
    }

    pub(super) fn deliver(&self, from: &Arc<Handle>, peer: EngineId, delivery: Delivery) {
        let (cost, key) = (notice_cost(&delivery.payload), self.hasher.hash_one(&delivery.payload));
        self.unread.fetch_add(cost, Ordering::Relaxed);
        from.unread.fetch_add(cost, Ordering::Relaxed);
        let room = Room::Credit { cost, from: Arc::clone(from), total: Arc::clone(&self.unread) };
        let news = News::Delivered(Arc::clone(from), delivery);
        self.change(|state| state.add(peer, news, Some(key), room));
    }

    /// An engine whose notifications nobody reads stops recording losses at the limit.
    pub(super) fn report_loss(&self, peer: EngineId, error: Error) {
        if let Ok(_permit) = Arc::clone(&self.losses).try_acquire_owned() {
            self.change(|state| state.add(peer, News::Lost(error), None, Room::Loss { _permit }));
        }
    }

    /// What they wait for may have been on the connection that was lost, whichever one they came from.
    pub(super) fn fail_claims_on(&self, peer: EngineId, error: &Error) {
        let is_on_peer =
            |wanted: &Wanted| wanted.from.as_ref().is_some_and(|from| from.peer_id() == Some(peer));
        self.change(|state| {
            for ((_, serial), (_, claimant)) in
                state.claims.extract_if(.., |_, (wanted, _)| is_on_peer(wanted))
            {
                let news = News::Lost(error.clone());
                drop(claimant.send(Letter { peer, news, key: None, serial, room: None }));
            }
        });
    }

    pub(super) fn close(&self) {
        self.change(|state| {
            state.is_closed = true;
            state.claims.clear();
        });
    }

    pub(crate) fn len(&self) -> usize {
        self.state.lock().queue.len()
    }

    pub(crate) fn try_next(&self) -> Option<Letter> {
        let mut state = self.state.lock();
        state.readers = Readers::Stream;
        let oldest = *state.queue.first_key_value()?.0;
        state.take(oldest)
    }

    /// `None` once the engine has stopped and the queue is empty. Cancel-safe.
    pub(crate) async fn next(&self) -> Option<Letter> {
        loop {
            let (changed, was_closed) = (self.changed.notified(), self.state.lock().is_closed);
            match self.try_next() {
                None if !was_closed => wakers::guarded(changed).await,
                letter => return letter,
            }
        }
    }

    /// Claims the oldest letter with this payload, whether it is queued already or comes later.
    pub(crate) fn claim(self: &Arc<Self>, payload: Vec<u8>, from: Option<Arc<Handle>>) -> Claim {
        let (key, (claimant, letter)) = (self.hasher.hash_one(&payload), oneshot::channel());
        let (wanted, mut state) = (Wanted { payload, from }, self.state.lock());
        let place = (key, state.new_serial());
        if state.readers == Readers::NoneYet {
            state.readers = Readers::OnlyClaims;
            // Those that came before the first claim return their credit too.
            std::mem::take(&mut state.queue).into_values().for_each(|letter| state.put(letter));
        }
        let mut queued = state.queued_keys.range(under(key)).map(|&(_, serial)| serial);
        let found = queued.find(|serial| wanted.matches(&state.queue[serial]));
        match found.and_then(|serial| state.take(serial)) {
            Some(found) => drop(claimant.send(found)),
            None if state.is_closed => {}
            None => drop(state.claims.insert(place, (wanted, claimant))),
        }
        Claim { inbox: Arc::clone(self), place, letter }
    }
}
