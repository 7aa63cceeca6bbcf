//! A file granted for reading.
//!
//! It is read with `pread` and not mapped: a mapped file that shrinks raises SIGBUS, or reads as
//! zeros in its last page, and a page fault would stall a network thread on the disk.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::SystemTime;

use crate::error::{Error, ErrorKind, Result};

pub(crate) struct GrantedFile {
    file: File,
    stamp: Stamp,
}

type Stamp = (u64, SystemTime);

fn stamp(file: &File) -> io::Result<Stamp> {
    Ok((length_of(file)?, file.metadata()?.modified()?))
}

/// The length of a file. A block device's metadata has none, so there it seeks to the end.
pub(crate) fn length_of(mut file: &File) -> io::Result<u64> {
    let metadata = file.metadata()?;
    if metadata.file_type().is_block_device() {
        file.seek(SeekFrom::End(0))
    } else {
        Ok(metadata.len())
    }
}

impl GrantedFile {
    pub(crate) fn new(file: File) -> Result<Self> {
        let unreadable = |error| Error::io("cannot read the file", &error);
        let kind = file.metadata().map_err(unreadable)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(Error::invalid("only a regular file or a block device can be granted"));
        }
        let stamp = stamp(&file).map_err(unreadable)?;
        // Reading at the end fails for a file that is open only for writing. It finds a byte in files
        // such as those of /proc, whose reported size is not real.
        if file.read_at(&mut [0], stamp.0).map_err(unreadable)? != 0 {
            return Err(Error::new(
                ErrorKind::FileChanged,
                "the file is longer than its size says",
            ));
        }
        Ok(Self { file, stamp })
    }

    pub(crate) fn len(&self) -> u64 {
        self.stamp.0
    }

    pub(crate) fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), ErrorKind> {
        self.file.read_exact_at(out, offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => ErrorKind::FileChanged,
            _ => {
                tracing::warn!(%error, "cannot read a granted file");
                ErrorKind::Io
            }
        })
    }

    /// Whether `path` still leads to this file, with the size and time that it was granted with.
    pub(super) fn is_at(&self, path: &Path) -> bool {
        let identity = |facts: std::fs::Metadata| (facts.dev(), facts.ino());
        let [ours, there] =
            [self.file.metadata(), path.metadata()].map(|facts| facts.map(identity).ok());
        ours.is_some() && ours == there && self.check_unchanged().is_ok()
    }

    /// Compares the size and time with those at the grant. Call it after reading. It finds most changes,
    /// and only a checksum finds the rest.
    pub(crate) fn check_unchanged(&self) -> Result<(), ErrorKind> {
        match stamp(&self.file) {
            Ok(now) if now == self.stamp => Ok(()),
            Ok(_) => Err(ErrorKind::FileChanged),
            Err(_) => Err(ErrorKind::Io),
        }
    }
}
