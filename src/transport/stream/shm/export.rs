//! The payload of an `Export` frame, which tells a peer on this host how to reach one of our regions.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

/// In a pull offer, the key whose offsets are plain addresses in the offering process. Exports are
/// numbered from 1.
pub(crate) const ADDRESSES: u64 = 0;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Export {
    /// A memory file that the exporting process has open.
    File { descriptor: i32, device: u64, inode: u64, len: u64 },
    /// A GPU allocation, by its IPC handle.
    Ipc { handle: ByteArray<64> },
    /// Memory on this GPU, for a peer in the same process. Offsets are addresses.
    Gpu { index: u32 },
}
