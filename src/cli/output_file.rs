//! The output of `towline pull`: a file that appears whole or not at all. It is written without a name,
//! or under a temporary one, and is renamed into place at the end.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags};
use tempfile::TempPath;

use crate::cli::thread::off_thread;
use crate::cli::{permissions, version};

/// The mode of a new file, before the umask.
const NEW_FILE_MODE: u32 = 0o666;
/// The mode of a file that will replace another, until it gets that file's mode.
const PRIVATE_MODE: u32 = 0o600;
const MAX_LINKS: usize = 40;

pub struct OutputFile {
    file: Arc<File>,
    /// The path to rename the file to. `None` for a device, a pipe or a descriptor, which is written
    /// directly because renaming over it would destroy it.
    replaces: Option<PathBuf>,
    /// A temporary name. It is used only if the file system has no unnamed files, which are better
    /// because they leave nothing behind even after a kill.
    temporary: Option<TempPath>,
    /// The metadata of the file that this one replaces.
    older: Option<Metadata>,
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn temporary_name(mode: u32) -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".towline-").permissions(Permissions::from_mode(mode));
    builder
}

fn link_to(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn unnamed_in(directory: &Path, mode: u32) -> Option<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(directory, flags, Mode::from_raw_mode(mode)).ok()?);
    link_to(&file).exists().then_some(file)
}

/// Where the links at `path` lead, whether or not a file is there. It stops at a link in /proc,
/// which stands for an open descriptor and not for a name.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let directory = directory_of(&path).canonicalize()?;
        path = directory.join(path.file_name().ok_or(io::ErrorKind::IsADirectory)?);
        match path.read_link() {
            Ok(target) if !directory.starts_with("/proc") => path = directory.join(target),
            _ => return Ok(path),
        }
    }
    Err(rustix::io::Errno::LOOP.into())
}

/// Whether `path` names a regular file or nothing, and so is written by renaming another file over it.
pub fn is_replaced(path: &Path) -> bool {
    let is_descriptor = follow_links(path).is_ok_and(|target| target.is_symlink());
    path.as_os_str() != "-"
        && !is_descriptor
        && path.metadata().map_or(true, |older| older.is_file())
}

impl OutputFile {
    /// Opens the output. It blocks, and for a pipe it does so until there is a reader.
    pub fn create(path: &Path, len: u64) -> io::Result<Self> {
        let direct =
            |file| Ok(Self { file: Arc::new(file), replaces: None, temporary: None, older: None });
        let target = match follow_links(path) {
            // A link that leads nowhere is replaced like any other.
            Err(error) if error.kind() == io::ErrorKind::NotFound && path.is_symlink() => None,
            target => Some(target?),
        };
        let own_output = PathBuf::from(format!("/proc/{}/fd/1", std::process::id()));
        if path.as_os_str() == "-" || target == Some(own_output) {
            // Duplicate standard output. Opening it afresh would lose the position that it shares with
            // the shell.
            return direct(io::stdout().as_fd().try_clone_to_owned()?.into());
        }
        let older = match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            metadata => Some(metadata?),
        };
        let is_descriptor = target.is_some_and(|target| target.is_symlink());
        if let Some(older) = older.as_ref().filter(|older| !older.is_file() || is_descriptor) {
            return direct(File::options().write(true).append(older.is_file()).open(path)?);
        }
        // A link is replaced, not followed, since its target may be a blob that other snapshots share.
        let directory = directory_of(path);
        let mode = if older.is_some() { PRIVATE_MODE } else { NEW_FILE_MODE };
        let (file, temporary) = match unnamed_in(directory, mode) {
            Some(file) => (file, None),
            None => temporary_name(mode)
                .tempfile_in(directory)
                .map(|named| named.into_parts())
                .map(|(f, p)| (f, Some(p)))?,
        };
        // Reserve the space, so that a full disk is found before the download and not after it.
        if let Err(error @ rustix::io::Errno::NOSPC) =
            rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, len)
        {
            return Err(error.into());
        }
        Ok(Self { file: Arc::new(file), replaces: Some(path.into()), temporary, older })
    }

    /// Appends `bytes`. Gives their hash, and the buffer for reuse.
    pub async fn append(&self, bytes: Vec<u8>) -> io::Result<(u128, Vec<u8>)> {
        let file = Arc::clone(&self.file);
        off_thread(move || (&*file).write_all(&bytes).map(|()| (version::hash(&bytes), bytes)))
            .await?
    }

    pub async fn commit(self) -> io::Result<()> {
        let Some(path) = self.replaces else { return Ok(()) };
        if let Some(older) = &self.older {
            permissions::inherit(&self.file, &path, older.mode(), (older.uid(), older.gid()))?;
        }
        // Sync before renaming, or a crash could leave the name on a file whose contents never reached
        // the disk.
        let file = Arc::clone(&self.file);
        off_thread(move || file.sync_all()).await??;
        let temporary = match self.temporary {
            Some(temporary) => temporary,
            None => {
                let link = |to: &Path| {
                    Ok(rustix::fs::linkat(
                        CWD,
                        link_to(&self.file),
                        CWD,
                        to,
                        AtFlags::SYMLINK_FOLLOW,
                    )?)
                };
                temporary_name(PRIVATE_MODE).make_in(directory_of(&path), link)?.into_temp_path()
            }
        };
        temporary.persist(path).map_err(|failure| failure.error)
    }
}
