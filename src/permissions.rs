use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, fchown};

const SET_USER_ID: u32 = 0o4000;
const SET_GROUP_ID: u32 = 0o2000;

/// Gives a new file the mode of the one that it replaces, and its owner and group where that is
/// permitted. Call it after the last write, which would clear the set-id bits.
pub(crate) fn inherit(file: &File, mut mode: u32, user: u32, group: u32) -> io::Result<()> {
    // Under another owner, those bits would give that owner's rights away.
    if fchown(file, None, Some(group)).is_err() {
        mode &= !SET_GROUP_ID;
    }
    if fchown(file, Some(user), None).is_err() {
        mode &= !SET_USER_ID;
    }
    file.set_permissions(Permissions::from_mode(mode & 0o7777))
}
