//! What a pool's client and server say. Each request has one reply, and replies keep their order.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::wire::{Fault, codec};
use crate::{Access, Descriptor, Error, Region, Result};

/// The private data of a client's connection, and the name that a server publishes.
pub(super) const MARKER: &str = ".towline-pools-1";
pub(super) const MESSAGE_BYTES: u64 = 64 << 10;
/// This many ranges, or rows of a listing, fit in one message.
pub(super) const RANGES_PER_COMMIT: usize = 2048;
pub(super) const ROWS_PER_PAGE: usize = 200;

/// A client's request. The client numbers its pools and maps itself, so that it can give one up before
/// the reply has come.
#[derive(Serialize, Deserialize)]
pub(super) enum PoolRequest {
    List {
        restart: bool,
    },
    Open {
        pool: u64,
        name: String,
        access: Access,
    },
    Create {
        pool: u64,
        name: String,
        len: u64,
    },
    Publish {
        pool: u64,
    },
    Contents {
        pool: u64,
    },
    Close {
        pool: u64,
    },
    Map {
        map: u64,
        pool: u64,
        offset: u64,
        len: u64,
        access: Access,
    },
    /// Each range is an offset in the map and a length.
    Commit {
        map: u64,
        ranges: Vec<(u64, u64)>,
    },
    WriteOut {
        map: u64,
    },
    Unmap {
        map: u64,
    },
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct PoolReply {
    /// The reply's number on its connection. Reply 0 is the server's greeting.
    pub(super) serial: u64,
    pub(super) fault: Option<Fault>,
    pub(super) len: u64,
    pub(super) grant: Option<Descriptor>,
    /// The names and lengths of pools. An empty page ends the listing.
    pub(super) rows: Vec<(String, u64)>,
}

impl From<Result<PoolReply>> for PoolReply {
    fn from(result: Result<PoolReply>) -> Self {
        result.unwrap_or_else(|error| Self { fault: Some(Fault::new(&error)), ..Self::default() })
    }
}

/// Puts a message in the first half of `buffer`, and gives its length.
pub(super) fn put(buffer: &Region, at: u64, message: &impl Serialize) -> Result<u64> {
    let mut bytes = Vec::new();
    codec::encode(message, &mut bytes);
    buffer.copy_in(at, &bytes).map(|()| bytes.len() as u64)
}

/// Decodes a message of `len` bytes from the second half of `buffer`.
pub(super) fn take<T: DeserializeOwned>(buffer: &Region, len: u64) -> Result<T> {
    let mut bytes = vec![0; len as usize];
    buffer.copy_out(MESSAGE_BYTES, &mut bytes)?;
    codec::decode(&mut bytes.as_slice())?
        .ok_or_else(|| Error::protocol("a message that is cut short"))
}
