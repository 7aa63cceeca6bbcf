//! The runtime of one I/O thread, on io_uring or on epoll. Only that thread's tasks use it.

use std::rc::Rc;

use super::numa::ThreadAffinity;
use super::runnable::Runnable;
use super::uring::Uring;
use crate::config::IoDriver;
use crate::error::{Error, Result, limit_behind};

pub(crate) struct Driver {
    /// `None` on epoll.
    pub(crate) uring: Option<Uring>,
    pub(crate) runnable: Runnable,
    /// `None` where there is only one NUMA node to run on.
    pub(crate) affinity: Option<ThreadAffinity>,
}

impl Driver {
    /// Runs `main` on this thread, which must not be in a runtime already.
    pub(crate) fn run<T>(
        kind: IoDriver,
        affinity: Option<ThreadAffinity>,
        main: impl AsyncFnOnce(Rc<Driver>) -> T,
    ) -> Result<T> {
        let uring = (kind == IoDriver::Uring).then(Uring::default);
        let driver = Rc::new(Self { uring, runnable: Runnable::default(), affinity });
        let main = main(Rc::clone(&driver));
        let result = match &driver.uring {
            Some(uring) => uring.block_on(main),
            None => (tokio::runtime::Builder::new_current_thread().enable_all().build())
                .map(|runtime| tokio::task::LocalSet::new().block_on(&runtime, main)),
        };
        result.map_err(|error| {
            let hint = match (kind, error.raw_os_error()) {
                (IoDriver::Uring, Some(libc::EPERM)) => {
                    " (refused by a seccomp profile or kernel.io_uring_disabled)"
                }
                (IoDriver::Uring, Some(libc::ENOSYS)) => {
                    " (refused by a seccomp profile, or not in this kernel)"
                }
                _ => "",
            };
            let limit = limit_behind(&error);
            Error::unsupported(format!("cannot start the {kind} driver{hint}: {error}{limit}"))
        })
    }

    /// Lets the thread's other tasks run, and takes in their I/O.
    pub(crate) async fn submit_and_yield(&self) {
        match &self.uring {
            Some(uring) => uring.submit().await,
            None => tokio::task::yield_now().await,
        }
    }

    /// Like `submit_and_yield`, but cheaper while the ring has nothing to submit.
    pub(crate) async fn yield_now(&self) {
        match &self.uring {
            Some(uring) if uring.has_unsubmitted() => uring.submit().await,
            _ => tokio::task::yield_now().await,
        }
    }
}

impl IoDriver {
    /// Tries this driver on this machine. The error says why it does not work.
    pub fn probe(self) -> Result<()> {
        let thread =
            std::thread::Builder::new().spawn(move || Driver::run(self, None, async |_| ()));
        let thread = thread.map_err(Error::no_thread)?;
        thread.join().unwrap_or_else(|_| Err(Error::unsupported("the trial panicked")))
    }
}
