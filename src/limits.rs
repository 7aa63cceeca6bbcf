//! Fixed limits, which bound every queue and table. `docs/limits.md` lists them for users.

use std::ops::RangeInclusive;
use std::time::Duration;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

// Limits that callers can run into.
pub(crate) const BATCH_BLOCKS: usize = 1 << 24;
pub(crate) const TABLE_BLOCKS: usize = 1 << 28;
pub(crate) const BATCH_BYTES: u64 = 1 << 62;
pub(crate) const NOTIFICATION_BYTES: usize = 64 * KIB;
pub(crate) const NAME_BYTES: usize = KIB;
pub(crate) const GRANTS: usize = 1 << 22;
/// The longest that a fence waits for a copy by a process on this host that is not stopped.
pub(crate) const FENCE_DRAIN: Duration = Duration::from_millis(500);
/// How long an urgent fence lets RDMA requests end by themselves. A healthy link needs a fraction of
/// this, and destroying queue pairs and making new ones takes longer.
pub(crate) const URGENT_DRAIN: Duration = Duration::from_millis(5);
/// The calls that a connection's actor has yet to take.
pub(crate) const COMMANDS: usize = 1 << 20;
pub(crate) const DETACHED_TRANSFERS: usize = 4096;
pub(crate) const LISTENERS: usize = 256;
pub(crate) const SERVICES: usize = 256;
/// The engines that share one metrics port, and the scrapes that one of them answers at once.
#[cfg(feature = "metrics")]
pub(crate) const METRICS_ENGINES: usize = 256;
#[cfg(feature = "metrics")]
pub(crate) const SCRAPERS: usize = 16;
pub(crate) const PRIVATE_DATA_BYTES: usize = 64 * KIB;
pub(crate) const TAG_BYTES: usize = 256;
pub(crate) const SECRET_BYTES: RangeInclusive<usize> = 16..=4 * KIB;
pub(crate) const TICKET_ADDRESSES: usize = 8;
pub(crate) const ALLOW_RULES: usize = 1 << 16;
/// The lanes that an engine's busy links have added, in all. Each takes a file descriptor.
pub(crate) const ADDED_LANES: usize = 128;
/// Neither lanes nor I/O threads are added within this of the limit on open files.
pub(crate) const SPARE_DESCRIPTORS: u64 = 128;
pub(crate) const QUEUE_PAIRS: usize = NICS;
/// The further queue pairs that a link opens for memory that only some NICs suit.
pub(crate) const NEAR_QUEUE_PAIRS: usize = 256;
/// The registrations of one region on one device.
pub(crate) const REGION_PIECES: u64 = 1024;
/// The grants whose keys one peer holds.
pub(crate) const HELD_GRANTS: usize = 1 << 18;

pub(crate) const POOL_NAME_BYTES: usize = 255;
pub(crate) const POOL_PATH_BYTES: usize = 2 * KIB;
pub(crate) const LISTED_POOLS: usize = 1 << 20;
/// The pools that one client has open.
pub(crate) const OPEN_POOLS: usize = 4096;
/// The maps of a whole pool server. Each is a mapping, of which a process may have about 65,000.
pub(crate) const POOL_MAPS: usize = 16_384;
/// A pool client's calls that are under way. The same limit holds for the calls that it has dropped.
pub(crate) const POOL_CALLS: usize = 64;
pub(crate) const RPMEM_CLIENTS: usize = 256;

// Limits of the wire protocol. A peer that exceeds one is disconnected.
pub(crate) const LANES: usize = 33;
pub(crate) const SLICE_BYTES: usize = 4 * MIB;
pub(crate) const SLICE_BLOCKS: usize = 4096;
pub(crate) const SLICES_PER_SHARD: usize = 128;
pub(crate) const CONTROL_BYTES: usize = 128 * KIB;
pub(crate) const OPEN_QUERIES: usize = 64;
pub(crate) const OPEN_AWAITS: usize = 4096;
pub(crate) const OPEN_OFFERS: usize = 1024;
/// The regions that one lane has exported to a peer on this host, and its open pull offers.
pub(crate) const EXPORTS: usize = 4096;
pub(crate) const OPEN_PULL_OFFERS: usize = 256;
pub(crate) const NICS: usize = 32;
/// One end's queue pairs on a link, with those that are being opened or closed.
pub(crate) const LINK_QUEUE_PAIRS: usize = 1024;
/// The slices that have RDMA keys of their own at once, on one link.
pub(crate) const SLICE_KEYS: usize = 64;
pub(crate) const SLICE_KEY_BYTES: u64 = 32 * MIB as u64;
/// The credit that one connection has for unread notifications.
pub(crate) const NOTIFICATION_WINDOW: u64 = 4 * MIB as u64;
/// What a notification costs beyond its payload.
pub(crate) const NOTIFICATION_OVERHEAD: u64 = 256;

// Limits of the engine's own queues.
/// The pause after `accept` fails. Without free descriptors it fails at once and the socket stays
/// ready, so retrying at once would spin.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// Of refusals, and of whatever else a stranger can cause.
pub(crate) const WARNINGS_A_MINUTE: usize = 10;
pub(crate) const MAILBOX: usize = 1024;
pub(crate) const BLOCKING_THREADS: usize = 512;
pub(crate) const SPARE_LIST_BYTES: usize = 32 * MIB;
pub(crate) const SPARE_STAGING_BYTES: u64 = 64 * MIB as u64;
/// The pinned staging buffers of each GPU. Each has `SLICE_BYTES`.
pub(crate) const PINNED_BUFFERS: usize = 32;
/// The allocated regions that a peer can map. Each keeps a descriptor open.
pub(crate) const SHARED_REGIONS: usize = 128;
pub(crate) const OPEN_RESOLVES: usize = 128;
/// The requests of one pool client that have been carried out, but not yet answered.
pub(crate) const PIPELINED_REQUESTS: usize = 256;
/// The ended maps whose memory a pool server keeps for a client's next maps.
pub(crate) const SPARE_MAPS: usize = 8;
pub(crate) const SPARE_MAP_BYTES: u64 = 64 * MIB as u64;
pub(crate) const PENDING_REQUESTS: usize = 1024;
pub(crate) const PEER_EVENTS: usize = 4096;
/// The addresses that a listener offers for lanes.
pub(crate) const ALT_ADDRESSES: usize = 64;
/// While this many bytes of notifications are unread in the whole engine, no connection gets more credit.
pub(crate) const INBOX_BYTES: u64 = 256 * MIB as u64;
/// The notifications kept for later `Arrival`s, in an engine whose stream is never read.
pub(crate) const UNCLAIMED_BYTES: u64 = 64 * MIB as u64;
/// While this many regions wait for the release thread, plain memory is freed by whoever drops it.
pub(crate) const RELEASE_BACKLOG: usize = 16;
/// The grants that a link remembers as being past their GPU events.
pub(crate) const READY_GRANTS: usize = 1 << 16;
pub(crate) const UNREAD_LOSSES: usize = 16_384;
/// The notifications of failed transfers that wait for credit. Each counts what it will cost in credit.
pub(crate) const UNSENT_FAILURE_BYTES: u64 = 64 * MIB as u64;
/// Unsent control messages. The limits above keep an honest peer to a third of this.
pub(crate) const CONTROL_BACKLOG: usize = 32 * MIB;
/// About how many bytes are kept of a text that a peer sent.
pub(crate) const PEER_TEXT: usize = 512;
