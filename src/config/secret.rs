//! The shared secret. `net::credentials` shows a peer that we know it.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::limits;

/// What a secret must be, for error messages.
pub(super) const A_SECRET: &str =
    "16 to 4096 bytes, such as the text that `head -c 32 /dev/urandom | base64` prints";

/// What both ends of a connection must know. It never prints, and never leaves the process.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Arc<[u8]>);

impl Secret {
    /// From 16 to 4,096 bytes, taken exactly. Use random ones: whoever poses once as a listener can then
    /// try guesses at leisure.
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().into())
    }

    /// Drops what editors add: a byte order mark, the CR of each CRLF, and white space around it.
    pub(super) fn from_text(text: &[u8]) -> Self {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
        let kept = (0..text.len()).filter(|&at| !text[at..].starts_with(b"\r\n"));
        Self(kept.map(|at| text[at]).collect())
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub(super) fn is_valid(&self) -> bool {
        limits::SECRET_BYTES.contains(&self.0.len())
    }

    pub(crate) fn read(file: File) -> io::Result<Self> {
        let mut bytes = Vec::new();
        file.take(2 * *limits::SECRET_BYTES.end() as u64).read_to_end(&mut bytes)?;
        match (bytes.as_slice(), Self::from_text(&bytes)) {
            ([0xff, 0xfe, _, 0, ..] | [0xfe, 0xff, 0, ..], _) => {
                Err(io::Error::other("it is saved as UTF-16; save it as UTF-8"))
            }
            (_, secret) if secret.is_valid() => Ok(secret),
            _ => Err(io::Error::other(format!("it must hold {A_SECRET}"))),
        }
    }

    /// A whole cluster with the same slip would work, so nobody would notice.
    fn is_a_slip(&self) -> bool {
        let is_unexpanded = matches!(*self.0, [b'$', b'(', .., b')'] | [b'$', b'{', .., b'}']);
        is_unexpanded || Path::new(OsStr::from_bytes(&self.0)).is_file()
    }

    /// The secret of `variable`, or of the file that its `_FILE` twin names.
    pub(super) fn load(
        variable: &str,
        given: Option<&Self>,
        file: Option<&Path>,
    ) -> Result<Option<Self>> {
        match (given, file) {
            (Some(_), Some(_)) => {
                Err(Error::invalid(format!("{variable} and {variable}_FILE are both set")))
            }
            (Some(given), None) if given.is_a_slip() => Err(Error::invalid(format!(
                "{variable} holds a path or an unexpanded variable, which anyone could guess; give \
                 it the secret itself, or put the path in {variable}_FILE"
            ))),
            (given, None) => Ok(given.cloned()),
            // The path is left out, since a slip may have put the secret itself there.
            (None, Some(path)) => {
                File::open(path).and_then(Self::read).map(Some).map_err(|error| {
                    Error::invalid(format!(
                        "cannot use the file that {variable}_FILE names: {error}"
                    ))
                })
            }
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
