//! What two processes agree on through shared memory. Either may stop at any step, or lie, and
//! neither ever waits here for the other.

use std::sync::atomic::Ordering;

use super::shim::AtomicU64;

/// How far one end of a ring has come. The other end reads it, and may sleep until it moves.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct RingPosition {
    position: AtomicU64,
    /// `ASKED` and `MUTED`. Every change is a read-modify-write, so one end sees what the other did
    /// before.
    wakeups: AtomicU64,
}

/// The reading end wants to be woken by the next advance.
const ASKED: u64 = 1;
/// A thread of the reading end is polling, so nobody needs waking.
const MUTED: u64 = 2;

impl RingPosition {
    /// True if the other end must be woken.
    pub(crate) fn advance(&self, position: u64) -> bool {
        self.position.store(position, Ordering::Release);
        self.wakeups.fetch_and(!ASKED, Ordering::Release) == ASKED
    }

    pub(crate) fn read(&self) -> u64 {
        self.position.load(Ordering::Acquire)
    }

    /// After this, either `read` shows the next advance or that advance wakes us. It gives false while
    /// wake-ups are muted, and whoever unmutes them then does the reading.
    pub(crate) fn ask(&self) -> bool {
        self.wakeups.fetch_or(ASKED, Ordering::Acquire) & MUTED == 0
    }

    pub(crate) fn mute(&self) {
        self.wakeups.fetch_or(MUTED, Ordering::Relaxed);
    }

    /// It also asks, so the caller must `read` afterwards.
    pub(crate) fn unmute(&self) {
        self.wakeups.swap(ASKED, Ordering::Acquire);
    }
}

/// The state of one pull offer, which is known by a tag above 0.
///
/// | State | The lender may | The borrower may |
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
    /// The frame that names the loan publishes this.
    pub(crate) fn offer(&self, tag: u64) {
        self.0.store(offered(tag), Ordering::Relaxed);
    }

    pub(crate) fn begin(&self, tag: u64) -> bool {
        self.0
            .compare_exchange(offered(tag), in_use(tag), Ordering::Relaxed, Ordering::Relaxed)
            .is_ok()
    }

    /// False if the loan was seized.
    pub(crate) fn end(&self, tag: u64) -> bool {
        self.0.compare_exchange(in_use(tag), OVER, Ordering::Release, Ordering::Relaxed).is_ok()
    }

    pub(crate) fn is_over(&self, tag: u64) -> bool {
        ![offered(tag), in_use(tag)].contains(&self.0.load(Ordering::Acquire))
    }

    /// False, and does nothing, while the loan is in use.
    pub(crate) fn withdraw(&self, tag: u64) -> bool {
        let _ = self.0.compare_exchange(offered(tag), OVER, Ordering::Relaxed, Ordering::Relaxed);
        self.is_over(tag)
    }

    /// False if the loan was over already.
    pub(crate) fn invalidate(&self) -> bool {
        self.0.swap(OVER, Ordering::Acquire) != OVER
    }
}
