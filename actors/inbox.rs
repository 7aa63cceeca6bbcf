//! The engine's queue of notifications, from every connection. Credit bounds it, so that adding
//! to it never waits.
//!
//! A letter goes to the oldest claim on its payload, and otherwise into the queue. There it waits for
//! a stream to read it, or for a later claim. A program that only makes claims never reads the queue.
//! So a letter whose claim was given up returns its credit at once, and only the newest such are kept.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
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
        let is_sender =
            |ours: &Arc<Handle>| Arc::ptr_eq(ours, sender) || ours.peer_id() == Some(letter.peer);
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
    given_up: BTreeSet<(u64, u64)>,
    given_up_in_order: VecDeque<(u64, u64)>,
    /// The serial and cost of each letter that was queued without credit, oldest first.
    unwanted: VecDeque<(u64, u64)>,
    unwanted_cost: u64,
    is_closed: bool,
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
        Some(letter)
    }

    fn put(&mut self, mut letter: Letter) {
        let serial = self.new_serial();
        if let (Some(key), News::Delivered(_, delivery)) = (letter.key, &letter.news) {
            let claim =
                self.claims.extract_if(under(key), |_, (wanted, _)| wanted.matches(&letter)).next();
            if let Some((_, (_, claimant))) = claim {
                // A claim leaves the map before its receiver is dropped.
                return drop(claimant.send(letter));
            }
            self.queued_keys.insert((key, serial));
            if self.given_up.extract_if(under(key), |_| true).next().is_some() {
                let cost = notice_cost(&delivery.payload);
                self.unwanted.push_back((serial, cost));
                (self.unwanted_cost, letter.room) = (self.unwanted_cost + cost, None);
            }
        }
        self.queue.insert(serial, letter);
        while self.unwanted_cost > limits::NOTICE_WINDOW
            && let Some((oldest, cost)) = self.unwanted.pop_front()
        {
            self.unwanted_cost -= cost;
            self.take(oldest);
        }
    }

    fn give_up(&mut self, claim: (u64, u64)) {
        self.given_up.insert(claim);
        self.given_up_in_order.push_back(claim);
        if self.given_up_in_order.len() > limits::GIVEN_UP_ARRIVALS {
            self.given_up_in_order.pop_front().inspect(|oldest| _ = self.given_up.remove(oldest));
        }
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
            let (was_open, unread) = (state.claims.remove(place).is_some(), letter.try_recv().ok());
            if was_open || unread.is_some() {
                state.give_up(*place);
            }
            unread.into_iter().for_each(|letter| state.put(letter));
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
        self.change(|state| state.put(Letter { peer, news, key: Some(key), room: Some(room) }));
    }

    /// An engine whose notifications nobody reads stops recording losses at the limit.
    pub(super) fn report_loss(&self, peer: EngineId, error: Error) {
        if let Ok(_permit) = Arc::clone(&self.losses).try_acquire_owned() {
            let (news, room) = (News::Lost(error), Some(Room::Loss { _permit }));
            self.change(|state| state.put(Letter { peer, news, key: None, room }));
        }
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
        // A claim that is made again, as in a loop with a timeout, was not given up after all.
        let _renewed = state.given_up.extract_if(under(key), |_| true).next();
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
