//! The slice counter and the lease gate.
//!
//! `loom-tests` compiles `counter.rs` and `gate.rs` against its own `shim`, so they may import
//! nothing else from this crate, and no runtime.

mod counter;
mod gate;

pub(crate) use counter::Counter;
pub(crate) use gate::{Gate, Lease, Watch};

mod shim {
    pub(super) use parking_lot::Mutex;
    pub(super) use std::sync::atomic::{AtomicU64, AtomicUsize};
}
