//! Where a pull writes. Each file grows in a hidden folder, and gets its name once all of them are whole.
//!
//! That folder outlasts a pull that is cut short. It needs no journal: the next pull finds what is already
//! there by its checksums. Every call here blocks.

use std::collections::HashSet;
use std::fs::{DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind as Os};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, FlockOperation};
use rustix::io::Errno;

use super::RESERVED;
use crate::pool::permissions;
use crate::weights::dtype::DType;
use crate::weights::manifest::{Contents, Entry, EntryKind, Manifest};
use crate::weights::stored_file::{self, failed};
use crate::{Error, ErrorKind, Result};

/// With more files than this, one sync of their file system is faster than a sync of each.
const SYNCED_ONE_BY_ONE: usize = 64;

pub(in crate::weights) struct Output {
    path: PathBuf,
    is_folder: bool,
    partial: PathBuf,
    /// The hidden folder, locked against other pulls.
    lock: File,
}

fn hashed(name: &[u8]) -> String {
    blake3::hash(name).to_hex()[..32].into()
}

/// A peer chose the name, so it must not lead out of the folder.
fn check_name(entry: &Entry) -> Result<()> {
    let is_plain = |step: &str| {
        !matches!(step, "" | "." | "..") && !step.contains('\0') && !step.starts_with(RESERVED)
    };
    let is_file =
        entry.dtype == DType::U8 && entry.whole.len() == 1 && entry.held.shape == entry.whole;
    let is_sound = is_file
        && entry.name.split('/').all(is_plain)
        && (entry.kind != EntryKind::Folder || entry.bytes() == 0);
    is_sound.then_some(()).ok_or_else(|| {
        Error::protocol(format_args!("{:?} cannot be a file in a folder", entry.name))
    })
}

/// Each entry must come after the folder that holds it. So every step of its path gets checked for links.
fn check_names(entries: &[Entry]) -> Result<()> {
    let mut folders = HashSet::new();
    for entry in entries {
        check_name(entry)?;
        if entry.name.rsplit_once('/').is_some_and(|(parent, _)| !folders.contains(parent)) {
            return Err(Error::protocol(format_args!("{:?} comes before its folder", entry.name)));
        }
        folders.extend((entry.kind == EntryKind::Folder).then_some(entry.name.as_str()));
    }
    Ok(())
}

fn unless_missing(facts: io::Result<Metadata>) -> io::Result<Option<Metadata>> {
    match facts {
        Err(error) if error.kind() == Os::NotFound => Ok(None),
        facts => facts.map(Some),
    }
}

impl Output {
    pub(in crate::weights) fn open(path: &Path, manifest: &Manifest) -> Result<Self> {
        let is_folder = manifest.contents == Contents::Folder;
        let unwritable = |error: io::Error| failed("write", path, error);
        let partial = match (manifest.contents, manifest.entries.as_slice(), path.file_name()) {
            (Contents::Folder, entries, _) => {
                check_names(entries)?;
                std::fs::create_dir_all(path).map_err(unwritable)?;
                path.join(format!("{RESERVED}partial"))
            }
            (Contents::File, [entry], Some(name)) if entry.kind == EntryKind::Plain => {
                check_name(&Entry { name: "file".into(), ..entry.clone() })?;
                path.with_file_name(format!(
                    "{RESERVED}partial-{}",
                    hashed(name.as_encoded_bytes())
                ))
            }
            (Contents::File, _, None) => return Err(unwritable(Os::IsADirectory.into())),
            _ => return Err(Error::protocol("a manifest of something other than files")),
        };
        let lock = lock_folder(&partial).map_err(|error| match error.kind() {
            Os::WouldBlock => {
                Error::new(ErrorKind::AlreadyExists, format!("another pull is writing {path:?}"))
            }
            _ => unwritable(error),
        })?;
        let output = Self { path: path.into(), is_folder, partial, lock };
        manifest.entries.iter().try_for_each(|entry| output.check_place(entry))?;
        Ok(output)
    }

    /// Finds out before the download whether something is in the way.
    fn check_place(&self, entry: &Entry) -> Result<()> {
        let path = self.path_of(entry);
        let why = match unless_missing(path.symlink_metadata())
            .map_err(|error| failed("write", &path, error))?
        {
            Some(facts) if entry.kind == EntryKind::Folder && facts.is_symlink() => {
                "it is a link, which could lead out of the folder"
            }
            Some(facts) if entry.kind == EntryKind::Folder && !facts.is_dir() => {
                "it is not a folder"
            }
            Some(facts)
                if entry.kind != EntryKind::Folder && !facts.is_file() && !facts.is_symlink() =>
            {
                "it is not a regular file"
            }
            _ => return Ok(()),
        };
        Err(failed("write", &path, io::Error::other(why)))
    }

    pub(in crate::weights) fn path_of(&self, entry: &Entry) -> PathBuf {
        if self.is_folder { self.path.join(&entry.name) } else { self.path.clone() }
    }

    pub(in crate::weights) fn partial_of(&self, entry: &Entry) -> PathBuf {
        self.partial.join(hashed(entry.name.as_bytes()))
    }

    /// The length of the file that has the entry's name now.
    pub(in crate::weights) fn older_len(&self, entry: &Entry) -> Option<u64> {
        let facts = stored_file::open(&self.path_of(entry), false).and_then(|file| file.metadata());
        facts.ok().filter(Metadata::is_file).map(|facts| facts.len())
    }

    /// Makes room for the entry, and says whether an earlier pull had begun it.
    pub(in crate::weights) fn begin(&self, entry: &Entry) -> Result<bool> {
        let begin = || {
            let mode = if entry.kind == EntryKind::Executable { 0o777 } else { 0o666 };
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(mode)
                .open(self.partial_of(entry))?;
            let was_begun = file.metadata()?.len() > 0;
            // Reserve the space, so that a full disk is found before the download and not after it.
            if let Err(error @ Errno::NOSPC) =
                rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, entry.bytes())
            {
                return Err(error.into());
            }
            file.set_len(entry.bytes()).map(|()| was_begun)
        };
        begin().map_err(|error: io::Error| failed("write", &self.path_of(entry), error))
    }

    /// Gives the folders and the new files their names. `is_new` has an item for each entry.
    pub(in crate::weights) fn commit(&self, entries: &[Entry], is_new: &[bool]) -> Result<()> {
        let new =
            || entries.iter().zip(is_new).filter(|(_, is_new)| **is_new).map(|(entry, _)| entry);
        let of = |entry: &Entry, result: io::Result<()>| {
            result.map_err(|error| failed("write", &self.path_of(entry), error))
        };
        // Sync before renaming, or a crash could leave a name on contents that never reached the disk.
        if new().count() > SYNCED_ONE_BY_ONE {
            rustix::fs::syncfs(&self.lock).map_err(|error| failed("write", &self.path, error))?;
        } else {
            new().try_for_each(|entry| {
                of(entry, File::open(self.partial_of(entry)).and_then(|file| file.sync_all()))
            })?;
        }
        for (entry, &is_new) in entries.iter().zip(is_new) {
            self.check_place(entry)?;
            match entry.kind {
                EntryKind::Folder => of(entry, std::fs::create_dir_all(self.path_of(entry)))?,
                _ if is_new => of(entry, self.replace(entry))?,
                _ => {}
            }
            of(entry, self.match_executable_bits(entry))?;
        }
        self.discard();
        Ok(())
    }

    /// A link is replaced and not followed, since its target may be a blob that other snapshots share.
    fn replace(&self, entry: &Entry) -> io::Result<()> {
        let (partial, path) = (self.partial_of(entry), self.path_of(entry));
        if let Some(older) = path.metadata().ok().filter(Metadata::is_file) {
            permissions::inherit(
                &File::open(&partial)?,
                &path,
                older.mode(),
                (older.uid(), older.gid()),
            )?;
        }
        std::fs::rename(partial, path)
    }

    fn match_executable_bits(&self, entry: &Entry) -> io::Result<()> {
        let path = self.path_of(entry);
        let facts = path.symlink_metadata()?;
        let (mode, is_executable) = (facts.mode(), entry.kind == EntryKind::Executable);
        if self.is_folder && facts.is_file() && (mode & 0o100 != 0) != is_executable {
            let mode = if is_executable { mode | (mode & 0o444) >> 2 } else { mode & !0o111 };
            std::fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        Ok(())
    }

    pub(in crate::weights) fn discard(&self) {
        let _ = std::fs::remove_dir_all(&self.partial);
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // This removes it only if it is empty.
        let _ = std::fs::remove_dir(&self.partial);
    }
}

fn lock_folder(path: &Path) -> io::Result<File> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != Os::AlreadyExists => return Err(error),
        _ => {}
    }
    let folder =
        File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)?;
    // In a folder such as /tmp, another user could have made it and filled it with links. A file system that
    // shows one owner for everything shows that one for the folder around it too.
    let (owner, around) = (folder.metadata()?.uid(), path.join("..").metadata()?.uid());
    if owner != rustix::process::geteuid().as_raw() && owner != around {
        return Err(io::Error::other(format!("{path:?} is another user's")));
    }
    match rustix::fs::flock(&folder, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => Err(Os::WouldBlock.into()),
        // Some network file systems have no locks.
        _ => Ok(folder),
    }
}

#[test]
fn no_name_from_a_peer_leads_out_of_the_folder() {
    let file = |name: &str| Entry::contiguous(name.into(), DType::U8, &[0]);
    let folder = Entry { kind: EntryKind::Folder, ..file("a") };
    assert!(check_names(&[folder.clone(), file("a/b"), file("..b")]).is_ok());
    for name in [
        "",
        ".",
        "..",
        "../b",
        "/b",
        "a/../../b",
        "a//b",
        "a/",
        "b\0",
        "c/b",
        ".towline-partial",
        "a/.towline-x",
    ] {
        assert!(check_names(&[folder.clone(), file(name)]).is_err(), "{name:?}");
    }
    assert!(check_names(&[file("a"), file("a/b")]).is_err());
}
