//! libibverbs, loaded at run time, as owned handles.
//!
//! Each handle keeps its parents alive, so they are destroyed in the order that verbs demands.
//! libibverbs is thread-safe, which is why all of them are `Send` and `Sync`. Calls that make or
//! destroy a handle go through the kernel and the firmware, and take milliseconds.
#![allow(unsafe_code)]

mod chain;
pub(crate) mod cm;
mod context;
mod cq;
mod library;
mod qp;
#[rustfmt::skip]
mod sys;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(super) use chain::{Chain, Span};
pub(super) use context::{Context, Event, MemoryRegion, PortState};
pub(super) use cq::{Channel, Completion, CompletionQueue};
pub(super) use library::{Library, Listed};
pub(super) use qp::{Depths, QueuePair, Route, Survival};

/// A pointer to an object of libibverbs.
struct Handle<T>(NonNull<T>);

// SAFETY: libibverbs allows calls on an object from any thread, and from several at once.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above. We only read fields that are set once, when the object is made.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Call it straight after the call that gave `pointer`, while `errno` is still its.
    fn new(pointer: *mut T) -> io::Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(io::Error::last_os_error)
    }

    fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Most calls return the error number. Some return -1 and set `errno`, or its negative.
fn check(code: libc::c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// For a handle that gives no access to memory, so that a failure only leaks it.
fn destroyed(what: &str, code: libc::c_int) {
    if let Err(error) = check(code) {
        tracing::warn!(%error, "cannot destroy an RDMA {what}");
    }
}

pub(crate) type Readiness = AsyncFd<OwnedFd>;

/// Makes `fd` non-blocking, and has this thread's runtime watch it.
fn watch(fd: BorrowedFd<'_>) -> io::Result<Readiness> {
    rustix::io::ioctl_fionbio(fd, true)?;
    // SAFETY: it owns a copy of the descriptor, and nothing replaces that.
    Ok(unsafe { AsyncFd::register_with_interest(fd.try_clone_to_owned()?, Interest::READABLE) }?)
}
