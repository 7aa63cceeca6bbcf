//! libibverbs, loaded at run time, as owned handles.
//!
//! Each handle keeps its parents alive, so they are destroyed in the order that verbs demands.
//! libibverbs is thread-safe, which is why all of them are `Send` and `Sync`. Calls that make or
//! destroy a handle go through the kernel and the firmware, and take milliseconds.
#![allow(unsafe_code)]

mod chain;
mod context;
mod cq;
#[rustfmt::skip]
mod functions;
mod library;
mod qp;
#[rustfmt::skip]
pub(crate) mod sys;

use std::io;
use std::ptr::NonNull;

pub(crate) use chain::{Chain, Depths};
pub(crate) use context::{AsyncEvent, DeviceContext, MemoryRegion, PortState};
pub(crate) use cq::{Completion, CompletionChannel, CompletionQueue};
pub(crate) use library::ListedDevice;
pub(crate) use qp::{DestroyStatus, QpRoute, QueuePair};

pub(crate) use self::functions::VerbsLibrary;
use crate::error::{Error, ErrorKind};
pub(crate) use crate::transport::rdma::watch::{WatchedFd, watch};

/// A pointer to an object of libibverbs.
pub(crate) struct RawObject<T>(NonNull<T>);

// SAFETY: libibverbs allows calls on an object from any thread, and from several at once.
unsafe impl<T> Send for RawObject<T> {}
// SAFETY: as above. We only read fields that are set once, when the object is made.
unsafe impl<T> Sync for RawObject<T> {}

impl<T> RawObject<T> {
    /// Turns a null pointer into `errno`. So call it straight after the call that gave `pointer`.
    pub(crate) fn new(pointer: *mut T) -> io::Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(io::Error::last_os_error)
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Turns a call's code into a result. Most calls return the error number, some return its negative, and
/// some return -1 and set `errno`.
pub(crate) fn check(code: libc::c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Logs a failure to destroy a handle. Use it only for a handle that gives no access to memory, so that
/// the failure is no worse than a leak.
pub(crate) fn destroyed(what: &str, code: libc::c_int) {
    if let Err(error) = check(code) {
        tracing::warn!(%error, "cannot destroy an RDMA {what}");
    }
}

/// The error of a verbs call. It names the memlock limit where that may be the cause, since queues and
/// registrations both count as locked memory.
pub(crate) fn failed(doing: impl std::fmt::Display, error: &io::Error) -> Error {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    match (error.raw_os_error(), limit) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => {
            let message =
                format!("{doing}: {error}; the memlock limit (ulimit -l) is {limit} bytes");
            Error::over_limit(message)
        }
        _ => Error::new(ErrorKind::Io, format!("{doing}: {error}")),
    }
}
