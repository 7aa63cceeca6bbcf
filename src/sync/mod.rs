//! The slice counter, the lease gate, and the poller's credit and sleep.
//!
//! `loom-tests` compiles these files against its own `shim`, so they may import nothing else from
//! this crate, and no runtime.

mod counter;
mod doze;
mod gate;
mod pipeline;

pub(crate) use counter::Counter;
pub(crate) use doze::{Completions, spin_then_sleep};
pub(crate) use gate::{Gate, Lease, Watch};
pub(crate) use pipeline::{Cost, Pipeline, SendQueue};

mod shim {
    pub(super) use parking_lot::Mutex;
    pub(super) use std::sync::atomic::{AtomicU64, AtomicUsize};
}
