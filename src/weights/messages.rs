//! What a reader asks, and what publishers and sharers reply. `docs/protocol.md` gives the order.

use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

use super::manifest::Contents;
use super::selection::Pick;

/// The name of the engine's service. Its number is this protocol's version.
pub(super) const SERVICE: &str = "towline-weights-1";

/// A BLAKE3 hash.
pub(super) type Checksum = ByteArray<32>;

pub(super) fn checksum(values: &[u8]) -> Checksum {
    Checksum::new(blake3::hash(values).into())
}

/// Each has one reply, which is the type that it names or a fault. A fault ends the connection.
#[derive(Serialize, Deserialize)]
pub(super) enum ReaderRequest {
    /// `Vec<Offered>`, for this name or for all.
    List(Option<String>),
    /// A `Manifest`.
    Open(WantedVersion),
    /// `IpAddr`, which is our address as the publisher sees it.
    Select(Vec<Pick>),
    /// `Vec<Checksum>`, for a page of parts.
    Checksums { page: usize },
    /// `Deltas`, from this part on.
    Deltas { from: usize },
    /// `()`. We share the selection, at this ticket and port.
    Share { ticket: String, port: u16 },
    /// `News`, and then the chunks as a message of their own if there are any. `reserve` asks a publisher for
    /// that many chunks that no other sharer has been given.
    Get { chunks: Vec<u32>, reserve: u32 },
    /// `()`, once the publisher has read everything again and found it to match its checksums.
    Confirm,
}

/// One for each part. `None` if it must be fetched whole.
pub(super) type Deltas = Vec<Option<ByteBuf>>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct WantedVersion {
    pub(super) name: String,
    pub(super) as_tensors: bool,
    /// The newest version in this range, whose ends are included.
    pub(super) versions: (u64, u64),
    pub(super) waits: bool,
    /// The manifest need list only these.
    pub(super) entries: Option<Vec<String>>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct News {
    /// The chunks that a sharer has got since its last reply, or that a publisher has reserved for us.
    pub(super) chunks: Vec<u32>,
    /// From a publisher: where some other readers share the same selection.
    pub(super) sharers: Vec<String>,
}

/// One row of [`Weights::list`](super::Weights::list).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Offered {
    /// The name exactly as the peer gave it, so escape it before printing it.
    pub name: String,
    /// What it stands for.
    pub contents: Contents,
    /// Its newest version, which is 0 for a file or a folder.
    pub version: u64,
    /// Its size in bytes.
    pub len: u64,
    /// Whether it is in a pool server's folder, where clients can replace it.
    pub is_pool: bool,
}
