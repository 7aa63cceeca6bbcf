//! The threads that make slow verbs calls. They start on demand, and end when idle.

use tokio::runtime::{Builder, Handle, Runtime};

use crate::error::{Error, Result};

pub(super) struct Pools {
    /// Opens queue pairs, which can wait seconds for a neighbour, and unpins memory.
    pub(super) general: Handle,
    /// Only destroys queue pairs, so that a fence waits behind nothing else.
    pub(super) fences: Handle,
    _runtimes: [Pool; 2],
}

struct Pool(Option<Runtime>);

impl Pools {
    pub(super) fn new() -> Result<Self> {
        let pool = |threads| {
            let runtime = Builder::new_current_thread()
                .thread_name("towline-verbs")
                .max_blocking_threads(threads)
                .build();
            let runtime = runtime.map_err(|error| Error::io("cannot start a runtime", &error))?;
            Ok::<_, Error>((runtime.handle().clone(), Pool(Some(runtime))))
        };
        let ((general, first), (fences, second)) = (pool(256)?, pool(32)?);
        Ok(Self { general, fences, _runtimes: [first, second] })
    }
}

/// Whether other peers wait while this thread does.
pub(super) fn is_on_shared_thread() -> bool {
    let is_shared = |name: &str| name.starts_with("towline-io") || name == "towline-cq";
    std::thread::current().name().is_some_and(is_shared)
}

impl Drop for Pool {
    /// A call that has not begun is dropped, which destroys whatever it owns.
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
