//! The user's key file, which stands in for a secret where none is set. It is made at first use.
//!
//! It holds text, so that a copy can serve as another host's `TOWLINE_SECRET_FILE`.

use std::fs::{DirBuilder, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::same_user::is_us;
use crate::config::Secret;
use crate::id;

/// Gives the key and its path. The error says why there is none that can be trusted.
pub(super) fn load() -> io::Result<(Secret, PathBuf)> {
    let folder = configuration_folder()?.join("towline");
    make_folder(&folder)?;
    let is_private = folder.metadata()?.mode() & 0o020 == 0;
    require(is_private, "its group can write this folder").map_err(about(&folder))?;
    let path = folder.join("key");
    let key = match open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            create(&folder, &path).map_err(about(&path))?;
            open(&path)
        }
        opened => opened,
    };
    let key = key.and_then(read).map_err(about(&path));
    // A missing home is ordinary, but a key that is there and cannot be used is a mistake.
    key.inspect_err(|why| tracing::warn!("the key file is not used: {why}")).map(|key| (key, path))
}

fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{path:?}: {error}"))
}

fn require(holds: bool, otherwise: &str) -> io::Result<()> {
    holds.then_some(()).ok_or_else(|| io::Error::other(otherwise))
}

fn configuration_folder() -> io::Result<PathBuf> {
    let absolute = |path: Option<PathBuf>| path.filter(|path| path.is_absolute());
    let folder = match absolute(std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from)) {
        Some(folder) => folder,
        None => {
            let homeless = || io::Error::other("there is no home folder");
            let home = absolute(std::env::home_dir()).ok_or_else(homeless)?;
            home.metadata().and_then(check_folder).map_err(about(&home))?;
            home.join(".config")
        }
    };
    make_folder(&folder).map(|()| folder)
}

fn make_folder(path: &Path) -> io::Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.and_then(|()| check_folder(path.metadata()?)).map_err(about(path))
}

/// A stranger who can write a folder could choose the key. Containers often have `/tmp` as their home.
fn check_folder(folder: Metadata) -> io::Result<()> {
    require(folder.mode() & 0o002 == 0, "every user can write this folder")?;
    require(is_us(folder.uid()) || folder.uid() == 0, "this folder belongs to another user")
}

/// Opening a FIFO must not wait.
fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

fn read(file: File) -> io::Result<Secret> {
    let facts = file.metadata()?;
    require(facts.is_file(), "it is not a regular file")?;
    require(is_us(facts.uid()), "it belongs to another user")?;
    require(facts.mode() & 0o077 == 0, "other users have access to it; run chmod 600 on it")?;
    Secret::read(file)
}

/// The key appears whole or not at all, and never replaces another. So all who race here get the same one.
fn create(folder: &Path, path: &Path) -> io::Result<()> {
    let random = || id::random().map_err(io::Error::other);
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(format!("{:032x}{:032x}\n", random()?, random()?).as_bytes())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => Ok(()),
    }
}
