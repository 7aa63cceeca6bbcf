//! The engine's log goes to standard error, since a foreign caller cannot subscribe to it.

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Only the first call has an effect. Each shared library has its own copy of `tracing`, so this
/// displaces nobody's subscriber.
pub fn start() {
    let typed = std::env::var_os("TOWLINE_LOG").unwrap_or_default();
    let level = match typed.to_string_lossy().trim() {
        "" => Ok(LevelFilter::WARN),
        level => level.parse(),
    };
    let wanted = *level.as_ref().unwrap_or(&LevelFilter::WARN);
    let filter = Targets::new().with_target("towline", wanted).with_target("flagcx", wanted);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(false);
    let is_first =
        tracing_subscriber::registry().with(lines.with_filter(filter)).try_init().is_ok();
    if is_first && level.is_err() {
        tracing::warn!(
            "TOWLINE_LOG is {typed:?}, but it takes off, error, warn, info, debug or trace"
        );
    }
}
