//! Settings. `docs/configuration.md` is their reference.

mod parse;
mod settings;
mod show;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

pub(crate) use self::parse::DeviceRule;
pub(crate) use self::settings::DURATIONS;
use self::settings::{SETTINGS, Setting};
use crate::error::{Error, Result};
use crate::{Allow, Secret};

/// A way of moving bytes between two engines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// RDMA verbs, on InfiniBand or RoCE.
    Verbs,
    /// Shared memory and direct copies, between processes on one host.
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

/// A version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AddressFamily {
    /// IPv4.
    Ipv4,
    /// IPv6.
    Ipv6,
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

named!(Transport, Local = "local", Verbs = "verbs" | "rdma", Tcp = "tcp");
named!(AddressFamily, Ipv4 = "ipv4" | "inet", Ipv6 = "ipv6" | "inet6");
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
    /// `TOWLINE_LOCAL_PULL`
    pub local_pull: bool,
    /// `TOWLINE_POOL_MAX_MAPPED`
    pub pool_max_mapped: u64,
    /// `TOWLINE_TIMEOUT`
    pub timeout: Duration,
    /// `TOWLINE_PEER_TIMEOUT`
    pub peer_timeout: Duration,
    /// `TOWLINE_CONNECT_TIMEOUT`
    pub connect_timeout: Duration,
    /// `TOWLINE_MAX_CONNECTIONS`
    pub max_connections: usize,
    /// `TOWLINE_CONNECT_RETRIES`
    pub connect_retries: usize,
    /// `TOWLINE_MAX_HANDSHAKES`
    pub max_handshakes: usize,
    /// `TOWLINE_PORT_RANGE`
    pub port_range: Option<RangeInclusive<u16>>,
    /// `TOWLINE_INTERFACES`
    pub interfaces: Vec<String>,
    /// `TOWLINE_ADDRESS_FAMILIES`
    pub address_families: Vec<AddressFamily>,
    /// `TOWLINE_TAG`
    pub tag: String,
    /// `TOWLINE_ALLOW`
    pub allow: Option<Vec<Allow>>,
    /// `TOWLINE_SECRET`
    pub secret: Option<Secret>,
    /// `TOWLINE_SECRET_FILE`
    pub secret_file: Option<PathBuf>,
    /// `TOWLINE_TCP_NO_DELAY`
    pub tcp_no_delay: bool,
    /// `TOWLINE_TCP_SEND_BUFFER`
    pub tcp_send_buffer: Option<u64>,
    /// `TOWLINE_TCP_RECEIVE_BUFFER`
    pub tcp_receive_buffer: Option<u64>,
    /// `TOWLINE_TCP_SYN_COUNT`
    pub tcp_syn_count: Option<u8>,
    /// `TOWLINE_TCP_KEEPALIVE_IDLE`
    pub tcp_keepalive_idle: Duration,
    /// `TOWLINE_TCP_KEEPALIVE_INTERVAL`
    pub tcp_keepalive_interval: Duration,
    /// `TOWLINE_TCP_KEEPALIVE_COUNT`
    pub tcp_keepalive_count: u8,
    /// `TOWLINE_TCP_USER_TIMEOUT`
    pub tcp_user_timeout: Option<Duration>,
    /// `TOWLINE_RDMA_DEVICES`
    pub rdma_devices: Vec<String>,
    /// `TOWLINE_RDMA_PORT`
    pub rdma_port: Option<u8>,
    /// `TOWLINE_RDMA_GID_INDEX`
    pub rdma_gid_index: Option<u8>,
    /// `TOWLINE_RDMA_MTU`
    pub rdma_mtu: u64,
    /// `TOWLINE_RDMA_TRAFFIC_CLASS`
    pub rdma_traffic_class: u8,
    /// `TOWLINE_RDMA_SERVICE_LEVEL`
    pub rdma_service_level: u8,
    /// `TOWLINE_RDMA_PKEY_INDEX`
    pub rdma_pkey_index: u8,
    /// `TOWLINE_RDMA_RELAXED_ORDERING`
    pub rdma_relaxed_ordering: bool,
    /// `TOWLINE_RDMA_ACK_TIMEOUT`
    pub rdma_ack_timeout: u8,
    /// `TOWLINE_RDMA_RETRY_COUNT`
    pub rdma_retry_count: u8,
    /// `TOWLINE_RDMA_DEVICE_AFFINITY`
    pub rdma_device_affinity: bool,
    /// `TOWLINE_RDMA_QUEUE_PAIRS`
    pub rdma_queue_pairs: Option<usize>,
    /// `TOWLINE_RDMA_WORKERS`
    pub rdma_workers: usize,
    /// `TOWLINE_RDMA_SHARDS`
    pub rdma_shards: usize,
    /// `TOWLINE_RDMA_CQ_DEPTH`
    pub rdma_cq_depth: usize,
    /// `TOWLINE_RDMA_OUTSTANDING`
    pub rdma_outstanding: usize,
    /// `TOWLINE_RDMA_REQUESTS_PER_POST`
    pub rdma_requests_per_post: usize,
    /// `TOWLINE_RDMA_POLL_BATCH`
    pub rdma_poll_batch: usize,
    /// `TOWLINE_RDMA_SLICE_SIZE`
    pub rdma_slice_size: u64,
    /// `TOWLINE_RDMA_FRAGMENT_LIMIT`
    pub rdma_fragment_limit: u64,
    /// `TOWLINE_RDMA_SGE`
    pub rdma_sge: usize,
    /// `TOWLINE_RDMA_INLINE_SIZE`
    pub rdma_inline_size: u64,
    /// `TOWLINE_RDMA_SPIN`
    pub rdma_spin: Duration,
    /// `TOWLINE_RDMA_RAIL_TIMEOUT`
    pub rdma_rail_timeout: Duration,
    /// `TOWLINE_RDMA_DRAIN_TIMEOUT`
    pub rdma_drain_timeout: Duration,
    /// `TOWLINE_RDMA_LIBRARY`
    pub rdma_library: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            transports: Transport::ALL.to_vec(),
            io: None,
            // The lane of short transfers then shares no thread with its connection's other lanes.
            workers: cores.min(4) + 1,
            tcp_lanes: cores.min(4),
            tcp_slice_size: 4 << 20,
            tcp_window: 16 << 20,
            tcp_congestion: None,
            local_pull: true,
            pool_max_mapped: 4 << 30,
            timeout: Duration::from_secs(10),
            peer_timeout: Duration::from_secs(20),
            connect_timeout: Duration::from_secs(10),
            max_connections: 4096,
            connect_retries: 2,
            max_handshakes: 1024,
            port_range: None,
            interfaces: Vec::new(),
            address_families: AddressFamily::ALL.to_vec(),
            tag: String::new(),
            allow: None,
            secret: None,
            secret_file: None,
            tcp_no_delay: true,
            tcp_send_buffer: None,
            tcp_receive_buffer: None,
            tcp_syn_count: None,
            tcp_keepalive_idle: Duration::from_secs(10),
            tcp_keepalive_interval: Duration::from_secs(2),
            tcp_keepalive_count: 5,
            tcp_user_timeout: None,
            rdma_devices: Vec::new(),
            rdma_port: None,
            rdma_gid_index: None,
            rdma_mtu: 4096,
            rdma_traffic_class: 0,
            rdma_service_level: 0,
            rdma_pkey_index: 0,
            rdma_relaxed_ordering: true,
            rdma_ack_timeout: 14,
            rdma_retry_count: 7,
            rdma_device_affinity: false,
            rdma_queue_pairs: None,
            rdma_workers: 1,
            rdma_shards: 1,
            rdma_cq_depth: 16_384,
            rdma_outstanding: 256,
            rdma_requests_per_post: 64,
            rdma_poll_batch: 64,
            rdma_slice_size: 0,
            rdma_fragment_limit: 4096,
            rdma_sge: 4,
            rdma_inline_size: 64,
            rdma_spin: Duration::from_micros(100),
            rdma_rail_timeout: Duration::from_secs(2),
            rdma_drain_timeout: Duration::from_millis(500),
            rdma_library: "libibverbs.so.1".into(),
        }
    }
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
        for Setting { variable, .. } in SETTINGS {
            if let Some(value) = lookup(variable) {
                config.set(variable, &value.to_string_lossy())?;
            }
        }
        Ok(config)
    }

    /// Takes `value` as the variable `name` would, whose case and `TOWLINE_` prefix do not matter.
    /// An empty value changes nothing, and neither does an error.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let upper = name.trim().to_ascii_uppercase();
        let wanted = format!("TOWLINE_{}", upper.strip_prefix("TOWLINE_").unwrap_or(&upper));
        let Some(Setting { variable, accepts, set, is_valid, .. }) =
            SETTINGS.iter().find(|setting| setting.variable == wanted)
        else {
            return Err(Error::invalid(format!("{name:?} is not a setting")));
        };
        let (text, mut changed) = (value.trim(), self.clone());
        if !text.is_empty() && (set(&mut changed, text).is_none() || !is_valid(&changed)) {
            let shown =
                if *variable == "TOWLINE_SECRET" { "set".into() } else { format!("{value:?}") };
            return Err(Error::invalid(format!("{variable} is {shown}, but it takes {accepts}")));
        }
        *self = changed;
        Ok(())
    }

    /// Every variable, with this configuration's value in a form that the variable takes. A secret
    /// shows as `(hidden)`.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        SETTINGS.iter().map(|setting| (setting.variable, (setting.show)(self)))
    }

    pub(crate) fn load_secret(&self) -> Result<Option<Secret>> {
        match (&self.secret, &self.secret_file) {
            (Some(_), Some(_)) => {
                Err(Error::invalid("TOWLINE_SECRET and TOWLINE_SECRET_FILE are both set"))
            }
            (secret, None) => Ok(secret.clone()),
            (None, Some(path)) => Secret::read(path).map(Some),
        }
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
