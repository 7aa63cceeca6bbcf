//! The engine's threads, and the rules for running work on them.
//!
//! - `workers` starts the I/O threads. Each has a `Driver`, on io_uring or on epoll.
//! - `task` and `task_set` start named tasks, and collect the results of background work.
//! - `numa` keeps a busy I/O thread near the memory that it copies.
//! - `pool` has the threads for calls that block.
//! - `wakers` and `fence` keep a program's own code from deadlocking an I/O thread.
//!
//! Nothing here knows of connections or of memory.

mod background;
mod descriptors;
mod driver;
pub(crate) mod fence;
mod numa;
mod pool;
mod runnable;
mod spin;
pub(crate) mod task;
mod task_set;
mod threads;
mod uring;
pub(crate) mod wakers;
mod workers;
pub(crate) use self::background::{BackgroundThread, KeepAlive};
pub(crate) use self::descriptors::has_spare_descriptors;
pub(crate) use self::driver::Driver;
pub(crate) use self::pool::BlockingPool;
pub(crate) use self::spin::Spin;
pub(crate) use self::task_set::TaskSet;
pub(crate) use self::threads::{DetachedRuntime, Threads, is_on_engine_thread};
pub(crate) use self::workers::Workers;
