//! Settings. `docs/configuration.md` is their reference.

mod parse;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::limits;

/// A way of moving bytes between two engines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// RDMA verbs. Not implemented in this release.
    Verbs,
    /// Same-host copies. Not implemented in this release.
    Local,
    /// TCP.
    Tcp,
}

/// How an engine drives its TCP lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IoDriver {
    /// io_uring.
    Uring,
    /// epoll, which works where io_uring is refused.
    Epoll,
}

/// Gives an enum its list of values, and names that print and parse.
macro_rules! named {
    ($type:ident, $($variant:ident = $name:literal $(| $alias:literal)*),+) => {
        impl $type {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),+];
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name),+ })
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($name $(| $alias)* => Ok(Self::$variant),)+
                    _ => Err(Error::invalid(format!("{text:?} is not one of {}", [$($name),+].join(", ")))),
                }
            }
        }
    };
}

named!(Transport, Verbs = "verbs" | "rdma", Local = "local", Tcp = "tcp");
named!(IoDriver, Uring = "uring" | "io_uring" | "io-uring", Epoll = "epoll");

/// An engine's settings. Start from [`Config::from_env`] or [`Config::default`], and set fields.
///
#[doc = include_str!("../../docs/configuration.md")]
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// `TOWLINE_TRANSPORTS`
    pub transports: Vec<Transport>,
    /// `TOWLINE_IO`
    pub io: Option<IoDriver>,
    /// `TOWLINE_WORKERS`
    pub workers: usize,
    /// `TOWLINE_TCP_LANES`
    pub tcp_lanes: usize,
    /// `TOWLINE_TCP_SLICE_SIZE`
    pub tcp_slice_size: u64,
    /// `TOWLINE_TCP_WINDOW`
    pub tcp_window: u64,
    /// `TOWLINE_TCP_CONGESTION`
    pub tcp_congestion: Option<String>,
    /// `TOWLINE_TIMEOUT`
    pub timeout: Duration,
    /// `TOWLINE_PEER_TIMEOUT`
    pub peer_timeout: Duration,
    /// `TOWLINE_CONNECT_TIMEOUT`
    pub connect_timeout: Duration,
    /// `TOWLINE_MAX_CONNECTIONS`
    pub max_connections: usize,
}

impl Default for Config {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            transports: Transport::ALL.to_vec(),
            io: None,
            workers: cores.min(4),
            tcp_lanes: cores.min(4),
            tcp_slice_size: 4 << 20,
            tcp_window: 16 << 20,
            tcp_congestion: None,
            timeout: Duration::from_secs(10),
            peer_timeout: Duration::from_secs(20),
            connect_timeout: Duration::from_secs(10),
            max_connections: 4096,
        }
    }
}

/// Everything that is known about one setting, so that code and variables obey the same rule.
struct Setting {
    variable: &'static str,
    accepts: &'static str,
    set: fn(&mut Config, &str) -> Option<()>,
    is_valid: fn(&Config) -> bool,
}

macro_rules! setting {
    ($variable:literal, $field:ident, $parse:expr, $is_valid:expr, $accepts:expr) => {
        Setting {
            variable: $variable,
            accepts: $accepts,
            set: |config, text| $parse(text).map(|value| config.$field = value),
            is_valid: |config| $is_valid(&config.$field),
        }
    };
}

fn within<T: PartialOrd>(range: RangeInclusive<T>) -> impl Fn(&T) -> bool {
    move |value| range.contains(value)
}

pub(crate) const DURATIONS: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(24 * 3600);
const A_DURATION: &str = "a duration from 10ms to 24h, such as 500ms or 30s";

#[rustfmt::skip]
const SETTINGS: &[Setting] = &[
    setting!("TOWLINE_TRANSPORTS", transports, parse::transports, |list: &Vec<_>| !list.is_empty(),
        "a list of verbs, local and tcp"),
    setting!("TOWLINE_IO", io, parse::or_auto, |_| true,
        "uring, epoll or auto"),
    setting!("TOWLINE_WORKERS", workers, parse::count, within(1..=256),
        "a number from 1 to 256"),
    setting!("TOWLINE_TCP_LANES", tcp_lanes, parse::count, within(1..=limits::LANES - 1),
        "a number from 1 to 16"),
    setting!("TOWLINE_TCP_SLICE_SIZE", tcp_slice_size, parse::size, within(4096..=limits::SLICE_BYTES as u64),
        "a size from 4KiB to 4MiB"),
    setting!("TOWLINE_TCP_WINDOW", tcp_window, parse::size, within(4096..=512 << 20),
        "a size from 4KiB to 512MiB"),
    setting!("TOWLINE_TCP_CONGESTION", tcp_congestion, parse::or_auto, is_algorithm,
        "auto, or a name from /proc/sys/net/ipv4/tcp_available_congestion_control"),
    setting!("TOWLINE_TIMEOUT", timeout, parse::duration, within(DURATIONS), A_DURATION),
    setting!("TOWLINE_PEER_TIMEOUT", peer_timeout, parse::duration, within(DURATIONS), A_DURATION),
    setting!("TOWLINE_CONNECT_TIMEOUT", connect_timeout, parse::duration, within(DURATIONS), A_DURATION),
    setting!("TOWLINE_MAX_CONNECTIONS", max_connections, parse::count, within(1..=1 << 20),
        "a number from 1 to 1048576"),
];

fn is_algorithm(name: &Option<String>) -> bool {
    let is_word =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    name.as_ref().is_none_or(|name| (1..16).contains(&name.len()) && is_word(name))
}

impl Config {
    /// The defaults, changed by the `TOWLINE_*` variables that are set and not empty.
    pub fn from_env() -> Result<Self> {
        for (name, _) in std::env::vars_os() {
            let known =
                name == "TOWLINE_LOG" || SETTINGS.iter().any(|setting| name == setting.variable);
            if !known && name.as_encoded_bytes().starts_with(b"TOWLINE_") {
                tracing::warn!("{name:?} is not a setting, and has no effect");
            }
        }
        Self::from_variables(|name| std::env::var_os(name))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let mut config = Self::default();
        for Setting { variable, accepts, set, is_valid } in SETTINGS {
            let Some(value) = lookup(variable) else { continue };
            let value = value.to_string_lossy();
            let text = value.trim().to_ascii_lowercase();
            if !text.is_empty() && (set(&mut config, &text).is_none() || !is_valid(&config)) {
                return Err(Error::invalid(format!(
                    "{variable} is {value:?}, but it takes {accepts}"
                )));
            }
        }
        Ok(config)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Some(Setting { variable, accepts, .. }) = SETTINGS.iter().find(|s| !(s.is_valid)(self))
        else {
            return Ok(());
        };
        let field = variable.trim_start_matches("TOWLINE_").to_ascii_lowercase();
        Err(Error::invalid(format!("Config::{field} ({variable}) takes {accepts}")))
    }
}
