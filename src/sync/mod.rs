//! The slice counter, the lease gate, the poller's credit and sleep, and what two processes share.
//!
//! `loom-tests` compiles these files against its own `shim`, so they may import nothing else from
//! this crate, and no runtime.

mod counter;
mod doze;
mod gate;
mod pipeline;
mod shared;

pub(crate) use counter::Counter;
pub(crate) use doze::{Completions, spin_then_sleep};
pub(crate) use gate::{FirstClosed, Gate, Lease, Watch};
pub(crate) use pipeline::{Cost, Pipeline, SendQueue};
pub(crate) use shared::{LoanSlot, Mark};

mod shim {
    pub(super) use rustix_futex_sync::Mutex;
    pub(super) use std::sync::atomic::{AtomicU64, AtomicUsize};
}
