//! The table of variables: how each is read, checked and shown.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::parse::{self, DeviceRule};
use super::show::Show;
use super::{AddressFamily, Config, Transport};
use crate::Secret;
use crate::interface::InterfaceRule;
use crate::limits;

/// Everything that is known about one setting, so that code and variables obey the same rule.
pub(super) struct Setting {
    pub(super) variable: &'static str,
    pub(super) accepts: &'static str,
    pub(super) set: fn(&mut Config, &str) -> Option<()>,
    pub(super) is_valid: fn(&Config) -> bool,
    pub(super) show: fn(&Config) -> String,
}

macro_rules! setting {
    ($variable:literal, $field:ident, $parse:expr, $is_valid:expr, $accepts:expr) => {
        setting!(verbatim $variable, $field, |text: &str| $parse(&text.to_ascii_lowercase()), $is_valid, $accepts)
    };
    (verbatim $variable:literal, $field:ident, $parse:expr, $is_valid:expr, $accepts:expr) => {
        Setting {
            variable: $variable,
            accepts: $accepts,
            set: |config, text| $parse(text).map(|value| config.$field = value),
            is_valid: |config| $is_valid(&config.$field),
            show: |config| config.$field.show(),
        }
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

#[rustfmt::skip]
pub(super) const SETTINGS: &[Setting] = &[
    setting!("TOWLINE_TRANSPORTS", transports, |text| parse::list(text, Transport::ALL), |list: &Vec<_>| !list.is_empty(),
        "a list of local, verbs and tcp"),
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
    setting!("TOWLINE_LOCAL_PULL", local_pull, parse::switch, |_| true,
        "on or off"),
    setting!("TOWLINE_POOL_MAX_MAPPED", pool_max_mapped, parse::size, within(4096..=1 << 46),
        "a size from 4KiB to 65536GiB"),
    setting!("TOWLINE_TIMEOUT", timeout, parse::duration, within(DURATIONS), A_DURATION),
    setting!("TOWLINE_PEER_TIMEOUT", peer_timeout, parse::duration, within(DURATIONS), A_DURATION),
    setting!("TOWLINE_CONNECT_TIMEOUT", connect_timeout, parse::duration, within(DURATIONS), A_DURATION),
    setting!("TOWLINE_MAX_CONNECTIONS", max_connections, parse::count, within(1..=1 << 20),
        "a number from 1 to 1048576"),
    setting!("TOWLINE_CONNECT_RETRIES", connect_retries, parse::count, within(0..=100_000),
        "a number from 0 to 100000"),
    setting!("TOWLINE_MAX_HANDSHAKES", max_handshakes, parse::count, within(1..=1 << 20),
        "a number from 1 to 1048576"),
    setting!("TOWLINE_PORT_RANGE", port_range, |text| parse::optional(text, parse::ports), |range: &Option<RangeInclusive<u16>>| range.as_ref().is_none_or(|range| !range.is_empty() && *range.start() > 0),
        "auto, or LOW-HIGH such as 7400-7499"),
    setting!(verbatim "TOWLINE_INTERFACES", interfaces, parse::names, |list: &Vec<String>| list.iter().all(|item| InterfaceRule::parse(item).is_some()),
        "auto, or a list such as eth,=ib0,10.0.0.0/8 or ^docker"),
    setting!("TOWLINE_ADDRESS_FAMILIES", address_families, |text| parse::list(text, AddressFamily::ALL), |list: &Vec<_>| !list.is_empty(),
        "a list of ipv4 and ipv6, best first"),
    setting!(verbatim "TOWLINE_TAG", tag, |text: &str| Some(text.into()), |tag: &String| tag.len() <= limits::TAG_BYTES,
        "a text of up to 256 bytes"),
    setting!(verbatim "TOWLINE_ALLOW", allow, parse::allow_list, |list: &Option<Vec<_>>| list.as_ref().is_none_or(|list| list.len() <= limits::ALLOW_RULES),
        "all, none, or rules such as \"10.0.0.0/8 tag=prefill max=16, ::1\""),
    setting!(verbatim "TOWLINE_SECRET", secret, parse::secret, |secret: &Option<Secret>| secret.as_ref().is_none_or(Secret::is_valid),
        "1 to 4096 bytes, and in a variable UTF-8 other than (hidden)"),
    setting!(verbatim "TOWLINE_SECRET_FILE", secret_file, parse::or_auto, |_| true,
        "a path"),
    setting!("TOWLINE_TCP_NO_DELAY", tcp_no_delay, parse::switch, |_| true,
        "on or off"),
    setting!("TOWLINE_TCP_SEND_BUFFER", tcp_send_buffer, |text| parse::optional(text, parse::size), auto_or(BUFFERS), A_BUFFER),
    setting!("TOWLINE_TCP_RECEIVE_BUFFER", tcp_receive_buffer, |text| parse::optional(text, parse::size), auto_or(BUFFERS), A_BUFFER),
    setting!("TOWLINE_TCP_SYN_COUNT", tcp_syn_count, parse::count_or_auto, auto_or(1..=127),
        "auto, or a number from 1 to 127"),
    setting!("TOWLINE_TCP_KEEPALIVE_IDLE", tcp_keepalive_idle, parse::duration, within(KEEPALIVES), A_KEEPALIVE),
    setting!("TOWLINE_TCP_KEEPALIVE_INTERVAL", tcp_keepalive_interval, parse::duration, within(KEEPALIVES), A_KEEPALIVE),
    setting!("TOWLINE_TCP_KEEPALIVE_COUNT", tcp_keepalive_count, parse::count, within(0..=127),
        "a number from 0 to 127"),
    setting!("TOWLINE_TCP_USER_TIMEOUT", tcp_user_timeout, |text| parse::optional(text, parse::duration), auto_or(DURATIONS),
        "auto, or a duration from 10ms to 24h"),
    setting!(verbatim "TOWLINE_RDMA_DEVICES", rdma_devices, parse::names, |list: &Vec<String>| list.iter().all(|item| DeviceRule::parse(item).is_some()),
        "auto, or a list such as mlx5_0,mlx5_1:2 or ^mlx5_4"),
    setting!("TOWLINE_RDMA_PORT", rdma_port, parse::count_or_auto, auto_or(1..=255),
        "auto, or a number from 1 to 255"),
    setting!("TOWLINE_RDMA_GID_INDEX", rdma_gid_index, parse::count_or_auto, |_| true,
        "auto, or a number from 0 to 255"),
    setting!("TOWLINE_RDMA_MTU", rdma_mtu, parse::size, |mtu| [256, 512, 1024, 2048, 4096].contains(mtu),
        "256, 512, 1024, 2048 or 4096"),
    setting!("TOWLINE_RDMA_TRAFFIC_CLASS", rdma_traffic_class, parse::count, |_| true,
        "a number from 0 to 255"),
    setting!("TOWLINE_RDMA_SERVICE_LEVEL", rdma_service_level, parse::count, within(0..=15),
        "a number from 0 to 15"),
    setting!("TOWLINE_RDMA_PKEY_INDEX", rdma_pkey_index, parse::count, |_| true,
        "a number from 0 to 255"),
    setting!("TOWLINE_RDMA_RELAXED_ORDERING", rdma_relaxed_ordering, parse::switch, |_| true,
        "on or off"),
    setting!("TOWLINE_RDMA_ACK_TIMEOUT", rdma_ack_timeout, parse::count, within(0..=31),
        "an exponent from 0 to 31"),
    setting!("TOWLINE_RDMA_RETRY_COUNT", rdma_retry_count, parse::count, within(0..=7),
        "a number from 0 to 7"),
    setting!("TOWLINE_RDMA_DEVICE_AFFINITY", rdma_device_affinity, parse::switch, |_| true,
        "on or off"),
    setting!("TOWLINE_RDMA_QUEUE_PAIRS", rdma_queue_pairs, parse::count_or_auto, auto_or(1..=limits::QUEUE_PAIRS),
        "auto, or a number from 1 to 8"),
    setting!("TOWLINE_RDMA_WORKERS", rdma_workers, parse::count, within(1..=8),
        "a number from 1 to 8"),
    setting!("TOWLINE_RDMA_SHARDS", rdma_shards, parse::count, within(1..=64),
        "a number from 1 to 64"),
    setting!("TOWLINE_RDMA_CQ_DEPTH", rdma_cq_depth, parse::count, within(2..=1 << 20),
        "a number from 2 to 1048576"),
    setting!("TOWLINE_RDMA_OUTSTANDING", rdma_outstanding, parse::count, within(2..=1 << 16),
        "a number from 2 to 65536"),
    setting!("TOWLINE_RDMA_REQUESTS_PER_POST", rdma_requests_per_post, parse::count, within(2..=1024),
        "a number from 2 to 1024"),
    setting!("TOWLINE_RDMA_POLL_BATCH", rdma_poll_batch, parse::count, within(1..=256),
        "a number from 1 to 256"),
    setting!("TOWLINE_RDMA_SLICE_SIZE", rdma_slice_size, parse::size, within(0..=1 << 30),
        "a size up to 1GiB, or 0 for no cutting"),
    setting!("TOWLINE_RDMA_FRAGMENT_LIMIT", rdma_fragment_limit, parse::size, within(0..=1 << 30),
        "a size up to 1GiB"),
    setting!("TOWLINE_RDMA_SGE", rdma_sge, parse::count, within(1..=32),
        "a number from 1 to 32"),
    setting!("TOWLINE_RDMA_INLINE_SIZE", rdma_inline_size, parse::size, within(0..=1024),
        "a size up to 1KiB"),
    setting!("TOWLINE_RDMA_SPIN", rdma_spin, parse::duration, within(Duration::ZERO..=Duration::from_secs(1)),
        "a duration up to 1s, such as 100us"),
    setting!("TOWLINE_RDMA_RAIL_TIMEOUT", rdma_rail_timeout, parse::duration, within(DURATIONS), A_DURATION),
    setting!("TOWLINE_RDMA_DRAIN_TIMEOUT", rdma_drain_timeout, parse::duration, within(DURATIONS), A_DURATION),
    setting!(verbatim "TOWLINE_RDMA_LIBRARY", rdma_library, |text: &str| Some(text.into()), |path: &PathBuf| path.to_string_lossy().contains(".so"),
        "the name or path of a shared library, such as libibverbs.so.1"),
];

fn is_algorithm(name: &Option<String>) -> bool {
    let is_word =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    name.as_ref().is_none_or(|name| (1..16).contains(&name.len()) && is_word(name))
}
