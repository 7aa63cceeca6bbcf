//! The sizes and limits of this layer. `docs/limits.md` lists those that users can meet.

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// The most that one checksum covers. It stays in the cache while it is copied and hashed, and it is short
/// enough for readers to start passing on early.
pub(super) const PIECE_BYTES: u64 = 256 * KIB;
pub(super) const CHUNK_PARTS: usize = 256;

pub(super) const ENTRIES: usize = 1 << 20;
pub(super) const ENTRY_NAME_BYTES: usize = 4096;
pub(super) const AXES: usize = 16;
/// The pieces of one version, and the parts of one fetch.
pub(super) const PIECES: u64 = 1 << 26;
pub(super) const SOURCES: usize = 4096;

/// A request or a reply that is longer than this goes as two messages.
pub(super) const SHORT_MESSAGE_BYTES: u64 = 64 * KIB;
pub(super) const MESSAGE_BYTES: u64 = 256 * MIB;
/// The parts that one reply has checksums or deltas for, and the bytes of those deltas.
pub(super) const PAGE_PARTS: usize = 1 << 16;
pub(super) const PAGE_BYTES: usize = 8 * MIB as usize;

/// The chunks of one request: if either end may have to stage them, and if neither does.
pub(super) const STAGED_CHUNKS: usize = 16;
pub(super) const DIRECT_CHUNKS: usize = 128;
/// One reader's unfinished requests to one source.
pub(super) const OPEN_REQUESTS: usize = 4;
/// What one fetch stages at a time, from all its sources.
pub(super) const STAGED_BYTES: u64 = 64 * MIB;
/// The staged replies that all readers have together, beyond the one that each may always have.
pub(super) const SHARED_STAGED_REPLIES: usize = 16;
pub(super) const SPARE_BUFFER_BYTES: u64 = 32 * MIB;
/// Blocks that are shorter than this move faster through a staging buffer.
pub(super) const LEAST_DIRECT_BYTES: u64 = 256;

/// The sharers that one reader fetches from at a time.
pub(super) const NEIGHBOURS: usize = 16;
/// The chunks that a sharer announces in one reply.
pub(super) const NEWS: usize = 8192;
/// The selections whose checksums a version keeps for later readers.
pub(super) const KEPT_SELECTIONS: usize = 64;
pub(super) const REMEMBERED_NAMES: usize = 4096;
pub(super) const HASHING_THREADS: usize = 16;
pub(super) const SAFETENSORS_HEADER_BYTES: u64 = 100 * MIB;
