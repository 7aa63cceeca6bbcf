//! Waits on a descriptor that a provider owns.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) type WatchedFd = AsyncFd<OwnedFd>;

/// Makes `fd` non-blocking, and has this thread's runtime watch it.
pub(crate) fn watch(fd: BorrowedFd<'_>) -> io::Result<WatchedFd> {
    rustix::io::ioctl_fionbio(fd, true)?;
    // SAFETY: it owns a copy of the descriptor, and nothing replaces that.
    Ok(unsafe { AsyncFd::register_with_interest(fd.try_clone_to_owned()?, Interest::READABLE) }?)
}
