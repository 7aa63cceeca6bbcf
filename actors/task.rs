//! Starts tasks under a name, which both tracing and tokio-console show.

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;
use tracing::Instrument;

use crate::error::{Error, Result};

fn span(name: &str) -> tracing::Span {
    tracing::info_span!(parent: None, "actor", name)
}

pub(super) fn spawn<T: Send + 'static>(
    runtime: &Handle,
    name: &str,
    task: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    let task = task.instrument(span(name));
    #[cfg(all(tokio_unstable, feature = "console"))]
    return tokio::task::Builder::new().name(name).spawn_on(task, runtime).expect("it never fails");
    #[cfg(not(all(tokio_unstable, feature = "console")))]
    runtime.spawn(task)
}

pub(super) fn spawn_local(name: &str, task: impl Future<Output = ()> + 'static) -> JoinHandle<()> {
    let task = task.instrument(span(name));
    #[cfg(all(tokio_unstable, feature = "console"))]
    return tokio::task::Builder::new().name(name).spawn_local(task).expect("it never fails");
    #[cfg(not(all(tokio_unstable, feature = "console")))]
    tokio::task::spawn_local(task)
}

/// A runtime that does not wait for its blocking calls when dropped: a name server or a disk may
/// take any time.
pub(super) struct Detaching(Option<Runtime>);

impl Detaching {
    pub(super) fn start() -> Result<Self> {
        let runtime =
            Builder::new_current_thread().thread_name("towline-blocking").enable_all().build();
        Ok(Self(Some(runtime.map_err(|error| Error::io("cannot start a runtime", &error))?)))
    }

    pub(super) fn handle(&self) -> &Handle {
        self.0.as_ref().expect("only dropping takes it").handle()
    }

    pub(super) fn run(self, name: &str, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(runtime) = &self.0 {
            let _ = runtime.block_on(spawn(runtime.handle(), name, task));
        }
    }
}

impl Drop for Detaching {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
