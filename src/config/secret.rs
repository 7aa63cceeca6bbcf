//! The shared secret. `net::proof` shows a peer that we know it.

use std::fmt;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::limits;

/// What both ends of a connection must know. It never prints, and never leaves the process.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Arc<[u8]>);

impl Secret {
    /// From 1 to 4,096 bytes, taken exactly. Use 32 random ones: a short secret can be guessed from
    /// a recorded handshake.
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().into())
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn is_valid(&self) -> bool {
        (1..=limits::SECRET_BYTES).contains(&self.0.len())
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bad = |why: &dyn fmt::Display| {
            Error::invalid(format!("TOWLINE_SECRET_FILE is {path:?}: {why}"))
        };
        let (mut bytes, room) = (Vec::new(), 2 * limits::SECRET_BYTES as u64);
        std::fs::File::open(path)
            .and_then(|file| file.take(room).read_to_end(&mut bytes))
            .map_err(|error| bad(&error))?;
        let secret = Self::new(bytes.trim_ascii());
        secret.is_valid().then_some(secret).ok_or_else(|| bad(&"it must hold 1 to 4096 bytes"))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
