//! Every setting, in one table: its default, and how it is read, checked and shown.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::allow::Allow;
use super::parse::{self};
use super::rules::{DeviceRule, InterfaceRule};
use super::secret::{A_SECRET, Secret};
use super::show::Show;
use super::{AddressFamily, Encryption, IoDriver, Transport, Trust};
use crate::limits;

/// How one setting is read, checked and shown. Fields set in code and variables get the same check.
pub(super) struct Setting {
    pub(super) variable: &'static str,
    pub(super) accepts: &'static str,
    pub(super) set: fn(&mut Config, &str) -> Option<()>,
    pub(super) is_valid: fn(&Config) -> bool,
    pub(super) show: fn(&Config) -> String,
}

/// Makes `Config`, its defaults and `SETTINGS` from one table. A row has the variable, the field and its
/// default. Then come whether the text keeps its case, the parser, the check, and the description of
/// valid values that an error gives. A row may end with its own way of showing the value.
macro_rules! settings {
    (@lowercase $text:ident) => { &$text.to_ascii_lowercase() };
    (@verbatim $text:ident) => { $text };
    (@show) => { Show::show };
    (@show $show:expr) => { $show };
    ($($variable:literal $field:ident: $type:ty = $default:expr, $case:ident $parse:expr, $is_valid:expr, $accepts:expr $(, $show:expr)?;)+) => {
        /// An engine's settings. Start from [`Config::from_env`] or [`Config::default`], and set fields.
        ///
        #[doc = include_str!("../../docs/configuration.md")]
        #[derive(Clone, PartialEq)]
        #[non_exhaustive]
        pub struct Config {
            $(#[doc = concat!("`", $variable, "`")] pub $field: $type,)+
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($field: $default,)+ }
            }
        }

        pub(super) const SETTINGS: &[Setting] = &[$(Setting {
            variable: $variable,
            accepts: $accepts,
            set: |config, text| $parse(settings!(@$case text)).map(|value| config.$field = value),
            is_valid: |config| $is_valid(&config.$field),
            show: |config| settings!(@show $($show)?)(&config.$field),
        },)+];
    };
}

fn within<T: PartialOrd>(range: RangeInclusive<T>) -> impl Fn(&T) -> bool {
    move |value| range.contains(value)
}

fn auto_or<T: PartialOrd>(range: RangeInclusive<T>) -> impl Fn(&Option<T>) -> bool {
    move |value| value.as_ref().is_none_or(|value| range.contains(value))
}

const BUFFERS: RangeInclusive<u64> = 4096..=1 << 30;
const A_BUFFER: &str = "auto, or a size from 4KiB to 1GiB";
const KEEPALIVES: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(9 * 3600);
const A_KEEPALIVE: &str = "a duration from 1s to 9h";
pub(crate) const DURATIONS: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(24 * 3600);
const A_DURATION: &str = "a duration from 10ms to 24h, such as 500ms or 30s";

settings! {
    "TOWLINE_TRANSPORTS" transports: Vec<Transport> = default_transports(),
        lowercase |text| parse::list(text, &default_transports()), |list: &Vec<_>| !list.is_empty(),
        "a list of local, verbs, libfabric and tcp";
    "TOWLINE_IO" io: Option<IoDriver> = None, lowercase parse::or_auto, |_| true, "uring, epoll or auto";
    // The extra thread keeps a connection's short transfers apart from its long ones.
    "TOWLINE_WORKERS" workers: usize = most_lanes() + 1,
        lowercase parse::count, within(1..=256), "a number from 1 to 256";
    "TOWLINE_TCP_LANES" tcp_lanes: usize = cores().min(4),
        lowercase parse::count, within(1..=limits::LANES - 1), "a number from 1 to 32";
    "TOWLINE_TCP_MAX_LANES" tcp_max_lanes: usize = most_lanes(),
        lowercase parse::count, within(1..=limits::LANES - 1), "a number from 1 to 32";
    "TOWLINE_NUMA_AFFINITY" numa_affinity: bool = true, lowercase parse::switch, |_| true, "on or off";
    "TOWLINE_TCP_SLICE_SIZE" tcp_slice_size: u64 = 4 << 20,
        lowercase parse::size, within(4096..=limits::SLICE_BYTES as u64), "a size from 4KiB to 4MiB";
    "TOWLINE_TCP_WINDOW" tcp_window: u64 = 16 << 20,
        lowercase parse::size, within(4096..=512 << 20), "a size from 4KiB to 512MiB";
    "TOWLINE_TCP_CONGESTION" tcp_congestion: Option<String> = None,
        lowercase parse::or_auto, is_algorithm,
        "auto, or a name from /proc/sys/net/ipv4/tcp_available_congestion_control";
    "TOWLINE_LOCAL_PULL" local_pull: bool = true, lowercase parse::switch, |_| true, "on or off";
    "TOWLINE_POOL_MAX_MAPPED" pool_max_mapped: u64 = 4 << 30,
        lowercase parse::size, within(4096..=1 << 46), "a size from 4KiB to 65536GiB";
    "TOWLINE_TIMEOUT" timeout: Duration = Duration::from_secs(10),
        lowercase parse::duration, within(DURATIONS), A_DURATION;
    "TOWLINE_PEER_TIMEOUT" peer_timeout: Duration = Duration::from_secs(20),
        lowercase parse::duration, within(DURATIONS), A_DURATION;
    "TOWLINE_CONNECT_TIMEOUT" connect_timeout: Duration = Duration::from_secs(10),
        lowercase parse::duration, within(DURATIONS), A_DURATION;
    "TOWLINE_MAX_CONNECTIONS" max_connections: usize = 4096,
        lowercase parse::count, within(1..=1 << 20), "a number from 1 to 1048576";
    "TOWLINE_CONNECT_RETRIES" connect_retries: usize = 2,
        lowercase parse::count, within(0..=100_000), "a number from 0 to 100000";
    "TOWLINE_MAX_HANDSHAKES" max_handshakes: usize = 1024,
        lowercase parse::count, within(1..=1 << 20), "a number from 1 to 1048576";
    "TOWLINE_PORT_RANGE" port_range: Option<RangeInclusive<u16>> = None,
        lowercase |text| parse::optional(text, parse::ports), |range: &Option<RangeInclusive<u16>>| range.as_ref().is_none_or(|range| !range.is_empty() && *range.start() > 0),
        "auto, or LOW-HIGH such as 7400-7499";
    "TOWLINE_INTERFACES" interfaces: Vec<String> = Vec::new(),
        verbatim parse::names, |list: &Vec<String>| list.iter().all(|item| InterfaceRule::parse(item).is_some()),
        "auto, or a list such as eth,=ib0,10.0.0.0/8 or ^docker";
    "TOWLINE_ADDRESS_FAMILIES" address_families: Vec<AddressFamily> = AddressFamily::ALL.to_vec(),
        lowercase |text| parse::list(text, AddressFamily::ALL), |list: &Vec<_>| !list.is_empty(),
        "a list of ipv4 and ipv6, best first";
    "TOWLINE_TAG" tag: String = String::new(),
        verbatim |text: &str| Some(text.into()), |tag: &String| tag.len() <= limits::TAG_BYTES,
        "a text of up to 256 bytes";
    "TOWLINE_ALLOW" allow: Option<Vec<Allow>> = None,
        verbatim parse::allow_list, |list: &Option<Vec<_>>| list.as_ref().is_none_or(|list| list.len() <= limits::ALLOW_RULES),
        "all, none, or rules such as \"10.0.0.0/8 tag=prefill max=16, ::1\"";
    "TOWLINE_SECRET" secret: Option<Secret> = None,
        verbatim parse::secret, is_secret, A_SECRET;
    "TOWLINE_SECRET_FILE" secret_file: Option<PathBuf> = None, verbatim parse::or_auto, |_| true, "a path";
    "TOWLINE_OLD_SECRET" old_secret: Option<Secret> = None,
        verbatim parse::secret, is_secret, A_SECRET;
    "TOWLINE_OLD_SECRET_FILE" old_secret_file: Option<PathBuf> = None,
        verbatim parse::or_auto, |_| true, "a path";
    "TOWLINE_TICKET_NEEDS_SECRET" ticket_needs_secret: bool = false,
        lowercase parse::switch, |_| true, "on or off";
    "TOWLINE_TRUST" trust: Trust = Trust::Credentials,
        lowercase |text: &str| text.parse().ok(), |_| true, "credentials or network";
    "TOWLINE_ENCRYPTION" encryption: Encryption = Encryption::On,
        lowercase |text: &str| text.parse().ok(), |_| true, "on, off or required";
    "TOWLINE_METRICS" metrics: Option<String> = None,
        verbatim parse::unless_off, |address: &Option<String>| address.as_ref().is_none_or(|it| it.contains(':')),
        "off, or HOST:PORT such as 0.0.0.0:9464",
        |address: &Option<String>| address.clone().unwrap_or("off".into());
    "TOWLINE_TCP_NO_DELAY" tcp_no_delay: bool = true, lowercase parse::switch, |_| true, "on or off";
    "TOWLINE_TCP_SEND_BUFFER" tcp_send_buffer: Option<u64> = None,
        lowercase |text| parse::optional(text, parse::size), auto_or(BUFFERS), A_BUFFER;
    "TOWLINE_TCP_RECEIVE_BUFFER" tcp_receive_buffer: Option<u64> = None,
        lowercase |text| parse::optional(text, parse::size), auto_or(BUFFERS), A_BUFFER;
    "TOWLINE_TCP_SYN_COUNT" tcp_syn_count: Option<u8> = None,
        lowercase parse::count_or_auto, auto_or(1..=127), "auto, or a number from 1 to 127";
    "TOWLINE_TCP_KEEPALIVE_IDLE" tcp_keepalive_idle: Duration = Duration::from_secs(10),
        lowercase parse::duration, within(KEEPALIVES), A_KEEPALIVE;
    "TOWLINE_TCP_KEEPALIVE_INTERVAL" tcp_keepalive_interval: Duration = Duration::from_secs(2),
        lowercase parse::duration, within(KEEPALIVES), A_KEEPALIVE;
    "TOWLINE_TCP_KEEPALIVE_COUNT" tcp_keepalive_count: u8 = 5,
        lowercase parse::count, within(0..=127), "a number from 0 to 127";
    "TOWLINE_TCP_USER_TIMEOUT" tcp_user_timeout: Option<Duration> = None,
        lowercase |text| parse::optional(text, parse::duration), auto_or(DURATIONS),
        "auto, or a duration from 10ms to 24h";
    "TOWLINE_RDMA_DEVICES" rdma_devices: Vec<String> = Vec::new(),
        verbatim parse::names, |list: &Vec<String>| list.iter().all(|item| DeviceRule::parse(item).is_some()),
        "auto, or a list such as mlx5_0,mlx5_1:2 or ^mlx5_4";
    "TOWLINE_RDMA_PORT" rdma_port: Option<u8> = None,
        lowercase parse::count_or_auto, auto_or(1..=255), "auto, or a number from 1 to 255";
    "TOWLINE_RDMA_GID_INDEX" rdma_gid_index: Option<u8> = None,
        lowercase parse::count_or_auto, |_| true, "auto, or a number from 0 to 255";
    "TOWLINE_RDMA_MTU" rdma_mtu: u64 = 4096,
        lowercase parse::size, |mtu| [256, 512, 1024, 2048, 4096].contains(mtu), "256, 512, 1024, 2048 or 4096";
    "TOWLINE_RDMA_TRAFFIC_CLASS" rdma_traffic_class: u8 = 0,
        lowercase parse::count, |_| true, "a number from 0 to 255";
    "TOWLINE_RDMA_SERVICE_LEVEL" rdma_service_level: u8 = 0,
        lowercase parse::count, within(0..=15), "a number from 0 to 15";
    "TOWLINE_RDMA_PKEY_INDEX" rdma_pkey_index: u8 = 0,
        lowercase parse::count, |_| true, "a number from 0 to 255";
    "TOWLINE_RDMA_RELAXED_ORDERING" rdma_relaxed_ordering: bool = true,
        lowercase parse::switch, |_| true, "on or off";
    // Eight tries of half a second outlast a burst of pause frames, and end within the rail timeout.
    "TOWLINE_RDMA_ACK_TIMEOUT" rdma_ack_timeout: u8 = 17,
        lowercase parse::count, within(0..=31), "an exponent from 0 to 31";
    "TOWLINE_RDMA_RETRY_COUNT" rdma_retry_count: u8 = 7,
        lowercase parse::count, within(0..=7), "a number from 0 to 7";
    "TOWLINE_RDMA_DEVICE_AFFINITY" rdma_device_affinity: bool = false,
        lowercase parse::switch, |_| true, "on or off";
    "TOWLINE_RDMA_QUEUE_PAIRS" rdma_queue_pairs: Option<usize> = None,
        lowercase parse::count_or_auto, auto_or(1..=limits::QUEUE_PAIRS), "auto, or a number from 1 to 32";
    "TOWLINE_RDMA_WORKERS" rdma_workers: usize = 1,
        lowercase parse::count, within(1..=8), "a number from 1 to 8";
    "TOWLINE_RDMA_SHARDS" rdma_shards: usize = 1,
        lowercase parse::count, within(1..=64), "a number from 1 to 64";
    "TOWLINE_RDMA_CQ_DEPTH" rdma_cq_depth: usize = 16_384,
        lowercase parse::count, within(2..=1 << 20), "a number from 2 to 1048576";
    "TOWLINE_RDMA_OUTSTANDING" rdma_outstanding: usize = 256,
        lowercase parse::count, within(2..=1 << 16), "a number from 2 to 65536";
    "TOWLINE_RDMA_REQUESTS_PER_POST" rdma_requests_per_post: usize = 64,
        lowercase parse::count, within(2..=1024), "a number from 2 to 1024";
    "TOWLINE_RDMA_POLL_BATCH" rdma_poll_batch: usize = 64,
        lowercase parse::count, within(1..=256), "a number from 1 to 256";
    "TOWLINE_RDMA_SLICE_SIZE" rdma_slice_size: u64 = 0,
        lowercase parse::size, within(0..=1 << 30), "a size up to 1GiB, or 0 for no cutting";
    "TOWLINE_RDMA_FRAGMENT_LIMIT" rdma_fragment_limit: u64 = 4096,
        lowercase parse::size, within(0..=1 << 30), "a size up to 1GiB";
    "TOWLINE_RDMA_SGE" rdma_sge: usize = 4, lowercase parse::count, within(1..=32), "a number from 1 to 32";
    "TOWLINE_RDMA_INLINE_SIZE" rdma_inline_size: u64 = 64,
        lowercase parse::size, within(0..=1024), "a size up to 1KiB";
    "TOWLINE_RDMA_SPIN" rdma_spin: Duration = Duration::from_micros(100),
        lowercase parse::duration, within(Duration::ZERO..=Duration::from_secs(1)),
        "a duration up to 1s, such as 100us";
    "TOWLINE_RDMA_RAIL_TIMEOUT" rdma_rail_timeout: Duration = Duration::from_secs(5),
        lowercase parse::duration, within(DURATIONS), A_DURATION;
    "TOWLINE_RDMA_DRAIN_TIMEOUT" rdma_drain_timeout: Duration = Duration::from_millis(500),
        lowercase parse::duration, within(DURATIONS), A_DURATION;
    "TOWLINE_RDMA_LIBRARY" rdma_library: PathBuf = "libibverbs.so.1".into(),
        verbatim |text: &str| Some(text.into()), |path: &PathBuf| is_library(path),
        "the name or path of a shared library, such as libibverbs.so.1";
    "TOWLINE_LIBFABRIC_LIBRARY" libfabric_library: PathBuf = "libfabric.so.1".into(),
        verbatim |text: &str| Some(text.into()), |path: &PathBuf| is_library(path),
        "the name or path of a shared library, such as libfabric.so.1";
}

/// Whether the host has an Elastic Fabric Adapter, the RDMA device of AWS.
pub(crate) fn has_efa() -> bool {
    let devices = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let mut drivers =
        devices.flat_map(|device| std::fs::read_link(device.path().join("device/driver")));
    drivers.any(|driver| driver.ends_with("efa"))
}

/// Anywhere else, libfabric would only offer a slower TCP that is not encrypted.
fn default_transports() -> Vec<Transport> {
    Transport::ALL.iter().copied().filter(|&it| it != Transport::Libfabric || has_efa()).collect()
}

fn is_library(path: &Path) -> bool {
    path.to_string_lossy().contains(".so")
}

/// The standard library counts the cgroup's CPU quota too, and not only the cores that we may run on.
fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn most_lanes() -> usize {
    cores().min(limits::LANES - 1)
}

fn is_secret(secret: &Option<Secret>) -> bool {
    secret.as_ref().is_none_or(Secret::is_valid)
}

fn is_algorithm(name: &Option<String>) -> bool {
    let is_word =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    name.as_ref().is_none_or(|name| (1..16).contains(&name.len()) && is_word(name))
}
