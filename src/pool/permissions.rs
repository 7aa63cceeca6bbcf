//! Gives a new file the permissions of the file that it replaces. `towline pull` compiles this file too.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::XattrFlags;

const SET_USER_ID: u32 = 0o4000;
const SET_GROUP_ID: u32 = 0o2000;

const ACL: &str = "system.posix_acl_access";

/// Gives a new file the mode and ACL of the one at `older`, and its owner and group where that is
/// permitted. Call it after the last write, which would clear the set-id bits.
pub(crate) fn inherit(
    file: &File,
    older: &Path,
    mut mode: u32,
    (user, group): (u32, u32),
) -> io::Result<()> {
    // Copy the ACL too. With an ACL, the mode's group bits are its mask, and without it they would give
    // the whole group those rights.
    let mut acl = vec![0; 1 << 16];
    match rustix::fs::getxattr(older, ACL, &mut acl[..]) {
        Ok(len) => rustix::fs::fsetxattr(file, ACL, &acl[..len], XattrFlags::empty())?,
        // The older file has no ACL, so remove any that the new one has inherited from its folder.
        Err(_) => _ = rustix::fs::fremovexattr(file, ACL),
    }
    // If the owner cannot be kept, drop the set-id bit. It would give away the new owner's rights.
    if fchown(file, None, Some(group)).is_err() {
        mode &= !SET_GROUP_ID;
    }
    if fchown(file, Some(user), None).is_err() {
        mode &= !SET_USER_ID;
    }
    file.set_permissions(Permissions::from_mode(mode & 0o7777))
}
