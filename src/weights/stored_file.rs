//! A file that holds entries. It is opened for each use, since a folder may have more files than a process
//! may keep open.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Error, ErrorKind, Result};

/// Tells a file's versions apart, unless one was changed within the clock's tick or through a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct FileStamp {
    identity: (u64, u64),
    pub(super) len: u64,
    modified: (i64, i64),
}

impl FileStamp {
    pub(super) fn of(facts: &Metadata) -> Self {
        Self {
            identity: (facts.dev(), facts.ino()),
            len: facts.len(),
            modified: (facts.mtime(), facts.mtime_nsec()),
        }
    }
}

pub(super) enum StoredFile {
    /// A file that is served. It must keep its stamp. If it is kept open, readers can finish it after
    /// another file has taken its path. `name` is what they are told of it.
    Served { name: String, path: PathBuf, stamp: FileStamp, kept_open: Option<Arc<File>> },
    /// A file that is being pulled, and that moves from the first path to the second once it is whole.
    Partial(PathBuf, PathBuf),
    /// A file that a pull has found to be right already. It is never written.
    Complete(PathBuf),
}

/// Without `O_NONBLOCK`, opening a FIFO would wait for its other end.
pub(super) fn open(path: &Path, writes: bool) -> io::Result<File> {
    File::options().read(true).write(writes).custom_flags(libc::O_NONBLOCK).open(path)
}

pub(super) fn changed(name: &str) -> Error {
    Error::new(ErrorKind::FileChanged, format!("{name:?} has changed while it was being read"))
}

pub(super) fn failed(doing: &str, path: &Path, error: impl Into<io::Error>) -> Error {
    Error::new(ErrorKind::Io, format!("cannot {doing} {path:?}: {}", error.into()))
}

impl StoredFile {
    pub(super) fn read<T>(&self, read: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        match self {
            Self::Served { name, path, stamp, kept_open } => {
                let opened = kept_open.clone().map_or_else(|| open(path, false).map(Arc::new), Ok);
                let unchanged = opened.and_then(|file| {
                    let result = read(&file);
                    (FileStamp::of(&file.metadata()?) == *stamp).then_some(result).transpose()
                });
                match unchanged {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => {
                        Err(failed("read", name.as_ref(), error))
                    }
                    result => result.ok().flatten().ok_or_else(|| changed(name)),
                }
            }
            Self::Partial(partial, whole) => {
                let opened = open(partial, false).or_else(|_| open(whole, false));
                opened.and_then(|file| read(&file)).map_err(|error| failed("read", whole, error))
            }
            Self::Complete(path) => open(path, false)
                .and_then(|file| read(&file))
                .map_err(|error| failed("read", path, error)),
        }
    }

    pub(super) fn write(&self, write: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let Self::Partial(partial, whole) = self else { return Ok(()) };
        open(partial, true)
            .and_then(|file| write(&file))
            .map_err(|error| failed("write", whole, error))
    }
}
