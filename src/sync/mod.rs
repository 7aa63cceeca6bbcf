//! The state that threads and processes share: the slice counter, the lease gate, a send queue's credit,
//! a poller's sleep, the atomics of a shared ring, and a lock for tasks.
//!
//! `loom-tests` compiles these files against its own `shim`, so they may import nothing else from
//! this crate, and no runtime.

mod counter;

mod gate;
mod interprocess;
mod pipeline;
mod poll_loop;
mod task_lock;

pub(crate) use counter::Counter;
pub(crate) use gate::{FirstClosed, Gate, Lease, Watch};
pub(crate) use interprocess::{OfferSlot, RingPosition};
pub(crate) use pipeline::{Cost, Pipeline, SendQueue};
pub(crate) use poll_loop::{Completions, spin_then_sleep};
pub(crate) use task_lock::TaskLock;

pub(crate) use self::task_lock::TaskLockGuard;

mod shim {
    pub(super) use std::sync::atomic::{AtomicU64, AtomicUsize};

    pub(super) use rustix_futex_sync::Mutex;
}
