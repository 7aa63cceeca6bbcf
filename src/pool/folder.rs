//! The folder that a pool server serves. `names` finds a pool's place in it.
//!
//! All clients share the `Folder`, from the server's blocking threads. A new pool is a *draft* under a
//! reserved name, until publishing renames it.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustix::fs::{AtFlags, Dir, FallocateFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix_futex_sync::Mutex;

use super::backing::{Backing, disk, lock};
use super::names::{self, check_name, locate, refused};
use super::permissions;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::length_of;
use crate::{id, limits};

/// The start of the file name of a pool that is not published yet.
const DRAFT: &str = ".towline-pool-";

type Identity = (u64, u64);

pub(super) struct Folder {
    handle: File,
    /// The files that are open for writing. All writers of a file share one `Backing`, under whatever
    /// name they opened it. One that has failed stays here until its pool is replaced.
    writers: Mutex<HashMap<Identity, Arc<Backing>>>,
}

/// A pool as one client has it open.
pub(super) struct OpenedFile {
    backing: Option<Arc<Backing>>,
    pub(super) len: u64,
    /// The file's key in `Folder::writers`, if the pool is open for writing.
    identity: Option<Identity>,
    /// Until the pool is published: its temporary name, and the name that it will get.
    draft: Mutex<Option<(String, String)>>,
    /// The error of this client's first failed write to the pool.
    pub(super) failure: OnceLock<Error>,
    folder: Arc<Folder>,
}

fn identity(facts: &Stat) -> Result<Identity> {
    let why = match FileType::from_raw_mode(facts.st_mode) {
        FileType::RegularFile => return Ok((facts.st_dev, facts.st_ino)),
        FileType::BlockDevice => return Ok((u64::MAX, facts.st_rdev)),
        FileType::Symlink => "it is a link, and links are not followed",
        _ => "it is neither a regular file nor a block device",
    };
    Err(Error::invalid(why))
}

fn is_device(facts: &Stat) -> bool {
    FileType::from_raw_mode(facts.st_mode) == FileType::BlockDevice
}

impl Folder {
    pub(super) fn open(path: &Path) -> Result<Arc<Self>> {
        let unusable = |error: Errno| {
            disk(&format!("cannot serve the folder {}", path.display()), &error.into())
        };
        let handle = rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .map_err(unusable)?;
        let folder = Self { handle: handle.into(), writers: Mutex::default() };
        // A draft that nobody has locked was left by a server that was killed.
        for name in folder.names()?.filter(|name| name.starts_with(DRAFT)) {
            if folder
                .stat(&name)
                .and_then(|facts| folder.open_file(&name, &facts, true))
                .and_then(|file| lock(&file))
                .is_ok()
            {
                folder.remove(&name);
            }
        }
        Ok(Arc::new(folder))
    }

    fn names(&self) -> Result<impl Iterator<Item = String> + use<>> {
        let entries =
            Dir::read_from(&self.handle).map_err(refused)?.map_while(std::result::Result::ok);
        Ok(entries.filter_map(|entry| entry.file_name().to_str().ok().map(String::from)))
    }

    fn remove(&self, name: &str) {
        let _ = rustix::fs::unlinkat(&self.handle, name, AtFlags::empty());
    }

    fn stat(&self, name: &str) -> Result<Stat> {
        let (folder, name) = locate(&self.handle, name, false)?;
        rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).map_err(refused)
    }

    /// Opens `name` only if it is the file that `facts` describe, since opening a FIFO or some other
    /// device could have any effect.
    fn open_file(&self, name: &str, facts: &Stat, writable: bool) -> Result<File> {
        let wanted = identity(facts)?;
        let mut flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        flags.set(OFlags::RDWR, writable);
        // `O_EXCL` refuses a block device that is mounted.
        flags.set(OFlags::EXCL, writable && is_device(facts));
        let (folder, name) = locate(&self.handle, name, false)?;
        let file =
            File::from(rustix::fs::openat(folder, name, flags, Mode::empty()).map_err(refused)?);
        if identity(&rustix::fs::fstat(&file).map_err(refused)?)? != wanted {
            return Err(Error::new(
                ErrorKind::FileChanged,
                "it was replaced while it was being opened",
            ));
        }
        Ok(file)
    }

    /// Every pool's name and length, in order.
    pub(super) fn list(&self) -> Result<Vec<(String, u64)>> {
        let row = |name: String| {
            let facts = check_name(&name).and_then(|()| self.stat(&name)).ok()?;
            let len = match identity(&facts).ok().map(|_| is_device(&facts))? {
                true => length_of(&self.open_file(&name, &facts, false).ok()?).ok()?,
                false => facts.st_size as u64,
            };
            Some((name, len))
        };
        let mut rows: Vec<_> =
            self.names()?.filter_map(row).take(limits::LISTED_POOLS + 1).collect();
        if rows.len() > limits::LISTED_POOLS {
            let message = format!("at most {} pools can be listed", limits::LISTED_POOLS);
            return Err(Error::over_limit(message));
        }
        rows.sort_unstable();
        Ok(rows)
    }

    pub(super) fn open_pool(self: &Arc<Self>, name: &str, writable: bool) -> Result<OpenedFile> {
        check_name(name)?;
        // Hold the lock, so that none of our own clients can replace the file between `stat` and opening.
        let (mut writers, facts) = (self.writers.lock(), self.stat(name)?);
        let identity = identity(&facts)?;
        let backing = match writers.get(&identity).filter(|_| writable) {
            Some(shared) => shared.check().map(|()| Arc::clone(shared))?,
            None => Arc::new(Backing::new(self.open_file(name, &facts, writable)?, writable)?),
        };
        let len = backing.len()?;
        writers.extend(writable.then(|| (identity, Arc::clone(&backing))));
        drop(writers);
        let pool = self.opened(backing, len, writable.then_some(identity));
        if writable {
            // Whoever named the file may not have synced the folder, and a commit is durable only if the
            // name is.
            names::sync(&locate(&self.handle, name, false)?.0)?;
        }
        Ok(pool)
    }

    fn opened(
        self: &Arc<Self>,
        backing: Arc<Backing>,
        len: u64,
        identity: Option<Identity>,
    ) -> OpenedFile {
        let (draft, failure) = Default::default();
        OpenedFile {
            backing: Some(backing),
            len,
            identity,
            draft,
            failure,
            folder: Arc::clone(self),
        }
    }

    pub(super) fn create_pool(self: &Arc<Self>, name: &str, len: u64) -> Result<OpenedFile> {
        check_name(name)?;
        // Check now that an older pool can be replaced, so that the client does not find out after the
        // upload.
        let writers = self.writers.lock();
        let older = self.replaceable(name)?.map(|(facts, _)| facts);
        drop(writers);
        // Check the free space first. A reservation that fails would fill the disk for a moment, and
        // could fail other clients' commits.
        let space = rustix::fs::fstatvfs(&self.handle).ok().filter(|space| space.f_blocks > 0);
        if let Some(free) = space
            .map(|space| space.f_bavail.saturating_mul(space.f_frsize))
            .filter(|&free| free < len)
        {
            return Err(disk(
                &format!("only {free} bytes are free for {len}"),
                &Errno::NOSPC.into(),
            ));
        }
        let own_name = format!("{DRAFT}{:032x}", id::random()?);
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mode = older.map_or(0o666, |older| older.st_mode & 0o777);
        let file = File::from(
            rustix::fs::openat(&self.handle, &own_name, flags, Mode::from_raw_mode(mode))
                .map_err(refused)?,
        );
        let made = rustix::fs::fstat(&file)
            .map_err(refused)
            .and_then(|facts| Ok((identity(&facts)?, Backing::new(file, true)?)));
        let (identity, backing) = made
            .map(|(identity, backing)| (identity, Arc::new(backing)))
            .inspect_err(|_| self.remove(&own_name))?;
        self.writers.lock().insert(identity, Arc::clone(&backing));
        let pool = self.opened(backing, len, Some(identity));
        *pool.draft.lock() = Some((own_name, name.into()));
        let file = &pool.backing().file;
        let sized = match rustix::fs::fallocate(file, FallocateFlags::empty(), 0, len) {
            Err(Errno::OPNOTSUPP | Errno::INVAL) => file.set_len(len),
            reserved => reserved.map_err(Into::into),
        };
        sized.map_err(|error| disk(&format!("cannot make room for {len} bytes"), &error))?;
        Ok(pool)
    }

    /// Opens and locks the older pool of this name, if there is one. Hold `writers` for as long as that
    /// file, or another client's open could find it locked.
    fn replaceable(&self, name: &str) -> Result<Option<(Stat, File)>> {
        match self.stat(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Ok(facts) if is_device(&facts) => {
                Err(Error::invalid("a block device cannot be replaced"))
            }
            // The lock fails while the pool has writers, whose commits would go to a file without a name.
            facts => facts.and_then(|facts| {
                let file = self.open_file(name, &facts, true)?;
                lock(&file).map(|()| Some((facts, file)))
            }),
        }
    }
}

impl OpenedFile {
    pub(super) fn backing(&self) -> &Arc<Backing> {
        self.backing.as_ref().expect("only dropping takes it")
    }

    pub(super) fn is_writable(&self) -> bool {
        self.identity.is_some()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn publish(&self) -> Result<()> {
        let (folder, mut draft) = (&self.folder, self.draft.lock());
        let (own_name, name) =
            draft.as_ref().ok_or_else(|| Error::invalid("the pool has its name already"))?;
        self.check()?;
        if let Ok(facts) = folder.stat(name).and_then(|facts| identity(&facts).map(|_| facts)) {
            // Errors are ignored, since some file systems have no modes.
            let older = format!("/proc/self/fd/{}/{name}", folder.handle.as_raw_fd());
            let (file, owner) = (&self.backing().file, (facts.st_uid, facts.st_gid));
            let _ = permissions::inherit(file, older.as_ref(), facts.st_mode, owner);
        }
        self.backing().sync_all()?;
        let mut writers = folder.writers.lock();
        let older = folder.replaceable(name)?;
        let (parent, last) = locate(&folder.handle, name, true)?;
        rustix::fs::renameat(&folder.handle, own_name, &parent, last).map_err(refused)?;
        let gone = older
            .as_ref()
            .filter(|(facts, _)| facts.st_nlink == 1)
            .and_then(|(facts, _)| writers.remove(&identity(facts).ok()?));
        *draft = None;
        // Sync before unlocking `writers`. Another client's commit to the new pool would not be durable
        // until the name is.
        let synced = names::sync(&parent).map_err(|error| self.backing().fail(error));
        // Unlock first, since freeing the older file's blocks takes a while.
        drop(writers);
        drop((older, gone));
        synced
    }
}

impl Drop for OpenedFile {
    fn drop(&mut self) {
        let is_draft = self
            .draft
            .get_mut()
            .take()
            .inspect(|(own_name, _)| self.folder.remove(own_name))
            .is_some();
        let Some(identity) = self.identity else { return };
        let (mut writers, backing) = (self.folder.writers.lock(), self.backing.take());
        let is_last = |backing: &&Arc<Backing>| {
            Arc::strong_count(backing) == 2 && (is_draft || backing.check().is_ok())
        };
        if let Some(last) = backing.as_ref().filter(is_last) {
            last.unlock();
            writers.remove(&identity);
            // Unlock before the file is closed, since closing a deleted file takes a while.
            drop(writers);
        } else {
            drop(backing);
        }
    }
}
