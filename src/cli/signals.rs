//! Waits for the signals that end a command.

use std::ffi::c_int;
use std::io;
use std::sync::Arc;

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use tokio::net::UnixStream;

/// Catches them from the call on, inside a runtime. The future gives the first.
pub fn catch() -> io::Result<impl Future<Output = c_int>> {
    // Once SIGXFSZ is caught, passing `ulimit -f` is an ordinary write error.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    let catch_one = |signal| {
        let (read, write) = UnixStream::pair()?;
        signal_hook::low_level::pipe::register(signal, write.into_std()?).map(|_| read)
    };
    let (interrupt, terminate) = (catch_one(SIGINT)?, catch_one(SIGTERM)?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.readable() => SIGINT,
            _ = terminate.readable() => SIGTERM,
        }
    })
}
