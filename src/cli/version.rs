//! Shows that what was copied from a file is what the file held at one instant.
//!
//! Each chunk is hashed as it is copied, and again after the last one. If no hash has changed, the
//! file held all the chunks in between, unless a change was undone. Its size and time would not show
//! a write through a mapping.

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt};

/// The length of every chunk but the last.
pub const CHUNK: u64 = 4 << 20;
pub const CHANGED: &str = "the file has changed while it was being read";
/// How many chunks are hashed again at once.
const AT_ONCE: usize = 4;

pub use xxhash_rust::xxh3::xxh3_128 as hash;

/// Fails if a chunk's hash has changed. `hash_now` gives the present hash of an offset and a length.
pub async fn confirm(
    len: u64,
    hashes: Vec<u128>,
    hash_now: impl AsyncFn(u64, u64) -> Result<u128>,
) -> Result<()> {
    let check = async |(offset, copied): (u64, u128)| {
        let is_same = hash_now(offset, CHUNK.min(len - offset)).await? == copied;
        ensure!(is_same, CHANGED);
        Ok(())
    };
    let chunks = futures::stream::iter((0..len).step_by(CHUNK as usize).zip(hashes));
    chunks.map(Ok).try_for_each_concurrent(AT_ONCE, check).await
}
