//! Starts threads and runtimes, and decides what dropping them waits for.

use std::thread::JoinHandle;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::sync::CancellationToken;

use super::numa::unconfined;
use crate::error::{Error, Result};

/// Whether the name of this thread says that it is an engine's.
pub(crate) fn is_on_engine_thread() -> bool {
    std::thread::current().name().is_some_and(|name| name.starts_with("towline-"))
}

/// A runtime that may be dropped inside another, as it is if its thread cannot start. tokio's own would panic.
pub(crate) struct DetachedRuntime(Option<Runtime>);

impl DetachedRuntime {
    pub(crate) fn start(configure: impl FnOnce(&mut Builder) -> &mut Builder) -> Result<Self> {
        let runtime = configure(&mut Builder::new_current_thread()).build();
        Ok(Self(Some(runtime.map_err(|error| Error::io("cannot start a runtime", &error))?)))
    }

    fn runtime(&self) -> &Runtime {
        self.0.as_ref().expect("only dropping takes it")
    }

    pub(crate) fn handle(&self) -> &Handle {
        self.runtime().handle()
    }

    pub(crate) fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.runtime().block_on(future)
    }
}

impl Drop for DetachedRuntime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// A group of threads. Dropping it cancels `stop`, and joins them.
#[derive(Default)]
pub(crate) struct Threads {
    pub(crate) stop: CancellationToken,
    pub(crate) handles: Vec<JoinHandle<()>>,
}

impl Threads {
    pub(crate) fn spawn(
        &mut self,
        name: String,
        main: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let thread = std::thread::Builder::new().name(name).spawn(unconfined(main));
        self.handles.push(thread.map_err(Error::no_thread)?);
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop.cancel();
        // The owner of lent memory, or a waker, may hold the engine's last handle and drop it on one of
        // these very threads. Joining them from there would deadlock.
        let this_thread = std::thread::current().id();
        if self.handles.iter().all(|handle| handle.thread().id() != this_thread) {
            self.handles.drain(..).for_each(|handle| drop(handle.join()));
        }
    }
}
