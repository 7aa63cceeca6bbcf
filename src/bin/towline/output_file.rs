//! A file that appears whole or not at all.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags};
use tempfile::TempPath;
use tokio::task::spawn_blocking;

/// Before the umask.
const NEW_FILE_MODE: u32 = 0o666;
const MAX_LINKS: usize = 40;

pub struct OutputFile {
    file: Arc<File>,
    /// `None` for a device, a pipe or a descriptor, which is written directly: renaming over it would destroy it.
    replaces: Option<PathBuf>,
    /// Only where the file system has no unnamed files, which leave nothing even after a kill.
    temporary: Option<TempPath>,
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn temporary_name() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".towline-").permissions(Permissions::from_mode(NEW_FILE_MODE));
    builder
}

fn link_to(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn unnamed_in(directory: &Path) -> Option<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file =
        File::from(rustix::fs::open(directory, flags, Mode::from_raw_mode(NEW_FILE_MODE)).ok()?);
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

impl OutputFile {
    /// Blocks, for a pipe until it has a reader.
    pub fn create(path: &Path, len: u64) -> io::Result<Self> {
        let direct = |file| Ok(Self { file: Arc::new(file), replaces: None, temporary: None });
        // A link stays a link, to the new contents.
        let (is_dash, path) = (path.as_os_str() == "-", follow_links(path)?);
        if is_dash || path == Path::new(&format!("/proc/{}/fd/1", std::process::id())) {
            // Opening it afresh would lose the position that it shares with the shell.
            return direct(io::stdout().as_fd().try_clone_to_owned()?.into());
        }
        let older = match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            metadata => Some(metadata?),
        };
        if let Some(older) = older.as_ref().filter(|older| !older.is_file() || path.is_symlink()) {
            return direct(File::options().write(true).append(older.is_file()).open(path)?);
        }
        let directory = directory_of(&path);
        let (file, temporary) = match unnamed_in(directory) {
            Some(file) => (file, None),
            None => temporary_name()
                .tempfile_in(directory)
                .map(|named| named.into_parts())
                .map(|(f, p)| (f, Some(p)))?,
        };
        if let Some(older) = older {
            file.set_permissions(Permissions::from_mode(older.permissions().mode() & 0o777))?;
        }
        // A full disk is better found now than after the download.
        if let Err(error @ rustix::io::Errno::NOSPC) =
            rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, len)
        {
            return Err(error.into());
        }
        Ok(Self { file: Arc::new(file), replaces: Some(path), temporary })
    }

    /// Hands the buffer back for reuse.
    pub async fn append(&self, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
        let file = Arc::clone(&self.file);
        spawn_blocking(move || (&*file).write_all(&bytes).map(|()| bytes)).await?
    }

    pub async fn commit(self) -> io::Result<()> {
        let Some(path) = self.replaces else { return Ok(()) };
        // Otherwise a crash could leave the name on a file whose contents never reached the disk.
        let file = Arc::clone(&self.file);
        spawn_blocking(move || file.sync_data()).await??;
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
                temporary_name().make_in(directory_of(&path), link)?.into_temp_path()
            }
        };
        temporary.persist(path).map_err(|failure| failure.error)
    }
}
