//! What two processes agree on through shared memory. Either may stop at any step, or lie, and
//! neither ever waits here for the other.

use std::sync::atomic::Ordering;

use super::shim::AtomicU64;

/// How far one end of a ring has come. The other end reads it, and may sleep until it moves.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Mark {
    position: AtomicU64,
    /// Both ends swap it, so one of them sees what the other did before.
    wanted: AtomicU64,
}

impl Mark {
    /// True if the other end must be woken.
    pub(crate) fn advance(&self, position: u64) -> bool {
        self.position.store(position, Ordering::Release);
        self.wanted.swap(0, Ordering::Release) != 0
    }

    pub(crate) fn read(&self) -> u64 {
        self.position.load(Ordering::Acquire)
    }

    /// After this, either `read` shows the next advance or that advance wakes us.
    pub(crate) fn ask(&self) {
        self.wanted.swap(1, Ordering::Acquire);
    }

    /// A plain store would hide an earlier advance from the next `ask`.
    pub(crate) fn stop_asking(&self) {
        self.wanted.swap(0, Ordering::Relaxed);
    }
}

/// The state of one loan, which is known by a tag above 0.
///
/// | State | The lender may | The borrower may |
/// |---|---|---|
/// | offered | `withdraw`: the bytes are never read | `begin` |
/// | in use | wait, or `seize` | read the bytes, and then `end` |
/// | over | reuse the bytes and the slot | nothing: what it read counts only if `end` said so |
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct LoanSlot(AtomicU64);

const OVER: u64 = 0;

fn offered(tag: u64) -> u64 {
    tag << 1
}

fn in_use(tag: u64) -> u64 {
    tag << 1 | 1
}

impl LoanSlot {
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
    pub(crate) fn seize(&self) -> bool {
        self.0.swap(OVER, Ordering::Acquire) != OVER
    }
}
