//! The atomics through which two processes share a ring and its pull offers.
//!
//! Either process may stop at any step, or write anything. Neither ever waits here for the other.

use std::sync::atomic::Ordering;

use super::shim::AtomicU64;

/// How far one end of a ring has come. The other end reads it, and may sleep until it moves.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct RingPosition {
    position: AtomicU64,
    /// The bits `ASKED` and `MUTED`. Every change is a read-modify-write, so each end sees what the other
    /// did before its own change.
    wakeups: AtomicU64,
}

/// The reading end wants to be woken by the next advance.
const ASKED: u64 = 1;
/// A thread of the reading end is polling, so nobody needs waking.
const MUTED: u64 = 2;

impl RingPosition {
    /// Publishes a new position. True if the other end must be woken.
    pub(crate) fn advance(&self, position: u64) -> bool {
        self.position.store(position, Ordering::Release);
        self.wakeups.fetch_and(!ASKED, Ordering::Release) == ASKED
    }

    pub(crate) fn read(&self) -> u64 {
        self.position.load(Ordering::Acquire)
    }

    /// Asks to be woken. Afterwards, either `read` shows the next advance or that advance wakes us. It
    /// gives false while wake-ups are muted, and whoever unmutes them then does the reading.
    pub(crate) fn ask(&self) -> bool {
        self.wakeups.fetch_or(ASKED, Ordering::Acquire) & MUTED == 0
    }

    pub(crate) fn mute(&self) {
        self.wakeups.fetch_or(MUTED, Ordering::Relaxed);
    }

    /// Turns wake-ups on again, and asks for one. The caller must `read` afterwards, since an advance
    /// before this woke nobody.
    pub(crate) fn unmute(&self) {
        self.wakeups.swap(ASKED, Ordering::Acquire);
    }
}

/// The state of one pull offer, which is known by a tag above 0.
///
/// | State | The owner of the bytes may | The puller may |
/// |---|---|---|
/// | offered | `withdraw`: the bytes are never read | `begin` |
/// | in use | wait, or `invalidate` | read the bytes, and then `end` |
/// | over | reuse the bytes and the slot | nothing: what it read counts only if `end` said so |
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct OfferSlot(AtomicU64);

const OVER: u64 = 0;

fn offered(tag: u64) -> u64 {
    tag << 1
}

fn in_use(tag: u64) -> u64 {
    tag << 1 | 1
}

impl OfferSlot {
    /// Opens an offer. The frame that names the offer is what publishes this store to the puller.
    pub(crate) fn offer(&self, tag: u64) {
        self.0.store(offered(tag), Ordering::Relaxed);
    }

    /// Starts a copy. False if the offer has been taken back.
    pub(crate) fn begin(&self, tag: u64) -> bool {
        self.0
            .compare_exchange(offered(tag), in_use(tag), Ordering::Relaxed, Ordering::Relaxed)
            .is_ok()
    }

    /// Ends a copy. False if the offer was invalidated meanwhile, so that the copy does not count.
    pub(crate) fn end(&self, tag: u64) -> bool {
        self.0.compare_exchange(in_use(tag), OVER, Ordering::Release, Ordering::Relaxed).is_ok()
    }

    pub(crate) fn is_over(&self, tag: u64) -> bool {
        ![offered(tag), in_use(tag)].contains(&self.0.load(Ordering::Acquire))
    }

    /// Takes back an offer that the puller has not begun. False, with no effect, while it is in use.
    pub(crate) fn withdraw(&self, tag: u64) -> bool {
        let _ = self.0.compare_exchange(offered(tag), OVER, Ordering::Relaxed, Ordering::Relaxed);
        self.is_over(tag)
    }

    /// Ends the offer even if it is in use. False if it was over already.
    pub(crate) fn invalidate(&self) -> bool {
        self.0.swap(OVER, Ordering::Acquire) != OVER
    }
}
