//! How a peer on this host can reach a region, so that it can copy from it.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

/// In a loan, the key whose offsets are the lender's own addresses. Origins count from the next.
pub(crate) const ADDRESSES: u64 = 0;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Export {
    /// A memory file that the lender has open.
    File { descriptor: i32, device: u64, inode: u64, len: u64 },
    /// A GPU allocation.
    Ipc { handle: ByteArray<64> },
    /// A GPU of the same process. Offsets are addresses.
    Gpu { index: u32 },
}
