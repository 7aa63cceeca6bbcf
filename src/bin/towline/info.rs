//! `towline info`

use anyhow::Result;
use indicatif::HumanBytes;
use towline::{Config, Engine, IoDriver, Transport};

use crate::terminal::say;

pub fn run() -> Result<()> {
    let config = Config::from_env()?;
    let engine = Engine::new(config.clone());
    let chosen = engine.as_ref().ok().map(Engine::io_driver);

    say(format_args!("towline {}\n\nI/O drivers", env!("CARGO_PKG_VERSION")))?;
    for &driver in IoDriver::ALL {
        row(
            driver,
            driver.probe(),
            if chosen == Some(driver) { "works, in use" } else { "works" },
        )?;
    }
    say("\nTransports")?;
    for &transport in Transport::ALL {
        let allowed = config.transports.contains(&transport);
        row(
            transport,
            transport.probe(),
            if allowed { "works" } else { "works, but TOWLINE_TRANSPORTS leaves it out" },
        )?;
    }
    say("\nSettings")?;
    for (variable, value) in [
        ("TOWLINE_WORKERS", config.workers.to_string()),
        ("TOWLINE_TCP_LANES", config.tcp_lanes.to_string()),
        ("TOWLINE_TCP_SLICE_SIZE", HumanBytes(config.tcp_slice_size).to_string()),
        ("TOWLINE_TCP_WINDOW", HumanBytes(config.tcp_window).to_string()),
        ("TOWLINE_TCP_CONGESTION", congestion_control(&config)),
        ("TOWLINE_TIMEOUT", format!("{:?}", config.timeout)),
        ("TOWLINE_PEER_TIMEOUT", format!("{:?}", config.peer_timeout)),
        ("TOWLINE_CONNECT_TIMEOUT", format!("{:?}", config.connect_timeout)),
        ("TOWLINE_MAX_CONNECTIONS", config.max_connections.to_string()),
    ] {
        say(format_args!("  {variable:<25}{value}"))?;
    }
    Ok(engine.map(drop)?)
}

fn row(name: impl std::fmt::Display, trial: towline::Result<()>, if_it_works: &str) -> Result<()> {
    match trial {
        Ok(()) => say(format_args!("  {name:<7}{if_it_works}")),
        Err(reason) => say(format_args!("  {name:<7}unavailable: {reason}")),
    }
}

/// The setting, or else the system's default.
pub fn congestion_control(config: &Config) -> String {
    config.tcp_congestion.clone().unwrap_or_else(|| {
        let system = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control");
        system.map_or_else(|_| "unknown".into(), |name| name.trim().into())
    })
}
