//! The threads that make slow verbs calls. They start on demand, and end when idle.

use tokio::runtime::Handle;

use crate::error::Result;
use crate::threads::Detaching;

pub(super) struct Pools {
    /// Opens queue pairs, which can wait seconds for a neighbour.
    pub(super) general: Handle,
    /// Only destroys queue pairs, so that a fence waits behind nothing else.
    pub(super) fences: Handle,
    _runtimes: [Detaching; 2],
}

impl Pools {
    pub(super) fn new() -> Result<Self> {
        let pool = |threads| {
            Detaching::start(|pool| pool.thread_name("towline-verbs").max_blocking_threads(threads))
        };
        let _runtimes = [pool(256)?, pool(32)?];
        let [general, fences] = _runtimes.each_ref().map(|runtime| runtime.handle().clone());
        Ok(Self { general, fences, _runtimes })
    }
}
