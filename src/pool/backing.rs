//! A pool's file or device, and what is known to be on its stable storage.
//!
//! All clients that write one file share its `Backing`, from the server's blocking threads. A commit is a
//! `store` and then a `sync`, and concurrent commits share one sync. Every call here may block.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use rustix::fs::{FlockOperation, SeekFrom};
use rustix_futex_sync::Mutex;

use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Memory, length_of};

pub(crate) struct Backing {
    pub(super) file: File,
    direct: OnceLock<Option<File>>,
    /// The start and end of each writable map.
    claims: Mutex<BTreeMap<u64, u64>>,
    /// How many stores have ended. Each store's number in this sequence is its *ticket* for `sync`.
    stored: AtomicU64,
    /// The highest ticket that a sync has covered.
    synced: Mutex<u64>,
    /// The first failed sync, which fails all later ones. The kernel counts the lost pages as clean, so
    /// the next sync would seem to succeed.
    failure: OnceLock<Error>,
    /// Syncs wait for this in turn, so that a waiting one takes no thread.
    pub(super) turn: Arc<tokio::sync::Mutex<()>>,
}

/// The right to write a range, until it is dropped.
pub(super) struct RangeClaim(Arc<Backing>, u64);

impl Drop for RangeClaim {
    fn drop(&mut self) {
        self.0.claims.lock().remove(&self.1);
    }
}

/// Keeps other servers from writing the file, or replacing it, for as long as it is open.
pub(super) fn lock(file: &File) -> Result<()> {
    match rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive) {
        Err(rustix::io::Errno::WOULDBLOCK) => {
            Err(Error::new(ErrorKind::AlreadyExists, "it is open for writing elsewhere"))
        }
        // Some file systems have no locks.
        _ => Ok(()),
    }
}

impl Backing {
    pub(crate) fn new(file: File, writable: bool) -> Result<Self> {
        if writable {
            lock(&file)?;
        }
        let (direct, claims, stored, synced, failure, turn) = Default::default();
        Ok(Self { file, direct, claims, stored, synced, failure, turn })
    }

    pub(crate) fn len(&self) -> Result<u64> {
        length_of(&self.file).map_err(|error| Error::io("cannot tell its size", &error))
    }

    pub(super) fn unlock(&self) {
        let _ = rustix::fs::flock(&self.file, FlockOperation::Unlock);
    }

    pub(super) fn claim(
        self: &Arc<Self>,
        Range { start, end }: Range<u64>,
    ) -> Result<Option<RangeClaim>> {
        let mut claims = self.claims.lock();
        match claims.range(..end).next_back() {
            _ if start == end => Ok(None),
            Some((first, last)) if *last > start => {
                let message =
                    format!("{start}..{end} overlaps the writable map of {first}..{last}");
                Err(Error::new(ErrorKind::AlreadyExists, message))
            }
            _ => {
                claims.insert(start, end);
                Ok(Some(RangeClaim(Arc::clone(self), start)))
            }
        }
    }

    /// Fills `map` from the file at `start`. It skips a leading hole, and gives the hole's length. The
    /// caller must see to it that those bytes of `map` are zeros.
    pub(crate) fn load(&self, start: u64, map: &Memory) -> Result<u64> {
        if self.len()? < start + map.len() {
            return Err(Error::new(
                ErrorKind::FileChanged,
                "the pool has shrunk since it was opened",
            ));
        }
        // Reading a new pool's holes would cost as much as writing it.
        let hole = match rustix::fs::seek(&self.file, SeekFrom::Data(start)) {
            Err(rustix::io::Errno::NXIO) => map.len(),
            found => found.map_or(0, |data| data.saturating_sub(start).min(map.len())),
        };
        map.read_file(hole, map.len() - hole, &self.file, start + hole).map(|()| hole)
    }

    /// Writes ranges of a map that begins at `start`. Gives the ticket for `sync`.
    pub(crate) fn store(&self, start: u64, map: &Memory, ranges: &[(u64, u64)]) -> Result<u64> {
        self.check()?;
        ranges.iter().try_for_each(|&(offset, len)| {
            map.write_file(offset, len, &self.file, start + offset)
        })?;
        Ok(self.stored.fetch_add(1, Ordering::AcqRel) + 1)
    }

    /// Writes a whole map with `O_DIRECT`, which saves a copy and the page cache's memory. False if that
    /// cannot be done, for whatever reason.
    pub(super) fn store_directly(&self, start: u64, map: &Memory) -> bool {
        let reopen = || {
            let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            File::options().write(true).custom_flags(libc::O_DIRECT).open(path).ok()
        };
        // Write only whole pages, so that none is shared with another map's bytes in the page cache.
        (start | map.len()).is_multiple_of(rustix::param::page_size() as u64)
            && self.check().is_ok()
            && self
                .direct
                .get_or_init(reopen)
                .as_ref()
                .is_some_and(|file| map.write_file(0, map.len(), file, start).is_ok())
    }

    /// Ends once the store with this ticket is durable. One sync covers all that ended before it began.
    pub(crate) fn sync(&self, ticket: u64) -> Result<()> {
        let mut synced = self.synced.lock();
        if *synced < ticket {
            self.check()?;
            let covered = self.stored.load(Ordering::Acquire);
            self.file
                .sync_data()
                .map_err(|error| self.fail(disk("a sync of the pool has failed", &error)))?;
            if self.file.metadata().is_ok_and(|facts| facts.is_file() && facts.nlink() == 0) {
                return Err(Error::new(
                    ErrorKind::FileChanged,
                    "the pool has been deleted or replaced",
                ));
            }
            *synced = covered;
        }
        Ok(())
    }

    /// Makes all that has been stored durable, and the file's size and permissions too.
    pub(super) fn sync_all(&self) -> Result<()> {
        let _synced = self.synced.lock();
        self.check()?;
        self.file
            .sync_all()
            .map_err(|error| self.fail(disk("a sync of the pool has failed", &error)))
    }

    pub(super) fn fail(&self, error: Error) -> Error {
        tracing::error!(%error, "a pool takes no more commits");
        // Unlock the file, so that the failed pool can still be replaced.
        self.unlock();
        self.failure.get_or_init(|| error).clone()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

/// The error of a file operation. It never has a network error's kind, so that a network file system's
/// failure is not taken for one of our own connection.
pub(super) fn disk(doing: &str, error: &io::Error) -> Error {
    let kind = match error.kind() {
        io::ErrorKind::NotFound => ErrorKind::NotFound,
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            ErrorKind::AccessDenied
        }
        _ => ErrorKind::Io,
    };
    Error::new(kind, format!("{doing}: {error}"))
}
