//! The engine's queue of notifications, from every connection. Credit bounds it, so that adding
//! to it never waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Handle;
use crate::error::Error;
use crate::id::EngineId;
use crate::limits;
use crate::protocol::{Delivery, Event, notice_cost};

pub(crate) struct Letter {
    pub(crate) peer: EngineId,
    pub(crate) news: News,
    _room: Room,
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

pub(super) struct Inbox {
    letters: async_channel::Sender<Letter>,
    unread: Arc<AtomicU64>,
    losses: Arc<Semaphore>,
}

impl Inbox {
    pub(super) fn new() -> (Self, async_channel::Receiver<Letter>) {
        // Several streams may read at once, which flume does not support.
        let (letters, receiver) = async_channel::unbounded();
        let losses = Arc::new(Semaphore::new(limits::UNREAD_LOSSES));
        (Self { letters, unread: Arc::default(), losses }, receiver)
    }

    pub(super) fn has_room(&self) -> bool {
        self.unread.load(Ordering::Relaxed) < limits::INBOX_BYTES
    }

    pub(super) fn deliver(&self, from: &Arc<Handle>, peer: EngineId, delivery: Delivery) {
        let cost = notice_cost(&delivery.payload);
        self.unread.fetch_add(cost, Ordering::Relaxed);
        from.unread.fetch_add(cost, Ordering::Relaxed);
        let _room = Room::Credit { cost, from: Arc::clone(from), total: Arc::clone(&self.unread) };
        let _ = self.letters.try_send(Letter {
            peer,
            news: News::Delivered(Arc::clone(from), delivery),
            _room,
        });
    }

    /// An engine whose notifications nobody reads stops recording losses at the limit.
    pub(super) fn report_loss(&self, peer: EngineId, error: Error) {
        if let Ok(_permit) = Arc::clone(&self.losses).try_acquire_owned() {
            let _ = self.letters.try_send(Letter {
                peer,
                news: News::Lost(error),
                _room: Room::Loss { _permit },
            });
        }
    }

    pub(super) fn close(&self) {
        self.letters.close();
    }
}
