//! Runs a call that blocks on a thread of its own. tokio's pool would panic at the limit of threads.

use std::io;

/// Starts the call now.
pub fn off_thread<T: Send + 'static>(
    call: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = io::Result<T>> {
    let (sender, result) = tokio::sync::oneshot::channel();
    let started = std::thread::Builder::new().spawn(move || drop(sender.send(call())));
    async {
        started.map_err(|error| io::Error::other(towline::Error::no_thread(error)))?;
        result.await.map_err(io::Error::other)
    }
}
