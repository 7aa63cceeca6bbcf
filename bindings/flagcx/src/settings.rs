//! The numeric `FLAGCX_*` variables, read once, and the Towline setting that each one sets.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use towline::{Config, Result};
use towline_bindings::is_set;

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::from_env);

/// A variable without its prefix, its range, and its Towline setting.
type Row = (&'static str, RangeInclusive<i64>, &'static str);

/// Where two variables set the same setting, the later row wins.
const ROWS: [Row; 21] = [
    ("IB_GID_INDEX", -1..=255, "RDMA_GID_INDEX"),
    ("IB_TIMEOUT", 0..=31, "RDMA_ACK_TIMEOUT"),
    ("IB_RETRY_CNT", 0..=7, "RDMA_RETRY_COUNT"),
    ("P2P_QPS_PER_CONN", 1..=8, "RDMA_QUEUE_PAIRS"),
    ("P2P_WORKERS_PER_POOL", 1..=8, "RDMA_WORKERS"),
    ("P2P_SHARD_COUNT", 1..=64, "RDMA_SHARDS"),
    ("P2P_CQ_DEPTH", 1..=1 << 20, "RDMA_CQ_DEPTH"),
    ("P2P_MAX_WR_PER_POST", 1..=1024, "RDMA_REQUESTS_PER_POST"),
    ("P2P_MAX_REQUESTS", 1..=1 << 16, "RDMA_OUTSTANDING"),
    ("P2P_BATCH_POLL_SIZE", 1..=256, "RDMA_POLL_BATCH"),
    ("P2P_SLICE_SIZE", 0..=1 << 30, "RDMA_SLICE_SIZE"),
    ("P2P_FRAGMENT_LIMIT", 0..=1 << 30, "RDMA_FRAGMENT_LIMIT"),
    ("P2P_MAX_SGE", 1..=32, "RDMA_SGE"),
    ("P2P_MAX_INLINE", 0..=1024, "RDMA_INLINE_SIZE"),
    ("P2P_IB_PORT", 1..=255, "RDMA_PORT"),
    ("P2P_GID_INDEX", -1..=255, "RDMA_GID_INDEX"),
    ("P2P_MTU", 512..=4096, "RDMA_MTU"),
    ("P2P_IB_TC", -1..=255, "RDMA_TRAFFIC_CLASS"),
    ("P2P_RETRY_CNT", 0..=7, "RDMA_RETRY_COUNT"),
    ("P2P_NOTIF_MAX_PEERS", 1..=1024, ""),
    ("P2P_DEST_DEV_AFFINITY", i64::MIN..=i64::MAX, "RDMA_DEVICE_AFFINITY"),
];

/// `FlagcxP2pGlobalConfig`
#[derive(Debug)]
#[repr(C)]
pub(crate) struct GlobalConfig {
    qps_per_conn: i32,
    workers_per_pool: i32,
    shard_count: i32,
    shared_cq_depth: usize,
    max_wr_per_post: usize,
    max_requests: usize,
    batch_poll_size: usize,
    slice_size: usize,
    fragment_limit: usize,
    max_sge: usize,
    max_inline: usize,
    ib_port: u8,
    gid_index: i32,
    mtu_length: i32,
    ib_traffic_class: i32,
    retry_cnt: i32,
    notif_max_peers: i32,
    enable_dest_device_affinity: bool,
}

const _: () = assert!(size_of::<GlobalConfig>() == 112);

type Given = BTreeMap<&'static str, i64>;

impl GlobalConfig {
    fn new(given: &Given) -> Self {
        let or = |name: &str, default| given.get(name).copied().unwrap_or(default);
        Self {
            qps_per_conn: or("P2P_QPS_PER_CONN", 4) as _,
            workers_per_pool: or("P2P_WORKERS_PER_POOL", 4) as _,
            shard_count: or("P2P_SHARD_COUNT", 8) as _,
            shared_cq_depth: or("P2P_CQ_DEPTH", 4096) as _,
            max_wr_per_post: or("P2P_MAX_WR_PER_POST", 256) as _,
            max_requests: or("P2P_MAX_REQUESTS", 256) as _,
            batch_poll_size: or("P2P_BATCH_POLL_SIZE", 64) as _,
            slice_size: or("P2P_SLICE_SIZE", 1 << 30) as _,
            fragment_limit: or("P2P_FRAGMENT_LIMIT", 4096) as _,
            max_sge: or("P2P_MAX_SGE", 4) as _,
            max_inline: or("P2P_MAX_INLINE", 64) as _,
            ib_port: or("P2P_IB_PORT", 1) as _,
            gid_index: or("P2P_GID_INDEX", -1) as _,
            mtu_length: or("P2P_MTU", 4096) as _,
            ib_traffic_class: or("P2P_IB_TC", -1) as _,
            retry_cnt: or("P2P_RETRY_CNT", 7) as _,
            notif_max_peers: or("P2P_NOTIF_MAX_PEERS", 64) as _,
            enable_dest_device_affinity: or("P2P_DEST_DEV_AFFINITY", 0) != 0,
        }
    }
}

pub(crate) struct Settings {
    /// The variables that are set and valid. For the rest, engines keep Towline's defaults.
    given: Given,
    pub(crate) global: GlobalConfig,
}

pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// Decimal or hexadecimal, a size such as `64k`, or a switch.
fn number(text: &str) -> Option<i64> {
    let text = text.to_ascii_lowercase().replace([' ', '_'], "");
    if let Some(digits) = text.strip_prefix("0x") {
        return i64::from_str_radix(digits, 16).ok();
    }
    let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match (digits, unit.trim_end_matches('b').trim_end_matches('i')) {
        ("", "on" | "true" | "yes") => return Some(1),
        ("", "off" | "false" | "no") => return Some(0),
        (_, "") => 0,
        (_, "k") => 10,
        (_, "m") => 20,
        (_, "g") => 30,
        _ => return None,
    };
    digits.parse::<i64>().ok()?.checked_mul(1 << shift)
}

impl Settings {
    fn from_env() -> Self {
        let mut given = Given::new();
        for (name, range, _) in ROWS {
            let Some(typed) = variable(&format!("FLAGCX_{name}")) else { continue };
            let (range, kind) = match (name, given.get("P2P_SLICE_SIZE")) {
                ("P2P_FRAGMENT_LIMIT", Some(&slice)) => (0..=slice, "a number"),
                ("P2P_MTU", _) => (range, "a power of two"),
                _ => (range, "a number"),
            };
            let fits = |value: &i64| {
                range.contains(value) && (name != "P2P_MTU" || value.count_ones() == 1)
            };
            match number(&typed).filter(fits) {
                Some(value) => drop(given.insert(name, value)),
                None => tracing::warn!(
                    "FLAGCX_{name} is {typed:?}, but it takes {kind} from {} to {}; using the default",
                    range.start(),
                    range.end()
                ),
            }
        }
        Self { global: GlobalConfig::new(&given), given }
    }

    pub(crate) fn most_peers(&self) -> Option<usize> {
        self.given.get("P2P_NOTIF_MAX_PEERS").map(|&most| most as usize)
    }

    /// Applies the variables to `config`. A `TOWLINE_*` variable wins over the FlagCX one for the same
    /// setting.
    pub(crate) fn apply(&self, config: &mut Config) -> Result<()> {
        for (name, _, setting) in ROWS {
            let Some(&value) = self.given.get(name) else { continue };
            let value = match setting {
                "" => continue,
                _ if is_set(&format!("TOWLINE_{setting}")) => continue,
                "RDMA_DEVICE_AFFINITY" => (value != 0).into(),
                // -1 asks for no particular value.
                _ if value < 0 => continue,
                // These must be at least 2, since a write needs room for the read that confirms it.
                "RDMA_CQ_DEPTH" | "RDMA_REQUESTS_PER_POST" | "RDMA_OUTSTANDING" => value.max(2),
                _ => value,
            };
            config.set(setting, &value.to_string())?;
        }
        Ok(())
    }

    /// The configuration as FlagCX's callers see it, and then the RDMA settings that an engine would use.
    pub(crate) fn describe(&self) -> Result<String> {
        let mut config = Config::from_env()?;
        self.apply(&mut config)?;
        crate::network::choose_devices(&mut config)?;
        let rdma = config.variables().filter(|(name, _)| name.starts_with("TOWLINE_RDMA_"));
        let lines: String = rdma.map(|(name, value)| format!("{name}={value}\n")).collect();
        Ok(format!("{:?}\n{lines}", self.global))
    }
}
