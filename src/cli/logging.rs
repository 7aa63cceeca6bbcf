//! Sends the engine's log to standard error, at the level that `TOWLINE_LOG` gives.

use std::io::IsTerminal;

use anyhow::{Result, anyhow};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Starts logging. A client is silent by default, so that its failure is one line. It still warns of a
/// misspelt setting. A server also says who pulls what.
pub fn start(is_server: bool, is_diagnosis: bool) -> Result<()> {
    let typed = std::env::var_os("TOWLINE_LOG").unwrap_or_default();
    let level = match typed.to_string_lossy().trim() {
        "" if is_server || is_diagnosis => LevelFilter::WARN,
        "" => LevelFilter::OFF,
        level => level.parse().map_err(|_| {
            anyhow!("TOWLINE_LOG is {typed:?}, but it takes off, error, warn, info, debug or trace")
        })?,
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal());
    let unless_typed = |default| if typed.is_empty() { default } else { level };
    let targets = Targets::new()
        .with_target("towline", level)
        .with_target("towline::config", unless_typed(LevelFilter::WARN))
        .with_target(
            "towline::access",
            unless_typed(if is_server { LevelFilter::INFO } else { level }),
        );
    let subscriber = tracing_subscriber::registry().with(lines.with_filter(targets));
    // Only a server starts tokio-console, since two processes on one host cannot share its port.
    #[cfg(all(feature = "console", tokio_unstable))]
    let subscriber = subscriber.with(is_server.then(console_subscriber::spawn));
    #[cfg(all(feature = "console", not(tokio_unstable)))]
    if is_server {
        crate::cli::terminal::complain(
            "tokio-console needs a build with RUSTFLAGS=\"--cfg tokio_unstable\"",
        );
    }
    Ok(subscriber.try_init()?)
}
