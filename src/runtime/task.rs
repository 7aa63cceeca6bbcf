//! Starts tasks under a name, which both tracing and tokio-console show.

use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tracing::Instrument;

use super::threads::DetachedRuntime;
use crate::error::Result;

fn span(name: &str) -> tracing::Span {
    tracing::info_span!(parent: None, "actor", name)
}

pub(crate) fn spawn<T: Send + 'static>(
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

/// Makes a runtime for an actor that has a thread to itself.
pub(crate) fn runtime() -> Result<DetachedRuntime> {
    DetachedRuntime::start(|runtime| runtime.enable_all())
}

pub(crate) fn run(
    runtime: DetachedRuntime,
    name: &str,
    task: impl Future<Output = ()> + Send + 'static,
) {
    let _ = runtime.block_on(spawn(runtime.handle(), name, task));
}
