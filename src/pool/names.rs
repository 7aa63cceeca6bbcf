//! Pools' names, and the subfolders that they lead through. No link is ever followed.

use std::fs::File;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::backing::disk;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;

/// No step of a pool's name may begin with this.
const RESERVED: &str = ".towline-";
/// A subfolder holds pools only if it has a file of this name. So clients reach only the folders that they have
/// made, and not whatever else the operator keeps there.
pub(crate) const PUSHED_FOLDER_MARK: &str = ".towline-folder";

/// A client that uploads a whole folder keeps a pool of this name in it, which is empty unless the upload is
/// unfinished.
pub const PUSH_STATE: &str = ".towline-push";

pub(crate) fn check_name(name: &str) -> Result<()> {
    let steps = || name.split('/');
    let longest = steps().map(str::len).max().unwrap_or(0);
    let why = if longest > limits::POOL_NAME_BYTES {
        let message =
            format!("a pool's name is at most {} bytes, not {longest}", limits::POOL_NAME_BYTES);
        return Err(Error::over_limit(message));
    } else if name.len() > limits::POOL_PATH_BYTES {
        let message = format!(
            "a pool's name is at most {} bytes with its folders, not {}",
            limits::POOL_PATH_BYTES,
            name.len()
        );
        return Err(Error::over_limit(message));
    } else if steps().any(|step| matches!(step, "" | "." | "..")) || name.contains('\0') {
        "it must be a plain file name, or several with slashes between them"
    } else if name
        .strip_suffix(PUSH_STATE)
        .filter(|folder| folder.ends_with('/'))
        .unwrap_or(name)
        .split('/')
        .any(|step| step.starts_with(RESERVED))
    {
        "names that begin so are reserved"
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!("{name:?} cannot name a pool: {why}")))
}

pub(super) fn refused(errno: Errno) -> Error {
    match errno {
        Errno::NOENT => Error::new(ErrorKind::NotFound, "there is no such pool"),
        _ => disk("the folder refuses", &errno.into()),
    }
}

/// Opens the folder that holds `name`, and gives the last step of the name too. If it `makes` the folders that
/// are missing, their names are durable when it returns.
pub(super) fn locate<'a>(root: &File, name: &'a str, makes: bool) -> Result<(File, &'a str)> {
    let mut folder = root.try_clone().map_err(|error| disk("the folder refuses", &error))?;
    let Some((steps, last)) = name.rsplit_once('/') else { return Ok((folder, name)) };
    for (depth, step) in steps.split('/').enumerate() {
        let is_new = makes
            && match rustix::fs::mkdirat(&folder, step, Mode::from_raw_mode(0o777)) {
                Err(Errno::EXIST) => false,
                made => made.map(|()| true).map_err(refused)?,
            };
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let inner = File::from(rustix::fs::openat(&folder, step, flags, Mode::empty()).map_err(
            |errno| match errno {
                Errno::NOTDIR | Errno::LOOP => {
                    Error::invalid(format!("{step:?} is not a folder, and links are not followed"))
                }
                _ => refused(errno),
            },
        )?);
        if is_new {
            if depth == 0 {
                let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC;
                rustix::fs::openat(&inner, PUSHED_FOLDER_MARK, flags, Mode::from_raw_mode(0o666))
                    .map_err(refused)?;
            }
            sync(&inner).and_then(|()| sync(&folder))?;
        } else if depth == 0
            && rustix::fs::statat(&inner, PUSHED_FOLDER_MARK, AtFlags::SYMLINK_NOFOLLOW).is_err()
        {
            return Err(Error::invalid(format!(
                "the folder {step:?} was not made by a client, so it holds no pools"
            )));
        }
        folder = inner;
    }
    Ok((folder, last))
}

pub(super) fn sync(folder: &File) -> Result<()> {
    folder.sync_all().map_err(|error| disk("a sync of the folder has failed", &error))
}
