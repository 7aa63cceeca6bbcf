//! Runs the shipped `src/sync` under loom, with plain `cargo test`.
//!
//! Every model puts a loom cell where the transferred bytes would be, so that a missing ordering
//! shows as a data race. `weaken.sh` proves that.
#![cfg(test)]

#[path = "../../src/sync/counter.rs"]
mod counter;
#[allow(dead_code)]
#[path = "../../src/sync/gate.rs"]
mod gate;
mod inline;
#[path = "../../src/sync/interprocess.rs"]
mod interprocess;
mod models;
#[allow(dead_code)]
#[path = "../../src/sync/pipeline.rs"]
mod pipeline;
#[path = "../../src/sync/poll_loop.rs"]
mod poll_loop;
mod poller;
mod processes;
#[allow(dead_code)]
#[path = "../../src/sync/task_lock.rs"]
mod task_lock;

mod shim {
    pub use loom::sync::atomic::{AtomicU64, AtomicUsize};

    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}
